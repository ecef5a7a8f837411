"""The function of the command `remove`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from shardwriter import values
from shardwriter.api.commands import open_folders
from shardwriter.errors import OptionError
from shardwriter.values import StorageOptions

if TYPE_CHECKING:
    from shardwriter.building.removing.remove import Removal
    from shardwriter.storage import Location


def remove(
    dataset: Location,
    samples: Location | Iterable[str | int] | None = None,
    *,
    on: str | None = None,
    where: str | None = None,
    allow_unmatched: bool = False,
    dry_run: bool = False,
    caption_encoding: str = "utf-8",
    quiet: bool = False,
    index: Location | None = None,
    storage_options: StorageOptions | None = None,
) -> Removal:
    """Take samples out of a dataset for good.

    Args:
        dataset: The dataset's folder, as a path or an fsspec URL.
        samples: A table, or a file with one id on each line. In Python it may also be a list of ids.
        on: What the ids are: key (the default), source, or a metadata key such as url. FIELD=COLUMN also names the
            table's column.
        where: Remove the samples that match this filter instead, such as 'nsfw > 0.5'.
        allow_unmatched: Go on although some ids match no sample.
        dry_run: Say what would be removed, and change nothing.
        caption_encoding: Read a file that has no byte order mark in this encoding, instead of UTF-8.
        quiet: Show no progress.
        index: The folder that holds the index, if that is kept apart from read-only shards.
        storage_options: Settings for fsspec, such as credentials or an endpoint.

    Returns:
        The keys of the removed samples, and the manifest of the new version.

    Raises:
        OptionError: If an id matches no sample, or if no sample would remain. Nothing is changed then.
    """
    from shardwriter.building.removing.choose import by_filter, by_ids
    from shardwriter.building.removing.remove import remove as remove_chosen
    from shardwriter.storage import open_store

    shards, indexes = open_folders(dataset, index, storage_options)
    if (samples is None) == (where is None):
        raise OptionError("say which samples to remove with either a file of their ids or --where, and not both")
    if samples is None:
        if on is not None or allow_unmatched:
            raise OptionError("--on and --allow-unmatched go with a file of ids, and not with --where")
        choose = by_filter(values.checked("--where", where, values.text))
    elif not isinstance(samples, os.PathLike | Iterable) or getattr(samples, "ndim", 1) == 0:
        raise OptionError(f"the samples must be a file or a list of ids, such as [{samples!r:.200}]")
    else:
        access = values.checked("--storage-options", storage_options or {}, values.mapping)
        choose = by_ids(
            open_store(samples, access) if isinstance(samples, str | os.PathLike) else samples,
            "key" if on is None else values.checked("--on", on, values.text),
            values.checked("--caption-encoding", caption_encoding, values.encoding),
            allow_unmatched,
        )
    return remove_chosen(shards, indexes, choose, dry_run, quiet)
