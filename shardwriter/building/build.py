"""The outline of a build. `build` names each step once, and the package's docstring says where each one lives."""

import logging
from collections.abc import Generator, Mapping
from contextlib import closing, contextmanager
from itertools import chain
from typing import Any

from shardwriter.building.adding.with_build import beside_columns, check_columns
from shardwriter.building.context import Context, read_context
from shardwriter.building.engines import engine_for
from shardwriter.building.engines.local import Engine
from shardwriter.building.inputs.gather import Inputs, find_inputs, gather_inputs
from shardwriter.building.inputs.inherited_fields import Fields, settle_fields
from shardwriter.building.inputs.streams import Streams
from shardwriter.building.pipeline.factory import set_up_pipeline
from shardwriter.building.pipeline.write import Committed
from shardwriter.building.planning import refusals
from shardwriter.building.planning.diff import Rule
from shardwriter.building.planning.dry_run import DryRun, dry_run
from shardwriter.building.planning.plan import BuildPlan, PlannedWork, plan_build
from shardwriter.building.planning.up_to_date import has_same_stamp, is_up_to_date, refuse_changed_inputs
from shardwriter.building.publish import publish, rejects_of_other_sources
from shardwriter.building.settings.request import Request, read_request
from shardwriter.building.stored.destination import Destination, locked
from shardwriter.building.stored.revision import PRESENT
from shardwriter.encoders import MODEL_OPTIONS, Models
from shardwriter.errors import BuildError, OptionError
from shardwriter.format.manifest import Changes, Manifest
from shardwriter.format.references import sees_references
from shardwriter.progress import Progress
from shardwriter.sources.source import SourceLike
from shardwriter.storage import Location

_log = logging.getLogger(__name__)


def build(source: SourceLike | None, dest: Location, given: Mapping[str, Any]) -> Manifest | DryRun:
    """What `shardwriter.build` does. A `source` of None stands for those that the dataset remembers."""
    request = beside_columns(read_request(dest, given, without_source=source is None))
    options = request.options
    found = find_inputs(request, source)
    _warn_of_earlier_release(request)
    if not options.dry_run and has_same_stamp(request, found):
        return _leave_as_is(request)
    inputs = gather_inputs(request, found)
    if not options.dry_run and is_up_to_date(request, inputs):
        return _leave_as_is(request)

    with closing(engine_for(on_ray=bool(options.ray) and not options.dry_run)) as engine:
        encoders, members_to_read = _load_models(request, inputs, engine)
        refusals.check_encoders(request, encoders)
        refusals.check_merge(request, inputs)

        with _locked_if_written(request) as destination:
            context = read_context(request, inputs, encoders, destination)
            refusals.check_sources(context)
            plan = plan_build(inputs.listing, context.stored, Rule(options.update, options.append, request.rereads))
            streams = Streams(members_to_read, engine.map_files)
            work = PlannedWork(plan, inputs.listing, context.stored, streams)

            if options.dry_run:
                return dry_run(context, plan, work)
            if request.only_checks:
                refuse_changed_inputs(context, work)
                return _leave_as_is(request)

            earlier_rejects = rejects_of_other_sources(context)
            refusals.check_plan(context, plan)
            check_columns(context, plan)
            committed = _write_shards(context, plan, work, engine)
            findings = work.finish()
            engine.close()  # The columns may need its workers' GPUs for their own models.
            _warn_of_lost_balance(request)
            return publish(context, findings, committed, earlier_rejects)


def _warn_of_earlier_release(request: Request) -> None:
    if request.revision != PRESENT:
        advice = "--update with all of its sources reads them again, and keeps the encoders' outputs that still hold"
        _log.warning(f"An earlier release read the inputs of {request.store}: {advice}")


def _warn_of_lost_balance(request: Request) -> None:
    if request.old and request.options.append and request.options.regularisation:
        _log.warning(
            "An append leaves the regularisation images as they are: "
            f"`shardwriter build {request.store} --update` repeats them to match the training images again"
        )


def _leave_as_is(request: Request) -> Manifest:
    assert request.old
    store, update = request.store, request.options.update
    # A build was killed just after it published, or an update was given up.
    if request.destination.needs_clearing(whole_shards=update):
        with locked(store) as destination:
            destination.clear_away(whole_shards=update)
    _log.info(f"{store} is up to date")
    return request.old if request.only_checks else request.old.with_changes(Changes())


def _load_models(request: Request, inputs: Inputs, engine: Engine) -> Fields:
    options = request.options
    if any(getattr(options, name) for name in MODEL_OPTIONS):
        _log.info("Loading the models")
    loaded = engine.start(options, [Models(options, inputs.geometry, options.drop or (), inputs.has_references)])
    for encoder in loaded:
        if sees_references(encoder.identity) and not inputs.has_references:
            raise OptionError(f"the model for {encoder.name} reads each caption with its references: pass --reference")
    return settle_fields(inputs.sources.sources, loaded, inputs.geometry, options, options.update, inputs.caption_edits)


@contextmanager
def _locked_if_written(request: Request) -> Generator[Destination]:
    """A build that writes looks at the destination again once it has the lock, and plans from what it sees then."""
    if request.options.dry_run or request.only_checks:
        yield request.destination
        return
    store = request.store
    with locked(store) as destination:
        if destination.manifest != request.old:
            raise BuildError(f"another build has just changed {store}; run this command again")
        yield destination


def _write_shards(context: Context, plan: BuildPlan, work: PlannedWork, engine: Engine) -> list[Committed]:
    # The first inputs may still show an option to be a slip, so nothing is written until the pipeline is set up.
    pipeline, jobs = set_up_pipeline(context, plan.layout, work.jobs())
    numbers = context.destination.claim()
    with closing(Progress(plan.expected_work, context.request.options.quiet)) as progress:
        committed = engine.run(pipeline, chain(jobs, work.copies()), numbers, progress.advance)
        if not work.has_retries():
            return committed
        # If there is no sample yet, as after a build of nothing but rejects, the retries settle the layout.
        layout = next((shard.ledger.layout for shard in committed if shard.ledger.entry), plan.layout)
        pipeline, jobs = set_up_pipeline(context, layout, work.retries())
        return committed + engine.run(pipeline, jobs, numbers, progress.advance)
