"""The outline of a build: check everything, compare with what is there, fill shards, publish."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from shardwriter.building import losses, refusals, revision
from shardwriter.building.comparison import Comparison
from shardwriter.building.destination import Destination
from shardwriter.building.engine import Engine
from shardwriter.building.forecast import Forecast, forecast
from shardwriter.building.holdings import Holdings
from shardwriter.building.inherit import inherit
from shardwriter.building.ledger import Ledger
from shardwriter.building.open_shard import Committed
from shardwriter.building.pipeline import REMOTE_READS, Pipeline
from shardwriter.building.prepare import SKIPPED, Preparer
from shardwriter.building.probe import probe
from shardwriter.building.publish import edition_of
from shardwriter.building.recipe import recipe_of
from shardwriter.building.request import Request
from shardwriter.building.work import Job
from shardwriter.encoders import MODEL_OPTIONS, Encoder
from shardwriter.errors import BuildError, OptionError
from shardwriter.format import names
from shardwriter.format.edition import write_edition
from shardwriter.format.manifest import Manifest
from shardwriter.format.rejects import Reject, rejects_file
from shardwriter.format.sample import string_code
from shardwriter.parallel import map_on_threads, usable_cores
from shardwriter.progress import Progress, say
from shardwriter.storage import Location


def build(source: Any, dest: Location, **options: Any) -> Any:
    """Write `source` to `dest` as WebDataset shards. Returns the `Manifest`, or with `dry_run` a `Forecast`.

    `source` is a path or URL, an iterable of dicts, a Hugging Face dataset, a `Source`, or a list of
    those. The options are the command line's with underscores: `buckets=512`, `no_upscale=True`.
    """
    return Build(Request(source, dest, options)).run()


class Build:
    def __init__(self, request: Request) -> None:
        self._request, self._store, self._options, self._old = request, request.store, request.options, request.old
        self._remote = any(source.remote for source in request.sources)
        self._readers = REMOTE_READS if self._remote else request.options.workers or usable_cores()

    def run(self) -> Manifest | Forecast:
        request, options, old = self._request, self._options, self._old
        if request.revision != revision.PRESENT:
            advice = (
                "--update with all of its sources reads them again, and keeps the encoders' outputs that still hold"
            )
            say(f"An earlier release read the inputs of {self._store}: {advice}", options.quiet)
        if request.up_to_date() and not options.dry_run:
            return self._leave_as_is()
        with closing(self._engine()) as engine:
            if any(getattr(options, name) for name in MODEL_OPTIONS):
                say("Loading the models", options.quiet)
            loaded = engine.start(options, request.geometry, request.sources)
            encoders = inherit(request.sources, loaded, request.geometry, options)
            if old:
                refusals.same_encoders(self._store, old, encoders, request.settings, request.may_change)
            if options.dry_run:
                holdings = self._holdings(request.destination, encoders)
                comparison = Comparison(self._request, holdings)
                pipeline, jobs = self._pipeline(holdings, encoders, comparison.jobs())
                result = forecast(pipeline, jobs, comparison, holdings, request.source_kinds())
                foreseen = len(holdings) and request.listing.repeatable
                return replace(result, removed=len(self._foreseen_losses(holdings))) if foreseen else result
            if old and not options.update and not options.append:
                return self._confirm_unchanged(self._holdings(request.destination, encoders))
            with self._store.lock():
                destination = Destination(self._store)
                if destination.manifest != old:
                    raise BuildError(f"another build has just changed {self._store}; run this command again")
                self._store.clear_unfinished()
                return self._write(engine, destination, self._holdings(destination, encoders), encoders)

    def _engine(self) -> Engine:
        if not self._options.ray or self._options.dry_run:
            return Engine()
        from shardwriter.building.cluster import Cluster

        return Cluster()

    def _holdings(self, destination: Destination, encoders: Sequence[Encoder]) -> Holdings:
        ledgers, below = destination.ledgers(), destination.published_below
        recipe = recipe_of(self._options, encoders, self._request.metadata_types(), self._request.revision)
        if self._options.append and self._old:
            # The published shards fix the columns. An interrupted update of other sources is not this run's to finish.
            recipe["columns"] = next(
                (one.recipe["columns"] for n, one in ledgers.items() if n < below and one.recipe), ""
            )
            given = np.array([string_code(source.name) for source in self._request.sources], np.uint64)
            ledgers = {n: one for n, one in ledgers.items() if n < below or np.isin(one.rows["source"], given).all()}
        return Holdings(self._store, ledgers, below, recipe)

    def _leave_as_is(self) -> Manifest:
        assert self._old
        # A build was killed just after it published, or an update was given up.
        if self._request.destination.needs_clearing(unpublished=self._options.update):
            with self._store.lock():
                Destination(self._store).clear_away(unpublished=self._options.update)
        say(f"{self._store} is up to date", self._options.quiet)
        return self._old

    def _confirm_unchanged(self, holdings: Holdings) -> Manifest:
        request = self._request
        comparison = Comparison(self._request, holdings)
        for _ in comparison.jobs({reject.key for reject in request.destination.rejects()}):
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
        refusals.append_only_adds(self._store, comparison, self._options)
        if holdings.published.any() and not self._options.prune and (comparison.missing() or not self._options.ray):
            losses.refuse_losses(self._store, holdings, self._foreseen_losses(holdings))
        return total + comparison.survivor_count()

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
            layout, jobs = probe(jobs, options, encoders, self._request.metadata_types(), self._readers)
        if layout.image_member is None and not layout.encoded_members and not layout.own_members:
            raise OptionError("--image-format none leaves nothing to train on: add --vae or --clip")
        if (options.update and len(holdings)) or not holdings.current.all():
            jobs = map_on_threads(holdings.with_twin, jobs, self._readers)
        preparer = Preparer(options, self._request.geometry, layout, holdings.recipe, encoders)
        return Pipeline(self._store, preparer, self._remote), jobs

    def _write(
        self, engine: Engine, destination: Destination, holdings: Holdings, encoders: Sequence[Encoder]
    ) -> Manifest:
        request, options = self._request, self._options
        total = self._look_ahead(holdings)
        comparison = Comparison(request, holdings)
        retried: list[Job] = []
        pipeline, jobs = self._pipeline(holdings, encoders, holdings.without_placed(comparison.jobs(), retried))
        destination.claim()
        numbers = holdings.free_numbers()
        with closing(Progress(total, options.quiet)) as progress:
            pipeline = replace(pipeline, advance=progress.advance)
            committed = engine.run(pipeline, chain(jobs, comparison.survivors()), numbers)
            committed += engine.run(pipeline, retried, numbers) if retried else []

        made = [one.ledger for one in committed if one.ledger.entry]
        ledgers = sorted(comparison.standing() + made, key=lambda ledger: ledger.number)
        rejects = self._accept_rejects(committed, sum(one.samples for one in ledgers) - comparison.left_alone)
        refusals.append_only_adds(self._store, comparison, options)
        if self._old and not options.prune:
            lost = comparison.lost([pair for ledger in made for pair in ledger.rows[["key", "digest"]].tolist()])
            losses.refuse_losses(self._store, holdings, lost, after_work=True)
        return self._publish(destination, ledgers, rejects, encoders, [*holdings.ledgers.values(), *made])

    def _accept_rejects(self, committed: Sequence[Committed], samples: int) -> list[Reject]:
        """This run's rejects, unless they are too many, with those of the sources that an append leaves alone."""
        rejects = [reject for one in committed for reject in one.rejects]
        faults = [reject for reject in rejects if reject.reason != SKIPPED]
        if not samples or len(faults) > self._options.max_rejects * (samples + len(faults)):
            if not self._old:
                self._store.write(names.REJECTS, rejects_file(rejects))
            raise refusals.too_many_rejects(self._store, faults or rejects, samples, self._options, not self._old)
        given = {source.name for source in self._request.sources}
        earlier = self._request.destination.rejects() if self._options.append else []
        return rejects + [reject for reject in earlier if reject.source not in given]

    def _publish(
        self,
        destination: Destination,
        ledgers: list[Ledger],
        rejects: list[Reject],
        encoders: Sequence[Encoder],
        every: Sequence[Ledger],
    ) -> Manifest:
        # A number that only rejects took never named a shard, so it stays free.
        next_shard = max(destination.published_below, *(ledger.number + 1 for ledger in every if ledger.entry))
        manifest, files = edition_of(self._request, ledgers, rejects, encoders, next_shard)
        write_edition(self._store, files)
        self._store.clear_unfinished()
        Destination(self._store).clear_away(unpublished=True)
        return manifest
