"""The outline of a join: one pass over the table, and then one over the shards that it touches."""

import logging
from collections.abc import Generator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from shardwriter.building.joining.fields import Converter, TableFields
from shardwriter.building.joining.ids import On, SampleIds
from shardwriter.building.joining.read import TableReader
from shardwriter.building.joining.spill import ShardRows, Spill
from shardwriter.errors import OptionError
from shardwriter.format.caption_edits import edits_of_rows
from shardwriter.format.columns import CAPTIONS, JOINED_ON, Column, Part, captions_checksum, with_column
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.followers import write_all
from shardwriter.format.parts import write_values_part
from shardwriter.messages import counted
from shardwriter.options import TableOptions
from shardwriter.parallel import map_on_threads
from shardwriter.storage import Store, open_store

_log = logging.getLogger(__name__)

_WRITERS = 8  # A part is small, so writing it is mostly a wait for the disk or the network.


@contextmanager
def matched_table(dataset: StoredDataset, options: TableOptions) -> Generator["MatchedTable"]:
    """Reads the whole table. Whatever is wrong with it is refused here, before any file is written."""
    assert options.table and options.on
    store, on = open_store(options.table, options.source_access), On.parse(options.on)
    fields = TableFields(dataset, options, on.field, str(store))
    reader = TableReader(store, on.column, options.caption_encoding, fields.may_need)
    with closing(Spill(dataset.table.shard_starts())) as spill:
        _read_table(dataset, on.field, reader, fields, spill)
        converters = fields.converters()
        for field, cell in fields.odd_cells().items():
            if field in converters and converters[field].type == "string":
                _log.warning(f"{field} is stored as text, because {store} has {cell!r:.60} among its values")
        yield MatchedTable(dataset, store.name, on.field, converters, spill, options.replace_captions)


@dataclass(frozen=True)
class MatchedTable:
    dataset: StoredDataset
    name: str  # without its folder, since the manifest keeps it
    on: str  # the field that its ids are
    converters: Mapping[str, Converter]  # by field
    rows: Spill
    replaces_captions: bool

    @property
    def has_captions(self) -> bool:
        return CAPTIONS in self.converters

    def join(self) -> StoredDataset:
        """The dataset with the table's columns, whose files are written. The caller holds the lock, and commits."""
        dataset, manifest = self.dataset, self.dataset.manifest
        for field, written in self._write_parts(dataset.indexes).items():
            earlier = dataset.parts(field) if field in dataset.columns else {}
            manifest, files = with_column(manifest, self._column(field), {**earlier, **written})
            write_all(dataset.indexes, files)
        return replace(dataset, manifest=manifest)

    def measure(self) -> dict[str, int]:
        """For a dry run: how many bytes `join` would write for each field that it would change."""
        with TemporaryDirectory() as scratch:
            written = self._write_parts(open_store(scratch))
        return {field: sum(part.size for part in parts.values()) for field, parts in written.items()}

    def _column(self, field: str) -> Column:
        earlier = self.dataset.columns[field].made_from.get(JOINED_ON, ()) if field in self.dataset.columns else ()
        made_from = {"table": self.name, JOINED_ON: sorted({*earlier, self.on})}
        return Column(field, "values", {field: self.converters[field].type}, made_from)

    def _write_parts(self, store: Store) -> dict[str, dict[int, Part]]:
        """For each field that changes, its new parts by the checksum of each shard's index."""
        written: dict[str, dict[int, Part]] = {field: {} for field in self.converters}
        write = partial(self._write_shard, store)
        for shard, parts in map_on_threads(write, self.rows.by_shard(), _WRITERS):
            for field, part in parts.items():
                written[field][self.dataset.table.index_checksum(shard)] = part
        return {field: parts for field, parts in written.items() if parts}

    def _write_shard(self, store: Store, matched: ShardRows) -> tuple[int, dict[str, Part]]:
        """The shard's number, and a new part for each field in which the table changes something there."""
        dataset, shard = self.dataset, matched.shard
        absent = [None] * int(dataset.table.counts[shard].sum())
        parts = {}
        for field in self.converters.keys() & matched.cells.keys():
            before = dataset.added_values(shard, [field]).get(field, absent)
            converted = zip(matched.rows, map(self.converters[field].convert, matched.cells[field]))
            given = {row: value for row, value in converted if value is not None}
            inputs = None
            if field == CAPTIONS:
                own = dataset.without_columns().values(shard, ["captions"])["captions"]
                given = _edited_like_own(dataset, shard, given, own)
                given = _changed_captions(given, before, own, self.replaces_captions)
                inputs = list(map(captions_checksum, own))
            after = [given.get(row, value) for row, value in enumerate(before)]
            if after != before:
                parts[field] = write_values_part(store, self._column(field), {field: after}, inputs)
        return shard, parts


