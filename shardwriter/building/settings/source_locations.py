"""Where a dataset's sources are, so that `build DATASET --update` needs no source.

For each path, pattern or URL that a source was given as, its record keeps the *ways* to it:

    ../photos          from the dataset, which still holds after both have moved together
    ~/data/photos      from the home folder, which still holds after the dataset has moved alone
    /data/photos       only for a remote dataset, from which no relative way leads
    s3://bucket/photos

Datasets get shared, so no way names anybody's home folder, and a URL with a password or a query has no way at all.
"""

import os
import re
from collections.abc import Sequence

from shardwriter.building.settings.local_paths import follow
from shardwriter.building.stored.source_records import SourceRecord
from shardwriter.errors import OptionError
from shardwriter.sources.patterns import is_pattern, matching
from shardwriter.storage import LocalStore, Store, redact

_ANY_HOME = re.compile(r".*?/(home|Users)/[^/]+|/root(?=/|$)")


def ways_to(location: str, dataset: Store) -> list[str]:
    """Empty if the location must not be stored."""
    location = location.removeprefix("file://")
    if "://" in location:
        return [location] if redact(location) == location else []

    path = os.path.abspath(os.path.expanduser(location))
    own_home = os.path.abspath(os.path.expanduser("~"))
    in_own_home = own_home != "/" and _is_within(path, own_home)
    other_home = _ANY_HOME.match(path)
    home = None
    if in_own_home:
        home = own_home
    elif other_home:
        home = other_home[0]

    ways = []
    if dataset.remote:
        if not home:
            ways.append(path)
    elif not home or _is_within(dataset.root, home):
        ways.append(os.path.relpath(path, dataset.root))
    if in_own_home:
        ways.append("~" + path.removeprefix(own_home))
    return ways


def locations_of(record: SourceRecord, dataset: Store) -> tuple[str, ...]:
    """The paths, patterns and URLs to give for this source now. It raises if one of them cannot be told."""
    if record.place == []:
        raise OptionError(
            f"the source {record.name} of {dataset} was an iterable or another Python object, which a dataset cannot "
            "remember: pass it to `build` again, or update each other source with --update --append --source-name NAME"
        )
    if not record.locations:
        raise refusal(record, dataset, "the dataset has no record of where it is")
    return tuple(dict.fromkeys(_found_by(ways, record, dataset) for ways in record.locations))


def refusal(record: SourceRecord, dataset: Store, cause: str) -> OptionError:
    return OptionError(
        f"cannot update {dataset} from its source {record.name}, since {cause}: "
        "give the sources, as in `shardwriter build SOURCE... DATASET --update`"
    )


def shown(locations: Sequence[str]) -> str:
    if len(locations) == 1:
        return locations[0]
    return f"{locations[0]} and {len(locations) - 1:,} more"


def _found_by(ways: Sequence[str], record: SourceRecord, dataset: Store) -> str:
    if not ways:
        raise refusal(record, dataset, "its location was not stored, as it may have held a secret or a home folder")
    if "://" in ways[0]:
        return ways[0]

    starts = [dataset.root]
    if dataset.remote:
        ways = [way for way in ways if way.startswith(("/", "~"))]
        if not ways:
            raise refusal(record, dataset, "that lay beside the folder from which the dataset was copied")
    else:  # The dataset may be reached through a link, such as `latest`, while its source lies beside the real folder.
        starts.append(os.path.realpath(dataset.root))
    paths = list(dict.fromkeys(follow(way, start) for way in ways for start in starts))

    existing: dict[str, str] = {}
    for path in filter(_exists, paths):
        existing.setdefault(os.path.realpath(path), path)
    if not existing:
        raise refusal(record, dataset, f"there is nothing at {' or '.join(paths)}")
    if len(existing) > 1:
        raise refusal(record, dataset, f"it may be either {' or '.join(existing.values())}")
    return next(iter(existing.values()))


def _exists(path: str) -> bool:
    store = LocalStore(path)
    if not is_pattern(store):
        return os.path.exists(path)
    try:
        matching(store)
    except OptionError:
        return False
    return True


def _is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + os.sep)
