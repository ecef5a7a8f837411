"""Tries a store's calls again, and turns the errors that remain into ours.

A call can go wrong in two ways, and each has one loop here:

- It raises. `retry` tries again with back-off if the error is transient, as a reset or a 503 is. It gives up after
  a fixed number of tries, or once the caller's `Patience` has run out.
- It returns the wrong bytes. `reread` asks again at once, a few times.
"""

import errno
import logging
import math
import random
import threading
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import TypeVar

from shardwriter.errors import AccessError, CancelledError, NotFoundError, ShardwriterError, StorageError, one_line
from shardwriter.parallel import abandoned

T = TypeVar("T")

PAUSES_S = (0.02, 0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0)  # after the first failure, the second, and so on
POLL_S = 0.1  # how often a waiting thread checks whether it has been cancelled
# A fault that passes within so many tries and seconds is not worth a warning.
QUIET_TRIES = 3
QUIET_S = 5.0
WARNING_SPACING_S = 60.0

# What a network file system gives while its server is away.
_TRANSIENT_LOCAL_ERRNOS = {
    *(errno.EIO, errno.EAGAIN, errno.ESTALE, errno.ETIMEDOUT),
    *(errno.ECONNRESET, errno.ECONNABORTED, errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH),
}
_FINAL_REMOTE_ERRNOS = {errno.EINVAL, errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.ENOSYS}
_FINAL_REMOTE_ERRORS = (ValueError, TypeError, NotImplementedError, IsADirectoryError, FileExistsError)
# These are botocore's and google-auth's. They go by name, because neither library need be installed.
_CREDENTIAL_ERRORS = {"NoCredentialsError", "PartialCredentialsError", "DefaultCredentialsError"}

_log = logging.getLogger("shardwriter")


class Patience:
    """For how many seconds to keep trying, in place of a fixed number of tries. Setting `cancelled` ends the wait.

    It takes no lock, not even the event's, so a process may fork while other threads are waiting.
    """

    def __init__(self, seconds: float, cancelled: threading.Event | None = None) -> None:
        self.seconds = seconds
        self._cancelled = cancelled
        self._warned_at = -math.inf

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return Patience, (self.seconds,)  # An event cannot reach another process.

    def check(self) -> None:
        """Raises CancelledError if nobody wants the result any more."""
        if self._cancelled is not None and self._cancelled.is_set():
            raise CancelledError("the wait for the store was cancelled")

    def warn(self, fault: str, waited_s: float) -> None:
        """Warns once for all the threads that meet the same outage, and again each minute that it lasts."""
        if time.monotonic() - self._warned_at > WARNING_SPACING_S:
            self._warned_at = time.monotonic()
            _log.warning("%s; trying again for up to %.0f s", fault, self.seconds - waited_s)


def retry(action: Callable[[], T], doing: Callable[[], str], remote: bool, patience: Patience | None = None) -> T:
    """Calls `action` until it succeeds, or raises a StorageError.

    `doing` gives the start of the error's message, such as "cannot read s3://bucket/a.tar". It is a function so that
    a call that succeeds does not pay for the text.
    """
    failures = 0
    first_failed_at = 0.0
    while True:
        try:
            return action()
        except (ShardwriterError, MemoryError):
            raise
        except Exception as error:
            # A back end may raise anything for a fault of its store. A local disk's faults are all OSErrors.
            if not remote and not isinstance(error, OSError):
                raise
            out_of_tries = patience is None and failures == len(PAUSES_S)
            if out_of_tries or not _is_transient(error, remote):
                raise storage_error(error, doing()) from error

            if not failures:
                first_failed_at = time.monotonic()
            waited_s = time.monotonic() - first_failed_at
            pause_s = _pause_after(failures)
            if patience is not None:
                if waited_s >= patience.seconds:
                    raise StorageError(f"{doing()}: {_quote(error)}; gave up after {waited_s:.0f} s") from error
                if failures >= QUIET_TRIES or waited_s >= QUIET_S or isinstance(error, TimeoutError):
                    patience.warn(f"{doing()}: {_quote(error)}", waited_s)
                pause_s = min(pause_s, patience.seconds - waited_s)
        _sleep(pause_s, patience)
        failures += 1


