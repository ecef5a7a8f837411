"""Keeps a table's matched rows in a scratch file, and gives them back in the order of the shards.

A table comes in any order, and a part is written for one shard at a time. So the shards are divided into groups that
fit in memory, and each batch of rows is written as one chunk for each group that it touches.
"""

import pickle
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from shardwriter.errors import StorageError

GROUP_SAMPLES = 1 << 16
_MEMORY_BYTES = 16 << 20  # Fewer rows than these never reach the disk.


class ShardRows(NamedTuple):
    shard: int
    rows: list[int]  # in the shard
    cells: dict[str, list[Any]]  # for each field, one for each of the rows


class Spill:
    def __init__(self, shard_starts: np.ndarray) -> None:
        self._shard_starts = shard_starts
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115
        self._chunks: defaultdict[int, array[int]] = defaultdict(lambda: array("q"))  # their offsets, by group

    def add(self, samples: np.ndarray, cells: Mapping[str, list[Any]]) -> None:
        """`samples` are numbers in the dataset, and each list of `cells` has one cell for each."""
        groups = self._shard_starts[self._shards_of(samples)] // GROUP_SAMPLES
        for group, positions in _positions_by_value(groups):
            chunk = samples[positions].tolist(), {name: [some[at] for at in positions] for name, some in cells.items()}
            self._chunks[group].append(self._file.tell())
            try:
                pickle.dump(chunk, self._file)
            except OSError as error:
                raise StorageError(
                    f"cannot keep the table's rows in {tempfile.gettempdir()}: {error.strerror}; "
                    "set TMPDIR to a folder with more room"
                ) from error

    def by_shard(self) -> Iterator[ShardRows]:
        """To be taken after the last `add`."""
        for group in sorted(self._chunks):
            samples, cells = self._read_group(group)
            for shard, positions in _positions_by_value(self._shards_of(samples)):
                rows = samples[positions] - self._shard_starts[shard]
                own_cells = {name: [some[at] for at in positions] for name, some in cells.items()}
                yield ShardRows(shard, rows.tolist(), own_cells)

    def close(self) -> None:
        self._file.close()

    def _read_group(self, group: int) -> tuple[np.ndarray, dict[str, list[Any]]]:
        samples: list[int] = []
        cells: dict[str, list[Any]] = {}
        for offset in self._chunks[group]:
            self._file.seek(offset)
            more_samples, more_cells = pickle.load(self._file)
            # The rows of a JSON table, and the files of a folder, need not all have the same columns.
            for name in more_cells.keys() - cells.keys():
                cells[name] = [None] * len(samples)
            for name, some in cells.items():
                some += more_cells.get(name, [None] * len(more_samples))
            samples += more_samples
        return np.array(samples), cells

    def _shards_of(self, samples: np.ndarray) -> np.ndarray:
        return self._shard_starts.searchsorted(samples, "right") - 1


def _positions_by_value(numbers: np.ndarray) -> Iterator[tuple[int, list[int]]]:
    order = np.argsort(numbers, kind="stable")
    values, starts = np.unique(numbers[order], return_index=True)
    for value, positions in zip(values.tolist(), np.split(order, starts[1:])):
        yield value, positions.tolist()
