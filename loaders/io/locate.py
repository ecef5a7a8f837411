"""Finds where the bytes of a chunk's samples lie: the file, offset and size of every member that is to be read.
The file is the sample's shard, or the part of a column.

Some transforms have a say in that. A sample that is to be flipped reads its flipped latent and not the plain one, so
the transforms make their `Choices` here, before anything is read.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwriter.format.dataset import StoredDataset
from shardwriter.format.index import member_columns
from shardwriter.loaders.decode.assemble import Assembler
from shardwriter.loaders.decode.transform import Choices
from shardwriter.loaders.io.fetch import Members, ShardFile
from shardwriter.loaders.io.index_cache import IndexCache
from shardwriter.loaders.io.removed import Substitutes
from shardwriter.loaders.io.shard_rows import IN_SHARD, place_column
from shardwriter.loaders.plan.arithmetic import running_totals
from shardwriter.loaders.plan.epoch_plan import Chunk
from shardwriter.loaders.plan.mix import Mix
from shardwriter.loaders.rng import Draws, derive_seed, splitmix64


@dataclass(frozen=True)
class LocatedChunk:
    chunk: Chunk
    step_starts: list[int]  # the number of each step's first sample, and then the number of samples
    read_bytes: np.ndarray  # for each step

    rows: np.ndarray  # These five have an entry per sample, and so has each list of `added`.
    dataset_numbers: np.ndarray
    seeds: np.ndarray
    choices: Choices
    padding: np.ndarray
    added: Mapping[str, list[Any]]

    files: list[ShardFile]
    file_numbers: Mapping[str, np.ndarray]  # for each field that may be read, the file of each sample's member
    fields: Sequence[str]  # those that are read
    members: Members  # sample after sample, with one for each of those fields

    def samples_of(self, step: int) -> slice:
        return slice(self.step_starts[step], self.step_starts[step + 1])

    def members_of(self, field: str) -> Members:
        """Every sample's member for this field, whatever the transforms chose."""
        return _members(self.rows, self.file_numbers, field)


class Locator:
    """`columns` names the columns that members are read from, in the order of their places."""

    def __init__(
        self,
        mix: Mix,
        index_cache: IndexCache,
        substitutes: Substitutes | None,
        columns: Sequence[str],
        assembler: Assembler,
        seed: int,
    ) -> None:
        self._mix = mix
        self._index_cache = index_cache
        self._substitutes = substitutes
        self._columns = columns
        self._assembler = assembler
        self._seed = seed

    def locate(
        self, chunk: Chunk, epoch: int, datasets: Sequence[StoredDataset], pool: Executor | None
    ) -> LocatedChunk:
        """Reads the indexes that the chunk needs and the cache lacks, at the same time if there is a pool."""
        # The seed goes by the planned sample and not the stored one, so that each repeat gets its own augmentation.
        shard_seeds = splitmix64(chunk.shards, derive_seed(self._seed, epoch, "draws"))
        seeds = splitmix64(chunk.positions, shard_seeds)

        stored_shards, positions = self._mix.resolve(chunk.shards, chunk.positions, epoch)
        padding = np.repeat(chunk.padding, chunk.sizes)
        if self._substitutes:
            stored_shards, positions, removed = self._substitutes.put_in(
                datasets, stored_shards, positions, seeds, pool
            )
            padding |= removed
        rows, added = self._index_cache.find(datasets, stored_shards, positions, pool)

        choices = Choices.plain(rows["caption_count"])
        for number, transform in enumerate(self._assembler.transforms):
            transform.choose(choices, Draws(seeds).fork(number))

        fields = self._assembler.reads
        files, file_numbers = self._files(datasets, stored_shards, rows)
        members = self._chosen_members(rows, file_numbers, choices)
        step_starts = running_totals(chunk.sizes)
        bytes_before_member = running_totals(members.sizes)
        return LocatedChunk(
            chunk=chunk,
            step_starts=step_starts.tolist(),
            read_bytes=np.diff(bytes_before_member[step_starts * len(fields)]),
            rows=rows,
            dataset_numbers=self._mix.datasets_of(stored_shards),
            seeds=seeds,
            choices=choices,
            padding=padding,
            added=added,
            files=files,
            file_numbers=file_numbers,
            fields=fields,
            members=members,
        )

    def _files(
        self, datasets: Sequence[StoredDataset], stored_shards: np.ndarray, rows: np.ndarray
    ) -> tuple[list[ShardFile], dict[str, np.ndarray]]:
        """The shards and parts that the members lie in, and for each field the number of each sample's among them."""
        fields = [*self._assembler.reads, *self._assembler.flipped_fields.values()]
        if not self._columns:
            shards, numbers = np.unique(stored_shards, return_inverse=True)
            return [self._file(datasets, shard, IN_SHARD) for shard in shards.tolist()], dict.fromkeys(fields, numbers)

        place_count = 1 + len(self._columns)
        codes = np.tile(stored_shards * place_count, (len(fields), 1))  # one number for a shard and a place
        for of_field, field in zip(codes, fields):
            if place_column(field) in (rows.dtype.names or ()):
                of_field += rows[place_column(field)]
        distinct, numbers = np.unique(codes.ravel(), return_inverse=True)
        files = [self._file(datasets, *divmod(code, place_count)) for code in distinct.tolist()]
        return files, dict(zip(fields, numbers.reshape(codes.shape)))

    def _file(self, datasets: Sequence[StoredDataset], stored_shard: int, place: int) -> ShardFile:
        dataset_number, shard = self._mix.locate(stored_shard)
        dataset = datasets[dataset_number]
        if place == IN_SHARD:
            return ShardFile(dataset.shards, dataset.table.name(shard), dataset.table.checksum(shard))
        part = dataset.part(self._columns[place - 1], shard)
        assert part
        return ShardFile(dataset.indexes, part.name, part.checksum)

    def _chosen_members(self, rows: np.ndarray, file_numbers: Mapping[str, np.ndarray], choices: Choices) -> Members:
        fields = self._assembler.reads
        shape = len(rows), len(fields)
        chosen = Members(*(np.empty(shape, dtype) for dtype in (np.int64, np.int64, np.int64, np.uint64)))
        for number, field in enumerate(fields):
            members = _members(rows, file_numbers, field)
            flipped_field = self._assembler.flipped_fields.get(field)
            if flipped_field:
                flipped = _members(rows, file_numbers, flipped_field)
                members = Members(*(np.where(choices.flipped, *pair) for pair in zip(flipped, members)))
            for of_all_fields, of_this_field in zip(chosen, members):
                of_all_fields[:, number] = of_this_field
        return Members(*(array.ravel() for array in chosen))


def _members(rows: np.ndarray, file_numbers: Mapping[str, np.ndarray], field: str) -> Members:
    columns = member_columns(field)
    return Members(file_numbers[field], rows[columns.offset], rows[columns.size], rows[columns.checksum])
