"""How a dataset remembers the models and files that its options name, without holding a home path."""

import os
from collections.abc import Mapping
from typing import Any

from shardwriter.building.sieve import is_list_file
from shardwriter.encoders import MODEL_OPTIONS
from shardwriter.encoders.locate import is_local, public_name, split_architecture, weights_stamp
from shardwriter.errors import OptionError
from shardwriter.format.checksum import fingerprint
from shardwriter.options import BuildOptions, flag_of
from shardwriter.storage import Store, redact

_LIST_OPTIONS = ("include", "exclude", "positions")
_PATH_OPTIONS = (*MODEL_OPTIONS, *_LIST_OPTIONS, "captions", "labels", "class_names", "conditioning", "mask")


def public_settings(options: BuildOptions) -> dict[str, Any]:
    settings = options.settings()
    for name in _PATH_OPTIONS:
        values = [public_name(one) if _local_path(name, one) else redact(one) for one in _each(settings[name])]
        settings[name] = _like(settings[name], values)
    return settings


def model_stamps(options: BuildOptions) -> dict[str, str]:
    """Enough to see that a model is unchanged without importing torch."""
    stamps = {name: weights_stamp(model) for name in MODEL_OPTIONS if (model := getattr(options, name))}
    return stamps | {
        f"own {encoder.name}": fingerprint([encoder.identity, list(encoder.fields)]) for encoder in options.encoders
    }


def ways_back(options: BuildOptions, store: Store) -> dict[str, list[str | None]]:
    """For each value: None if it is no local path, and empty if it is one that cannot be kept."""
    ways = {
        name: [_way_back(_local_path(name, one), store) for one in _each(getattr(options, name))]
        for name in _PATH_OPTIONS
    }
    return {name: some for name, some in ways.items() if some.count(None) < len(some)}


def inherited_settings(
    stored: Mapping[str, Any], ways: Mapping[str, list[str | None]], given: Mapping[str, Any], store: Store
) -> dict[str, Any]:
    settings = dict(stored)
    for name in ways.keys() - (given.keys() - {"captions"} if given.get("append") else given.keys()):
        values = _each(settings[name])
        for at, way in enumerate(ways[name]):
            if way is None:
                continue
            path = os.path.normpath(os.path.join(store.root, os.path.expanduser(way)))
            if not way or not os.path.exists(path):
                raise OptionError(f"{store} was built with {flag_of(name)} {values[at]}, a local path: pass it again")
            architecture = split_architecture(values[at])[0] if name in MODEL_OPTIONS else None
            values[at] = f"{architecture}:{path}" if architecture else path
        settings[name] = _like(settings[name], values)
    return settings


def _each(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())


def _like(original: Any, values: list[str]) -> Any:
    return values[0] if isinstance(original, str) else values or None


def _local_path(name: str, value: str) -> str | None:
    path = split_architecture(value)[1] if name in MODEL_OPTIONS else value
    if "://" in value or value in ("auto", "none", "folders", "alpha"):
        return None
    return path if (is_list_file(path) if name in _LIST_OPTIONS else is_local(path)) else None


def _way_back(path: str | None, store: Store) -> str | None:
    if path is None:
        return None
    path, home = os.path.abspath(os.path.expanduser(path)), os.path.expanduser("~")
    if path.startswith(home + os.sep):
        return "~" + path.removeprefix(home)
    return "" if store.remote else os.path.relpath(path, store.root)
