"""Filters such as `width >= 512 and score > 5.5`, evaluated on an index. They are parsed, never run."""

import ast
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from shardwriter.errors import OptionError
from shardwriter.format.manifest import Manifest
from shardwriter.format.where_columns import Column, built_in_or_metadata, from_metadata

Test = Callable[[np.ndarray], np.ndarray]

_ORDERS: dict[type, Any] = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
_BETWEEN_COLUMNS = {**_ORDERS, ast.Eq: operator.eq, ast.NotEq: operator.ne}
_MIRRORED: dict[type, type] = {ast.Lt: ast.Gt, ast.LtE: ast.GtE, ast.Gt: ast.Lt, ast.GtE: ast.LtE}
_GRAMMAR = "compare columns with values using < <= > >= == != in, and join with and, or, not"
_DEEPEST = 50
_LONGEST_QUOTE = 200


def compile_where(where: str, manifest: Manifest) -> Test:
    """A function from index rows to a mask. A comparison with a missing value is false, unless it
    is `== None`, `!=` or `not in`."""
    if not isinstance(where, str):
        raise OptionError(f"where= takes text, such as 'width >= 512', not a {type(where).__name__}")
    try:
        return _test(ast.parse(where.strip(), mode="eval").body, manifest, depth=0)
    except OptionError as error:
        problem = str(error)
    except (SyntaxError, ValueError, TypeError, OverflowError):
        problem = _GRAMMAR
    except (RecursionError, MemoryError):  # how Python's parser reports its limits
        problem = "it is nested too deeply"
    quoted = where if len(where) <= _LONGEST_QUOTE else where[:_LONGEST_QUOTE] + "..."
    raise OptionError(f"cannot filter by {quoted!r}: {problem}")


def _test(node: ast.expr, manifest: Manifest, depth: int) -> Test:
    if depth > _DEEPEST:
        raise OptionError("it is nested too deeply")
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        return _negated(_test(node.operand, manifest, depth + 1))
    if isinstance(node, ast.BoolOp):
        tests = [_test(value, manifest, depth + 1) for value in node.values]
        return _joined(operator.or_ if isinstance(node.op, ast.Or) else operator.and_, tests)
    if isinstance(node, ast.Compare):
        sides = [node.left, *node.comparators]
        steps = zip(sides, node.ops, sides[1:])
        return _joined(operator.and_, [_comparison(left, type(op), right, manifest) for left, op, right in steps])
    return _is_set(_column(node, manifest))


def _negated(test: Test) -> Test:
    return lambda rows: ~test(rows)


def _joined(join: Callable[[Any, Any], Any], tests: list[Test]) -> Test:
    return lambda rows: reduce(join, (test(rows) for test in tests))


def _is_set(column: Column) -> Test:
    """A name on its own, as in `safe and not watermark`, is true as its value is in Python."""
    if column.built_in:  # `label` would leave out class 0
        raise OptionError(f"compare {column.name} with a value{column.hint}")
    return _negated(_one_of(column, [None, "" if column.is_text else 0]))


def _comparison(left: ast.expr, kind: type, right: ast.expr, manifest: Manifest) -> Test:
    is_membership = kind in (ast.In, ast.NotIn)
    if not _is_column(left) and not is_membership:  # `512 <= width` is `width >= 512`
        left, right, kind = right, left, _MIRRORED.get(kind, kind)
    column = _column(left, manifest)
    if _is_column(right):
        return _between_columns(column, kind, right, manifest)
    value = ast.literal_eval(right)
    if kind in _ORDERS:
        if column.is_text or not isinstance(value, int | float):
            raise OptionError(f"{column.name} cannot be ordered against {value!r}{column.hint}")
        _check_value(column, value)
        return lambda rows: _ORDERS[kind](column.numbers(rows), value)
    if is_membership and not isinstance(value, list | tuple | set):
        raise OptionError(f"`in` takes a list, not {value!r}")
    test = _one_of(column, list(value) if is_membership else [value])
    return _negated(test) if kind in (ast.NotEq, ast.NotIn, ast.IsNot) else test


def _between_columns(column: Column, kind: type, right: ast.expr, manifest: Manifest) -> Test:
    """Only numbers can be compared so. In `style == anime`, the user has most likely left out the quotes."""
    if not column.is_text and kind in _BETWEEN_COLUMNS:
        other = _column(right, manifest)
        if not other.is_text:
            return lambda rows: _BETWEEN_COLUMNS[kind](column.numbers(rows), other.numbers(rows))
    raise OptionError(_GRAMMAR + "; text needs quotes")


def _one_of(column: Column, values: list[Any]) -> Test:
    present = [value for value in values if value is not None]
    for value in present:
        _check_value(column, value)
    codes = column.encode(present)
    if len(present) < len(values):
        return lambda rows: np.isin(column.stored(rows), codes) | column.missing(rows)
    return lambda rows: np.isin(column.stored(rows), codes)


def _check_value(column: Column, value: Any) -> None:
    fits = isinstance(value, str) if column.is_text else isinstance(value, int | float)
    if not fits:
        holds = "text" if column.is_text else "numbers"
        raise OptionError(f"{column.name} holds {holds}, which cannot be compared with {value!r}{column.hint}")
    if isinstance(value, int) and abs(value) >= 2**53:
        raise OptionError(f"an index holds numbers to 53 bits, too few for {value}: store such ids as text")


def _is_column(node: ast.expr) -> bool:
    return isinstance(node, ast.Name | ast.Subscript)


def _column(node: ast.expr, manifest: Manifest) -> Column:
    match node:
        case ast.Name(name):
            return built_in_or_metadata(name, manifest)
        case ast.Subscript(ast.Name("metadata"), ast.Constant(str() | int() as key)):
            return from_metadata(str(key), manifest)
    raise OptionError(_GRAMMAR)
