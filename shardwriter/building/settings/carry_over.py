"""Which of a dataset's stored settings a later command goes on with, and which it may change.

An update starts from the stored settings and may change any of them. An append starts from them too, and may change
only those that each source has for itself. Any other command must give the same settings again.
"""

from collections.abc import Collection, Mapping
from typing import Any

from shardwriter.building.stored.source_records import PER_SOURCE
from shardwriter.encoders import ENCODERS_OF
from shardwriter.encoders.locate import public_name
from shardwriter.errors import BuildError
from shardwriter.format.sample import COMPANIONS
from shardwriter.options import BuildOptions, flag_of
from shardwriter.storage import Store


def forgets_lists(flags: Mapping[str, Any]) -> bool:
    """A given --exclude joins the stored ones, unless it is empty or `none` is among its values."""
    if "exclude" not in flags:
        return False
    value = flags["exclude"]
    if isinstance(value, list | tuple):
        return not value or "none" in value
    return value in (None, "none")


def without_none(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The command line gives a flag that may be repeated as a list, so there `none` is one of the values."""
    plain = dict(flags)
    for name in ("include", "exclude", "repeats", "drop", "reference"):
        if isinstance(flags.get(name), list | tuple) and "none" in flags[name]:
            plain[name] = [value for value in flags[name] if value != "none"] or None
    return plain


def carried_over(stored: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """The stored settings that still make sense beside the flags. Each source sees to its own --exclude."""
    kept = {name: value for name, value in stored.items() if value is not None and name != "exclude"}
    is_another_vae = flags.get("vae") and public_name(str(flags["vae"])) != public_name(kept.get("vae", ""))
    if is_another_vae:
        kept = {name: value for name, value in kept.items() if not name.startswith("vae_")}

    # Asking for an encoder undoes an earlier --drop of it.
    asked_for = {encoder.name for encoder in flags.get("encoders") or ()}
    for option, encoders in ENCODERS_OF.items():
        if flags.get(option):
            asked_for.update(name for name in encoders if not name.endswith("_flip"))
    if flags.get("flip"):
        asked_for.update(["latent_flip", "reference_latents_flip"])
    kept["drop"] = [name for name in kept.get("drop", ()) if name not in asked_for] or None
    return kept


def refuse_other_settings(
    store: Store, stored: Mapping[str, Any], wanted: Mapping[str, Any], flags: Collection[str], append: bool
) -> None:
    """For a command that may not change the settings of the whole dataset."""
    if append:
        wanted = _fixed_for_an_append(wanted, stored)
    differing = [name for name, value in wanted.items() if stored[name] != value]
    if not differing:
        return
    told = "; ".join(
        f"{flag_of(one)} was {_shown(one, stored[one])} and is now {_shown(one, wanted[one])}" for one in differing
    )
    if append:
        remedy = "append with the stored ones, which need no flag, and then change them with --update and every source"
    else:
        # An update keeps the stored value of a flag that is left out, and adds to the stored --exclude.
        unset = [unsetting_flag(name) for name in differing if name not in flags or name == "exclude"]
        remedy = f"pass {' '.join(['--update', *unset])} to change them, or build into a new folder"
    raise BuildError(f"{store} was built with other settings ({told}): {remedy}")


def _fixed_for_an_append(wanted: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that must be as they were. A source may have its masks elsewhere, but it must have them."""
    fixed = {name: value for name, value in wanted.items() if name not in PER_SOURCE}
    for name in COMPANIONS:
        if bool(wanted[name]) != bool(stored[name]) or "alpha" in (wanted[name], stored[name]):
            fixed[name] = wanted[name]
    return fixed


def unsetting_flag(name: str) -> str:
    """The flag that restores an option's default."""
    flag, default = flag_of(name), getattr(BuildOptions, name)
    if default is False:
        return flag.replace("--no-", "--") if flag.startswith("--no-") else flag.replace("--", "--no-")
    if name == "background":
        return f"{flag} white"
    return f"{flag} {'none' if default is None else default}"


def _shown(name: str, value: Any) -> str:
    if isinstance(value, list):
        is_size = name in ("size", "buckets")
        return ("x" if is_size else ",").join(map(str, value))
    if value is None or value is False:
        return "not set"
    return "set" if value is True else str(value)
