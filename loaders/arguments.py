"""Checks a keyword argument when the object is made, with the bad value in the message."""

from typing import Any

from shardwriter.errors import OptionError
from shardwriter.values import Parser


def parsed(name: str, value: Any, parse: Parser) -> Any:
    try:
        return parse(value)
    except ValueError as error:
        raise OptionError(f"{name}= takes {error}, not {value!r}") from None
