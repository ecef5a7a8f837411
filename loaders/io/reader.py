"""From a chunk of the plan to checked bytes, a step at a time.

A `Reader` lives as long as its loader, and holds what is worth keeping from one pass to the next. A `ReadSession`
lives for one pass, or for one look-up in a `Dataset`, and owns the threads that make requests. It opens chunks, and an
`OpenChunk` gives each step's bytes to whichever thread asks.
"""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from shardwriter.errors import DamagedError, NotFoundError, ShardwriterError
from shardwriter.format.checksum import checksum
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.index import read_member
from shardwriter.loaders.decode.assemble import Raw
from shardwriter.loaders.decode.damage import DamagedSample
from shardwriter.loaders.io.descriptors import most_requests
from shardwriter.loaders.io.disk_cache import DiskCache
from shardwriter.loaders.io.downloader import Downloader
from shardwriter.loaders.io.fetch import Fetch, LocalFetch, Members, RemoteFetch
from shardwriter.loaders.io.keys import KeyFinder
from shardwriter.loaders.io.locate import LocatedChunk, Locator
from shardwriter.loaders.io.outages import waiting_out
from shardwriter.loaders.plan.blocks import WINDOW_BYTES
from shardwriter.loaders.plan.epoch_plan import Chunk
from shardwriter.loaders.plan.mix import Mix
from shardwriter.parallel import threads

DOWNLOAD_BYTES = WINDOW_BYTES  # of one chunk, as a rule
OVERSIZE = 1.5  # A remote chunk of more than this many times that is downloaded in parts.


@dataclass(frozen=True)
class Reader:
    datasets: Sequence[StoredDataset]
    mix: Mix
    locator: Locator
    key_finder: KeyFinder
    downloader: Downloader
    disk_cache: DiskCache | None
    sample_bytes: np.ndarray  # for each dataset, the mean size of a sample in the files that are read
    flipped_fields: Mapping[str, str]  # what a flipped sample reads in place of a field
    retry_seconds: float

    @property
    def remote(self) -> bool:
        return any(dataset.shards.remote or dataset.indexes.remote for dataset in self.datasets)

    @contextmanager
    def session(self, epoch: int) -> Generator["ReadSession"]:
        """Leaving it cancels the downloads that are still going on."""
        with threads(most_requests()) as requests, waiting_out(self.datasets, self.retry_seconds) as datasets:
            yield ReadSession(self, epoch, datasets, requests if self.remote else None)


@dataclass(frozen=True)
class ReadSession:
    reader: Reader
    epoch: int
    datasets: Sequence[StoredDataset]  # the reader's, with stores that wait out an outage
    requests: Executor | None  # None if all the data is local

    def open(self, chunk: Chunk) -> "OpenChunk":
        """Reads the indexes that the chunk needs, and opens its files or starts its downloads."""
        return self._start(self._locate(chunk))

    def open_each(self, chunks: Iterable[Chunk]) -> Iterator["OpenChunk"]:
        """Opens one after another, and a remote chunk that is far larger than a window in parts.

        Downloads stay in memory until their chunk is done. An epoch's last chunk can be that large, since it has every
        bucket's short batch, and so can any chunk where samples differ much in size.
        """
        for chunk in chunks:
            located = self._locate(chunk)
            if self.requests is None or located.read_bytes.sum() <= OVERSIZE * DOWNLOAD_BYTES:
                yield self._start(located)
                continue
            bytes_before_step = np.cumsum(located.read_bytes) - located.read_bytes
            _, first_steps = np.unique(bytes_before_step // DOWNLOAD_BYTES, return_index=True)
            for first, stop in pairwise([*first_steps.tolist(), len(chunk.sizes)]):
                yield self.open(chunk.between(first, stop))

    def find(self, key: str) -> tuple[int, int] | None:
        """The planned shard and the position of the first sample with this key."""
        return self.reader.key_finder.find(key, self.epoch, self.datasets)

    def _locate(self, chunk: Chunk) -> LocatedChunk:
        return self.reader.locator.locate(chunk, self.epoch, self.datasets, self.requests)

    def _start(self, located: LocatedChunk) -> "OpenChunk":
        reader = self.reader
        if not located.fields:  # The index has all that was asked for, so no shard is opened.
            return OpenChunk(self, located, LocalFetch([], located.members))
        stored_bytes = float(reader.sample_bytes[located.dataset_numbers].sum())
        if self.requests is None:
            local = LocalFetch(located.files, located.members)
            local.read_ahead(stored_bytes, reader.downloader.least_gap_limit)
            return OpenChunk(self, located, local)

        members = located.members
        if reader.disk_cache:
            # The cache gets both latents of a sample, so that the next epoch finds whichever it draws.
            both_ways = [located.members_of(field) for pair in reader.flipped_fields.items() for field in pair]
            members = Members.joined([members, *both_ways])
        remote = RemoteFetch(located.files, members, stored_bytes, reader.downloader, self.requests, reader.disk_cache)
        return OpenChunk(self, located, remote)


@dataclass(frozen=True)
class OpenChunk:
    """Any thread may read any of its steps. Its files and downloads are let go with the last reference to it."""

    session: ReadSession
    located: LocatedChunk
    fetch: Fetch

    def read(self, step: int) -> Raw:
        """All that the step's batch is made from. A member whose checksum stays wrong raises a DamagedSample."""
        located = self.located
        start, stop = located.step_starts[step], located.step_starts[step + 1]
        field_count = len(located.fields)
        try:
            data = self._checked(slice(start * field_count, stop * field_count))
        except NotFoundError as error:
            raise self._explained(error, located.dataset_numbers[start:stop]) from None
        return Raw(
            rows=located.rows[start:stop],
            members={field: data[number::field_count] for number, field in enumerate(located.fields)},
            datasets=located.dataset_numbers[start:stop],
            choices=located.choices.between(start, stop),
            seeds=located.seeds[start:stop],
            padding=located.padding[start:stop].copy(),
            added={name: values[start:stop] for name, values in located.added.items()},
        )

    def _checked(self, members: slice) -> list[bytes]:
        data = self.fetch.read(members)
        expected = self.located.members.checksums[members].tolist()
        if list(map(checksum, data)) != expected:  # One comparison of lists keeps the usual case fast.
            for at in range(len(data)):
                if checksum(data[at]) != expected[at]:
                    data[at] = self._read_again(members.start + at, sample_in_step=at // len(self.located.fields))
        return data

    def _read_again(self, member: int, sample_in_step: int) -> bytes:
        located = self.located
        file_number, offset, size, expected = (int(column[member]) for column in located.members)
        file = located.files[file_number]
        sample, field_number = divmod(member, len(located.fields))
        key = located.rows["key"][sample].decode()
        try:
            return read_member(file.store, file.name, key, located.fields[field_number], offset, size, expected)
        except DamagedError as error:
            raise DamagedSample(str(error), sample_in_step, key) from error

    def _explained(self, error: NotFoundError, dataset_numbers: np.ndarray) -> ShardwriterError:
        """A better error, if one of these datasets knows why the file is gone."""
        for number in np.unique(dataset_numbers).tolist():
            explained: ShardwriterError = self.session.datasets[number].explain(error)
            if explained is not error:
                return explained
        return error
