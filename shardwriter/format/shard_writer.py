"""Writes one shard with its index and its catalog. Every shard of every build comes from here."""

import json
import os
from array import array
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

from shardwriter.errors import StorageError
from shardwriter.format import tar
from shardwriter.format.catalog import catalog_bytes, described_blocks, stamp_of
from shardwriter.format.checksum import RunningChecksum, checksum
from shardwriter.format.described import Described, describe_ours
from shardwriter.format.index import Index, member_columns, row_type
from shardwriter.format.names import KEY_LENGTH, catalog_name, index_name
from shardwriter.format.packing import RowBuffer
from shardwriter.format.sample import Sample
from shardwriter.format.table import ShardEntry, count_sizes
from shardwriter.parallel import threads
from shardwriter.storage import Store

_PARSED_TOGETHER = 128


def shuffle_rank(key: str, seed: int) -> int:
    """Samples are written in this order, which shuffles a source that is sorted by class."""
    return checksum(key.encode(), seed)


class ShardWriter:
    """Takes samples in any order and stores them by bucket, then by `shuffle_rank`.

    Samples go straight to a scratch file, so memory does not grow with the size of a shard. That
    file is the shard if they came in order, and is copied once if they did not.
    """

    def __init__(self, store: Store, name: str, members: Sequence[str], bucketed: bool, seed: int) -> None:
        self._store = store
        self._name = name
        self._members = members
        self._bucketed = bucketed
        self._seed = seed
        self._file: IO[bytes] | None = None
        self._checksum = RunningChecksum()
        self._rows: RowBuffer | None = None
        self._ranks = array("Q")
        self._starts = array("q", [0])  # of each sample in the scratch file, and of the next one

    def add(self, sample: Sample) -> None:
        row: list[Any] = [sample.key.encode(), *sample.facts, *sample.columns.values(), *sample.more_facts.values()]
        parts: list[bytes] = []
        offset = self._starts[-1]
        for member in self._members:
            data = sample.members[member]
            padding = tar.padding(len(data))
            parts += tar.header(f"{sample.key}.{member}", len(data)), data, padding
            row += offset + tar.BLOCK, len(data), checksum(data)
            offset += tar.BLOCK + len(data) + len(padding)
        self._write(b"".join(parts))
        if self._rows is None:
            self._rows = RowBuffer(row_type(self._members, KEY_LENGTH, sample.columns, sample.more_facts))
        self._rows.append(row)
        self._ranks.append(shuffle_rank(sample.key, self._seed))
        self._starts.append(offset)

    def commit(self) -> tuple[ShardEntry, np.ndarray, np.ndarray]:
        """Publish the shard and then its index and catalog. Also gives the index's rows, and where each was added."""
        assert self._rows
        rows = self._rows.array()
        ranks = np.array(self._ranks, np.uint64)
        order = np.lexsort((ranks, rows["height"], rows["width"]) if self._bucketed else (ranks,))
        came_in_order = (np.diff(order) > 0).all()
        if not came_in_order:
            rows = self._reorder(rows, order)
        self._write(tar.END)
        assert self._file
        index = Index(self._name, self._members, rows)
        packed = index.to_bytes()
        catalog = catalog_bytes(index, stamp_of(checksum(packed)), described_blocks(self._described(index)))
        self._store.publish(self._file, self._name, exclusive=True)
        self._write_beside(packed, catalog)
        size = self._starts[-1] + len(tar.END)
        counts = count_sizes(rows, self._bucketed)
        return ShardEntry(self._name, size, self._checksum.intdigest(), checksum(packed), counts), rows, order

    def close(self) -> None:
        if self._file:
            self._store.discard(self._file)

    def _write(self, data: bytes) -> None:
        self._file = self._file or self._store.stage(self._name)
        self._checksum.update(data)
        try:
            self._file.write(data)
        except OSError as error:
            raise self._failed(error) from error

    def _described(self, index: Index) -> Iterator[Described]:
        """Reads the json members back from the scratch file. Parsing many in one call takes half the time."""
        assert self._file
        places = list(zip(index.sizes("json").tolist(), index.offsets("json").tolist()))
        try:
            self._file.flush()
            descriptor = self._file.fileno()
            for start in range(0, len(places), _PARSED_TOGETHER):
                members = [os.pread(descriptor, *place) for place in places[start : start + _PARSED_TOGETHER]]
                yield from map(describe_ours, json.loads(b"[%b]" % b",".join(members)))
        except OSError as error:
            raise self._failed(error) from error

    def _write_beside(self, index: bytes, catalog: bytes) -> None:
        """The catalog vouches for itself, so it needs no safe write, and a remote one goes along with the index."""
        name = index_name(self._name)
        if not self._store.remote:
            self._store.write(name, index, exclusive=True)
            self._store.write_in_place(catalog_name(name), catalog)
            return
        with threads(1) as pool:
            written = pool.submit(self._store.write, catalog_name(name), catalog)
            self._store.write(name, index, exclusive=True)
            written.result()

    def _failed(self, error: OSError) -> StorageError:
        return StorageError(f"cannot write {self._store.describe(self._name)}: {error.strerror}")

    def _reorder(self, rows: np.ndarray, order: np.ndarray) -> np.ndarray:
        """Copy the samples to a new scratch file in this order, and give their rows with the new offsets."""
        unordered = self._file
        assert unordered
        self._file = None
        self._checksum.reset()
        starts, sizes = np.array(self._starts)[order], np.diff(self._starts)[order]
        try:
            unordered.flush()
            for start, size in zip(starts.tolist(), sizes.tolist()):
                self._write(os.pread(unordered.fileno(), size, start))
        except OSError as error:
            raise self._failed(error) from error
        finally:
            self._store.discard(unordered)
        rows = rows.take(order)
        new_starts = np.cumsum(sizes) - sizes
        for member in self._members:
            rows[member_columns(member).offset] += new_starts - starts
        return rows
