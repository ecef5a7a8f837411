"""Takes the values that tables gave along into rewritten shards. No model can make those again.

A sample of a new shard is looked for in the shards that are gone: by its key and its image, then by its image alone,
which finds a renamed file, and last by its key alone, which finds an image that was edited. An image is known by its
source file, which is the same at any size and in any format, and by what is stored of it, which ignores an edited EXIF.

A key may be no more than the number of a row. So a sample that has both another image and another of the ids that a
table was joined on is a new one, and gets none of that table's values.

A replaced caption follows its sample only as long as the shard has the captions that it replaced. Once those are
edited, that is the later change, and it wins.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from shardwriter.building.adding.encoders import maker_of
from shardwriter.building.adding.recaption import EditedShard, edited_anew
from shardwriter.building.adding.sink import first_matches
from shardwriter.building.adding.source import NO_IMAGE, image_checksums
from shardwriter.building.joining.ids import spelled
from shardwriter.building.stored.ledger import Ledger
from shardwriter.errors import DamagedError, NotFoundError
from shardwriter.format import names
from shardwriter.format.checksum import checksum
from shardwriter.format.columns import CAPTIONS, JOINED_ON, Column, Part, captions_checksum, with_column
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.followers import write_all
from shardwriter.format.parts import ValuesPart, read_values_part, write_values_part

_NOWHERE = -1
_PARTS_AT_HAND = 64  # A new shard's samples come from a few old ones, which the next new shard mostly shares.


class _Origins(NamedTuple):
    """For each row of a new shard, where its sample was in the old version."""

    shards: np.ndarray  # or _NOWHERE
    positions: np.ndarray
    has_other_image: np.ndarray


class _Samples(NamedTuple):
    """Those of some shards, end to end."""

    keys: np.ndarray  # as checksums
    files: np.ndarray  # the checksums of the source images
    images: np.ndarray  # those of the stored ones
    shards: np.ndarray
    positions: np.ndarray


def with_values_carried(old: StoredDataset, new: StoredDataset) -> StoredDataset:
    """`new`, with the columns of tables in line with its shards. Their files are written."""
    columns = [column for column in new.columns.values() if not maker_of(column)]
    untouched = [column for column in columns if column == old.columns.get(column.name)]
    origins = _origins(old, new, untouched)

    manifest = new.manifest
    for column in columns:
        parts = dict(new.parts(column.name))
        if column in untouched:
            read_old = lru_cache(_PARTS_AT_HAND)(partial(_old_part, old, column))
            carry = partial(_carried_part, old, new, column, read_old, origins)
            for shard, part in zip(origins, new.map_reads(carry, origins)):
                parts.pop(new.table.index_checksum(shard), None)
                if part:
                    parts[new.table.index_checksum(shard)] = part
        manifest, files = with_column(manifest, column, parts)
        if column.part_table not in files:
            write_all(new.indexes, files)
    return replace(new, manifest=manifest)


def _origins(old: StoredDataset, new: StoredDataset, columns: Sequence[Column]) -> dict[int, _Origins]:
    """By the number of each new shard. It is empty if no shard with values is gone, as after an append."""
    in_both = np.intersect1d(old.table.shards["index_checksum"], new.table.shards["index_checksum"])
    if old.manifest.settings.get("reading") != new.manifest.settings.get("reading"):
        in_both = in_both[:0]  # Indexed shards that are read in another way may have other captions.
    gone = np.flatnonzero(~np.isin(old.table.shards["index_checksum"], in_both)).tolist()
    fresh = np.flatnonzero(~np.isin(new.table.shards["index_checksum"], in_both)).tolist()
    if not fresh or not any(old.part(column.name, shard) for column in columns for shard in gone):
        return {}

    before, after = _samples_of(old, gone), _samples_of(new, fresh)
    found = _matches(before, after)
    _share_out_copies(old, before, new, after, found)
    shards = np.where(found == _NOWHERE, _NOWHERE, before.shards[found])
    starts = np.flatnonzero(np.diff(after.shards)) + 1
    has_same_picture = (before.images[found] == after.images) & (after.images != NO_IMAGE)
    has_other_image = (before.files[found] != after.files) & ~has_same_picture
    by_shard = map(_Origins, *(np.split(one, starts) for one in (shards, before.positions[found], has_other_image)))
    return dict(zip(np.unique(after.shards).tolist(), by_shard))


def _samples_of(dataset: StoredDataset, shards: list[int]) -> _Samples:
    def read(shard: int) -> _Samples:
        index = dataset.index(shard)
        keys = np.array([checksum(key) for key in index.rows["key"].tolist()], np.uint64)
        numbers = np.full(len(keys), shard, np.int32)
        images, files = image_checksums(index), _file_checksums(dataset, shard)
        return _Samples(keys, images if files is None else files, images, numbers, np.arange(len(keys), dtype=np.int32))

    return _Samples(*map(np.concatenate, zip(*dataset.map_reads(read, shards))))


def _file_checksums(dataset: StoredDataset, shard: int) -> np.ndarray | None:
    """From the shard's ledger. None for other people's shards, and if the ledger is lost."""
    number = names.shard_number(dataset.table.name(shard))
    if dataset.manifest.foreign or number is None:
        return None
    try:
        ledger = Ledger.read(dataset.indexes, number)
    except NotFoundError:
        return None
    return np.array([checksum(digest) for digest in ledger.rows["digest"].tolist()], np.uint64) if ledger else None


def _matches(before: _Samples, after: _Samples) -> np.ndarray:
    """For each sample of `after`, which of `before` it is, or _NOWHERE."""
    found = np.full(len(after.keys), _NOWHERE)
    is_taken = np.zeros(len(before.keys), bool)
    for earlier, later, can_match in (
        (before.keys ^ before.files, after.keys ^ after.files, after.files != NO_IMAGE),
        (before.keys ^ before.images, after.keys ^ after.images, after.images != NO_IMAGE),
        (before.files, after.files, after.files != NO_IMAGE),
        (before.images, after.images, after.images != NO_IMAGE),
        (before.keys, after.keys, True),
    ):
        free, unmatched = np.flatnonzero(~is_taken), np.flatnonzero((found == _NOWHERE) & can_match)
        is_found, at = first_matches(earlier[free], later[unmatched])
        found[unmatched[is_found]] = free[at]
        is_taken[free[at]] = True
    return found


def _share_out_copies(
    old: StoredDataset, before: _Samples, new: StoredDataset, after: _Samples, found: np.ndarray
) -> None:
    """Renamed copies of one file have all found the same sample. This gives each its own, by the order of paths."""
    origins, counts = np.unique(found[found != _NOWHERE], return_counts=True)
    shared = origins[counts > 1]
    is_offered = np.isin(before.files, before.files[shared])
    is_offered[origins[counts == 1]] = False

    waiting: dict[int, deque[int]] = {}  # by file
    for sample in _by_source(old, before, np.flatnonzero(is_offered)):
        waiting.setdefault(before.files[sample], deque()).append(sample)
    for sample in _by_source(new, after, np.flatnonzero(np.isin(found, shared))):
        if copies := waiting[before.files[found[sample]]]:
            found[sample] = copies.popleft()


def _by_source(dataset: StoredDataset, samples: _Samples, some: np.ndarray) -> list[int]:
    sources: dict[int, str] = {}
    for shard in np.unique(samples.shards[some]).tolist():
        in_shard = dataset.values(shard, ["source"])["source"]
        sources |= {one: in_shard[samples.positions[one]] for one in some[samples.shards[some] == shard].tolist()}
    return sorted(sources, key=sources.__getitem__)


def _old_part(old: StoredDataset, column: Column, shard: int) -> ValuesPart | None:
    part = old.part(column.name, shard)
    return read_values_part(old.indexes, column, part) if part else None


def _ids(dataset: StoredDataset, column: Column, shard: int) -> list[tuple[str, ...]]:
    """For each row, its values of the fields that the column's tables were joined on."""
    values = dataset.without_columns().values(shard, column.made_from[JOINED_ON])
    return list(zip(*([spelled(one, field) for one in ids] for field, ids in values.items())))


