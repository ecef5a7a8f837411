"""Which of the settings that hold for a whole dataset an update or an append goes on with."""

from collections.abc import Mapping
from typing import Any

from shardwriter.building.stored.source_records import PER_SOURCE
from shardwriter.encoders.locate import public_name
from shardwriter.format.sample import COMPANIONS

_FIELDS_OF = {
    "vae": ["latent"],
    "flip": ["latent_flip"],
    "clip": ["clip_image", "clip_text"],
    "text_encoder": ["text_hidden"],
}


def forgets_lists(given: Mapping[str, Any]) -> bool:
    """A given --exclude joins the stored ones, unless `none` is among its values."""
    value = given.get("exclude", "")
    return value in (None, "none") or (isinstance(value, list | tuple) and (not value or "none" in value))


def without_none(given: Mapping[str, Any]) -> dict[str, Any]:
    """The command line gives a flag that may be repeated as a list, so there `none` is one of the values."""
    plain = dict(given)
    for name in ("include", "exclude", "drop"):
        if isinstance(given.get(name), list | tuple) and "none" in given[name]:
            plain[name] = [value for value in given[name] if value != "none"] or None
    return plain


def carried_over(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The stored settings that still make sense beside the given ones."""
    kept = {name: value for name, value in stored.items() if value is not None and name != "exclude"}
    if given.get("vae") and public_name(str(given["vae"])) != public_name(kept.get("vae", "")):
        kept = {name: value for name, value in kept.items() if not name.startswith("vae_")}
    back = {encoder.name for encoder in given.get("encoders") or ()}  # asking for an encoder undoes dropping it
    back.update(field for name, fields in _FIELDS_OF.items() if given.get(name) for field in fields)
    kept["drop"] = [name for name in kept.get("drop", ()) if name not in back] or None
    return kept


def fixed_for_an_append(settings: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that must be as they were. A source may have its masks elsewhere, but it must have them."""
    fixed = {name: value for name, value in settings.items() if name not in PER_SOURCE}
    for name in COMPANIONS:
        if bool(settings[name]) != bool(stored[name]) or "alpha" in (settings[name], stored[name]):
            fixed[name] = settings[name]
    return fixed
