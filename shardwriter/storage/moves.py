"""Lets a reader go on with a file that is moved while it is being read."""

from collections.abc import Callable
from typing import TypeVar

from shardwriter.errors import AccessError, NotFoundError

T = TypeVar("T")


class Moves:
    """`moved_to` gives the one other name that a file may have, or None. A file is copied there before it is deleted,
    and never moves back."""

    def __init__(self, moved_to: Callable[[str], str | None]) -> None:
        self._moved_to = moved_to
        self._found: dict[str, str] = {}  # so that only the first read of a moved file asks twice

    def read(self, name: str, read: Callable[[str], T]) -> T:
        if name in self._found:
            return read(self._found[name])
        try:
            return read(name)
        except (NotFoundError, AccessError) as error:  # S3 answers 403 to those who may not list the bucket.
            other = self._moved_to(name)
            if other is None:
                raise
            try:
                result = read(other)
            except (NotFoundError, AccessError):
                raise error from error.__cause__
        self._found[name] = other
        return result
