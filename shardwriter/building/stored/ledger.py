"""A shard's ledger says what the shard was made from, and how. Writing it is what commits the shard.

Readers never need a ledger. It keeps modification times out of the shards and indexes, so that
those are the same wherever the source was copied to.

The names and the order of the fields of `Layout` and `Ledger` are part of the stored format.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from shardwriter.building.stored.recipe import Recipe
from shardwriter.format.checksum import sealed, unsealed
from shardwriter.format.names import KEY_LENGTH, ledger_name
from shardwriter.format.packing import pack, unpack
from shardwriter.format.table import ShardEntry
from shardwriter.storage import Store

# A sample's key, followed by its `Origin`.
ROW = np.dtype([("key", f"S{KEY_LENGTH}"), ("source", "<u8"), ("stamp", "<u8"), ("digest", "S16")])


class Origin(NamedTuple):
    """What a ledger keeps of a sample's input."""

    source: int  # the `string_code` of the source's name
    stamp: int  # changes when the input does, or the way in which it is read
    digest: bytes  # of the source image, whatever its name


@dataclass(frozen=True)
class Layout:
    """What every sample of a dataset consists of. It is settled before the first one is written."""

    image_member: str | None
    own_members: list[str]  # those that come with the inputs, such as masks
    encoded_members: list[str]
    metadata: dict[str, str]  # the keys that the index has columns for, with their JSON types
    even_keys: dict[str, str]  # the keys of the json member's `metadata`
    inputs_per_shard: int | None = None  # None until it is measured on the first samples, unless an option gives it
    repeated_members: list[str] = field(default_factory=list)  # those of the smaller resolutions, such as "512.jpg"

    @property
    def members(self) -> list[str]:
        # What is read together lies together: a latent, the features and the caption make one range.
        image = [self.image_member] if self.image_member else []
        return ["json", "cls", *self.own_members, *image, "txt", *self.encoded_members, *self.repeated_members]

    def to_stored(self) -> dict[str, Any]:
        """Without resolutions it has no key for them, so the ledgers of such a dataset keep their bytes."""
        return {name: value for name, value in vars(self).items() if value or name != "repeated_members"}


@dataclass(frozen=True)
class Ledger:
    number: int
    recipe: Recipe
    layout: Layout
    entry: ShardEntry | None  # the shard's line in the shard table, or None if every input was rejected
    rows: np.ndarray  # of ROW, in the order of the shard's samples
    notes: Mapping[str, np.ndarray]  # for each note of the summary, a count per row
    aspect_error: float  # the sum over the rows
    rejected: Sequence[str]  # the keys of the inputs that took a place in this shard and were rejected

    @property
    def samples(self) -> int:
        if not self.entry:
            return 0
        return sum(count for *_, count in self.entry.counts)

    def without_rows(self) -> "Ledger":
        """Enough to publish the shard, with nothing per sample."""
        notes = {note: counts.sum(keepdims=True) for note, counts in self.notes.items()}
        return replace(self, rows=np.empty(0, ROW), notes=notes)

    def origin(self, row: int) -> Origin:
        _, source, stamp, digest = self.rows[row].item()
        return Origin(source, stamp, digest)

    def write(self, store: Store) -> None:
        data = pack({**vars(self), "layout": self.layout.to_stored()})
        store.write(ledger_name(self.number), sealed(data), exclusive=True)

    @classmethod
    def read(cls, store: Store, number: int) -> "Ledger | None":
        """None if it is damaged."""
        data = unsealed(store.read(ledger_name(number)))
        if data is None:
            return None
        stored = unpack(data)
        stored["layout"] = Layout(**stored["layout"])
        if stored["entry"]:
            stored["entry"] = ShardEntry(*stored["entry"])
        return cls(**stored)