def _without_other_samples(
    old: StoredDataset, new: StoredDataset, column: Column, shard: int, origins: _Origins
) -> np.ndarray:
    """The origins' shards, with _NOWHERE for each row whose key has passed to another sample."""
    old_shards = origins.shards.copy()
    in_doubt = origins.has_other_image & (old_shards != _NOWHERE)
    if not in_doubt.any() or JOINED_ON not in column.made_from:
        return old_shards
    ids = _ids(new, column, shard)
    for old_shard in np.unique(old_shards[in_doubt]).tolist():
        try:
            old_ids = _ids(old, column, old_shard)
        except (DamagedError, NotFoundError):  # Without a catalog, the ids went with the tar that was replaced.
            old_ids = None
        for row in np.flatnonzero(in_doubt & (old_shards == old_shard)).tolist():
            if old_ids is None or ids[row] != old_ids[origins.positions[row]]:
                old_shards[row] = _NOWHERE
    return old_shards


def _carried_part(
    old: StoredDataset,
    new: StoredDataset,
    column: Column,
    read_old: Callable[[int], ValuesPart | None],
    origins: dict[int, _Origins],
    shard: int,
) -> Part | None:
    """None if none of the shard's samples has a value."""
    old_shards, positions = _without_other_samples(old, new, column, shard, origins[shard]), origins[shard].positions
    values: dict[str, list[Any]] = {field: [None] * len(positions) for field in column.fields}
    inputs = new_edited = None
    if column.name == CAPTIONS:
        if old.manifest.caption_edits or new.manifest.caption_edits:
            new_edited = EditedShard(new, shard)
        inputs = list(map(captions_checksum, new.without_columns().values(shard, ["captions"])["captions"]))

    for old_shard in np.unique(old_shards[old_shards != _NOWHERE]).tolist():
        part = read_old(old_shard)
        if part is None:
            continue
        rows = np.flatnonzero(old_shards == old_shard)
        old_edited = new_edited and EditedShard(old, old_shard)
        for row, position in zip(rows.tolist(), positions[rows].tolist()):
            if old_edited and new_edited and old_edited.origin(position) != new_edited.origin(row):
                replaced = part.values[CAPTIONS][position]
                values[CAPTIONS][row] = edited_anew(replaced, old_edited, position, new_edited, row)
                continue
            if inputs and part.inputs and inputs[row] != part.inputs[position]:
                continue
            for field, cells in values.items():
                cells[row] = part.values[field][position]

    if all(cell is None for cells in values.values() for cell in cells):
        return None
    return write_values_part(new.indexes, column, values, inputs)
