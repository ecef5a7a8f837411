"""Parsers for the values of options and keywords, and `checked`, which applies one.

A parser takes what a person types or what Python code passes, and returns the value in one form. Given that form, it
returns it again. For anything else it raises a ValueError whose text ends the sentence "--size takes ...".
"""

import codecs
import copy
import json
import math
import operator
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from shardwriter.errors import OptionError

T = TypeVar("T")
Parser = Callable[[Any], Any]
StorageOptions = Mapping[str, Any] | str  # what `mapping` takes: settings for fsspec, or the same as JSON

MAX_REPEATS = 1000  # A larger number in the name of a kohya folder is a year or a date.

_BYTE_COUNT = re.compile(r"(?P<number>\d+(?:\.\d+)?) ?(?P<prefix>[kmgt]?)(?P<binary>i?)b?")
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def checked(name: str, value: object, parse: Callable[[Any], T]) -> T:
    """The parsed value, or an OptionError that names it. `name` is a flag, such as "--size", or a keyword.

    >>> checked("epoch", -1, whole(0))
    OptionError: epoch= takes a whole number from 0 up, not -1
    """
    try:
        return parse(value)
    except ValueError as error:
        shown = name if name.startswith("--") else f"{name}="
        if holds_secrets(name):
            raise OptionError(f"{shown} takes {error}") from None
        raise OptionError(f"{shown} takes {error}, not {value!r}") from None


def holds_secrets(name: str) -> bool:
    """Whether the value of this flag or keyword must stay out of messages."""
    return name.replace("-", "_").endswith("storage_options")


def whole(least: int, most: int | None = None) -> Callable[[Any], int]:
    """Makes a parser of whole numbers from `least` to `most`."""
    expected = f"a whole number from {least} up" if most is None else f"a whole number from {least} to {most}"

    def parse(value: Any) -> int:
        try:
            number = int(value) if isinstance(value, str) else operator.index(value)
        except (TypeError, ValueError):
            raise ValueError(expected) from None
        if isinstance(value, bool) or number < least or (most is not None and number > most):
            raise ValueError(expected)
        return number

    return parse


def share(value: Any) -> float:
    expected = "a share from 0 to 1, such as 0.1 or 10%"
    typed = str(value).strip()
    try:
        number = float(typed.removesuffix("%"))
    except ValueError:
        raise ValueError(expected) from None
    if typed.endswith("%"):
        number /= 100
    if not 0 <= number <= 1:
        raise ValueError(expected)
    return number


def size(value: Any) -> tuple[int, int]:
    """The width and the height. One number is a square."""
    sides = list(value) if isinstance(value, tuple | list) else re.split("[xX×]", str(value))
    if len(sides) == 1:
        sides.append(sides[0])
    try:
        width, height = map(whole(1), sides)
    except ValueError:
        raise ValueError("N or WIDTHxHEIGHT in pixels, such as 512 or 768x512") from None
    return width, height


def area(value: Any) -> tuple[int, int]:
    """Like `size`, but it refuses a list, since to other tools [512, 1024] means two resolutions."""
    if isinstance(value, list) and len(value) > 1:
        raise ValueError('one area, such as 512 or "768x512"')
    return size(value)


def resolutions(value: Any) -> list[int]:
    """Ascending, and each once. Text has commas between them."""
    several = value if isinstance(value, list | tuple) else str(value).split(",")
    try:
        sides = sorted(set(map(whole(1), several)))
    except ValueError:
        sides = []
    if not sides:
        raise ValueError("one or more numbers of pixels, such as 512,768,1024")
    return sides


def byte_count(value: Any) -> int:
    match = _BYTE_COUNT.fullmatch(str(value).strip().lower())
    count = 0
    if match:
        base = 1024 if match["binary"] else 1000
        count = int(float(match["number"]) * base ** _POWERS[match["prefix"]])
    if count == 0:
        raise ValueError("a number of bytes, such as 256MB or 1GiB")
    return count


