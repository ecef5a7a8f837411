"""Two ways in which a stored array differs from the one that a trainer gets. Its encoder's identity declares them.

    "dtypes": {"text_hidden": "bfloat16"}                       npy has no such type, so the bits are stored as uint16
    "padded": {"text_hidden": {"axis": 0, "length": 512}}       the zeros at the end of this axis are left out

For a field of captions, the axis is counted within one caption's row. The length is None where no length is fixed.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

_EXPONENT_BITS = 0x7F80  # of a bfloat16. All of them are set in NaN and in infinity.
_NAN_BITS = 0x7FC0


class Padding(NamedTuple):
    axis: int
    length: int | None


def _declared(identity: Mapping[str, Any], key: str, field: str) -> Any:
    """A user's encoder may have these keys in its identity for a purpose of its own."""
    by_field = identity.get(key)
    return by_field.get(field) if isinstance(by_field, Mapping) else None


def is_bfloat16(identity: Mapping[str, Any], field: str) -> bool:
    return bool(_declared(identity, "dtypes", field) == "bfloat16")


def padding_of(identity: Mapping[str, Any], field: str) -> Padding | None:
    declared = _declared(identity, "padded", field)
    if not isinstance(declared, Mapping) or "axis" not in declared:
        return None
    return Padding(declared["axis"], declared.get("length"))


def to_bfloat16_bits(values: np.ndarray) -> np.ndarray:
    """Rounds to the nearest bfloat16, and a tie to the even one, as torch does."""
    bits = values.astype(np.float32).reshape(-1).view(np.uint32)
    is_odd = (bits >> 16) & 1
    rounded = ((bits + 0x7FFF + is_odd) >> 16).astype(np.uint16).reshape(values.shape)
    rounded[np.isnan(values)] = _NAN_BITS
    return rounded


def from_bfloat16_bits(bits: np.ndarray) -> np.ndarray:
    """The same values as float32, of which a bfloat16 is the upper half."""
    widened = bits.astype(np.uint32)
    widened <<= 16
    return widened.view(np.float32)


def is_finite(stored: np.ndarray | float, bfloat16: bool) -> bool:
    if bfloat16 and isinstance(stored, np.ndarray):
        return not np.any(stored & _EXPONENT_BITS == _EXPONENT_BITS)
    return bool(np.isfinite(stored).all())


def copy_padded(row: np.ndarray, into: np.ndarray, axis: int) -> None:
    """Fills `into` with the row and then zeros. A row that is longer along the axis is cut."""
    row, into = row.swapaxes(0, axis), into.swapaxes(0, axis)
    into[: len(row)] = row[: len(into)]
    into[len(row) :] = 0


def stack_padded(rows: Sequence[np.ndarray], axis: int) -> np.ndarray:
    """One array of rows that differ in length along the axis, with zeros after the shorter ones."""
    longest = max(rows, key=lambda row: row.shape[axis])
    stacked = np.empty((len(rows), *longest.shape), longest.dtype)
    for row, into in zip(rows, stacked):
        copy_padded(row, into, axis)
    return stacked


def unpadded_length(row: np.ndarray, axis: int) -> int:
    """The row's length along the axis, without the zeros at its end."""
    row = row.swapaxes(0, axis)
    if not len(row) or row[-1].any():  # Most rows have no padding, and need not be read.
        return len(row)
    used = np.flatnonzero(row.any(axis=tuple(range(1, row.ndim))))
    return int(used[-1]) + 1 if len(used) else 0
