"""How a dataset remembers a local path, be it of a source, a table, a list or a model, and finds it again.

The inputs ledger keeps every *way* to the path that names nobody's home folder, since datasets get shared:

    ../photos          from the dataset, which still holds after both have moved together
    ~/data/photos      from the home folder, which still holds after the dataset has moved alone
    /data/photos       only for a remote dataset, from which no relative way leads

A dataset that was given through a symbolic link has two relative ways: from its real folder, and then from the link.

After a move or a copy, the ways may lead to different places. If those hold the same, the first is taken. Otherwise
only the user can tell which is meant.
"""

import filecmp
import os
import re
from collections.abc import Sequence

from shardwriter.errors import OptionError
from shardwriter.sources.patterns import locate
from shardwriter.storage import LocalStore, Store
from shardwriter.storage.hidden import is_hidden

_ANY_HOME = re.compile(r".*?/(home|Users)/[^/]+|/root(?=/|$)")


def ways_to(path: str, dataset: Store) -> list[str]:
    """Empty if every way would name a home folder."""
    path = _with_real_home(path)
    ways = []
    if not dataset.remote:
        ways += _relative_ways(path, dataset)
    elif not _home_of(path):
        ways.append(path)
    if _is_in_own_home(path):
        ways.append("~" + path.removeprefix(_own_home()))
    return ways


def follow(ways: Sequence[str], dataset: Store, former_folder: str | None = None) -> list[str]:
    """The paths that the ways lead to, whether or not anything is there. `former_folder` is where the dataset lay."""
    relative = [way for way in ways if _is_relative(way)]
    paths = []
    if relative and not dataset.remote:
        paths.append(os.path.join(os.path.realpath(dataset.root), relative[0]))
        if len(relative) > 1:
            paths.append(os.path.join(_with_real_home(dataset.root), relative[1]))
        else:  # Earlier releases kept one way, which may have started at a link.
            paths.append(os.path.join(dataset.root, relative[0]))
    if relative and former_folder:
        paths.append(os.path.join(former_folder, relative[0]))
    paths += [os.path.expanduser(way) for way in ways if not _is_relative(way)]
    return list(dict.fromkeys(map(os.path.normpath, paths)))


def former_folder(ways: Sequence[str], path: str) -> str | None:
    """Where the dataset lay when these ways led to `path`. The names that a way only climbs out of are made up."""
    if not ways or not _is_relative(ways[0]):
        return None
    steps = ways[0].split("/")
    climbs = steps.count("..")
    descent = "".join(f"/{step}" for step in steps[climbs:])
    path = _with_real_home(path)
    if not path.endswith(descent):
        return None
    return path.removesuffix(descent) + "/unknown folder" * climbs


def exists(path: str) -> bool:
    """A pattern exists if something matches it."""
    if os.path.exists(path):
        return True
    try:
        _, files = locate(LocalStore(path))
    except OptionError:
        return False
    return files is not None


def without_copies(paths: Sequence[str]) -> list[str]:
    """Of the paths that hold the same, only the first. More than one are left where the choice matters."""
    distinct: list[str] = []
    for path in paths:
        if not any(_hold_the_same(path, other) for other in distinct):
            distinct.append(path)
    return distinct


def _hold_the_same(first: str, second: str) -> bool:
    """Files of the same size and time are not read, just as an update does not read them."""
    if os.path.realpath(first) == os.path.realpath(second):
        return True
    ours, theirs = _files_at(first), _files_at(second)
    try:
        return ours.keys() == theirs.keys() and all(filecmp.cmp(ours[name], theirs[name]) for name in ours)
    except OSError:
        return False


def _files_at(path: str) -> dict[str, str]:
    """The full path of each file that a file, folder or pattern stands for, by its name there."""
    folder, files = locate(LocalStore(path))
    if files is None:
        files = list(folder.walk(is_hidden))
    return {file.name: os.path.join(folder.root, file.name) for file in files}


def _relative_ways(path: str, dataset: Store) -> list[str]:
    given_folder = _with_real_home(dataset.root)
    # Links below the folder that the two share stay in the way, since they move along and may get other targets.
    shared = os.path.commonpath([path, given_folder])
    real_path = os.path.normpath(os.path.join(os.path.realpath(shared), os.path.relpath(path, shared)))

    ways = []
    for start, end in ((os.path.realpath(given_folder), real_path), (given_folder, path)):
        home = _home_of(end)
        if not home or _is_within(start, home):
            ways.append(os.path.relpath(end, start))
    return list(dict.fromkeys(ways))


def _home_of(path: str) -> str | None:
    """The home folder that a path lies in, whether the user's or somebody else's."""
    if _is_in_own_home(path):
        return _own_home()
    match = _ANY_HOME.match(path)
    return match[0] if match and not os.path.isfile(match[0]) else None


def _with_real_home(path: str) -> str:
    """An absolute path. A home folder that is a link has two spellings, and this uses the real one."""
    path = os.path.abspath(os.path.expanduser(path))
    home = os.path.abspath(os.path.expanduser("~"))
    return _own_home() + path.removeprefix(home) if _is_within(path, home) else path


def _own_home() -> str:
    return os.path.realpath(os.path.expanduser("~"))


def _is_in_own_home(path: str) -> bool:
    return _own_home() != "/" and _is_within(path, _own_home())


def _is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + os.sep)


def _is_relative(way: str) -> bool:
    return way != "~" and not way.startswith(("/", "~/"))
