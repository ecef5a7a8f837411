"""What each name in a filter means, and what can be asked of it.

A name that a batch has for something of its own, such as `key`, never means the metadata of that name. A metadata key
holds numbers, text or other JSON. In a key of numbers or of text, a value of another type counts as missing.
"""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from shardwriter.errors import OptionError, did_you_mean
from shardwriter.format.fields import RESERVED_NAMES, Origin, stored_fields
from shardwriter.format.manifest import Manifest
from shardwriter.format.sample import NO_LABEL
from shardwriter.format.value_names import NUMBERS, TEXTS, name_of, subscript
from shardwriter.format.values import ShardValues

Test = Callable[[ShardValues], np.ndarray]
Holds = Literal["numbers", "text", "JSON", "nothing"]

_log = logging.getLogger(__name__)
_TYPES_HELD: dict[Holds, Any] = {"numbers": int | float, "text": str}
_HOLDS_OF_TYPE: dict[str, Holds] = {
    "number": "numbers",
    "integer": "numbers",
    "boolean": "numbers",
    "string": "text",
    "unknown": "nothing",
}


@dataclass(frozen=True)
class Operand:
    """Something that a filter can test."""

    name: str  # as `ShardValues` knows it
    holds: Holds
    hint: str = ""  # ends an error about it
    lowered: bool = False  # It was written with `.lower()`.

    def each(self, values: ShardValues, test: Callable[[Any], object]) -> np.ndarray:
        """Applies a test in Python to each value. A missing one fails it."""
        found: Iterable[Any] = values[self.name]
        if self.holds == "text":
            found = (text if isinstance(text, str) else None for text in found)
        if self.lowered:
            found = (text and text.lower() for text in found)
        return np.array([value is not None and bool(test(value)) for value in found], bool)

    def missing(self, values: ShardValues) -> np.ndarray:
        if self.holds == "numbers":
            return np.asarray(np.isnan(values.numbers(self.name)))
        if self.holds == "text":
            return ~values.has_text(self.name)
        return ~self.each(values, lambda _: True)

    def among(self, wanted: list[Any]) -> Test:
        """Whether the value equals one of these. None stands for a missing one."""
        present = [value for value in wanted if value is not None]
        # A batch has -1 for a missing label, and the empty text for a missing caption or class.
        stand_ins = {"label": NO_LABEL, "label_name": "", "caption": ""}
        takes_missing = len(present) < len(wanted) or stand_ins.get(self.name) in present
        equals = self._equals_one_of(present)
        if takes_missing:
            return lambda values: equals(values) | self.missing(values)
        return equals

    def _equals_one_of(self, wanted: list[Any]) -> Test:
        if self.holds == "numbers":
            numbers = np.array(wanted, np.float64)
            return lambda values: np.isin(values.numbers(self.name), numbers)
        if self.holds != "text":
            return lambda values: self.each(values, wanted.__contains__)
        texts = frozenset(wanted)
        if self.lowered:
            return lambda values: self.each(values, texts.__contains__)
        return lambda values: values.has_text(self.name, texts)


@dataclass
class Scope:
    """Finds the operands of one filter, and remembers which it has found."""

    manifest: Manifest
    type_of_key: Callable[[str], str]
    names: list[str] = field(default_factory=list)
    types: dict[str, str] = field(default_factory=dict)  # of the metadata keys among them

    def named(self, name: str) -> Operand:
        has_namesake = name in self.manifest.metadata
        hint = f"; for the metadata of that name, write {subscript(name)}" if has_namesake else ""
        if name in (*NUMBERS, *TEXTS, "captions"):
            if name == "source" and has_namesake and name not in self.names:
                _log.warning(f"In a filter, source is where a sample came from{hint}")
            holds: Holds = "numbers" if name in NUMBERS else "text" if name in TEXTS else "JSON"
            return self._found(Operand(name, holds, hint))
        stored = stored_fields(self.manifest).get(name)
        if name in RESERVED_NAMES or (stored and stored.origin is Origin.MEMBER):
            raise OptionError(f"a filter cannot test the field {name!r}{hint}")
        return self.metadata(name)

    def metadata(self, key: str) -> Operand:
        if key not in self.types:
            self.types[key] = self.type_of_key(key)
        return self._found(Operand(name_of(key), _HOLDS_OF_TYPE.get(self.types[key], "JSON")))

    def check_value(self, operand: Operand, value: Any) -> None:
        """Refuses a value that the operand can never have, which is most likely a slip."""
        if not isinstance(value, _TYPES_HELD.get(operand.holds, object)):
            raise OptionError(
                f"{operand.name} holds {operand.holds}, which cannot be compared with {value!r}{operand.hint}"
            )
        if isinstance(value, int) and abs(value) >= 2**53:
            raise OptionError(f"a filter compares numbers to 53 bits, too few for {value}: store such ids as text")
        classes = self.manifest.class_names
        if operand.name == "label_name" and not operand.lowered and value and value not in classes:
            raise OptionError(f"there is no class {value!r}{did_you_mean(value, classes)}{operand.hint}")

    def _found(self, operand: Operand) -> Operand:
        if operand.name not in self.names:
            self.names.append(operand.name)
        return operand
