"""The Parquet type of each exported value, which must be settled before the first row is written.

JSON lets a key hold anything in each sample. Where all its values are of one kind they get that type, and otherwise
each is written as its JSON text.
"""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

_KIND_OF_TYPE = {bool: "boolean", float: "float", str: "text"}
_TYPE_OF_KINDS: list[tuple[set[str], Any]] = [  # The first that covers all of a key's kinds is taken.
    ({"text"}, pa.string()),
    ({"boolean"}, pa.bool_()),
    ({"integer", "long integer"}, pa.int64()),
    ({"integer", "float"}, pa.float64()),
    ({"list of text"}, pa.list_(pa.string())),
    ({"list of integer", "list of long integer"}, pa.list_(pa.int64())),
    ({"list of integer", "list of float"}, pa.list_(pa.float64())),
]


def kinds_of(values: Iterable[Any]) -> set[str]:
    """A missing value and an empty list fit with any other, and so have no kind of their own."""
    kinds = set()
    for value in values:
        if type(value) is list:
            kinds.add("list")
            kinds.update(f"list of {_kind_of(item)}" for item in value)
        elif value is not None:
            kinds.add(_kind_of(value))
    return kinds


def _kind_of(value: Any) -> str:
    if type(value) is not int:
        return _KIND_OF_TYPE.get(type(value), "other")
    if abs(value) <= 2**53:  # A float holds it exactly.
        return "integer"
    return "long integer" if abs(value) < 2**63 else "other"


def type_of(kinds: set[str]) -> Any:
    """None if no type holds them all."""
    for covered, arrow_type in _TYPE_OF_KINDS:
        if kinds <= (covered | {"list"} if pa.types.is_list(arrow_type) else covered):
            return arrow_type
    return None


def pandas_metadata(long_integers: Sequence[str]) -> dict[str, str]:
    """Has pandas read these columns as Int64. With a missing value it would make floats of them, which lose digits."""
    columns = [
        {"name": name, "field_name": name, "pandas_type": "int64", "numpy_type": "Int64", "metadata": None}
        for name in long_integers
    ]
    return {"pandas": json.dumps({"index_columns": [], "columns": columns})} if columns else {}


def arrow_array(values: Sequence[Any], arrow_type: Any) -> Any:
    """`arrow_type` is what `type_of` gave."""
    if arrow_type is None:
        return pa.array([None if value is None else _json_text(value) for value in values], pa.string())
    try:
        return pa.array(values, arrow_type)
    except UnicodeEncodeError:  # A file name that is not valid UTF-8 holds lone surrogates.
        return pa.array([_as_utf8(value) for value in values], arrow_type)


def _json_text(value: Any) -> Any:
    return _as_utf8(json.dumps(value, ensure_ascii=False))


def _as_utf8(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_utf8(item) for item in value]
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
