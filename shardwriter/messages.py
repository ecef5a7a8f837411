"""How the library tells people things, and the wording that its messages share.

The library never prints. A module logs to `logging.getLogger(__name__)`, which is below the logger "shardwriter":

- `info` for what is going on, such as "Loading the models". Python hides these unless the program asks for them.
- `warning` for what the user may have to act on. Python shows these even where logging is not set up.

No module asks whether it should be quiet. The command line shows both levels with `shown_on_stderr`, and calls
`silence` for `--quiet`. In Python, `quiet=True` only turns off the progress report, which is in `progress.py`.
"""

import logging
import sys
from collections.abc import Generator
from contextlib import contextmanager

_log = logging.getLogger("shardwriter")


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """A count with its noun: "1 sample", "1,200 samples". Pass `plural` where an added "s" would be wrong.

    Both may be phrases, so that a verb agrees too: `counted(n, "image has", "images have")`.
    """
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {plural or noun + 's'}"


def human_bytes(count: float) -> str:
    if count < 1000:
        return counted(round(count), "byte")
    for unit in ("kB", "MB", "GB", "TB"):
        count /= 1000
        if count < 1000:
            return f"{count:.1f} {unit}"
    return f"{count / 1000:.1f} PB"


def printable(text: str) -> str:
    """File names may hold line breaks and terminal escapes, which must stay text."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


class _OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(record.getMessage())


@contextmanager
def shown_on_stderr() -> Generator[None]:
    """For the command line: print each message as a plain line while a command runs."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_OneLine())
    level, propagate = _log.level, _log.propagate
    _log.addHandler(handler)
    _log.setLevel(logging.INFO)
    _log.propagate = False  # Another library may give the root logger a handler, which would print each line again.
    try:
        yield
    finally:
        _log.removeHandler(handler)
        _log.setLevel(level)
        _log.propagate = propagate


def silence() -> None:
    """For the command line's `--quiet`: show no more messages until `shown_on_stderr` ends."""
    _log.setLevel(logging.ERROR)