def _read_table(dataset: StoredDataset, id_field: str, reader: TableReader, fields: TableFields, spill: Spill) -> None:
    """Puts each matched row into `spill`, once for each of its samples."""
    table = str(reader.store)
    batches = reader.batches()
    sample_ids = SampleIds(dataset, id_field)
    has_row = np.zeros(dataset.manifest.samples, bool)
    rows = unmatched = 0
    first_unmatched = None
    for batch in batches:
        chosen = fields.choose(batch.names)
        ids = sample_ids.spell(batch.ids, table)
        matches = sample_ids.match(ids, table)
        positions = matches.ids.tolist()
        matched_ids = [ids[at] for at in positions]
        _refuse_repeats(has_row, matches.samples, matched_ids, table)
        has_row[matches.samples] = True

        rows += len(ids)
        without_sample = matches.unmatched(len(ids))
        if len(without_sample) and not unmatched:
            first_unmatched = batch.ids[without_sample[0]]
        unmatched += len(without_sample)
        if positions:
            cells = batch.cells(positions, list(chosen))
            checked = {
                field: fields.checked(field, cells[name], batch.kind, matched_ids) for name, field in chosen.items()
            }
            spill.add(matches.samples, checked)

    if unmatched == rows:
        raise OptionError(
            f"no row of {table} matches a sample: its first has {first_unmatched!r:.200} where the dataset's "
            f"{id_field} looks like {sample_ids.example!r:.200}; write the ids alike, or choose another --on"
        )
    _log.info(f"{table} has a row for {int(has_row.sum()):,} of {counted(len(has_row), 'sample')}")
    if unmatched:
        _log.warning(
            f"{counted(unmatched, 'row')} of {table} matched no sample, such as that of {first_unmatched!r:.200}"
        )


def _refuse_repeats(has_row: np.ndarray, samples: np.ndarray, ids: list[str], table: str) -> None:
    """`has_row` is from the earlier batches."""
    is_first = np.zeros(len(samples), bool)
    is_first[np.unique(samples, return_index=True)[1]] = True
    repeats = np.flatnonzero(has_row[samples] | ~is_first)
    if len(repeats):
        raise OptionError(
            f"{table} has several rows for {ids[repeats[0]]!r}: keep one row for each id, and give several captions as "
            "a list in JSON or Parquet, or in a table each"
        )


def _edited_like_own(
    dataset: StoredDataset, shard: int, given: dict[int, list[str]], own: list[list[str]]
) -> dict[int, list[str]]:
    """A table's captions get the prefix and the variants that their samples got in the build."""
    if not dataset.manifest.caption_edits:
        return given
    edits = edits_of_rows(dataset, shard, own)
    keys = dataset.values(shard, ["key"])["key"]
    return {row: edits[row].apply(captions, keys[row]) for row, captions in given.items()}


def _changed_captions(
    given: Mapping[int, list[str]], in_column: list[Any], in_shard: list[list[str]], replace_captions: bool
) -> dict[int, list[str]]:
    """By row, all the captions of each sample whose captions change."""
    changed = {}
    for row, captions in given.items():
        before = in_column[row] or in_shard[row]
        after = captions if replace_captions else before + [one for one in captions if one not in before]
        if after != before:
            changed[row] = after
    return changed
