"""Keeps the new shards of a refused change away from other tools, which take every tar in the folder for a shard.

Such tars are *set aside*: they move to history/, under the suffix of a replaced shard. Their indexes and ledgers stay
where they are, so the work still counts as done. The next change *brings them back*, and then goes on as it would after
an interruption. A move is a copy and then a delete, so a kill leaves a tar under one of its names or under both.
"""

from collections.abc import Iterable

from shardwriter.format.followers import for_each
from shardwriter.format.names import history_name
from shardwriter.storage import Store


def set_aside(store: Store, tars: Iterable[str]) -> None:
    for_each(store, lambda tar: _move(store, tar, history_name(tar)), tars)


def bring_back(store: Store, tars: Iterable[str]) -> None:
    for_each(store, lambda tar: _move(store, history_name(tar), tar), tars)


def _move(store: Store, name: str, to: str) -> None:
    store.copy(name, to)
    store.delete(name)
