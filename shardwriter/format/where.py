"""Filters such as `width >= 512 and score > 5.5`, evaluated on an index. They are parsed, never run."""

import ast
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from shardwriter.errors import OptionError, did_you_mean
from shardwriter.format.manifest import Manifest
from shardwriter.format.sample import Facts, string_code

Test = Callable[[np.ndarray], np.ndarray]

_ORDERS = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
_BETWEEN_COLUMNS = {**_ORDERS, ast.Eq: operator.eq, ast.NotEq: operator.ne}
_GEOMETRY = (*Facts._fields, "aspect", "short_side")
_MIRRORED: dict[type, type] = {ast.Lt: ast.Gt, ast.LtE: ast.GtE, ast.Gt: ast.Lt, ast.GtE: ast.LtE}
_GRAMMAR = "compare columns with values using < <= > >= == != in, and join with and, or, not"


def compile_where(where: str, manifest: Manifest) -> Test:
    """A function from index rows to a mask. A comparison with a missing value is false, unless it
    is `== None`, `!=` or `not in`."""
    if not isinstance(where, str):
        raise OptionError(f"where= takes text, such as 'width >= 512', not a {type(where).__name__}")
    try:
        return _test(ast.parse(where.strip(), mode="eval").body, manifest)
    except OptionError as error:
        raise OptionError(f"cannot filter by {where!r}: {error}") from None
    except (SyntaxError, ValueError, TypeError):
        raise OptionError(f"cannot filter by {where!r}: {_GRAMMAR}") from None


def _test(node: ast.expr, manifest: Manifest) -> Test:
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        inner = _test(node.operand, manifest)
        return lambda rows: ~inner(rows)
    if isinstance(node, ast.BoolOp):
        tests = [_test(value, manifest) for value in node.values]
    elif isinstance(node, ast.Compare):
        sides = [node.left, *node.comparators]
        tests = [_comparison(*step, manifest) for step in zip(sides, node.ops, sides[1:])]
    else:
        return _comparison(node, ast.Eq(), ast.Constant(True), manifest)
    join = operator.or_ if isinstance(getattr(node, "op", None), ast.Or) else operator.and_
    return lambda rows: reduce(join, (test(rows) for test in tests))


def _comparison(left: ast.expr, op: ast.cmpop, right: ast.expr, manifest: Manifest) -> Test:
    kind: type = type(op)
    if _name(left) is None and not isinstance(op, ast.In | ast.NotIn):
        left, right, kind = right, left, _MIRRORED.get(kind, kind)
    if (name := _name(left)) is None:
        raise OptionError(_GRAMMAR)
    if (other := _name(right)) is not None:
        if name not in _GEOMETRY or other not in _GEOMETRY or kind not in _BETWEEN_COLUMNS:
            raise OptionError(_GRAMMAR + "; text needs quotes")
        return lambda rows: _BETWEEN_COLUMNS[kind](_values(rows, name), _values(rows, other))
    column, encode = _column(name, manifest)
    value = ast.literal_eval(right)
    if kind in _ORDERS:
        if not isinstance(value, int | float) or column.startswith("string:") or name == "label_name":
            raise OptionError(f"{name} cannot be ordered against {value!r}")
        return lambda rows: _ORDERS[kind](_values(rows, column), value)
    if kind in (ast.In, ast.NotIn) and not isinstance(value, list | tuple | set):
        raise OptionError(f"`in` takes a list, not {value!r}")
    wanted = list(value) if kind in (ast.In, ast.NotIn) else [value]
    codes = np.array([encode(one) for one in wanted if one is not None], "u8" if column.startswith("string:") else "f8")

    def test(rows: np.ndarray) -> np.ndarray:
        values = _values(rows, column)
        found = np.isin(values, codes)
        if None in wanted:
            found |= (
                values == 0 if column.startswith("string:") else values == -1 if column == "label" else np.isnan(values)
            )
        return ~found if kind in (ast.NotEq, ast.NotIn, ast.IsNot) else found

    return test


def _name(node: ast.expr) -> str | None:
    """A column: `score`, or `metadata["any name"]`."""
    if isinstance(node, ast.Subscript) and getattr(node.value, "id", "") == "metadata":
        return f"metadata:{ast.literal_eval(node.slice)}"
    return node.id if isinstance(node, ast.Name) else None


def _column(name: str, manifest: Manifest) -> tuple[str, Callable[[Any], Any]]:
    """The index column, and how to turn a value into what that holds."""

    def typed(wanted: Any, convert: Callable[[Any], Any], what: str) -> Callable[[Any], Any]:
        def encode(value: Any) -> Any:
            if not isinstance(value, wanted):
                raise OptionError(f"{name} holds {what}, which cannot be compared with {value!r}")
            if isinstance(value, int) and abs(value) > 2**53:
                raise OptionError(f"an index holds numbers to 53 bits, too few for {value}: store such ids as text")
            return convert(value)

        return encode

    def label_of(class_name: str) -> int:
        if class_name not in manifest.class_names:
            raise OptionError(f"there is no class {class_name!r}{did_you_mean(class_name, manifest.class_names)}")
        return manifest.class_names.index(class_name)

    number, key = typed(int | float, float, "numbers"), name.removeprefix("metadata:")
    if name in _GEOMETRY:
        return name, number
    if name == "label_name":
        return "label", typed(str, label_of, "text")
    if key in manifest.metadata:
        is_text = manifest.metadata[key] == "string"
        return (f"string:{key}", typed(str, string_code, "text")) if is_text else (f"number:{key}", number)
    known = [*_GEOMETRY, "label_name", *manifest.metadata]
    raise OptionError(f"there is no column {key!r}{did_you_mean(key, known)}; there are {', '.join(known)}")


def _values(rows: np.ndarray, column: str) -> np.ndarray:
    values: np.ndarray
    if column in ("aspect", "short_side"):
        width, height = rows["original_width"], rows["original_height"]
        values = width / height if column == "aspect" else np.minimum(width, height)
    elif column in (rows.dtype.names or ()):
        values = rows[column]
    else:  # a shard of someone else's in which no sample has that key
        values = np.zeros(len(rows), "u8") if column.startswith("string:") else np.full(len(rows), np.nan)
    return values
