"""Which of a dataset's samples a list of ids or a filter names."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from shardwriter.building.joining.ids import On, SampleIds, own_key, spelled
from shardwriter.building.joining.read import BATCH_ROWS, TableReader
from shardwriter.building.removing.history import pruned_rows
from shardwriter.errors import DamagedError, NotFoundError, OptionError
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.removals import Removals, is_among
from shardwriter.format.sample import string_code
from shardwriter.format.value_names import metadata_key, name_of
from shardwriter.format.where import Filter
from shardwriter.messages import counted
from shardwriter.storage import Store

_NAMED_IN_ERROR = 3


class OlderRows(NamedTuple):
    version: StoredDataset
    shard: int
    is_chosen: np.ndarray  # for each of the shard's rows


class Choice(NamedTuple):
    is_chosen: np.ndarray  # for each sample, counted through the shards
    removed_before: int = 0  # entries of the list whose samples an earlier `remove` took
    unmatched: int = 0
    pruned: Sequence[OlderRows] = ()  # the chosen samples that only older versions have


Chooser = Callable[[StoredDataset, Removals], Choice]
"""It gets the version to change, and that one's removals."""


def by_filter(where: str) -> Chooser:
    def choose(dataset: StoredDataset, earlier: Removals) -> Choice:
        parsed = Filter.parse(where, dataset)
        masks = dataset.map_shards(lambda shard: parsed.mask(dataset.shard_values(shard)))
        return Choice(np.concatenate(list(masks)))

    return choose


def by_ids(listed: Store | Iterable[Any], on: str, encoding: str, allow_unmatched: bool) -> Chooser:
    """`listed` is a file, or the ids themselves. An id may come more than once."""
    field, column = On.parse(on)
    if isinstance(listed, Store):
        reader = TableReader(listed, column, encoding, wants=lambda name: False, may_be_list=True)
        return partial(_match, field, (batch.ids for batch in reader.batches()), str(listed), allow_unmatched)
    return partial(_match, field, _in_batches(listed), "the list", allow_unmatched)


def _in_batches(ids: Iterable[Any]) -> Iterator[list[Any]]:
    """They may be numpy's or torch's scalars."""
    plain = map(_plain_id, ids)
    while batch := list(islice(plain, BATCH_ROWS)):
        yield batch


def _plain_id(one: Any) -> Any:
    if getattr(one, "ndim", 0):
        raise OptionError(f"the ids must be a flat list, but one of them is an array of the shape {tuple(one.shape)}")
    return one.item() if hasattr(one, "item") else one


def _match(
    field: str,
    batches: Iterable[Sequence[Any]],
    name: str,
    allow_unmatched: bool,
    dataset: StoredDataset,
    earlier: Removals,
) -> Choice:
    """`name` is what a message calls the list."""
    sample_ids = SampleIds(dataset, field)
    is_chosen = np.zeros(dataset.manifest.samples, bool)
    pruned = _Pruned(dataset, field, earlier)
    removed_before = unmatched = 0
    examples: list[str] = []
    for batch in batches:
        ids = sample_ids.spell(batch, name)
        matches = sample_ids.match(ids, name)
        is_chosen[matches.samples] = True
        if field == "source" or (field == "key" and dataset.manifest.foreign):
            _refuse_namesakes(field, [ids[at] for at in matches.ids], name, earlier)

        rest = matches.unmatched(len(ids))
        # A key or a source names one sample, so an older sample that only shares it with a present one is not meant.
        asked = rest.tolist() if field in ("key", "source") else range(len(ids))
        rest = np.setdiff1d(rest, np.array([at for at in asked if pruned.choose(ids[at])], int))
        was_removed = is_among(_codes((field, ids[at]) for at in rest), earlier.ids)
        removed_before += int(was_removed.sum())
        unmatched += int((~was_removed).sum())
        examples += [f"{batch[at]!r:.200}" for at in rest[~was_removed][: _NAMED_IN_ERROR - len(examples)]]

    if unmatched and not allow_unmatched:
        more = ", ..." if unmatched > len(examples) else ""
        raise OptionError(
            f"{counted(unmatched, 'entry', 'entries')} of {name} matched no sample ({', '.join(examples)}{more}), so "
            f"nothing was removed. The dataset's {field} looks like {sample_ids.example!r:.200}: mend the list or "
            "--on, or pass --allow-unmatched"
        )
    return Choice(is_chosen, removed_before, unmatched, pruned.chosen())


