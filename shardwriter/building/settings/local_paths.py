"""How a dataset remembers the models and files that its options name, without holding a home path.

The manifest shows only the last part of a local path. The inputs ledger keeps the ways to it, as `ways.py` makes them.
"""

import os
from collections.abc import Collection, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from shardwriter.building.settings import ways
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
_INPUT_OPTIONS = ("captions", "labels", "class_names", "regularisation", "conditioning", "mask", "reference")
_PATH_OPTIONS = (*MODEL_OPTIONS, "vae_family", *_LIST_OPTIONS, *_INPUT_OPTIONS)
_VAE_FAMILIES = ("sd", "sdxl", "sd3", "flux", "flux2", "qwen-image", "wan")  # words, even if a folder has the name


def public_settings(options: BuildOptions) -> dict[str, Any]:
    """The settings as a manifest shows them: with no local folders, and no secrets in URLs."""
    settings = options.settings()
    for name in _PATH_OPTIONS:
        values = [shown(name, one) for one in _each(settings[name])]
        settings[name] = _like(settings[name], values)
    return settings


def shown(name: str, value: str) -> str:
    """One value of the option `name`, as a manifest may show it."""
    return public_name(value) if local_path(name, value) else redact(value)


def ways_to(name: str, value: str, store: Store) -> str | list[str] | None:
    """What is stored of one value of the option `name`. None if it is no local path."""
    path = local_path(name, value)
    return None if path is None else _packed(ways.ways_to(path, store))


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
    """The ways to the local paths among the values of these options."""
    by_option = {}
    for name in _PATH_OPTIONS:
        stored = [ways_to(name, value, store) for value in _each(getattr(options, name)) if name in names]
        if any(one is not None for one in stored):
            by_option[name] = stored
    return by_option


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
    stored_ways: Ways,
    store: Store,
    passed: Sequence[str] = (),
    list_marks: Sequence[list[str]] = (),
    former_folder: str | None = None,
) -> dict[str, Any]:
    """The stored settings, with their local paths. One that is lost or in doubt may be among those `passed`."""
    settings = dict(stored)
    for name in stored_ways.keys() & settings.keys():
        values = []
        all_marks = list_marks if name == "exclude" else ()
        for value, packed, marks in zip_longest(_each(settings[name]), stored_ways[name], all_marks):
            if value is None:
                break
            if packed is None:
                values.append(value)
                continue
            paths = ways.follow(_unpacked(packed), store, former_folder)
            found = _existing(paths, name, value, passed)
            if not found:
                found = [one for one in passed if _is_the_same(one, value, marks)][:1]
            if len(found) != 1:
                raise _not_found(store, name, value, found, has_others=len(stored_ways[name]) > 1)
            values.append(found[0])
        settings[name] = _like(settings[name], values)
    return settings


def _existing(paths: Sequence[str], name: str, value: str, passed: Sequence[str]) -> list[str]:
    """What the stored value of the option `name` may be now, with its full path."""
    if "*" in value:  # In --mask 'masks/*_mask.png', the star stands for an image's name.
        folders = [os.path.dirname(path) for path in paths]
        return [os.path.join(one, value) for one in ways.without_copies(list(filter(os.path.isdir, folders)))]

    existing = list(filter(os.path.exists, paths))
    real_passed = {os.path.realpath(one) for one in passed}
    confirmed = [path for path in existing if os.path.realpath(path) in real_passed]
    found = confirmed[:1] or ways.without_copies(existing)
    architecture = split_architecture(value)[0] if name in MODEL_OPTIONS else None
    return [f"{architecture}:{path}" for path in found] if architecture else found


def _not_found(store: Store, name: str, value: str, candidates: Sequence[str], has_others: bool) -> OptionError:
    flag = flag_of(name)
    if candidates:
        problem = f"which may now be either {' or '.join(candidates)}: pass the right one with {flag}"
        if has_others and name != "exclude":  # Only the stored values of --exclude stay beside a given one.
            problem += ", along with the other values of that flag"
    else:
        problem = f"a local path that cannot be found from here: pass it again, or pass {flag} none to go without it"
    return OptionError(f"{store} was built with {flag} {value}, {problem}")


def _packed(some: list[str]) -> str | list[str]:
    """A single way is stored as a text, and none as an empty text."""
    return some if len(some) > 1 else "".join(some)


def _unpacked(packed: str | list[str]) -> list[str]:
    return _each(packed) if packed else []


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
    if "://" in value or value in (*LABEL_WORDS, "alpha") or (name == "vae_family" and value in _VAE_FAMILIES):
        return None
    if name in _LIST_OPTIONS:
        return value if is_list_file(value) else None
    path = split_architecture(value)[1] if name in MODEL_OPTIONS else value
    return path if is_local(path) else None
