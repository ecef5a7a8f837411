"""Checks on tables that need all the sources of a build, since one table may serve several of them."""

from collections.abc import Collection, Sequence
from itertools import combinations

import numpy as np

from shardwriter.errors import OptionError
from shardwriter.sources.files.source import FilesSource
from shardwriter.sources.source import Source
from shardwriter.storage import redact


def check_tables(sources: Sequence[Source], label_column: str | None, may_miss: Collection[str | None]) -> None:
    """Call this once the sources are listed. Each table but those of `may_miss` must match an image of one of them."""
    count = unmatched_rows(sources, label_column, may_miss)
    if count:
        sources[0].notes["table rows without an image"] += count


def unmatched_rows(sources: Sequence[Source], label_column: str | None, may_miss: Collection[str | None] = ()) -> int:
    """How many rows name no image of any source. It raises for a table, or a column of labels, that is of no use."""
    trees = [source for source in sources if isinstance(source, FilesSource)]
    if label_column not in (None, "none") and len(trees) == len(sources):
        _refuse_idle_label_column(trees, label_column)
    _refuse_shared_rows(trees)

    count = 0
    tables = {table for source in trees for table in source.table_uses}
    for table in tables - set(may_miss):
        uses = [source.table_uses[table] for source in trees if table in source.table_uses]
        matched = np.logical_or.reduce([use.matched for use in uses])
        if not matched.any():
            raise OptionError(uses[0].complaint)
        count += int((~matched).sum())
    return count


def _refuse_idle_label_column(sources: Sequence[FilesSource], label_column: str | None) -> None:
    if all(source.ignores_label_column for source in sources):
        raise OptionError(
            f"--label-column {label_column} gives no image a label, from a table or from JSON beside it: "
            "correct it, or leave it out"
        )


def _refuse_shared_rows(sources: Sequence[FilesSource]) -> None:
    """a/1.jpg and b/1.jpg are different images, and a row or a file for `1.jpg` describes one of them."""
    for first, second in combinations(sources, 2):
        for location in first.claimed.keys() & second.claimed.keys():
            if len(np.intersect1d(first.claimed[location], second.claimed[location])):
                raise OptionError(
                    f"{redact(location)} has names that fit images in both {first.name} and {second.name}: build one "
                    "of them, and --append the other with its own table or folder. If the dataset has both already, "
                    "give each its own with --update --append"
                )