class _Pruned:
    """The samples that only older versions have and no `remove` has taken yet. They are read when first asked for."""

    def __init__(self, newest: StoredDataset, field: str, earlier: Removals) -> None:
        self._newest, self._field, self._earlier = newest, field, earlier
        self._shards: list[OlderRows] = []
        self._keys_seen: set[bytes] = set()

    @cached_property
    def _by_id(self) -> dict[str, list[tuple[OlderRows, int]]]:
        by_id: dict[str, list[tuple[OlderRows, int]]] = {}
        for version, shard, is_pruned in pruned_rows(self._newest):
            older = OlderRows(version, shard, np.zeros(len(is_pruned), bool))
            self._shards.append(older)
            with suppress(NotFoundError, DamagedError):  # A damaged history must not hold up a removal.
                for id, row in self._ids_in(version, shard, is_pruned):
                    by_id.setdefault(id, []).append((older, row))
        return by_id

    def _ids_in(self, version: StoredDataset, shard: int, is_pruned: np.ndarray) -> Iterator[tuple[str, int]]:
        field, earlier = self._field, self._earlier
        values, index = version.shard_values(shard)[field], version.index(shard)
        keys = index.rows["key"].tolist()
        seems_removed = earlier.removed_rows(index) | is_among(index.rows["key"], earlier.keys)
        for row in np.flatnonzero(is_pruned).tolist():
            # Several pictures may have had a position in turn. It names the last of them, which comes first here.
            if field in ("key", "source") and keys[row] in self._keys_seen:
                continue
            self._keys_seen.add(keys[row])
            id = spelled(values[row], field)
            # The key alone may be that of another picture, which took this one's position and was removed.
            if id and not (seems_removed[row] and is_among(_codes([(field, id)]), earlier.ids)[0]):
                yield id, row

    def choose(self, id: str) -> bool:
        """Whether any of them has this id."""
        for older, row in self._by_id.get(id, ()):
            older.is_chosen[row] = True
        return id in self._by_id

    def chosen(self) -> list[OlderRows]:
        return [older for older in self._shards if older.is_chosen.any()]


def _refuse_namesakes(field: str, matched: Sequence[str], name: str, earlier: Removals) -> None:
    """A list that is run again must not take a sample that only shares its path or its own key with a removed one."""
    was_removed = is_among(_codes((field, id) for id in matched), earlier.ids)
    if was_removed.any():
        first = matched[int(was_removed.argmax())]
        raise OptionError(
            f"{first!r} in {name} is the {field} of a sample that was removed before, and also of one that is still "
            "there, so nothing was removed. Take it off the list; to remove that one too, use --on key, with the key "
            "that `shardwriter ls` shows, or for indexed shards --where \"key == '...'\""
        )


def id_codes(dataset: StoredDataset, shard: int, rows: np.ndarray) -> np.ndarray:
    """A checksum of each id by which a later list could name these samples, which by then cannot be looked up."""
    values = dataset.values(shard, ["key", "source", "metadata"])
    ids: list[tuple[str, Any]] = []
    for row in rows.tolist():
        key = values["key"][row]
        ids += [("key", key), ("key", own_key(key, dataset.table.name(shard))), ("source", values["source"][row])]
        ids += [(name_of(name), value) for name, value in values["metadata"][row].items()]
    return _codes((field, text) for field, value in ids if (text := spelled(value, field)))


def _codes(ids: Iterable[tuple[str, str]]) -> np.ndarray:
    """Of pairs of a field and an id. `url` and `metadata["url"]` are the same field."""
    return np.array([string_code(f"{metadata_key(field) or field}\0{id}") for field, id in ids], "<u8")
