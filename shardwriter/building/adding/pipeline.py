"""The build's pipeline, with the dataset's own shards as its source and parts as its sink.

The stages overlap as they do in a build, also from one shard to the next: the next ranges are read and decoded while
the models run, and a shard's parts are committed while those of the next fill. A batch for an encoder never spans two
shards, so a resumed run makes the same batches.
"""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import chain, islice, tee
from operator import call
from typing import NamedTuple, Self

import numpy as np

from shardwriter.building.adding.encoders import AddedEncoder
from shardwriter.building.adding.sink import OpenParts, Parts
from shardwriter.building.adding.source import RowDraft, RowJob, RowPreparer, ShardInputs
from shardwriter.building.inputs.inherited_fields import sizes_for
from shardwriter.building.pipeline.encode import encoded
from shardwriter.building.pipeline.sizes import MEASURED_SAMPLES, EncodedSizes
from shardwriter.building.pipeline.stages import no_progress
from shardwriter.building.pipeline.tasks import Tasks, prepared
from shardwriter.encoders import Encoder
from shardwriter.encoders.protocol import Fields
from shardwriter.errors import BuildError, Rejected
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.rejects import Reject
from shardwriter.imaging.geometry import Geometry
from shardwriter.parallel import map_on_threads
from shardwriter.storage import Store

_REMOTE_READERS, _LOCAL_READERS = 16, 1  # Each has up to two ranges of a few megabytes in memory.
_REMOTE_OPENERS, _LOCAL_OPENERS = 4, 2  # threads that look for a shard's finished parts, and borrow rows for it


class ShardTask(NamedTuple):
    shard: int
    lenders: Mapping[str, Sequence[Parts]]  # by the name of each encoder that needs parts for this shard


class Written(NamedTuple):
    shard: int
    parts: Mapping[str, Parts]  # by the encoder's name
    rejects: list[Reject]
    notes: Counter[str]


@dataclass(frozen=True)
class _OpenShard:
    shard: int
    parts: dict[str, OpenParts]  # by the encoder's name
    reads: list[Callable[[], list[RowJob]]]
    jobs: int  # how many those give
    notes: Counter[str]

    def add(self, draft: RowDraft) -> None:
        self.notes.update(draft.notes)
        for name, output in draft.outputs.items():
            self.parts[name].add(draft.position, output)

    def commit(self) -> Written:
        with closing(self):
            parts = {name: open_parts.commit() for name, open_parts in self.parts.items()}
        rejects = [reject for open_parts in self.parts.values() for reject in open_parts.rejects]
        return Written(self.shard, parts, rejects, self.notes)

    def close(self) -> None:
        for open_parts in self.parts.values():
            open_parts.close()


@dataclass(frozen=True)
class _Stages:
    dataset: StoredDataset
    added: Mapping[str, AddedEncoder]  # by name
    models: Sequence[Encoder]  # of those that have something to encode, slowest first
    workers: int | None

    @property
    def store(self) -> Store:
        return self.dataset.indexes

    def with_models(self, models: Mapping[str, Encoder], workers: int | None) -> Self:
        return replace(self, models=[models.get(one.name, one) for one in self.models], workers=workers)

    def _preparer(self) -> RowPreparer:
        fitted = {name: sizes_for(self.dataset, one.geometry) for name, one in self.added.items() if one.geometry}
        return RowPreparer(
            encoders={one.name: one for one in self.models},
            geometries={name: fitted.get(name) or Geometry() for name in self.added},
            smaller_resolutions={name: one.smaller_resolutions for name, one in self.added.items()},
            users_encoders={name for name, one in self.added.items() if not one.options},
        )

    def _encoded(self, drafts: Iterable[RowDraft], advance: Callable[[], None]) -> Iterator[RowDraft]:
        for draft in encoded(iter(drafts), self.models, advance):
            assert isinstance(draft, RowDraft)
            yield draft


