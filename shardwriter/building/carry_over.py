"""Which of a dataset's stored settings an update or an append goes on with."""

import os
from collections.abc import Mapping
from typing import Any

from shardwriter import values
from shardwriter.encoders.locate import public_name
from shardwriter.format.sample import COMPANIONS
from shardwriter.options import CAPTIONS, INPUTS, BuildOptions

_FIELDS_OF = {
    "vae": ["latent"],
    "flip": ["latent_flip"],
    "clip": ["clip_image", "clip_text"],
    "text_encoder": ["text_hidden"],
}


def carried_over(
    stored: dict[str, Any], given: Mapping[str, Any], source_name: str | None
) -> tuple[dict[str, Any], Mapping[str, Any]]:
    """The stored settings that still make sense beside the given ones, and the given ones."""
    stored = {name: value for name, value in stored.items() if value is not None}
    if given.get("vae") and public_name(str(given["vae"])) != public_name(stored.get("vae", "")):
        stored = {name: value for name, value in stored.items() if not name.startswith("vae_")}
    back = {encoder.name for encoder in given.get("encoders") or ()}  # asking for an encoder undoes dropping it
    back.update(field for name, fields in _FIELDS_OF.items() if given.get(name) for field in fields)
    stored["drop"] = [name for name in stored.get("drop", ()) if name not in back]
    if not given.get("append"):
        return stored | {"source_name": source_name}, given
    if not given.get("update"):
        stored = {name: value for name, value in stored.items() if name not in ("limit", "positions")}
    if given.get("captions"):  # a later update of every source needs every table
        tables = [os.path.abspath(one) if os.path.exists(one) else one for one in values.texts(given["captions"]) or ()]
        given = {**given, "captions": list(dict.fromkeys([*stored.get("captions", ()), *tables]))}
    return stored, given


def after_append(
    settings: Mapping[str, Any], stored: Mapping[str, Any], options: BuildOptions
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings to store, and those that must be as they were. How a source is read is its own affair."""
    own = options.settings(INPUTS, CAPTIONS).keys() - {"captions"} | {"label_column"}
    kept = {**settings, **{name: stored[name] for name in own if name in stored}}
    free = {"captions", "labels", *(name for name in COMPANIONS if bool(kept[name]) == bool(stored.get(name)))}
    return kept, {name: value for name, value in kept.items() if name not in free}
