"""Columns: fields that were added to a dataset after its shards were written.

A column holds the arrays of one encoder, or values such as a score for each sample. It is stored as one *part* for
each shard, which `parts.py` reads and writes. The manifest describes the column and names its *part table*, which
lists those parts.

A column overrides the shard, row by row. Where a part or a row is absent, the shard's own member or metadata of that
name holds, and if there is none the value is missing. So replaced captions are a column too, with rows for only the
samples concerned.

The part table knows a shard by the checksum of its index. A shard that is written again has another, so a part can
never be laid over rows that it was not made for.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from shardwriter.format.checksum import checksum, read_checked
from shardwriter.format.manifest import Manifest
from shardwriter.format.packing import pack, unpack
from shardwriter.format.sample import prefix_of
from shardwriter.storage import Store

COLUMNS_FOLDER = "columns/"
CAPTIONS = "captions"  # the name of the column of replaced captions, and of its one field
IN_SHARDS = "in_shards"  # in `made_from`: the identity of the encoder whose fields the shards hold under the same names
JOINED_ON = "on"  # in `made_from`: the fields by which the rows of its tables found their samples
SMALLER_RESOLUTIONS = "smaller_resolutions"  # in `made_from`: those whose arrays it holds under a prefix

_PART_TABLE_PREFIX = COLUMNS_FOLDER + "parts-"
_PART_TABLE_SUFFIX = ".index"


@dataclass(frozen=True)
class Column:
    """Describes one column, as the manifest stores it.

    Attributes:
        name: The name of its encoder, or of its one field.
        kind: Whether its parts are tars of arrays, or Parquet files of values.
        fields: Each field's type: "array", or "number", "integer", "boolean", "string", "strings" or "json".
        made_from: All that its content depends on besides the samples. An encoder's identity is under "encoder".
        part_table: The name of the file that lists its parts. `with_column` sets it.
    """

    name: str
    kind: Literal["arrays", "values"]
    fields: dict[str, str]
    made_from: dict[str, Any]
    part_table: str = ""

    @property
    def members(self) -> list[str]:
        """The suffixes of a sample's files in a part. A column of values has none."""
        if self.kind != "arrays":
            return []
        return [*map(array_member, self.fields), *self.repeated_members]

    @property
    def repeated_members(self) -> list[str]:
        """Those of its `members` that hold the smaller resolutions."""
        prefixes = map(prefix_of, self.made_from.get(SMALLER_RESOLUTIONS, ()))
        return [prefix + array_member(field) for prefix in prefixes for field in self.fields]


class Part(NamedTuple):
    """One shard's rows of one column."""

    name: str
    size: int
    checksum: int
    index_checksum: int  # that of the part's own index. A part of values has none, and 0 here.


def array_member(name: str) -> str:
    """The member that stores the array field of this name."""
    return f"{name}.npy"


def captions_checksum(captions: Sequence[str]) -> int:
    """What a row records of the captions that it was made from, or that it replaces."""
    return checksum(json.dumps(list(captions)).encode())


def columns_of(manifest: Manifest) -> dict[str, Column]:
    """A dataset's columns by name, in the order in which they were added."""
    return {
        name: Column(name, stored["kind"], stored["fields"], stored["made_from"], stored["part_table"])
        for name, stored in manifest.columns.items()
    }


def with_column(manifest: Manifest, column: Column, parts: Mapping[int, Part]) -> tuple[Manifest, dict[str, bytes]]:
    """The manifest with this column added or replaced, and the files to commit with it, by name.

    `parts` goes by the checksum of each shard's index.
    """
    packed = _pack_part_table(parts)
    part_table = f"{_PART_TABLE_PREFIX}{checksum(packed):016x}{_PART_TABLE_SUFFIX}"
    stored = asdict(replace(column, part_table=part_table))
    del stored["name"]
    # Through JSON, so that this manifest equals the one that is read back.
    columns = {**manifest.columns, column.name: json.loads(json.dumps(stored))}

    encoders = dict(manifest.encoders)
    if "encoder" in column.made_from:
        encoders[column.name] = columns[column.name]["made_from"]["encoder"]
    fields = list(dict.fromkeys([*manifest.fields, *column.fields]))
    added = replace(manifest, columns=columns, fields=fields, encoders=encoders)

    earlier_fields = manifest.columns[column.name]["fields"] if column.name in manifest.columns else ()
    return _without_unheld(added, list(earlier_fields)), {part_table: packed}


def without_column(manifest: Manifest, name: str) -> Manifest:
    """The manifest without this column. Those of its fields that the shards hold too remain."""
    columns = {other: stored for other, stored in manifest.columns.items() if other != name}
    encoders = dict(manifest.encoders)
    if hidden := manifest.columns[name]["made_from"].get(IN_SHARDS):
        encoders[name] = hidden
    elif "encoder" in manifest.columns[name]["made_from"]:
        encoders.pop(name, None)
    return _without_unheld(
        replace(manifest, columns=columns, encoders=encoders), list(manifest.columns[name]["fields"])
    )


def _without_unheld(manifest: Manifest, candidates: Sequence[str]) -> Manifest:
    """Forgets those of these fields that neither the shards nor a column holds, and the encoders left without any."""
    columns = columns_of(manifest).values()
    held = {CAPTIONS, *manifest.metadata, *(field for column in columns for field in column.fields)}
    gone = {field for field in candidates if field not in held and array_member(field) not in manifest.members}
    fields = [field for field in manifest.fields if field not in gone]
    encoders = {
        name: identity
        for name, identity in manifest.encoders.items()
        if name in manifest.columns or gone.isdisjoint(identity["fields"])
    }
    return replace(manifest, fields=fields, encoders=encoders)


def _pack_part_table(parts: Mapping[int, Part]) -> bytes:
    name_bytes = max((len(part.name) for part in parts.values()), default=1)
    numbers = [(name, "<u8") for name in Part._fields[1:]]
    row_type = [("shard", "<u8"), ("name", f"S{name_bytes}"), *numbers]
    rows = [(shard, part.name.encode(), *part[1:]) for shard, part in sorted(parts.items())]
    return pack({"parts": np.array(rows, row_type)})


def read_part_table(store: Store, column: Column) -> dict[int, Part]:
    """A column's parts, by the checksum of each shard's index."""
    name = column.part_table
    expected = int(name.removeprefix(_PART_TABLE_PREFIX).removesuffix(_PART_TABLE_SUFFIX), 16)
    rows = unpack(read_checked(lambda: store.read(name), expected, store.describe(name)))["parts"]
    return {shard: Part(part_name.decode(), *numbers) for shard, part_name, *numbers in rows.tolist()}
