"""The plan of a build: which inputs are made into samples, and what becomes of the samples that are there.

`plan_build` makes it once, from the listing and the stored samples, and reads no image to do so. The dry run, the
refusals and the build itself all work from that one value. It holds only numbers and names, so it can be pickled, and
any process that sees the same sources and the same destination derives an equal plan. A job is a number in the
listing, so a slice of `to_make` is a part of the work.

Streams set a limit to this. A stream can be read only once and must not be held in memory, so nothing is known of its
inputs until the work is under way. For a stream the plan therefore holds only the rule, and a `PlannedWork` applies
that to each input as it comes. Either way, `PlannedWork.finish` returns the `Findings` about all the inputs. Without
streams they are in the plan from the start, which lets a build refuse before any work what it could otherwise refuse
only after it.
"""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from shardwriter.building.frozen import FrozenArrays
from shardwriter.building.inputs.job import Job
from shardwriter.building.inputs.listing import Listing
from shardwriter.building.inputs.selection import ListingReport
from shardwriter.building.inputs.streams import StreamReader, Streams
from shardwriter.building.planning.diff import Action, Diff, Differ, Rule
from shardwriter.building.stored.ledger import Layout
from shardwriter.building.stored.recipe import Recipe
from shardwriter.building.stored.samples import StoredSample, StoredSamples


@dataclass(frozen=True)
class Findings:
    """What the sources have listed, and how that compares with the stored samples."""

    report: ListingReport
    diff: Diff


@dataclass(frozen=True, eq=False)
class BuildPlan(FrozenArrays):
    rule: Rule
    recipe: Recipe
    layout: Layout | None  # None if no stored sample has this recipe. The first inputs then settle it.

    # Listed inputs, by their numbers in the listing, in the order in which they fill shards:
    to_make: np.ndarray
    to_retry: np.ndarray
    with_new_key: frozenset[int]  # those of them whose own key another source's sample has

    streams: tuple[str, ...]  # the names of the sources that are still unread
    before_streams: Findings  # of the listed sources alone
    expected_work: int | None  # how many inputs and copies go through the pipeline, if that can be told

    @property
    def findings(self) -> Findings | None:
        """Those about all the inputs, or None while there are streams to read."""
        return None if self.streams else self.before_streams


def plan_build(listing: Listing, stored: StoredSamples, rule: Rule) -> BuildPlan:
    differ = Differ(stored, listing.sources, rule)
    numbers = {Action.MAKE: array("I"), Action.RETRY: array("I")}
    with_new_key = set()
    if stored.ledgers:
        to_judge = differ.keep_unchanged(listing).data
        for number, job in zip(to_judge, listing.jobs(to_judge)):
            action, judged = differ.judge(job)
            if action is not Action.KEEP:
                numbers[action].append(number)
                if judged.key != job.key:
                    with_new_key.add(number)
        to_make = np.array(numbers[Action.MAKE], np.uint32)
    else:
        differ.count_as_new(len(listing))
        to_make = np.arange(len(listing), dtype=np.uint32)
    diff = differ.diff()

    expected_work = None
    if not listing.streams:
        expected_work = diff.jobs + len(diff.rows_to_copy)
    elif not len(stored):
        expected_work = listing.expected_jobs()
    return BuildPlan(
        rule=rule,
        recipe=stored.recipe,
        layout=stored.layout(),
        to_make=to_make,
        to_retry=np.array(numbers[Action.RETRY], np.uint32),
        with_new_key=frozenset(with_new_key),
        streams=tuple(source.name for source, _ in listing.streams),
        before_streams=Findings(listing.report(), diff),
        expected_work=expected_work,
    )


def listed_jobs(plan: BuildPlan, listing: Listing, numbers: np.ndarray) -> Iterator[Job]:
    """The jobs for some of `plan.to_make` or `plan.to_retry`, each made only when it is asked for."""
    for number, job in zip(numbers.data, listing.jobs(numbers.data)):
        yield job.with_new_key() if number in plan.with_new_key else job


class PlannedWork:
    """The one pass through a plan: its jobs, then its copies, then its retries."""

    def __init__(self, plan: BuildPlan, listing: Listing, stored: StoredSamples, streams: Streams) -> None:
        self._plan = plan
        self._listing = listing
        self._stored = stored
        self._findings = plan.findings
        self._stream_retries: list[Job] = []
        self._stream_jobs = self._judge_streams(streams)

    def jobs(self) -> Iterator[Job]:
        return chain(listed_jobs(self._plan, self._listing, self._plan.to_make), self._stream_jobs)

    def stream_jobs(self) -> Iterator[Job]:
        """Those of the jobs that come from streams, and have not been taken yet."""
        return self._stream_jobs

    def copies(self) -> Iterator[StoredSample]:
        """To be taken after the last job, since a stream's last input may still break up a shard."""
        for row in self.finish().diff.rows_to_copy:
            yield self._stored.sample(row)

    def has_retries(self) -> bool:
        """To be asked after the last job."""
        return bool(len(self._plan.to_retry) or self._stream_retries)

    def retries(self) -> Iterator[Job]:
        """To be taken after the last job."""
        yield from listed_jobs(self._plan, self._listing, self._plan.to_retry)
        yield from self._stream_retries

    def finish(self) -> Findings:
        """Reads whatever is left of the streams, without making anything of it."""
        for _ in self._stream_jobs:
            pass
        assert self._findings
        return self._findings

    def _judge_streams(self, streams: Streams) -> Iterator[Job]:
        if not self._plan.streams:
            return
        reader = StreamReader(self._listing, streams)
        differ = Differ(self._stored, self._listing.sources, self._plan.rule, after=self._plan.before_streams.diff)
        for job in reader.jobs(differ):
            action, job = differ.judge(job)
            if action is Action.MAKE:
                yield job
            elif action is Action.RETRY:
                self._stream_retries.append(job)
        self._findings = Findings(reader.report(), differ.diff())
