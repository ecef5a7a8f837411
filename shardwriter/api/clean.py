"""The function of `shardwriter clean`. Its docstring is also the command's help, and part of docs/reference.md."""

from __future__ import annotations

from typing import TYPE_CHECKING

from shardwriter import values
from shardwriter.api.commands import open_folders
from shardwriter.values import StorageOptions

if TYPE_CHECKING:
    from shardwriter.commands.clean import Cleanup
    from shardwriter.storage import Location


def clean(
    dataset: Location,
    *,
    keep: int = 1,
    dry_run: bool = False,
    index: Location | None = None,
    storage_options: StorageOptions | None = None,
) -> Cleanup:
    """Delete older versions, and free the space that only they need.

    A job that still reads a deleted version stops with an error. A version that holds a removed sample is always
    deleted.

    Args:
        dataset: The dataset's folder, as a path or an fsspec URL.
        keep: How many versions to keep, counted from the newest.
        dry_run: Only say what would be deleted.
        index: The folder that holds the index, if that is kept apart from read-only shards.
        storage_options: Settings for fsspec, such as credentials or an endpoint.

    Returns:
        The versions and the files that were deleted.
    """
    from shardwriter.commands.clean import clean as delete_versions

    keep = values.checked("--keep", keep, values.whole(1))
    dry_run = values.checked("--dry-run", dry_run, values.flag)
    return delete_versions(*open_folders(dataset, index, storage_options), keep, dry_run)
