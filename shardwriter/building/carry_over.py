"""Which of a dataset's stored settings an update or an append goes on with."""

import os
from collections.abc import Mapping
from typing import Any

from shardwriter import values
from shardwriter.building.references import local_path
from shardwriter.encoders.locate import public_name
from shardwriter.format.sample import COMPANIONS
from shardwriter.options import CAPTIONS, INPUTS, BuildOptions
from shardwriter.storage import redact

_FIELDS_OF = {
    "vae": ["latent"],
    "flip": ["latent_flip"],
    "clip": ["clip_image", "clip_text"],
    "text_encoder": ["text_hidden"],
}


def added_to(given: Mapping[str, Any]) -> dict[str, list[str]]:
    """The options whose given values join the stored ones, with those values.

    What a list has removed must not come back because another list is given, and an update of every
    source needs the table of each. `none` among the values starts afresh.
    """
    names = ("exclude", "captions") if given.get("append") else ("exclude",)
    lists = {name: _as_list(name, given[name]) for name in names if given.get(name)}
    return {name: some for name, some in lists.items() if some and "none" not in some}


def without_none(given: Mapping[str, Any]) -> dict[str, Any]:
    """The command line gives a flag that may be repeated as a list, so there `none` is one of the values."""
    plain = dict(given)
    for name in ("include", "exclude", "drop"):
        if isinstance(given.get(name), list | tuple) and "none" in given[name]:
            plain[name] = [value for value in given[name] if value != "none"] or None
    return plain


def carried_over(
    stored: dict[str, Any], given: Mapping[str, Any], added: Mapping[str, list[str]], source_name: str | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The stored settings that still make sense beside the given ones, and the given ones."""
    stored, given = {name: value for name, value in stored.items() if value is not None}, dict(given)
    if given.get("vae") and public_name(str(given["vae"])) != public_name(stored.get("vae", "")):
        stored = {name: value for name, value in stored.items() if not name.startswith("vae_")}
    back = {encoder.name for encoder in given.get("encoders") or ()}  # asking for an encoder undoes dropping it
    back.update(field for name, fields in _FIELDS_OF.items() if given.get(name) for field in fields)
    stored["drop"] = [name for name in stored.get("drop", ()) if name not in back] or None
    for name, more in added.items():
        joined = {redact(value): value for value in (*stored.get(name, ()), *more)}
        given[name] = list(joined.values())
    if not given.get("append"):
        return stored | {"source_name": source_name}, given
    if not given.get("update"):
        stored = {name: value for name, value in stored.items() if name not in ("limit", "positions")}
    return stored, given


def own_affairs(added: Mapping[str, list[str]]) -> set[str]:
    """The options that an appended source may set for itself, while the dataset keeps its stored values."""
    return (BuildOptions().settings(INPUTS, CAPTIONS).keys() | {"label_column"}) - added.keys()


def after_append(
    settings: Mapping[str, Any], stored: Mapping[str, Any], added: Mapping[str, list[str]]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings to store, and those that must be as they were."""
    kept = {**settings, **{name: stored[name] for name in own_affairs(added)}}
    free = {*added, "labels", *(name for name in COMPANIONS if bool(kept[name]) == bool(stored[name]))}
    return kept, {name: value for name, value in kept.items() if name not in free}


def _as_list(name: str, given: Any) -> list[str]:
    """With absolute paths, as the stored values have."""
    try:
        some = values.texts(given) or []
    except ValueError:  # parsing the options says what is wrong with it
        return []
    return [os.path.abspath(os.path.expanduser(one)) if local_path(name, one) else one for one in some]
