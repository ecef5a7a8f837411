"""Says which samples an id stands for. An id is a sample's value of the field that `--on` names.

Ids are compared as text in one spelling, so that they match rightly or not at all:

- A whole number is its digits, whether it is stored as 7 or 7.0. The text "007" is not 7.
- The text "7.0" is 7 only where the dataset's ids are numbers.
- Text is in NFC and has no blanks around it. A source has forward slashes and no "./".

Only a hash of each sample's id is kept. It has 128 bits, so that two ids never share one.

Hashing every id means reading every shard. A few keys are spared that, since the key files say which shards have them.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
from xxhash import xxh3_128_digest

from shardwriter.errors import OptionError
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.key_hashes import KeyHashes
from shardwriter.format.metadata_keys import check_names
from shardwriter.format.names import indexed_key
from shardwriter.sources.trees.tree import clean_path

FEW_KEYS = 10_000  # less than one batch of a table, so that a long table is known at once
_NAMES_ONE_SAMPLE = ("key", "source")  # Any other field may be the same for several samples on purpose.
LARGEST_EXACT_FLOAT = 2**53
_WHOLE_WITH_POINT = re.compile(r"(-?\d{1,15})\.0+")


class On(NamedTuple):
    """What `--on` says: "url", or "url=link" if the table has its own name for that field."""

    field: str
    column: str

    @classmethod
    def parse(cls, text: str) -> "On":
        field, _, column = (part.strip() for part in text.partition("="))
        return cls(field, column or field)


class Matches(NamedTuple):
    """Pairs of an id and a sample. An id comes once for each of its samples, and not at all if it has none."""

    ids: np.ndarray  # positions among the ids that were asked for, ascending
    samples: np.ndarray  # numbers in the dataset, counted through its shards

    def unmatched(self, asked: int) -> np.ndarray:
        """The positions of the ids that have no sample, among so many."""
        return np.flatnonzero(np.bincount(self.ids, minlength=asked) == 0)


def spelled(value: Any, field: str) -> str:
    """An id in its one spelling. It is empty for a value that can be no id."""
    if isinstance(value, str):
        text = value.strip()
        return clean_path(text) if field == "source" else unicodedata.normalize("NFC", text)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        if value != value or abs(value) >= LARGEST_EXACT_FLOAT:  # It is missing, or may have been rounded.
            return ""
        return str(int(value)) if value.is_integer() else repr(value)
    if isinstance(value, bytes):  # Some writers of Parquet do not mark text as such.
        return spelled(value.decode(errors="surrogateescape"), field)
    return str(value) if isinstance(value, int | Decimal | UUID) else ""


def own_key(key: str, shard: str) -> str:
    """The key that a sample of other people's shards has in its tar. Ours for it starts with the shard's name."""
    return key.removeprefix(indexed_key(shard, ""))


def hashes_of(ids: Iterable[str]) -> np.ndarray:
    """Two numbers for each id."""
    digests = b"".join([xxh3_128_digest(one.encode(errors="surrogatepass")) for one in ids])
    return np.frombuffer(digests, "<u8").reshape(-1, 2)


@dataclass(frozen=True, eq=False)
class _HashedIds:
    """The ids of some shards' samples, sorted by their hashes. A sample that has no id is not among them."""

    first_halves: np.ndarray
    second_halves: np.ndarray
    samples: np.ndarray  # the number of each one's sample
    are_numbers: bool
    example: Any

    @classmethod
    def read(cls, dataset: StoredDataset, field: str, shards: Sequence[int]) -> "_HashedIds":
        starts = dataset.table.shard_starts()
        hashes, samples = [hashes_of([])], [np.empty(0, np.int64)]
        example, are_numbers = None, True
        for shard, values in zip(shards, dataset.map_reads(lambda shard: dataset.shard_values(shard)[field], shards)):
            ids = [spelled(value, field) for value in values]
            rows = [row for row, one in enumerate(ids) if one]
            if rows and example is None:
                example = values[rows[0]]
            are_numbers = are_numbers and not any(isinstance(value, str) for value in values)
            ids = [ids[row] for row in rows]
            if field == "key" and dataset.manifest.foreign:  # img2dataset's own tables have the keys of its tars.
                ids += [own_key(key, dataset.table.name(shard)) for key in ids]
                rows += rows
            hashes.append(hashes_of(ids))
            samples.append(starts[shard] + np.array(rows, np.int64))
        every_hash = np.concatenate(hashes)
        hashes.clear()
        order = np.argsort(every_hash[:, 0])
        return cls(every_hash[order, 0], every_hash[order, 1], np.concatenate(samples)[order], are_numbers, example)

    def match(self, ids: Sequence[str]) -> Matches:
        hashes = hashes_of(ids)
        first = self.first_halves.searchsorted(hashes[:, 0])
        counts = self.first_halves.searchsorted(hashes[:, 0], "right") - first
        asked = np.repeat(np.arange(len(ids)), counts)
        nth_of_its_id = np.arange(len(asked)) - (np.cumsum(counts) - counts)[asked]
        found = first[asked] + nth_of_its_id
        is_same = self.second_halves[found] == hashes[asked, 1]
        return Matches(asked[is_same], self.samples[found[is_same]])


