"""Other people's JSON: parsing it within limits, and finding a value in it."""

import json
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from shardwriter.errors import OptionError, one_line
from shardwriter.format.headers import plain

MAX_DEPTH = 100
MAX_RECORD_BYTES = 16 << 20  # of the JSON that describes one image


def _finite(text: str) -> float | None:
    number = float(text)
    return number if math.isfinite(number) else None


# Strict readers refuse NaN and infinity, so they become None.
_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=lambda _: None)


def parse_json(text: str) -> Any:
    """Raises ValueError for anything but one JSON value within MAX_DEPTH."""
    text = text.strip()
    value, end = parse_json_at(text, 0)
    if end < len(text):
        raise json.JSONDecodeError("Extra data", text, end)
    return value


def parse_json_at(text: str, start: int) -> tuple[Any, int]:
    """The value that begins at `start`, and where it ends. Raises json.JSONDecodeError."""
    too_deep = f"it is nested more than {MAX_DEPTH} deep"
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise json.JSONDecodeError(too_deep, text, start) from None
    except json.JSONDecodeError:
        raise
    except ValueError:  # Python refuses to convert thousands of digits
        raise json.JSONDecodeError("a number has too many digits", text, start) from None
    brackets = text.count("[", start, end) + text.count("{", start, end)  # Counting them spares most values the walk.
    if brackets > MAX_DEPTH and _is_too_deep(value):
        raise json.JSONDecodeError(too_deep, text, start)
    return value, end


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        inside = (one for outer in level for one in (outer.values() if isinstance(outer, dict) else outer))
        level = [one for one in inside if isinstance(one, dict | list)]
    return bool(level)


def key_of(record: Mapping[str, Any], column: str) -> str | None:
    """The key that an option names, exactly or else without regard to case and punctuation."""
    if column in record:
        return column
    wanted = plain(column)
    return next((key for key in record if plain(key) == wanted), None)


def lookup(record: Any, column: str) -> Any:
    """The value of a key, or of a JMESPath such as `conversations[1].value`. None if there is none."""
    key = key_of(record, column) if isinstance(record, Mapping) else None
    if key is not None:
        return record[key]
    path = compile_path(column)
    if path is None:
        return None
    try:
        return path.search(record)
    except (ValueError, TypeError) as error:  # a function of the path met a value of another type
        raise OptionError(f"cannot follow the path {column!r}: {one_line(error)}") from None


@lru_cache(maxsize=64)
def compile_path(column: str) -> Any:
    """None if it is no JMESPath, such as a name with a space."""
    import jmespath

    try:
        return jmespath.compile(column)
    except (ValueError, RecursionError):
        return None
