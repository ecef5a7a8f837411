"""What all sources share in finding a sample's references, which --reference names.

A sample never loses a reference unnoticed. It goes without one only where that is evident, as in an empty cell, or
where --optional-references allows it. In every other case it is rejected.
"""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from shardwriter.errors import Rejected
from shardwriter.storage import redact

T = TypeVar("T")

BAD_REFERENCE = "bad reference"
NO_REFERENCE = "no reference"
UNNUMBERED = -1  # stands for the number of a.png, beside those of a_0.png and a_1.png


def shown(given: str) -> str:
    """A value of --reference in a reject. Those are stored, so it has only the last part of a path."""
    return f"--reference {redact(given).rstrip('/').rpartition('/')[2]}"


def none_found(given: str) -> Rejected:
    """For a sample to which this value of --reference gives nothing."""
    return Rejected(NO_REFERENCE, f"{shown(given)} has none for it; --optional-references keeps it so")


def in_numeric_order(by_number: Mapping[int, T], first: int, given: str) -> list[T]:
    """One sample's references from one value of --reference. Their numbers must count up from `first`."""
    numbers = sorted(by_number)
    if UNNUMBERED in numbers and len(numbers) > 1:
        raise Rejected(BAD_REFERENCE, f"{shown(given)} has one without a number, and number {numbers[1]}")
    for expected, number in enumerate(numbers, first):
        if number not in (expected, UNNUMBERED):
            detail = f"{shown(given)} has its number {number}, but not its number {expected}"
            raise Rejected(NO_REFERENCE, detail)
    return [by_number[number] for number in numbers]


def values_in(cell: Any) -> list[Any]:
    """A cell is empty, or holds one picture or a list. In a CSV file, a list is written as JSON."""
    if isinstance(cell, str) and cell.startswith("["):
        with suppress(ValueError):
            cell = json.loads(cell)
    if cell is None or (isinstance(cell, str) and not cell.strip()):
        return []
    if getattr(cell, "ndim", 0) == 4:  # Pictures of one size may be stacked.
        return list(cell)
    return list(cell) if isinstance(cell, list | tuple) else [cell]


def members_named(given: str, suffixes: Iterable[str]) -> dict[int, str]:
    """By number, the members of a shard's sample that `given` names: ref.png, or ref_0.png, ref0.png or ref.0.png."""
    named = {}
    for suffix in suffixes:
        match = re.fullmatch(rf"{re.escape(given.lower())}(?:[_.]?(\d+))?(?:\.[a-z]\w*)?", suffix)
        if match:
            named[int(match[1]) if match[1] else UNNUMBERED] = suffix
    return named
