"""Errors that a user can act on. The command line prints them in one line, without a traceback.

The class says where the fault lies, and so what becomes of the work:

- With storage: a `StorageError`. `storage/retry.py` alone decides which it is and whether to try again. It stops the
  command, and is never a reject. It is no OSError, so a parser that catches those cannot take it for damaged data.
- With the input: `Rejected` for one input, which is counted while the build goes on, or a `DatasetError`.
- With the request: an `OptionError`, which no retry mends.
"""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType

_LONGEST_QUOTE = 300


class ShardwriterError(Exception):
    """The base of every error that names its cause and its remedy."""


class OptionError(ShardwriterError, ValueError):
    """An option, or a combination of options, cannot work."""


class StorageError(ShardwriterError):
    """A read or write failed, and trying again did not help."""


class NotFoundError(StorageError):
    """The file is not there."""


class AccessError(StorageError):
    """The store refused access."""


class ChangedError(StorageError):
    """The file is not the one that was listed."""


class ExistsError(StorageError):
    """The name is taken, and the write was not to replace anything."""


class CancelledError(StorageError):
    """The caller stopped waiting for the store."""


class DatasetError(ShardwriterError):
    """The folder is not a whole dataset that this release can read."""


class DamagedError(DatasetError):
    """Stored bytes differ from those that were written."""


class BuildError(ShardwriterError):
    """A build stopped without publishing a dataset."""


class Rejected(ShardwriterError):
    """One input cannot become a sample. It is listed among the rejects, and the build goes on.

    Args:
        reason: A short phrase that the summary counts rejects by, such as "too large".
        detail: What is wrong with this input.
    """

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}"


def install_line(extra: str) -> str:
    return f'pip install "shardwriter[{extra}]"'


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports a module that only an extra installs, or says how to install that for this `purpose`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ShardwriterError(f"{purpose} needs {module}: {install_line(extra)}") from error


def one_line(error: BaseException) -> str:
    """Another library's error, short enough to quote inside one of ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    if len(text) > _LONGEST_QUOTE:
        return text[: _LONGEST_QUOTE - len("...")] + "..."
    return text


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word. It is empty if no known word is close."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""
