"""What an error of storage means, whether it is worth another try, and the one loop that tries."""

import errno
import logging
import math
import random
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from shardwriter.errors import AccessError, CancelledError, NotFoundError, ShardwriterError, StorageError, one_line
from shardwriter.parallel import abandoned

T = TypeVar("T")

PAUSES_S = (0.02, 0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0)
POLL_S = 0.1  # how often whatever waits looks whether it has been cancelled
QUIET_TRIES, QUIET_S = 3, 5.0  # a fault that passes within these is not worth a warning
WARNING_SPACING_S = 60.0

# What a network file system gives while its server is away.
_PASSING_ERRNOS = {
    *(errno.EIO, errno.EAGAIN, errno.ESTALE, errno.ETIMEDOUT),
    *(errno.ECONNRESET, errno.ECONNABORTED, errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH),
}
_FINAL_REMOTE_ERRNOS = {errno.EINVAL, errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.ENOSYS}
_FINAL_REMOTE_ERRORS = (ValueError, TypeError, NotImplementedError, IsADirectoryError, FileExistsError)
# botocore's and google-auth's, by name because neither need be installed.
_CREDENTIAL_ERRORS = {"NoCredentialsError", "PartialCredentialsError", "DefaultCredentialsError"}

_log = logging.getLogger("shardwriter")


class Patience:
    """Takes the place of the fixed number of tries. It takes no lock, not even the event's, so a fork is safe."""

    def __init__(self, seconds: float, cancelled: threading.Event | None = None) -> None:
        self.seconds, self._cancelled = seconds, cancelled
        self._warned_at = -math.inf

    def __reduce__(self) -> tuple[Any, ...]:
        return Patience, (self.seconds,)

    def check(self) -> None:
        if self._cancelled is not None and self._cancelled.is_set():
            raise CancelledError("the wait for the store was cancelled")

    def warn(self, fault: str, waited_s: float) -> None:
        """Once for all the threads that meet the same outage."""
        if time.monotonic() - self._warned_at > WARNING_SPACING_S:
            self._warned_at = time.monotonic()
            _log.warning("%s; trying again for up to %.0f s", fault, self.seconds - waited_s)


def retry(action: Callable[[], T], doing: Callable[[], str], remote: bool, patience: Patience | None = None) -> T:
    failures, failing_since = 0, 0.0
    while True:
        try:
            return action()
        except (ShardwriterError, MemoryError):
            raise
        except Exception as error:
            if not remote and not isinstance(error, OSError):
                raise
            if not _may_pass(error, remote):
                raise storage_error(error, doing()) from error
            failing_since = failing_since or time.monotonic()
            waited_s = time.monotonic() - failing_since
            if patience is None:
                if failures == len(PAUSES_S):
                    raise storage_error(error, doing()) from error
            elif waited_s >= patience.seconds:
                raise StorageError(f"{doing()}: {_quote(error)}; gave up after {waited_s:.0f} s") from error
            elif failures >= QUIET_TRIES or waited_s >= QUIET_S or isinstance(error, TimeoutError):
                patience.warn(f"{doing()}: {_quote(error)}", waited_s)
        pause_s = PAUSES_S[min(failures, len(PAUSES_S) - 1)] * random.SystemRandom().uniform(0.5, 1.5)
        _sleep(min(pause_s, patience.seconds - waited_s) if patience else pause_s, patience)
        failures += 1


def _sleep(seconds: float, patience: Patience | None) -> None:
    until = time.monotonic() + seconds
    while True:
        if patience:
            patience.check()
        check_abandoned()
        if (left := until - time.monotonic()) <= 0:
            return
        time.sleep(min(left, POLL_S))


def check_abandoned() -> None:
    """A pool waits for its threads, so Ctrl-C would otherwise last as long as an outage."""
    if abandoned():
        raise CancelledError("the wait for the store was interrupted")


def storage_error(error: Exception, doing: str) -> StorageError:
    """Ours for an error of the operating system or of a back end."""
    if _is_denial(error):
        return AccessError(f"{doing}: access denied ({_quote(error)})")
    if _is_absence(error):
        return NotFoundError(f"{doing}: not found")
    return StorageError(f"{doing}: {_quote(error)}")


def http_status(error: BaseException | None) -> int | None:
    """Each client keeps it in a place of its own, and back ends wrap their clients' errors."""
    while error is not None:
        response = getattr(error, "response", None)
        places = (
            getattr(error, "status", None),  # aiohttp
            getattr(error, "code", None) if type(error).__name__ == "HttpError" else None,  # gcsfs
            getattr(response, "status_code", None),  # requests and httpx
            response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, Mapping) else None,
        )
        for status in places:
            if isinstance(status, int) and 400 <= status < 600:
                return status
        if isinstance(error, OSError) and str(error).startswith("Forbidden: "):  # all that gcsfs keeps of it
            return 403
        error = error.__cause__
    return None


def _is_denial(error: Exception) -> bool:
    if isinstance(error, PermissionError) or type(error).__name__ in _CREDENTIAL_ERRORS:
        return True
    status = http_status(error)
    return status == 403 or (status == 401 and not _is_absence(error))  # the hub says 401 of what does not exist


def _is_absence(error: Exception) -> bool:
    return isinstance(error, FileNotFoundError | NotADirectoryError) or http_status(error) == 404


def _may_pass(error: Exception, remote: bool) -> bool:
    code = getattr(error, "errno", None)
    if not remote:
        return code in _PASSING_ERRNOS
    if _is_denial(error) or _is_absence(error):
        return False
    if isinstance(error, TimeoutError):  # S3 reports one with 400
        return True
    if status := http_status(error):
        return status in (408, 409, 429) or (status >= 500 and status != 501)
    return not isinstance(error, _FINAL_REMOTE_ERRORS) and code not in _FINAL_REMOTE_ERRNOS


def _quote(error: Exception) -> str:
    """The cause without the URL that HTTP clients add, since that may be signed."""
    text = getattr(error, "strerror", None) or one_line(error)
    return " ".join(word for word in text.split() if "://" not in word).rstrip(",") or type(error).__name__
