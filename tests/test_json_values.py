import pytest

from shardwriter.errors import OptionError
from shardwriter.format.json_values import MAX_DEPTH, lookup, parse_json


@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 900, 100_000])
def test_deep_nesting_is_refused(depth):
    with pytest.raises(ValueError, match="nested more than"):
        parse_json("[" * depth + "]" * depth)


def test_wide_json_and_the_deepest_allowed_are_read():
    assert parse_json("[" + ",".join(["[1]"] * 500) + "]") == [[1]] * 500
    assert str(parse_json("[" * MAX_DEPTH + "]" * MAX_DEPTH)).count("[") == MAX_DEPTH


def test_numbers_that_json_cannot_hold_become_none():
    assert parse_json(" [NaN, -Infinity, 1e999, 1.5]\n") == [None, None, None, 1.5]


def test_a_column_is_a_key_before_it_is_a_path():
    record = {"a.b": 1, "a": {"b": 2, "c": [3, 4]}, "Alt Text": "x"}
    assert [lookup(record, name) for name in ("a.b", "a.c[1]", "alt_text", "no such")] == [1, 4, "x", None]
    with pytest.raises(OptionError, match="cannot follow"):
        lookup(record, "abs(a)")
