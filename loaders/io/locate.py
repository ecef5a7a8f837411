"""Finds where the bytes of a chunk's samples lie: the file, offset and size of every member that is to be read.

Some transforms have a say in that. A sample that is to be flipped reads its flipped latent and not the plain one, so
the transforms make their `Choices` here, before anything is read.
"""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np

from shardwriter.format.dataset import StoredDataset
from shardwriter.format.index import member_columns
from shardwriter.loaders.decode.assemble import Assembler
from shardwriter.loaders.decode.transform import Choices
from shardwriter.loaders.io.fetch import Members, ShardFile
from shardwriter.loaders.io.index_cache import IndexCache
from shardwriter.loaders.plan.arithmetic import running_totals
from shardwriter.loaders.plan.epoch_plan import Chunk
from shardwriter.loaders.plan.mix import Mix
from shardwriter.loaders.rng import Draws, derive_seed, splitmix64


@dataclass(frozen=True)
class LocatedChunk:
    chunk: Chunk
    step_starts: list[int]  # the number of each step's first sample, and then the number of samples
    read_bytes: np.ndarray  # for each step

    rows: np.ndarray  # These five have an entry per sample.
    dataset_numbers: np.ndarray
    file_numbers: np.ndarray
    seeds: np.ndarray
    choices: Choices

    files: list[ShardFile]
    fields: Sequence[str]  # those that are read
    members: Members  # sample after sample, with one for each of those fields

    def samples_of(self, step: int) -> slice:
        return slice(self.step_starts[step], self.step_starts[step + 1])

    def members_of(self, field: str) -> Members:
        """Every sample's member for this field, whatever the transforms chose."""
        return _members(self.rows, self.file_numbers, field)


class Locator:
    def __init__(self, mix: Mix, index_cache: IndexCache, assembler: Assembler, seed: int) -> None:
        self._mix = mix
        self._index_cache = index_cache
        self._assembler = assembler
        self._seed = seed

    def locate(
        self, chunk: Chunk, epoch: int, datasets: Sequence[StoredDataset], pool: Executor | None
    ) -> LocatedChunk:
        """Reads the indexes that the chunk needs and the cache lacks, at the same time if there is a pool."""
        stored_shards, positions = self._mix.resolve(chunk.shards, chunk.positions, epoch)
        rows = self._index_cache.rows(datasets, stored_shards, positions, pool)
        distinct_shards, file_numbers = np.unique(stored_shards, return_inverse=True)

        # The seed goes by the planned sample and not the stored one, so that each repeat gets its own augmentation.
        shard_seeds = splitmix64(chunk.shards, derive_seed(self._seed, epoch, "draws"))
        seeds = splitmix64(chunk.positions, shard_seeds)
        choices = Choices.plain(rows["caption_count"])
        for number, transform in enumerate(self._assembler.transforms):
            transform.choose(choices, Draws(seeds).fork(number))

        fields = self._assembler.reads
        members = self._chosen_members(rows, file_numbers, choices)
        step_starts = running_totals(chunk.sizes)
        bytes_before_member = running_totals(members.sizes)
        return LocatedChunk(
            chunk=chunk,
            step_starts=step_starts.tolist(),
            read_bytes=np.diff(bytes_before_member[step_starts * len(fields)]),
            rows=rows,
            dataset_numbers=self._mix.datasets_of(stored_shards),
            file_numbers=file_numbers,
            seeds=seeds,
            choices=choices,
            files=[self._file(datasets, shard) for shard in distinct_shards.tolist()],
            fields=fields,
            members=members,
        )

    def keys(self, shard: int, epoch: int, datasets: Sequence[StoredDataset]) -> np.ndarray:
        """The key at each position of a planned shard."""
        count = int(self._mix.counts[shard].sum())
        stored_shards, positions = self._mix.resolve(np.full(count, shard), np.arange(count), epoch)
        rows = self._index_cache.rows(datasets, stored_shards, positions, None)
        return rows["key"].copy()  # A view would keep all the other columns in memory.

    def _chosen_members(self, rows: np.ndarray, file_numbers: np.ndarray, choices: Choices) -> Members:
        fields = self._assembler.reads
        shape = len(rows), len(fields)
        offsets, sizes, checksums = np.empty(shape, np.int64), np.empty(shape, np.int64), np.empty(shape, np.uint64)
        for number, field in enumerate(fields):
            members = _members(rows, file_numbers, field)
            flipped_field = self._assembler.flipped_fields.get(field)
            if flipped_field:
                flipped = _members(rows, file_numbers, flipped_field)
                members = Members(*(np.where(choices.flipped, *pair) for pair in zip(flipped, members)))
            offsets[:, number] = members.offsets
            sizes[:, number] = members.sizes
            checksums[:, number] = members.checksums
        return Members(np.repeat(file_numbers, len(fields)), offsets.ravel(), sizes.ravel(), checksums.ravel())

    def _file(self, datasets: Sequence[StoredDataset], stored_shard: int) -> ShardFile:
        dataset_number, shard = self._mix.locate(stored_shard)
        dataset = datasets[dataset_number]
        return ShardFile(dataset.shards, dataset.table.name(shard), dataset.table.checksum(shard))


def _members(rows: np.ndarray, file_numbers: np.ndarray, field: str) -> Members:
    columns = member_columns(field)
    return Members(file_numbers, rows[columns.offset], rows[columns.size], rows[columns.checksum])