def reread(
    read: Callable[[], bytes],
    is_sound: Callable[[bytes], bool],
    most_reads: int,
    forget: Callable[[], None] | None = None,
) -> tuple[bytes, bool]:
    """Reads until the bytes are sound. Returns the last bytes, and whether they are.

    `forget` is called after each bad read, to drop a copy that would only give the same bytes again.
    """
    data = b""
    for _ in range(most_reads):
        data = read()
        if is_sound(data):
            return data, True
        if forget:
            forget()
    return data, False


def _pause_after(earlier_failures: int) -> float:
    """The jitter keeps ranks from all trying again at once. It leaves the program's own random generator alone."""
    pause_s = PAUSES_S[min(earlier_failures, len(PAUSES_S) - 1)]
    return pause_s * random.SystemRandom().uniform(0.5, 1.5)


def _sleep(seconds: float, patience: Patience | None) -> None:
    """Sleeps in short naps, so that a cancellation is noticed soon."""
    until = time.monotonic() + seconds
    while True:
        if patience:
            patience.check()
        check_abandoned()
        left_s = until - time.monotonic()
        if left_s <= 0:
            return
        time.sleep(min(left_s, POLL_S))


def check_abandoned() -> None:
    """Raises CancelledError on a thread whose pool was interrupted.

    A pool waits for its threads, so Ctrl-C would otherwise take as long as the outage does.
    """
    if abandoned():
        raise CancelledError("the wait for the store was interrupted")


def storage_error(error: Exception, doing: str) -> StorageError:
    """Our error for one of the operating system or of a back end."""
    if _is_denial(error):
        return AccessError(f"{doing}: access denied ({_quote(error)})")
    if _is_absence(error):
        return NotFoundError(f"{doing}: not found")
    return StorageError(f"{doing}: {_quote(error)}")


def http_status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error. Each client keeps it elsewhere, and back ends wrap their clients' errors."""
    while error is not None:
        response = getattr(error, "response", None)
        statuses = [
            getattr(error, "status", None),  # aiohttp
            getattr(error, "code", None) if type(error).__name__ == "HttpError" else None,  # gcsfs
            getattr(response, "status_code", None),  # requests and httpx
        ]
        if isinstance(response, Mapping):  # botocore
            statuses.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
        for status in statuses:
            if isinstance(status, int) and 400 <= status < 600:
                return status
        if isinstance(error, OSError) and str(error).startswith("Forbidden: "):  # gcsfs keeps only this word.
            return 403
        error = error.__cause__
    return None


def _is_denial(error: Exception) -> bool:
    if isinstance(error, PermissionError) or type(error).__name__ in _CREDENTIAL_ERRORS:
        return True
    status = http_status(error)
    if status == 401:
        return not _is_absence(error)  # The Hugging Face Hub answers 401 for what does not exist.
    return status == 403


def _is_absence(error: Exception) -> bool:
    return isinstance(error, FileNotFoundError | NotADirectoryError) or http_status(error) == 404


def _is_transient(error: Exception, remote: bool) -> bool:
    """Whether the same call may succeed later."""
    code = getattr(error, "errno", None)
    if not remote:
        return code in _TRANSIENT_LOCAL_ERRNOS
    if _is_denial(error) or _is_absence(error):
        return False
    if isinstance(error, TimeoutError):  # S3 reports a time-out with the status 400.
        return True
    status = http_status(error)
    if status is not None and status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return status != HTTPStatus.NOT_IMPLEMENTED
    if status is not None:
        return status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.CONFLICT, HTTPStatus.TOO_MANY_REQUESTS)
    return not isinstance(error, _FINAL_REMOTE_ERRORS) and code not in _FINAL_REMOTE_ERRNOS


def _quote(error: Exception) -> str:
    """The cause without the URL that HTTP clients add, since that may be signed."""
    text = getattr(error, "strerror", None) or one_line(error)
    words = [word for word in text.split() if "://" not in word]
    return " ".join(words).rstrip(",") or type(error).__name__
