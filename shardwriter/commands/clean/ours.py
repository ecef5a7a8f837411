"""Sorts the files that no version names into garbage, unfinished work, and what is not ours.

A file is ours only if its name has a form that we give. Unfinished work is what a killed command will find and go on
with: the shards of a build, the parts of arrays of an `add`, and the indexes of an `index`. It stays, unless it holds
something of a removed sample.
"""

import re
from collections.abc import Collection, Iterator

from shardwriter.commands.index.ledger import entry_of, parse_ledger
from shardwriter.format import names
from shardwriter.format.checksum import unsealed
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.index import Index
from shardwriter.format.parts import INPUT, part_index_name
from shardwriter.format.removals import Removals

_CHECKSUM = "[0-9a-f]{16}"
_ARRAYS_PART = re.compile(rf"columns/{_CHECKSUM}\.arrays")
_OF_ANY_DATASET = re.compile(
    rf"removed-{_CHECKSUM}\.index|keys/{_CHECKSUM}\.keys"
    rf"|columns/(parts-{_CHECKSUM}\.index|{_CHECKSUM}\.(values|arrays|arrays\.index))"
)
# Tars are left out. Ours are in history/ by now, or belong to unfinished work.
_OF_OUR_SHARDS = re.compile(r"shard-\d{6,}\.(index|catalog)|ledger/shard-\d{6,}\.ledger|history/shard-\d{6,}\.replaced")
_OF_INDEXED_SHARDS = re.compile(rf".+\.{_CHECKSUM}\.(index|catalog)")


def garbage_among(newest: StoredDataset, unnamed: Collection[str], removals: Removals) -> tuple[set[str], set[str]]:
    """Of the files that no version names: those to delete, and those of unfinished work that stay."""
    unnamed = _outside_other_datasets(unnamed)
    of_shards = _OF_INDEXED_SHARDS if newest.manifest.foreign else _OF_OUR_SHARDS
    garbage = {
        name
        for name in unnamed
        if names.is_small_file_of_a_build(name) or _OF_ANY_DATASET.fullmatch(name) or of_shards.fullmatch(name)
    }
    spared: set[str] = set()
    for index, files in _unfinished_work(newest, unnamed):
        holds_removed = len(removals) > 0 and _holds_removed(newest, index, index in unnamed, removals)
        (garbage if holds_removed else spared).update(name for name in files if name in unnamed)
    return garbage - spared, spared


def _outside_other_datasets(files: Collection[str]) -> set[str]:
    """A folder below ours may hold another dataset or index, whose files have names like ours."""
    signs = names.MANIFEST, names.MARKER
    folders = tuple(name.removesuffix(sign) for name in files for sign in signs if name.endswith(f"/{sign}"))
    return {name for name in files if not name.startswith(folders)}


def _unfinished_work(newest: StoredDataset, unnamed: Collection[str]) -> Iterator[tuple[str, list[str]]]:
    """For each piece, the name of its index, and those of all of its files."""
    for name in unnamed:
        if _ARRAYS_PART.fullmatch(name) and part_index_name(name) in unnamed:
            yield part_index_name(name), [name, part_index_name(name)]
    if newest.manifest.foreign:
        yield from _unfinished_indexes(newest, unnamed)
        return
    for number in set(map(names.shard_number, unnamed)):
        if number is not None and number >= newest.manifest.next_shard:
            tar, ledger = names.shard_name(number), names.ledger_name(number)
            index = names.index_name(tar)
            if index in unnamed or ledger in unnamed:  # A tar alone may be the user's.
                yield index, [tar, index, names.catalog_name(index), ledger]


def _unfinished_indexes(newest: StoredDataset, unnamed: Collection[str]) -> Iterator[tuple[str, list[str]]]:
    """Only a ledger tells that an index of other people's shards will serve again."""
    if not any(name.endswith(".index") for name in unnamed):
        return
    folder = newest.indexes.below(names.LEDGER_FOLDER.rstrip("/"))
    for file in folder.walk():
        ledger = parse_ledger(folder.read(file.name)) if file.name.endswith(".ledger") else None
        if ledger and (index := entry_of(ledger).index_name) in unnamed:
            yield index, [index, names.catalog_name(index)]


def _holds_removed(newest: StoredDataset, name: str, is_there: bool, removals: Removals) -> bool:
    """Whether the index of this name has a row of a removed sample."""
    if not is_there:  # A ledger of nothing but rejects has none.
        return False
    data = newest.indexes.read(name)
    try:
        index = Index.from_bytes(name, unsealed(data) or data)  # That of a part is sealed.
    except (ValueError, KeyError, TypeError):  # It could never serve again.
        return True
    rows = index.rows
    if INPUT in (rows.dtype.names or ()):
        return bool(removals.are_removed(rows["key"], rows[INPUT]).any())
    return bool(removals.removed_rows(index).any())
