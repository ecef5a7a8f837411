"""Which storage errors are worth another try, and the one loop that tries."""

import errno
import random
import time
from collections.abc import Callable
from typing import TypeVar

from shardwriter.errors import AccessError, NotFoundError, ShardwriterError, StorageError, one_line

T = TypeVar("T")

PAUSES_S = (0.02, 0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0)

# What a network file system gives while its server is away.
_PASSING_ERRNOS = {errno.EIO, errno.EAGAIN, errno.ESTALE, errno.ETIMEDOUT, errno.ECONNRESET}
# botocore's and google-auth's, by name because neither need be installed.
_CREDENTIAL_ERRORS = {"NoCredentialsError", "PartialCredentialsError", "DefaultCredentialsError"}


def retry(action: Callable[[], T], doing: Callable[[], str], remote: bool) -> T:
    attempt = 0
    while True:
        try:
            return action()
        except ShardwriterError:
            raise
        except Exception as error:
            if not remote and not isinstance(error, OSError):
                raise
            status = getattr(error, "status", None) or getattr(error, "code", None)
            if isinstance(error, FileNotFoundError | NotADirectoryError) or status == 404:
                raise NotFoundError(f"{doing()}: not found") from error
            denied = isinstance(error, PermissionError) or type(error).__name__ in _CREDENTIAL_ERRORS
            if denied or status in (401, 403):
                raise AccessError(f"{doing()}: access denied ({_quote(error)})") from error
            if attempt == len(PAUSES_S) or not _may_pass(error, status, remote):
                raise StorageError(f"{doing()}: {_quote(error)}") from error
        time.sleep(PAUSES_S[attempt] * random.SystemRandom().uniform(0.5, 1.5))
        attempt += 1


def _may_pass(error: Exception, status: object, remote: bool) -> bool:
    code = getattr(error, "errno", None)
    if not remote:
        return code in _PASSING_ERRNOS
    if isinstance(status, int) and 400 <= status < 500:
        return status in (408, 429)
    final = isinstance(error, ValueError | TypeError | NotImplementedError | IsADirectoryError)
    return not final and code not in (errno.EINVAL, errno.ENOSPC)


def _quote(error: Exception) -> str:
    """The cause without the URL that HTTP clients add, since that may be signed."""
    text = getattr(error, "strerror", None) or one_line(error)
    return " ".join(word for word in text.split() if "://" not in word)