class SampleIds:
    """Matches ids with a dataset's samples, one batch of ids after another."""

    def __init__(self, dataset: StoredDataset, field: str) -> None:
        check_names(dataset, [field])
        self.field = field
        self._dataset = dataset
        self._ids_asked = self._shards_read = 0
        # The key files hash a key as it is stored. Only our own keys have no other spelling.
        self._uses_key_files = field == "key" and not dataset.manifest.foreign
        seen = _HashedIds.read(dataset, field, [0]) if self._uses_key_files else self._every_id
        if seen.example is None:
            raise OptionError(f"no sample of {dataset.shards} has text or a number for {field}: choose another --on")
        self.example = seen.example  # for messages
        self.are_numbers = seen.are_numbers

    def spell(self, ids: Sequence[Any], table: str) -> list[str]:
        """A table's ids in their one spelling."""
        texts = [spelled(one, self.field) for one in ids]
        for one, text in zip(ids, texts):
            if not text and isinstance(one, float) and one == one:
                raise OptionError(
                    f"{table} has the id {one!r} as a floating-point number, which has lost its last digits: "
                    "write the ids as text or as whole numbers"
                )
        if self.are_numbers:
            texts = [whole[1] if (whole := _WHOLE_WITH_POINT.fullmatch(text)) else text for text in texts]
        return texts

    def match(self, ids: Sequence[str], table: str) -> Matches:
        """`ids` come from `spell`."""
        matches = self._hashed_for(ids).match(ids)
        if self.field in _NAMES_ONE_SAMPLE:
            self._refuse_ambiguous(matches, ids, table)
        return matches

    def _hashed_for(self, ids: Sequence[str]) -> _HashedIds:
        """Those of the shards that may have these ids, until it is clear that reading all shards once costs less."""
        self._ids_asked += len(ids)
        if self._uses_key_files and self._ids_asked <= FEW_KEYS:
            shards = self._key_hashes.shards_with(one.encode(errors="surrogatepass") for one in ids)
            self._shards_read += len(shards)
            if self._shards_read <= self._dataset.manifest.shards:
                return _HashedIds.read(self._dataset, self.field, sorted(shards))
        self._uses_key_files = False
        return self._every_id

    @cached_property
    def _key_hashes(self) -> KeyHashes:
        return KeyHashes(self._dataset)

    @cached_property
    def _every_id(self) -> _HashedIds:
        return _HashedIds.read(self._dataset, self.field, range(self._dataset.manifest.shards))

    def _refuse_ambiguous(self, matches: Matches, ids: Sequence[str], table: str) -> None:
        """Two sources may have the same paths, and two of other people's shards the same keys."""
        again = matches.ids[1:][np.diff(matches.ids) == 0]
        if len(again):
            raise OptionError(
                f"{ids[again[0]]!r} in {table} is the {self.field} of several samples: "
                "use --on key, with the keys that `shardwriter ls` shows"
            )
