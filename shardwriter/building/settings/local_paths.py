"""How a dataset remembers the models and files that its options name, without holding a home path."""

import os
from collections.abc import Collection, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from shardwriter.building.inputs.filters import is_list_file
from shardwriter.encoders import MODEL_OPTIONS
from shardwriter.encoders.locate import is_local, public_name, split_architecture, weights_stamp
from shardwriter.encoders.protocol import with_spatial_fields
from shardwriter.errors import OptionError
from shardwriter.format.checksum import checksum, fingerprint
from shardwriter.options import LABEL_WORDS, BuildOptions, flag_of
from shardwriter.storage import Store, read_location, redact

_LIST_OPTIONS = ("include", "exclude", "positions")
_PATH_OPTIONS = (*MODEL_OPTIONS, *_LIST_OPTIONS, "captions", "labels", "class_names", "conditioning", "mask")


def public_settings(options: BuildOptions) -> dict[str, Any]:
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
    return f"own {name}"


def ways_back(options: BuildOptions, store: Store, names: Collection[str]) -> dict[str, list[str | None]]:
    """For each value of these options: None if it is no local path, and empty if it is one that cannot be kept."""
    ways = {
        name: [_way_back(local_path(name, one), store) for one in _each(getattr(options, name))]
        for name in _PATH_OPTIONS
        if name in names
    }
    return {name: some for name, some in ways.items() if some.count(None) < len(some)}


def marks_of(value: str) -> list[str]:
    """Checksums of a local list's path and of its content. Either shows that a given list is a stored one."""
    if not local_path("exclude", value):
        return []
    return [fingerprint(os.path.realpath(os.path.expanduser(value))), f"{checksum(read_location(value)):016x}"]


def absolute(name: str, values: Sequence[str] | None) -> list[str]:
    return [os.path.abspath(os.path.expanduser(one)) if local_path(name, one) else one for one in values or ()]


def found_again(
    stored: Mapping[str, Any],
    ways: Mapping[str, list[str | None]],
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
            path = os.path.normpath(os.path.join(store.root, os.path.expanduser(way or "")))
            if way is None:
                values.append(value)
            elif way and os.path.exists(os.path.dirname(path) if "*" in value else path):  # a pattern of masks
                architecture = split_architecture(value)[0] if name in MODEL_OPTIONS else None
                values.append(f"{architecture}:{path}" if architecture else path)
            elif same := [one for one in passed if _is_the_same(one, value, marks)]:
                values.append(same[0])
            else:
                raise OptionError(
                    f"{store} was built with {flag_of(name)} {value}, a local path that cannot be found from here: "
                    f"pass it again, or pass {flag_of(name)} none to go without it"
                )
        settings[name] = _like(settings[name], values)
    return settings


def _is_the_same(passed: str, stored: str, marks: list[str] | None) -> bool:
    if marks:
        return not set(marks).isdisjoint(marks_of(passed))
    return public_name(passed) == stored


def _each(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())


def _like(original: Any, values: list[str]) -> Any:
    return values[0] if isinstance(original, str) else values or None


def local_path(name: str, value: str) -> str | None:
    path = split_architecture(value)[1] if name in MODEL_OPTIONS else value
    if "://" in value or value in (*LABEL_WORDS, "alpha"):
        return None
    return path if (is_list_file(path) if name in _LIST_OPTIONS else is_local(path)) else None


def _way_back(path: str | None, store: Store) -> str | None:
    if path is None:
        return None
    path, home = os.path.abspath(os.path.expanduser(path)), os.path.expanduser("~")
    if path.startswith(home + os.sep):
        return "~" + path.removeprefix(home)
    return "" if store.remote else os.path.relpath(path, store.root)