class PartPipeline(_Stages):
    def samples_in(self, task: ShardTask) -> int:
        return int(self.dataset.table.counts[task.shard].sum())

    def run(self, tasks: list[ShardTask], advance: Callable[[], None] = no_progress) -> list[Written]:
        remote = self.dataset.shards.remote
        written: list[Written] = []
        unfinished: dict[int, _OpenShard] = {}

        def open_shard(task: ShardTask) -> _OpenShard | Written:
            shard = unfinished[task.shard] = self._open(task)
            return shard if shard.jobs else unfinished.pop(task.shard).commit()

        def close_unfinished() -> None:
            for shard in unfinished.values():
                shard.close()

        with ExitStack() as stack:
            stack.callback(close_unfinished)
            opened = map_on_threads(open_shard, tasks, _REMOTE_OPENERS if remote else _LOCAL_OPENERS)
            # The readers are some way ahead of the encoders, and may be in the next shard already.
            to_read, to_fill = tee(stack.enter_context(closing(opened)))
            reads = (read for shard in to_read if isinstance(shard, _OpenShard) for read in shard.reads)
            ranges = map_on_threads(call, reads, _REMOTE_READERS if remote else _LOCAL_READERS)
            jobs = chain.from_iterable(stack.enter_context(closing(ranges)))
            preparing = Tasks(self._preparer(), lambda job: len(job.image) + len(job.references), lambda draft: 0)
            drafts = stack.enter_context(prepared(preparing, jobs, self.workers))
            committer = stack.enter_context(ThreadPoolExecutor(1, "shardwriter"))

            commits: list[Future[Written]] = []
            for task, shard in zip(tasks, to_fill):
                encoded_rows = 0
                if isinstance(shard, Written):
                    written.append(shard)
                else:
                    encoded_rows = shard.jobs
                    for draft in self._encoded(islice(drafts, shard.jobs), advance):
                        shard.add(draft)
                    if commits:
                        commits[-1].result()
                    commits.append(committer.submit(unfinished.pop(task.shard).commit))
                for _ in range(self.samples_in(task) - encoded_rows):
                    advance()
            return written + [commit.result() for commit in commits]

    def _open(self, task: ShardTask) -> _OpenShard:
        dataset, inputs = self.dataset, ShardInputs(self.dataset, task.shard)
        known_as = dataset.table.index_checksum(task.shard)
        parts = {}
        with ExitStack() as on_error:
            for name, lenders in task.lenders.items():
                encoder = self.added[name]
                parts[name] = OpenParts(dataset.indexes, encoder, inputs.index, known_as, inputs.of(encoder))
                on_error.callback(parts[name].close)
                parts[name].borrow(lenders)
            on_error.pop_all()
        wanted = [(open_parts.encoder, open_parts.rows_to_encode) for open_parts in parts.values()]
        jobs = len(np.unique(np.concatenate([rows for _, rows in wanted])))
        return _OpenShard(task.shard, parts, inputs.reads(wanted), jobs, Counter())


class Trial(_Stages):
    """Encodes the first samples of the dataset, and writes nothing. A task is how many outputs are wanted.

    That shows which fields of a user's encoder are arrays.
    """

    def samples_in(self, task: int) -> int:
        return 0

    def run(self, tasks: list[int], advance: Callable[[], None] = no_progress) -> list[dict[str, list[Fields]]]:
        inputs = ShardInputs(self.dataset, 0)
        return [
            {name: self._first_outputs(inputs, one, wanted) for name, one in self.added.items()} for wanted in tasks
        ]

    def estimate(self, encoder: AddedEncoder) -> int:
        """How large its columns would be, going by samples that are drawn from all shards."""
        dataset, reads_all, rng = self.dataset, replace(encoder, in_shards=None), random.Random(0)
        samples = dataset.manifest.samples
        numbers = np.sort(rng.sample(range(samples), min(samples, MEASURED_SAMPLES)))
        starts = dataset.table.shard_starts()
        shards = starts.searchsorted(numbers, side="right") - 1

        def jobs_in(shard: int) -> list[RowJob]:
            reads = ShardInputs(dataset, shard).reads([(reads_all, numbers[shards == shard] - starts[shard])])
            return [job for read in reads for job in read()]

        jobs = list(chain.from_iterable(dataset.map_reads(jobs_in, np.unique(shards).tolist())))
        rng.shuffle(jobs)
        sizes = EncodedSizes(self.models)
        preparing = Tasks(self._preparer(), lambda job: len(job.image), lambda draft: 0)
        with prepared(preparing, jobs, self.workers) as drafts:
            for draft in drafts:
                sizes.add(draft)
        drawn_bytes = sum(size for name, size in sizes.totals().items() if name in encoder.types)
        return round(drawn_bytes * samples / len(numbers))

    def _first_outputs(self, inputs: ShardInputs, encoder: AddedEncoder, wanted: int) -> list[Fields]:
        preparer, reads_all = self._preparer(), replace(encoder, in_shards=None)
        outputs: list[Fields] = []
        rejected = None
        for position in range(len(inputs.index.rows)):
            jobs = [job for read in inputs.reads([(reads_all, np.array([position]))]) for job in read()]
            (draft,) = self._encoded(preparer(jobs), no_progress)
            output = draft.outputs[encoder.name]
            if isinstance(output, Rejected):
                rejected = output
                continue
            outputs.append(output)
            if len(outputs) == wanted:
                break
        if not outputs:
            raise BuildError(f"{encoder.name} can encode no sample of {inputs.index.shard} ({rejected})")
        return outputs
