"""One writer at a time, where a lock does not reach every machine.

The holder rewrites a small file every few seconds. A newcomer that sees it change gives up. If it
stays the same, or its holder was a process on this machine that is gone, the newcomer takes over.
A holder that was only frozen finds that out before its next write.
"""

import os
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, Self

from shardwriter.errors import NotFoundError, StorageError

RENEW_S = 3.0
STALE_S = 15.0  # A lease that has not been renewed for so long may be taken over.
RELEASE_S = 3.0  # how long Ctrl-C waits for the lease to be given back

_held: set[bytes] = set()  # the tokens in use in this process


class Folder(Protocol):
    """What a lease needs of the store that it guards."""

    def read(self, name: str) -> bytes: ...

    def delete(self, name: str) -> None: ...


class Lease:
    """The file starts with the holder's token: its machine, its process id and a random part."""

    def __init__(self, store: Folder, name: str, put: Callable[[bytes, bool], bool]) -> None:
        """`put(content, only_if_absent)` writes the lease, and says whether it did."""
        self._store = store
        self._name = name
        self._put = put
        self._machine = _machine()
        self._token = b"%b %d %b" % (self._machine, os.getpid(), os.urandom(8).hex().encode())
        self._renewing_since: float | None = None
        self._ended = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, name="shardwriter-lease", daemon=True)

    def __getstate__(self) -> dict[str, Any]:
        """A worker's copy can check the lease, and nothing else."""
        return {"_store": self._store, "_name": self._name, "_token": self._token, "_renewing_since": None}

    def __enter__(self) -> Self:
        _held.add(self._token)
        try:
            if not self._put(self._token, True):
                self._take_over()
            if not self._is_ours():
                raise self._taken()
        except BaseException:
            _held.discard(self._token)
            raise
        self._renewer.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._ended.set()
        if kind is KeyboardInterrupt:  # the store may be what the user got tired of waiting for
            releasing = threading.Thread(target=self._release, name="shardwriter-lease", daemon=True)
            releasing.start()
            releasing.join(RELEASE_S)
        else:
            self._release()

    def _release(self) -> None:
        try:
            self._renewer.join()
            with suppress(StorageError):  # then it runs out
                if self._is_ours():
                    self._store.delete(self._name)
        finally:
            _held.discard(self._token)

    def check(self) -> None:
        if not self._is_ours() or self._renewal_is_late():
            raise StorageError(
                f"this build has lost its claim on {self._store}, and another build may be writing there; "
                "once that has ended, run the command again"
            )

    def _take_over(self) -> None:
        """Replace someone else's lease once it is released or stale. Raise if its holder renews it."""
        seen = self._read()
        stale_at = time.monotonic() + STALE_S
        if self._holder_is_gone(seen):
            self._put(self._token, False)
            return
        while seen and time.monotonic() < stale_at:
            time.sleep(RENEW_S / 6)
            current = self._read()
            if current and current != seen:
                raise self._taken()
            seen = current
        self._put(self._token, False)
        time.sleep(RENEW_S / 10)  # of two newcomers, the later write wins, and the other sees that

    def _is_ours(self) -> bool:
        return self._read().startswith(self._token)

    def _renewal_is_late(self) -> bool:
        """A renewal that is held up on its way can overwrite the lease of a successor, and then proves nothing."""
        since = self._renewing_since
        return since is not None and time.time() - since > STALE_S

    def _taken(self) -> StorageError:
        return StorageError(f"another build is writing to {self._store}; wait for it to end")

    def _read(self) -> bytes:
        try:
            if content := self._store.read(self._name):
                return content
            time.sleep(RENEW_S / 6)  # on a disk it is empty for a moment while it is rewritten
            return self._store.read(self._name)
        except NotFoundError:
            return b""

    def _holder_is_gone(self, content: bytes) -> bool:
        """That can be told only of a holder on this machine."""
        parts = content.split()
        if len(parts) < 2 or parts[0] != self._machine or not parts[1].isdigit():
            return False
        process = int(parts[1])
        if process == os.getpid():  # a container that starts again gets the same id
            return not any(content.startswith(token) for token in _held.copy())
        try:
            os.kill(process, 0)  # Signal 0 only asks whether the process exists.
        except OSError as error:
            return isinstance(error, ProcessLookupError)
        return False

    def _keep_renewing(self) -> None:
        while not self._ended.wait(RENEW_S):
            with suppress(StorageError):  # the build's next write finds out for itself
                if self._is_ours():
                    self._renewing_since = time.time()  # the monotonic clock stops while a machine sleeps
                    self._put(b"%b %d" % (self._token, time.monotonic_ns()), False)
            if self._renewal_is_late():
                return
            self._renewing_since = None


def _machine() -> bytes:
    """Tells where a process id means something. Containers may share a host name and not their processes."""
    name = os.uname().nodename
    with suppress(OSError):
        name += Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    return b"%x" % zlib.crc32(name.encode(errors="replace"))
