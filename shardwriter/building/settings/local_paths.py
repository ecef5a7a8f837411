"""How a dataset remembers the models and files that its options name, without holding a home path.

The manifest shows only the last part of a local path. The inputs ledger keeps a *way back* to it: from the home
folder, as in `~/lists/bad.txt`, or else from the dataset, as in `../lists/bad.txt`.
"""

import os
from collections.abc import Collection, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from shardwriter.building.stored.source_records import Ways
from shardwriter.encoders import MODEL_OPTIONS
from shardwriter.encoders.locate import is_local, public_name, split_architecture, weights_stamp
from shardwriter.encoders.protocol import with_spatial_fields
from shardwriter.errors import OptionError
from shardwriter.format.checksum import checksum, fingerprint
from shardwriter.imaging.formats import is_image_name
from shardwriter.options import LABEL_WORDS, BuildOptions, flag_of
from shardwriter.storage import Store, read_location, redact

_LIST_OPTIONS = ("include", "exclude", "positions")
_PATH_OPTIONS = (*MODEL_OPTIONS, *_LIST_OPTIONS, "captions", "labels", "class_names", "conditioning", "mask")


def public_settings(options: BuildOptions) -> dict[str, Any]:
    """The settings as a manifest shows them: with no local folders, and no secrets in URLs."""
    settings = options.settings()
    for name in _PATH_OPTIONS:
        values = [public_name(one) if local_path(name, one) else redact(one) for one in _each(settings[name])]
        settings[name] = _like(settings[name], values)
    return settings


def model_stamps(options: BuildOptions) -> dict[str, str]:
    """Enough to see that a model is unchanged without importing torch."""
    stamps = {name: weights_stamp(model) for name in MODEL_OPTIONS if (model := getattr(options, name))}
    for encoder in map(with_spatial_fields, options.encoders):
        stamps[own_encoder_name(encoder.name)] = fingerprint([encoder.identity, list(encoder.fields)])
    return stamps


def own_encoder_name(name: str) -> str:
    """What the stamp of a user's own encoder is stored under."""
    return f"own {name}"


def ways_back(options: BuildOptions, store: Store, names: Collection[str]) -> Ways:
    """For each value of these options: None if it is no local path, and empty if it is one that cannot be kept."""
    ways = {}
    for name in _PATH_OPTIONS:
        paths = [local_path(name, value) for value in _each(getattr(options, name))]
        if name in names and any(path is not None for path in paths):
            ways[name] = [_way_back(path, store) for path in paths]
    return ways


def marks_of(value: str) -> list[str]:
    """Checksums of a local list's path and of its content. Either shows that a given list is a stored one."""
    if not local_path("exclude", value):
        return []
    return [fingerprint(os.path.realpath(os.path.expanduser(value))), f"{checksum(read_location(value)):016x}"]


def absolute(name: str, values: Sequence[str] | None) -> list[str]:
    """The values of an option, with the local paths among them made absolute."""
    return [os.path.abspath(os.path.expanduser(one)) if local_path(name, one) else one for one in values or ()]


def found_again(
    stored: Mapping[str, Any],
    ways: Ways,
    store: Store,
    passed: Sequence[str] = (),
    list_marks: Sequence[list[str]] = (),
) -> dict[str, Any]:
    """The stored settings, with their local paths. One that cannot be found may be among those `passed`."""
    settings = dict(stored)
    for name in ways.keys() & settings.keys():
        values = []
        all_marks = list_marks if name == "exclude" else ()
        for value, way, marks in zip_longest(_each(settings[name]), ways[name], all_marks):
            if value is None:
                break
            if way is None:
                values.append(value)
                continue
            found = _at_end_of(way, name, value, store)
            if not found:
                found = next((one for one in passed if _is_the_same(one, value, marks)), None)
            if not found:
                raise OptionError(
                    f"{store} was built with {flag_of(name)} {value}, a local path that cannot be found from here: "
                    f"pass it again, or pass {flag_of(name)} none to go without it"
                )
            values.append(found)
        settings[name] = _like(settings[name], values)
    return settings


def follow(way: str, start: str) -> str:
    """The absolute path that a way back leads to, for a dataset in the folder `start`."""
    return os.path.normpath(os.path.join(start, os.path.expanduser(way)))


def _at_end_of(way: str, name: str, value: str, store: Store) -> str | None:
    """The stored value of the option `name` with its full path, or None if nothing is there."""
    path = follow(way, store.root)
    is_pattern = "*" in value  # as in --mask 'masks/*_mask.png', of which only the folder can exist
    if not way or not os.path.exists(os.path.dirname(path) if is_pattern else path):
        return None
    architecture = split_architecture(value)[0] if name in MODEL_OPTIONS else None
    return f"{architecture}:{path}" if architecture else path


def _is_the_same(passed: str, stored: str, marks: list[str] | None) -> bool:
    if marks:
        return not set(marks).isdisjoint(marks_of(passed))
    return public_name(passed) == stored


def _each(value: Any) -> list[str]:
    """An option holds one text, several or none."""
    return [value] if isinstance(value, str) else list(value or ())


def _like(original: Any, values: list[str]) -> Any:
    """The reverse of `_each`."""
    return values[0] if isinstance(original, str) else values or None


def is_list_file(value: str) -> bool:
    """Whether a value of --include, --exclude or --positions names a file of entries, and is not itself an entry."""
    return "://" in value or (os.path.isfile(os.path.expanduser(value)) and not is_image_name(value))


def local_path(name: str, value: str) -> str | None:
    """The path in a value of the option `name`, or None if it is a URL, a word, a column or a hub id."""
    if "://" in value or value in (*LABEL_WORDS, "alpha"):
        return None
    if name in _LIST_OPTIONS:
        return value if is_list_file(value) else None
    path = split_architecture(value)[1] if name in MODEL_OPTIONS else value
    return path if is_local(path) else None


def _way_back(path: str | None, store: Store) -> str | None:
    if path is None:
        return None
    path, home = os.path.abspath(os.path.expanduser(path)), os.path.expanduser("~")
    if path.startswith(home + os.sep):
        return "~" + path.removeprefix(home)
    return "" if store.remote else os.path.relpath(path, store.root)
