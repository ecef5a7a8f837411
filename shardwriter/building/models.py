"""How a dataset remembers its models, without holding a home path and without importing torch."""

import os
from collections.abc import Mapping
from typing import Any

from shardwriter.encoders import MODEL_OPTIONS
from shardwriter.encoders.locate import is_local, public_name, split_architecture, weights_stamp
from shardwriter.errors import OptionError
from shardwriter.options import BuildOptions, flag_of
from shardwriter.storage import Store


def public_settings(options: BuildOptions) -> dict[str, Any]:
    settings = options.settings()
    return settings | {name: public_name(settings[name]) for name in MODEL_OPTIONS if settings[name]}


def model_notes(options: BuildOptions, store: Store) -> dict[str, dict[str, str | None]]:
    """For each model, a stamp of its files and, if they are local, a way back to them."""
    chosen = {name: model for name in MODEL_OPTIONS if (model := getattr(options, name))}
    return {name: {"stamp": weights_stamp(model), "path": _way_back(model, store)} for name, model in chosen.items()}


def inherited_settings(
    stored: Mapping[str, Any], notes: Mapping[str, Any], given: Mapping[str, Any], store: Store
) -> dict[str, Any]:
    settings = dict(stored)
    for name in MODEL_OPTIONS:
        if name in given or name not in notes or notes[name]["path"] is None:
            continue
        architecture, _ = split_architecture(settings[name])
        path = os.path.normpath(os.path.join(store.root, os.path.expanduser(notes[name]["path"])))
        if not notes[name]["path"] or not os.path.exists(path):
            raise OptionError(f"{store} was built with the local model {settings[name]}: pass {flag_of(name)} again")
        settings[name] = f"{architecture}:{path}" if architecture else path
    return settings


def _way_back(model: str, store: Store) -> str | None:
    """None for a model from the hub, and empty where no path can be kept."""
    _, path = split_architecture(model)
    if not is_local(path):
        return None
    path, home = os.path.abspath(os.path.expanduser(path)), os.path.expanduser("~")
    if path.startswith(home + os.sep):
        return "~" + path.removeprefix(home)
    return "" if store.remote else os.path.relpath(path, store.root)