def one_of(*choices: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if value not in choices:
            raise ValueError("one of " + ", ".join(choices))
        return str(value)

    return parse


def flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("True or False")
    return value


def text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("a name or a path")
    return str(os.fspath(value))


def path(value: Any) -> str:
    """Text that may name a file, so that the signature of `build` offers a Path for it."""
    return text(value)


def colour(value: Any) -> tuple[int, int, int]:
    from PIL import ImageColor  # Pillow is slow to import, and --help does not need it.

    try:
        red, green, blue = map(whole(0, 255), ImageColor.getrgb(value) if isinstance(value, str) else value)
    except (TypeError, ValueError):
        raise ValueError("a colour, such as black or '#808080'") from None
    return red, green, blue


def encoding(value: Any) -> str:
    try:
        "".encode(value)
    except (LookupError, TypeError):
        raise ValueError("a text encoding, such as cp1252, shift_jis or gbk") from None
    return codecs.lookup(value).name


def mapping(value: Any) -> dict[str, Any]:
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        parsed = None
    if not isinstance(parsed, Mapping):
        raise ValueError('a JSON object, such as {"profile": "work"}')
    # `copy` keeps the class of a dict, which may say what kind of store the settings are for.
    return copy.copy(parsed) if isinstance(parsed, dict) else dict(parsed)


def texts(value: Any) -> list[str] | None:
    """One value or several. An empty list is the same as none."""
    several = value if isinstance(value, list | tuple) else [value]
    return [text(one) for one in several] or None


def words(value: Any) -> str:
    if not isinstance(value, str) or not value.strip(", ") or not value.isprintable():
        raise ValueError("some words on one line")
    return value.lstrip(", ")


def repeats(value: Any) -> list[str] | None:
    """One or several texts of the form GLOB=N, or a mapping from globs to counts."""
    if isinstance(value, Mapping):
        value = [f"{glob}={count}" for glob, count in value.items()]
    rules = value if isinstance(value, list | tuple) else [value]
    return [f"{glob}={count}" for glob, count in map(glob_and_count, rules)] or None


def glob_and_count(rule: Any) -> tuple[str, int]:
    match = re.fullmatch(r"(.+)=([1-9]\d{0,3})", str(rule))
    if not match or int(match[2]) > MAX_REPEATS:
        raise ValueError(f"GLOB=N with N from 1 to {MAX_REPEATS}, such as 'faces/*=3'")
    return match[1], int(match[2])


def field_names(value: Any) -> list[str]:
    """A list of names, or one text with commas between them. A comma within `metadata["..."]` is part of the name."""
    if isinstance(value, str):
        value = [name.strip() for name in re.findall(r"(?:\[[^\]]*\]|[^,])+", value)]
    if not isinstance(value, list | tuple) or not value or not all(isinstance(name, str) and name for name in value):
        raise ValueError("names of fields, such as key,caption")
    return list(dict.fromkeys(value))


def paths(value: Any) -> list[str] | None:
    """Like `texts`, for values that may name files."""
    return texts(value)


def address(value: Any) -> str | None:
    """Of a Ray cluster. True asks for one on this machine, and False for none."""
    if isinstance(value, bool):
        return "local" if value else None
    return text(value)


def number(value: Any) -> float:
    try:
        parsed = float(value)
    except (TypeError, ValueError):
        parsed = math.nan
    if not math.isfinite(parsed):
        raise ValueError("a number")
    return parsed


def positive(value: Any) -> float:
    if number(value) <= 0:
        raise ValueError("a number above 0")
    return number(value)


def encoders(value: Any) -> tuple[Any, ...]:
    needed = ("name", "fields", "reads", "identity", "chunk_size", "prepare", "encode")

    def is_encoder(one: Any) -> bool:
        return all(hasattr(one, name) for name in needed) and one.reads in ("pixels", "captions")

    if not isinstance(value, list | tuple) or not all(map(is_encoder, value)):
        raise ValueError(f"a list of objects with {', '.join(needed)}, where reads is 'pixels' or 'captions'")
    if not all(_is_json_dict(one.identity) for one in value):
        raise ValueError("encoders whose identity is a dict that JSON can hold, such as {'version': 1}")
    return tuple(value)


def _is_json_dict(value: Any) -> bool:
    try:
        json.dumps(value, sort_keys=True)
    except (TypeError, ValueError):
        return False
    return isinstance(value, dict)
