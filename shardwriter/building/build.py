"""The outline of a build: check everything, compare with what is there, fill shards, publish."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from shardwriter.building.engines.local import Engine
from shardwriter.building.inputs import key_clashes as namesakes
from shardwriter.building.inputs.inherited_fields import inherit
from shardwriter.building.pipeline.items import Job
from shardwriter.building.pipeline.prepare import SKIPPED, Preparer
from shardwriter.building.pipeline.stages import REMOTE_READS, Pipeline
from shardwriter.building.pipeline.write import Committed
from shardwriter.building.planning import refusals
from shardwriter.building.planning import removals as losses
from shardwriter.building.planning.diff import Comparison
from shardwriter.building.planning.dry_run import DryRun, forecast
from shardwriter.building.planning.probe import probe
from shardwriter.building.publish import edition_of
from shardwriter.building.settings.request import Request
from shardwriter.building.stored import revision
from shardwriter.building.stored.destination import Destination
from shardwriter.building.stored.ledger import Ledger
from shardwriter.building.stored.recipe import recipe_of
from shardwriter.building.stored.samples import Holdings
from shardwriter.building.tally import check_tally
from shardwriter.encoders import MODEL_OPTIONS, Encoder
from shardwriter.errors import BuildError, OptionError
from shardwriter.format import names
from shardwriter.format.manifest import Changes, Manifest
from shardwriter.format.publishing import write_dataset_files
from shardwriter.format.rejects import Reject, rejects_file
from shardwriter.format.sample import string_code
from shardwriter.parallel import map_on_threads, usable_cores
from shardwriter.progress import Progress
from shardwriter.storage import Location

_log = logging.getLogger(__name__)


def build(source: Any, dest: Location, options: Mapping[str, Any]) -> Manifest | DryRun:
    """What `shardwriter.build` does. `source` is None where the caller named only the dataset."""
    return Build(Request(source, dest, options)).run()


class Build:
    def __init__(self, request: Request) -> None:
        self._request, self._store, self._options, self._old = request, request.store, request.options, request.old
        self._remote = any(source.remote for source in request.sources)
        self._readers = REMOTE_READS if self._remote else request.options.workers or usable_cores()

    def run(self) -> Manifest | DryRun:
        request, options, old = self._request, self._options, self._old
        if request.revision != revision.PRESENT:
            advice = (
                "--update with all of its sources reads them again, and keeps the encoders' outputs that still hold"
            )
            _log.warning(f"An earlier release read the inputs of {self._store}: {advice}")
        if request.up_to_date() and not options.dry_run:
            return self._leave_as_is()
        with closing(self._engine()) as engine:
            if any(getattr(options, name) for name in MODEL_OPTIONS):
                _log.info("Loading the models")
            loaded = engine.start(options, request.geometry, request.sources)
            encoders = inherit(request.sources, loaded, request.geometry, options)
            if old:
                refusals.same_encoders(request, encoders)
            only_compares = old and not options.update and not options.append
            if not only_compares:
                namesakes.refuse_copies(request.sources, request.options_of)
            if options.dry_run:
                holdings = self._holdings(request.destination, request.destination.ledgers(), encoders)
                comparison = Comparison(self._request, holdings)
                pipeline, jobs = self._pipeline(holdings, encoders, comparison.jobs())
                result = forecast(pipeline, jobs, comparison, holdings, request.source_kinds())
                foreseen = len(holdings) and request.listing.repeatable
                return replace(result, removed=len(self._foreseen_losses(holdings))) if foreseen else result
            if only_compares:
                ledgers = request.destination.ledgers()
                return self._confirm_unchanged(self._holdings(request.destination, ledgers, encoders))
            with self._store.lock():
                destination = Destination(self._store)
                if destination.manifest != old:
                    raise BuildError(f"another build has just changed {self._store}; run this command again")
                self._store.clear_unfinished()
                return self._write(engine, destination, encoders)

    def _engine(self) -> Engine:
        if not self._options.ray or self._options.dry_run:
            return Engine()
        from shardwriter.building.engines.ray import Cluster

        return Cluster()

    def _holdings(self, destination: Destination, ledgers: dict[int, Ledger], encoders: Sequence[Encoder]) -> Holdings:
        request, below = self._request, destination.published_below
        recipe = recipe_of(self._options, encoders, request.metadata_types(), request.revision)
        if self._options.append and self._old:
            published = {number: ledger for number, ledger in ledgers.items() if number < below}
            # The published shards fix the columns.
            recipe["columns"] = next((one.recipe["columns"] for one in published.values() if one.recipe), "")
            pending = [ledger for number, ledger in ledgers.items() if number >= below]
            ledgers = published | {one.number: one for one in self._of_this_append(pending, published.values())}
        holdings = Holdings(self._store, ledgers, below, recipe)
        if self._options.append:
            refusals.borrowed_for_namesakes(request, holdings)
        if self._options.append or self._options.update:
            refusals.held_under_another_name(request, holdings)
        return holdings

    def _of_this_append(self, pending: list[Ledger], published: Iterable[Ledger]) -> list[Ledger]:
        """An interrupted change to other sources is not an append's to finish, nor is an interrupted update."""
        given = np.array([string_code(source.name) for source in self._request.sources], np.uint64)
        pending = [ledger for ledger in pending if np.isin(ledger.rows["source"], given).all()]
        if self._options.update or not pending:
            return pending
        keys = np.concatenate([ledger.rows["key"] for ledger in published])
        rewritten = np.intersect1d(keys, np.concatenate([ledger.rows["key"] for ledger in pending]))
        return [ledger for ledger in pending if not np.isin(ledger.rows["key"], rewritten).any()]

    def _leave_as_is(self) -> Manifest:
        options = self._options
        assert self._old
        # A build was killed just after it published, or an update was given up.
        if self._request.destination.needs_clearing(unpublished=options.update):
            with self._store.lock():
                Destination(self._store).clear_away(unpublished=options.update)
        _log.info(f"{self._store} is up to date")
        return self._old.with_changes(Changes()) if options.update or options.append else self._old

    def _confirm_unchanged(self, holdings: Holdings) -> Manifest:
        request = self._request
        comparison = Comparison(self._request, holdings)
        for _ in comparison.jobs({reject.key for reject in request.destination.rejects() or ()}):
            pass
        if not request.same_sources():
            raise refusals.changed_source(request, comparison)
        return self._leave_as_is()

    def _look_ahead(self, holdings: Holdings) -> int | None:
        """Refuse what can be refused before any work, and count the jobs."""
        listing = self._request.listing
        if not len(holdings) or not listing.repeatable:
            return None if len(holdings) else listing.total
        comparison = Comparison(self._request, holdings)
        total = sum(1 for _ in comparison.jobs())
        refusals.append_only_adds(self._request, comparison)
        if holdings.published.any() and not self._options.prune and (comparison.missing() or not self._options.ray):
            losses.refuse_losses(self._request, holdings, self._foreseen_losses(holdings))
        return total + comparison.survivors_by_source().total()

    def _foreseen_losses(self, holdings: Holdings) -> np.ndarray:
        comparison = Comparison(self._request, holdings)
        jobs = list(comparison.jobs())
        # New files matter only as the new names of missing ones.
        relevant = jobs if comparison.missing() else (job for job in jobs if holdings.find(job.key) is not None)
        return comparison.lost(losses.foresee(relevant, holdings, self._request.geometry, self._readers))

    def _pipeline(
        self, holdings: Holdings, encoders: Sequence[Encoder], jobs: Iterator[Job]
    ) -> tuple[Pipeline, Iterator[Job]]:
        options, layout = self._options, holdings.layout
        if layout is None:
            layout, jobs = probe(
                jobs, options, self._request.options_of, encoders, self._request.metadata_types(), self._readers
            )
        if layout.image_member is None and not layout.encoded_members and not layout.own_members:
            raise OptionError("--image-format none leaves nothing to train on: add --vae or --clip")
        if (options.update and len(holdings)) or not holdings.current.all():
            jobs = map_on_threads(holdings.with_twin, jobs, self._readers)
        preparer = Preparer(
            options, self._request.geometry, layout, holdings.recipe, encoders, self._request.options_of
        )
        return Pipeline(self._store, preparer, self._remote), jobs

    def _write(self, engine: Engine, destination: Destination, encoders: Sequence[Encoder]) -> Manifest:
        request, options = self._request, self._options
        found = destination.ledgers()
        holdings = self._holdings(destination, found, encoders)
        others_rejects = self._rejects_of_other_sources(destination)
        total = self._look_ahead(holdings)
        comparison = Comparison(request, holdings)
        retried: list[Job] = []
        pipeline, jobs = self._pipeline(holdings, encoders, holdings.without_placed(comparison.jobs(), retried))
        numbers = destination.claim(committed=found.keys())
        with closing(Progress(total, options.quiet)) as progress:
            pipeline = replace(pipeline, advance=progress.advance)
            committed = engine.run(pipeline, chain(jobs, comparison.survivors()), numbers)
            committed += engine.run(pipeline, retried, numbers) if retried else []

        made = [one.ledger for one in committed if one.ledger.entry]
        ledgers = sorted(comparison.standing() + made, key=lambda ledger: ledger.number)
        for source in request.sources:
            source.check_unchanged()
        check_tally(request.listing, comparison, committed, ledgers)
        rejects = self._accept_rejects(committed, sum(one.samples for one in ledgers) - comparison.left_alone)
        refusals.append_only_adds(request, comparison)
        if self._old and not options.prune:
            lost = comparison.lost([pair for ledger in made for pair in ledger.rows[["key", "digest"]].tolist()])
            losses.refuse_losses(request, holdings, lost, after_work=True)

        # A number that only rejects took never named a shard, so it stays free.
        used = [ledger.number for ledger in (*found.values(), *made) if ledger.entry]
        next_shard = max(destination.published_below, max(used) + 1)
        outlived = comparison.outlived_sources()
        manifest, files = edition_of(request, ledgers, rejects + others_rejects, encoders, next_shard, outlived)
        write_dataset_files(self._store, files)
        Destination(self._store).clear_away(unpublished=True)
        return manifest.with_changes(comparison.changes(ledgers)) if self._old else manifest

    def _rejects_of_other_sources(self, destination: Destination) -> list[Reject]:
        others = self._request.sources_not_given()
        if not self._options.append or not others:
            return []
        if (rejects := destination.rejects()) is None:
            raise refusals.lost_rejects(self._store)
        return [reject for reject in rejects if reject.source in others]

    def _accept_rejects(self, committed: Sequence[Committed], samples: int) -> list[Reject]:
        """This run's rejects, unless they are too many."""
        rejects = [reject for one in committed for reject in one.rejects]
        faults = [reject for reject in rejects if reject.reason != SKIPPED]
        if not samples or len(faults) > self._options.max_rejects * (samples + len(faults)):
            if not self._old:
                self._store.write(names.REJECTS, rejects_file(rejects))
            raise refusals.too_many_rejects(self._store, faults or rejects, samples, self._options, not self._old)
        return rejects
