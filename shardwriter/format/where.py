"""Filters such as `width >= 512 and "cat" in caption`. They are a subset of Python, which is parsed and never run.

A filter becomes a tree of small functions, each from a shard's values to a mask of its rows. A comparison with a
missing value is false, unless it is `== None`, `!=` or `not in`. `where_operands.py` says what the names mean.
"""

import ast
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any, Self

import numpy as np

from shardwriter.errors import OptionError
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.manifest import Manifest
from shardwriter.format.metadata_keys import type_of_key
from shardwriter.format.value_names import NUMBERS
from shardwriter.format.values import ShardValues
from shardwriter.format.where_operands import Operand, Scope, Test

_ORDERS: dict[type, Any] = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
_BETWEEN_OPERANDS = {**_ORDERS, ast.Eq: operator.eq, ast.NotEq: operator.ne}
_MIRRORED: dict[type, type] = {ast.Lt: ast.Gt, ast.LtE: ast.GtE, ast.Gt: ast.Lt, ast.GtE: ast.LtE}
_GRAMMAR = "compare fields with values using < <= > >= == != in, and join with and, or, not"
_DEEPEST = 50
_LONGEST_QUOTE = 200


class Filter:
    """A filter for one dataset. It can be pickled.

    Attributes:
        names: The names whose values it reads.
    """

    def __init__(self, where: str, manifest: Manifest, type_of_key: Callable[[str], str]) -> None:
        scope = Scope(manifest, type_of_key)
        self._test = _compile(where, scope)
        self._arguments = where, manifest, scope.types.__getitem__
        self.names = tuple(scope.names)

    @classmethod
    def parse(cls, where: str, dataset: StoredDataset) -> Self:
        """Raises OptionError for what is no filter, or names what the dataset lacks."""
        return cls(where, dataset.manifest, partial(type_of_key, dataset))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments  # Closures cannot be pickled, so it is compiled again.

    def mask(self, values: ShardValues) -> np.ndarray:
        """For each of a shard's rows, whether it passes."""
        return self._test(values)

    def select(self, dataset: StoredDataset, shard: int) -> np.ndarray:
        return self.mask(dataset.shard_values(shard))


def _compile(where: str, scope: Scope) -> Test:
    if not isinstance(where, str):
        raise OptionError(f"where= takes text, such as 'width >= 512', not a {type(where).__name__}")
    try:
        return _test(ast.parse(where.strip(), mode="eval").body, scope, depth=0)
    except OptionError as error:
        problem = str(error)
    except (SyntaxError, ValueError, TypeError, OverflowError):
        problem = _GRAMMAR
    except (RecursionError, MemoryError):  # how Python's parser reports its limits
        problem = "it is nested too deeply"
    quoted = where if len(where) <= _LONGEST_QUOTE else where[:_LONGEST_QUOTE] + "..."
    raise OptionError(f"cannot filter by {quoted!r}: {problem}")


def _test(node: ast.expr, scope: Scope, depth: int) -> Test:
    if depth > _DEEPEST:
        raise OptionError("it is nested too deeply")
    match node:
        case ast.UnaryOp(ast.Not(), inner):
            return _negated(_test(inner, scope, depth + 1))
        case ast.BoolOp(join, parts):
            tests = [_test(part, scope, depth + 1) for part in parts]
            return _joined(operator.or_ if isinstance(join, ast.Or) else operator.and_, tests)
        case ast.Compare(first, signs, others):
            steps = zip([first, *others], signs, others)
            return _joined(operator.and_, [_comparison(left, type(sign), right, scope) for left, sign, right in steps])
        case ast.Call(ast.Attribute(text, "startswith" | "endswith" as method), [argument], []):
            return _has_affix(_text_operand(text, scope), method, ast.literal_eval(argument))
    return _is_set(_operand(node, scope))


def _negated(test: Test) -> Test:
    return lambda values: ~test(values)


def _joined(join: Callable[[Any, Any], Any], tests: list[Test]) -> Test:
    return lambda values: reduce(join, (test(values) for test in tests))


