"""From the values that Python code, tables and Arrow give, to captions, labels and metadata."""

import json
import numbers
import os
import re
import reprlib
import unicodedata
from decimal import Decimal
from typing import Any

import numpy as np

from shardwriter.errors import Rejected
from shardwriter.format.json_values import parse_json


def captions(*values: Any) -> list[str]:
    """The distinct captions in these values, each of which is one caption or a list of them. Raises Rejected."""
    found: list[str] = []
    for value in values:
        for caption in value if isinstance(value, list | tuple | np.ndarray) else [value]:
            if caption is None or caption != caption:  # pandas marks a missing value with NaN
                continue
            if not isinstance(caption, str) or has_lone_surrogates(caption):
                raise Rejected("bad record", f"the caption {caption!r:.100} is not text")
            if caption.strip():
                found.append(caption.strip())
    return list(dict.fromkeys(found))


def has_lone_surrogates(text: str) -> bool:
    """UTF-8 cannot hold those."""
    return not text.isascii() and re.search("[\ud800-\udfff]", text) is not None


def label(value: Any) -> int | str | None:
    """A class's number or name. None for a missing one, which may be written as "", NaN or -1. Raises Rejected."""
    if getattr(value, "ndim", None) == 0:  # a scalar of numpy's or torch's
        value = value.item()
    if value is None:
        return None
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value.strip()) or None
    if isinstance(value, numbers.Real):
        number: Any = value  # mypy knows too few of a Real's operators
        if number != number or number == -1:
            return None
        if 0 <= number < 2**63 and number % 1 == 0:
            return int(number)
    raise Rejected("bad record", f"the label {value!r:.100} is neither a whole number from 0 up nor a class name")


def is_label(value: Any) -> bool:
    try:
        label(value)
    except Rejected:
        return False
    return True


def metadata(value: Any) -> Any:
    """As JSON holds it. JSON has no NaN, and strict readers refuse one, so that becomes None."""
    if type(value) in (str, int, bool):
        return value
    try:
        return parse_json(json.dumps(value, default=_plain))
    except (TypeError, ValueError, RecursionError) as error:
        raise Rejected("bad record", f"cannot store {reprlib.repr(value)}: {error}") from error


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Decimal):
        return float(value)
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")
