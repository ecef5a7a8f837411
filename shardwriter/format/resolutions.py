"""How one sample holds several resolutions.

Its ordinary members and facts are those of the largest resolution that it has, so whatever knows nothing of resolutions
sees a whole sample at its best. The fact `resolution` says which one that is. Each smaller resolution repeats the
members and facts that depend on the size, under a prefix: `512.jpg`, `512.latent.npy` and `512.width`.

All samples have the same members, because other tools' readers require it. Where a sample has nothing to put under a
prefix, since it skips that resolution or has it as its largest, the facts are 0 and the members are tiny placeholders.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from shardwriter.format.index import Index
from shardwriter.format.sample import FACT, Facts, Sample, fact_column
from shardwriter.format.sample import prefix_of as prefix_of
from shardwriter.format.values import ShardValues

RESOLUTION = "resolution"  # the name of a fact, and of a field of a batch
SIZE_FACTS = ("width", "height", "resized_width", "resized_height", "crop_left", "crop_top")  # those that are repeated


def note_of(resolution: int) -> str:
    """The note of a manifest that counts the samples which have this resolution."""
    return f"images at resolution {resolution}"


def repeated(members: Sequence[str], resolutions: Sequence[int]) -> list[str]:
    """The names of these members under each prefix. `resolutions` ascend, and the largest needs no prefix."""
    return [prefix_of(resolution) + member for resolution in resolutions[:-1] for member in members]


def ordinary(members: Iterable[str], resolutions: Sequence[int]) -> list[str]:
    """Those of these members that have no prefix."""
    prefixes = tuple(map(prefix_of, resolutions[:-1]))
    return [member for member in members if not member.startswith(prefixes)]


def without_prefix(name: str) -> str:
    """For the name of a member or a fact that has one."""
    return name.partition(".")[2]


def resolutions_in(more_facts: Mapping[str, int]) -> list[int]:
    """The resolutions that a sample has, ascending. One of a dataset without resolutions has none."""
    if RESOLUTION not in more_facts:
        return []
    smaller = [name.partition(".")[0] for name, value in more_facts.items() if value and name.endswith(".width")]
    return [*sorted(map(int, smaller)), more_facts[RESOLUTION]]


def has_resolution(values: ShardValues, resolution: int, resolutions: Sequence[int]) -> np.ndarray:
    """For each of a shard's samples, whether it has this one of the dataset's `resolutions`."""
    is_largest = values.fact(RESOLUTION) == resolution
    if resolution == resolutions[-1]:
        return np.asarray(is_largest)
    return np.asarray(is_largest | (values.fact(prefix_of(resolution) + "width") > 0))


def fact_at(values: ShardValues, name: str, resolution: int) -> np.ndarray:
    """A repeated fact of each of a shard's samples at one resolution. It means nothing for those that skip it."""
    own = np.array(values[name] if name in Facts._fields else values.fact(name), np.int64)
    is_smaller = values.fact(RESOLUTION) > resolution
    return np.where(is_smaller, values.fact(prefix_of(resolution) + name), own) if is_smaller.any() else own


def rows_at(rows: np.ndarray, wanted: np.ndarray, largest: np.ndarray) -> np.ndarray:
    """Rows of a shard's or a part's index, each with the resolution that is `wanted` of it in the ordinary columns.

    `largest` has the resolution that those columns hold now.
    """
    rows = rows.copy()
    for resolution in np.unique(wanted[wanted != largest]).tolist():
        chosen = np.flatnonzero((wanted == resolution) & (wanted != largest))
        for column, ordinary_column in _columns_of(rows.dtype, resolution).items():
            rows[ordinary_column][chosen] = rows[column][chosen]
    return rows


def _columns_of(row_type: np.dtype, resolution: int) -> dict[str, str]:
    """The columns with this resolution's prefix, each with the ordinary one that it repeats."""
    columns = {}
    for column in row_type.names or ():
        kind, _, name = column.partition(":")
        if kind in ("fact", "offset", "size", "checksum") and name.startswith(prefix_of(resolution)):
            name = without_prefix(name)
            columns[column] = name if column.startswith(FACT) and name in Facts._fields else f"{kind}:{name}"
    return columns


def index_at(index: Index, resolution: int) -> Index | None:
    """The index of one sample with only the members of this resolution, under their ordinary names.

    None if the sample skips it.
    """
    if resolution not in resolutions_in({name: int(index.rows[fact_column(name)][0]) for name in index.more_facts}):
        return None
    largest = index.rows[fact_column(RESOLUTION)]
    if resolution == largest[0]:
        return index
    members = [without_prefix(member) for member in index.members if member.startswith(prefix_of(resolution))]
    return Index(index.shard, members, rows_at(index.rows, np.array([resolution]), largest))


def sample_at(sample: Sample, resolution: int, resolutions: Sequence[int]) -> Sample:
    """A sample at a resolution that it has, as a dataset without `resolutions` would hold it."""
    members = {member: sample.members[member] for member in ordinary(sample.members, resolutions)}
    facts = {name: sample.more_facts[name] for name in ordinary(sample.more_facts, resolutions)}
    if facts.pop(RESOLUTION) != resolution:
        prefix = prefix_of(resolution)
        members |= {without_prefix(name): data for name, data in sample.members.items() if name.startswith(prefix)}
        facts |= {without_prefix(name): value for name, value in sample.more_facts.items() if name.startswith(prefix)}
    sizes = {name: facts.pop(name) for name in SIZE_FACTS if name in facts}
    return Sample(sample.key, sample.facts._replace(**sizes), members, sample.columns, facts)