def _is_set(operand: Operand) -> Test:
    """A name on its own, as in `safe and not watermark`, is true as its value is in Python."""
    if operand.name in (*NUMBERS, "key", "label_name"):  # `label` would leave out class 0
        raise OptionError(f"compare {operand.name} with a value{operand.hint}")
    if operand.holds in ("numbers", "text"):
        return _negated(operand.among([None, "" if operand.holds == "text" else 0]))
    return lambda values: operand.each(values, bool)


def _has_affix(operand: Operand, method: str, affix: Any) -> Test:
    test = operator.methodcaller(method, affix)
    if not all(isinstance(one, str) for one in (affix if isinstance(affix, tuple) else [affix])):
        raise OptionError(f"{method} takes a text or a tuple of texts, not {affix!r}")
    return lambda values: operand.each(values, test)


def _comparison(left: ast.expr, kind: type, right: ast.expr, scope: Scope) -> Test:
    if kind in (ast.In, ast.NotIn):
        test = _membership(left, right, scope)
        return test if kind is ast.In else _negated(test)
    if not _is_operand(left):  # `512 <= width` is `width >= 512`
        left, right, kind = right, left, _MIRRORED.get(kind, kind)
    operand = _operand(left, scope)
    if _is_operand(right):
        return _between_operands(operand, kind, right, scope)
    value = ast.literal_eval(right)
    if kind in _ORDERS:
        if operand.holds not in ("numbers", "nothing") or not isinstance(value, int | float):
            raise OptionError(f"{operand.name} cannot be ordered against {value!r}{operand.hint}")
        scope.check_value(operand, value)
        return lambda values: _ORDERS[kind](values.numbers(operand.name), value)
    test = _one_of(operand, [value], scope)
    return _negated(test) if kind in (ast.NotEq, ast.IsNot) else test


def _membership(left: ast.expr, right: ast.expr, scope: Scope) -> Test:
    if not _is_operand(right):
        listed = ast.literal_eval(right)
        if not isinstance(listed, list | tuple | set):
            raise OptionError(f"`in` takes a list, not {listed!r}")
        return _one_of(_operand(left, scope), list(listed), scope)
    if _is_operand(left):
        raise OptionError(_GRAMMAR + "; text needs quotes")
    return _contains(_operand(right, scope), ast.literal_eval(left))


def _contains(operand: Operand, part: Any) -> Test:
    """As in Python: a piece of a text, an item of a list, or a key of an object."""
    if operand.holds == "numbers" or (operand.holds == "text" and not isinstance(part, str)):
        raise OptionError(f"{operand.name} holds {operand.holds}, which cannot contain {part!r}{operand.hint}")
    containers = (str, list, dict) if isinstance(part, str) else (list,)
    return lambda values: operand.each(values, lambda value: isinstance(value, containers) and part in value)


def _between_operands(operand: Operand, kind: type, right: ast.expr, scope: Scope) -> Test:
    """Only numbers can be compared so. In `style == anime`, the user has most likely left out the quotes."""
    if operand.holds == "numbers" and kind in _BETWEEN_OPERANDS:
        other = _operand(right, scope)
        if other.holds == "numbers":
            return lambda values: _BETWEEN_OPERANDS[kind](values.numbers(operand.name), values.numbers(other.name))
    raise OptionError(_GRAMMAR + "; text needs quotes")


def _one_of(operand: Operand, wanted: list[Any], scope: Scope) -> Test:
    for value in wanted:
        if value is not None:
            scope.check_value(operand, value)
    return operand.among(wanted)


def _is_operand(node: ast.expr) -> bool:
    return isinstance(node, ast.Name | ast.Subscript | ast.Call)


def _operand(node: ast.expr, scope: Scope) -> Operand:
    match node:
        case ast.Name(name):
            return scope.named(name)
        case ast.Subscript(ast.Name("metadata"), ast.Constant(str() | int() as key)):
            return scope.metadata(str(key))
        case ast.Call(ast.Attribute(text, "lower"), [], []):
            return replace(_text_operand(text, scope), lowered=True)
    raise OptionError(_GRAMMAR)


def _text_operand(node: ast.expr, scope: Scope) -> Operand:
    operand = _operand(node, scope)
    if operand.holds != "text":
        raise OptionError(f"{operand.name} holds {operand.holds}, and not text{operand.hint}")
    return operand
