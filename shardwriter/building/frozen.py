"""A base for frozen dataclasses that hold numpy arrays, which `frozen=True` alone would leave writable."""

from typing import Any

import numpy as np


class FrozenArrays:
    """Makes array fields read-only, and compares them by content. Declare the subclass with `eq=False`."""

    def __post_init__(self) -> None:
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                value.flags.writeable = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Arrays come out of a pickle writable."""
        vars(self).update(state)
        self.__post_init__()

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return all(_equal(value, vars(other)[name]) for name, value in vars(self).items())


def _equal(ours: object, theirs: Any) -> bool:
    if isinstance(ours, np.ndarray):
        return np.array_equal(ours, theirs)
    return bool(ours == theirs)
