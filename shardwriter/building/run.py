"""The outline of a build: check everything, compare with what is there, fill shards, publish."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from itertools import chain
from typing import Any

import numpy as np

from shardwriter.building import models, refusals
from shardwriter.building.comparison import Comparison
from shardwriter.building.destination import Destination
from shardwriter.building.holdings import Holdings
from shardwriter.building.ledger import Ledger
from shardwriter.building.listing import Listing
from shardwriter.building.pipeline import Pipeline
from shardwriter.building.prepare import Preparer
from shardwriter.building.progress import Progress, say
from shardwriter.building.publish import Edition, publish, rejects_file
from shardwriter.building.recipe import geometry_of, probe, recipe_of
from shardwriter.building.work import Job, Reject
from shardwriter.encoders import Encoder, load_encoders
from shardwriter.errors import BuildError, OptionError
from shardwriter.format import names
from shardwriter.format.manifest import Manifest
from shardwriter.format.sample import string_code
from shardwriter.options import BuildOptions
from shardwriter.parallel import map_on_threads, usable_cores
from shardwriter.sources import Content, open_sources
from shardwriter.storage import Location, open_store


def build(source: Any, dest: Location, **options: Any) -> Manifest:
    """Write `source` to `dest` as WebDataset shards, and return the dataset's manifest.

    `source` is a folder or URL, an iterable of dicts, a `Source`, or a list of those. The options
    are the command line's with underscores: `buckets=512`, `no_upscale=True`. See `BuildOptions`.
    """
    return Build(source, dest, options).run()


class Build:
    def __init__(self, source: Any, dest: Location, given: Mapping[str, Any]) -> None:
        access = BuildOptions.parse({"storage_options": given.get("storage_options")})
        self._store = open_store(dest, access.storage_options)
        inherits = given.get("update") or given.get("append")
        if not inherits:
            BuildOptions.parse(given)  # a wrong option should not wait for a slow store
        self._destination = Destination(self._store)
        self._old, self._old_inputs = self._destination.manifest, self._destination.inputs()
        stored = None
        if self._old and inherits:
            stored = models.inherited_settings(
                self._old.settings, self._old_inputs.get("models", {}), given, self._store
            )
        options = self._options = BuildOptions.parse(given, stored)
        self._geometry = geometry_of(options)
        self._settings = models.public_settings(options)
        self._may_change = self._old is None or (options.update and not options.append)
        if self._old and not self._may_change:
            refusals.same_settings(self._store, self._old.settings, self._settings)
        sources = open_sources(source, options, self._store)
        self._listing = Listing(sources, options, self._old.class_names if self._old else ())
        self._workers = options.workers or usable_cores()

    def run(self) -> Manifest:
        options, old = self._options, self._old
        if self._up_to_date() and not (options.update and old and old.rejects):  # --update retries rejects
            with self._store.lock():
                return self._leave_as_is()
        if options.clip or options.vae:
            say("Loading the models", options.quiet)
        encoders = load_encoders(options, self._geometry)
        if old and not self._may_change:
            refusals.same_encoders(self._store, old.encoders, encoders)
        with self._store.lock():
            self._destination = Destination(self._store)
            if self._destination.manifest != old:
                raise BuildError(f"another build has just changed {self._store}; run this command again")
            self._destination.clear_away()
            below = self._destination.published_below
            holdings = Holdings(self._store, self._destination.ledgers(), below, recipe_of(options, encoders))
            if old and not options.update and not options.append:
                return self._confirm_unchanged(holdings)
            return self._write(holdings, encoders)

    def _inputs(self) -> dict[str, Any]:
        """In brief, what the dataset is built from. Complete once every source has been listed."""
        earlier = self._old_inputs.get("sources", {}) if self._options.append else {}
        listed = {
            source.name: {"fingerprint": self._listing.fingerprints.get(source.name), "notes": +source.notes}
            for source in self._listing.sources
        }
        return {"sources": earlier | listed, "models": models.model_notes(self._options, self._store)}

    def _same_sources(self) -> bool:
        now, then = (
            {name: source["fingerprint"] for name, source in inputs.get("sources", {}).items()}
            for inputs in (self._inputs(), self._old_inputs)
        )
        return now == then and not self._destination.lost_shards()

    def _up_to_date(self) -> bool:
        if not self._old or self._old.settings != self._settings or not self._same_sources():
            return False
        return bool(self._inputs()["models"] == self._old_inputs["models"])

    def _leave_as_is(self) -> Manifest:
        assert self._old
        if Destination(self._store).manifest == self._old:  # finish clearing up after a kill
            self._destination.clear_away(self._old, self._destination.live_numbers())
        say(f"{self._store} is up to date", self._options.quiet)
        return self._old

    def _confirm_unchanged(self, holdings: Holdings) -> Manifest:
        comparison = Comparison(self._listing, holdings, self._options)
        for _ in comparison.jobs({reject.key for reject in self._destination.rejects()}):
            pass
        if not self._same_sources():
            raise refusals.changed_source(self._store, comparison, self._destination.lost_shards())
        return self._leave_as_is()

    def _look_ahead(self, holdings: Holdings) -> int | None:
        """Refuse what can be refused before any work, and count the jobs."""
        if not len(holdings) or not self._listing.repeatable:
            return None if len(holdings) else self._listing.total
        comparison = Comparison(self._listing, holdings, self._options)
        jobs = list(comparison.jobs())
        refusals.append_only_adds(self._store, comparison, self._options)
        if comparison.missing() and not self._options.prune:
            # A renamed file is not a loss, and only its content can tell.
            new = (job for job in jobs if holdings.find(job.key) is None)
            digests = np.array(list(map_on_threads(_digest, new, self._workers)), "S32")
            refusals.nothing_lost(self._store, comparison.lost([np.array([j.key for j in jobs], "S")], [digests]))
        return len(jobs) + sum(1 for _ in comparison.survivors())

    def _write(self, holdings: Holdings, encoders: Sequence[Encoder]) -> Manifest:
        options = self._options
        total = self._look_ahead(holdings)
        comparison = Comparison(self._listing, holdings, options)
        jobs: Iterator[Job] = comparison.jobs()
        layout = holdings.layout
        if layout is None:
            layout, jobs = probe(jobs, options, encoders, self._workers)
        if layout.image_member is None and not layout.encoded_members and not layout.own_members:
            raise OptionError("--image-format none leaves nothing to train on: add --vae or --clip")
        self._destination.claim()
        with closing(Progress(total, options.quiet)) as progress:
            preparer = Preparer(self._geometry, options.quality, layout, encoders, holdings)
            pipeline = Pipeline(self._store, preparer, options, progress)
            remote = any(source.remote for source in self._listing.sources)
            pipeline.run(chain(jobs, comparison.survivors()), remote)

        made = [ledger for ledger in pipeline.ledgers if ledger.entry]
        ledgers = sorted(comparison.standing() + made, key=lambda ledger: ledger.number)
        rejects = self._accept_rejects(pipeline.rejects, ledgers)
        refusals.append_only_adds(self._store, comparison, options)
        if not options.prune:
            columns = ([ledger.rows[column] for ledger in made] for column in ("key", "digest"))
            refusals.nothing_lost(self._store, comparison.lost(*columns))
        return self._publish(ledgers, rejects, encoders, [*holdings.ledgers.values(), *pipeline.ledgers])

    def _accept_rejects(self, rejects: list[Reject], ledgers: Sequence[Ledger]) -> list[Reject]:
        """This run's rejects, unless they are too many, with those of the sources that an append leaves alone."""
        given = [source.name for source in self._listing.sources]
        sources = np.array([string_code(name) for name in given], np.uint64)
        samples = sum(int(np.isin(ledger.rows["source"], sources).sum()) for ledger in ledgers)
        if not samples or len(rejects) > self._options.max_rejects * (samples + len(rejects)):
            if not self._old:
                self._store.write(names.REJECTS, rejects_file(rejects))
            raise refusals.too_many_rejects(self._store, rejects, samples, self._options, listed=not self._old)
        earlier = self._destination.rejects() if self._options.append else []
        return rejects + [reject for reject in earlier if reject.source not in given]

    def _publish(
        self,
        ledgers: list[Ledger],
        rejects: list[Reject],
        encoders: Sequence[Encoder],
        every: Sequence[Ledger],
    ) -> Manifest:
        inputs = self._inputs()
        kinds = self._old.sources if self._old and self._options.append else {}
        # A number that only rejects took never named a shard, so it stays free.
        used = [ledger.number + 1 for ledger in every if ledger.entry]
        edition = Edition(
            ledgers=ledgers,
            rejects=rejects,
            encoders=encoders,
            settings=self._settings,
            sources=kinds | {source.name: source.kind for source in self._listing.sources},
            source_notes=sum((Counter(source["notes"]) for source in inputs["sources"].values()), Counter()),
            class_names=self._listing.class_names,
            bucketed=self._geometry.bucketed,
            next_shard=max(self._destination.published_below, *used),
        )
        manifest = publish(self._store, edition, inputs)
        for ledger in every:
            if ledger.entry is None:
                self._store.delete(names.ledger_name(ledger.number))
        self._destination.clear_away(manifest, {ledger.number for ledger in ledgers})
        return manifest


def _digest(job: Job) -> str:
    loaded, job.loaded = job.preload().loaded, None
    return loaded.image_digest() if isinstance(loaded, Content) else ""
