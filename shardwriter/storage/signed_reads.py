"""Reads from S3 by plain HTTP on a signed URL.

s3fs signs, routes and parses every request on one event loop, which costs ten times what the request
itself does. Here it only signs, once for each file. Anything but the expected answer is left to s3fs,
which knows about errors and redirects.
"""

import http.client
import io
import socket
import ssl
import threading
import time
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, cast
from urllib.parse import SplitResult, urlsplit
from urllib.request import getproxies, proxy_bypass

from shardwriter.errors import CancelledError
from shardwriter.storage.backend import Reply, range_header
from shardwriter.storage.request import Request
from shardwriter.storage.retry import POLL_S

VALID_S = 900
CONNECT_S = 5.0
MOST_URLS = 4096
# After so many reads in a row that only s3fs could make, it makes all of them for a while.
MOST_FALLBACKS = 200
PAUSE_S = 30.0


class SignedReads:
    def __init__(self, sign: Callable[[Request, str, int], str]) -> None:
        """`sign` gives the URL of a path, valid for so many seconds."""
        self._sign = sign
        self._signing = threading.Lock()
        self._urls: dict[str, tuple[SplitResult, float]] = {}  # by path, each with the time to sign it again
        self._idle: list[_Connection] = []
        self._fallbacks = 0
        self._paused_until = 0.0
        self._proxied: bool | None = None  # known once the first URL is

    def read(self, request: Request, path: str, span: range | None) -> Reply | None:
        """None if the read is left to s3fs."""
        if self._proxied or time.monotonic() < self._paused_until:
            return None
        try:
            url = self._url(request, path)
            if self._proxied is None:
                self._proxied = url.scheme in getproxies() and not proxy_bypass(url.netloc)
            if self._proxied:
                return None
            connection = self._connection(request, url)
            if reply := connection.get(request, url, span):
                if connection.reusable:
                    self._idle.append(connection)
                self._fallbacks = 0
                return reply
        except (CancelledError, TimeoutError):
            raise
        except Exception:  # s3fs meets the same fault next, and reports it
            pass
        self._urls.pop(path, None)
        return None

    def note_fallback(self) -> None:
        """s3fs has read what this could not. An outage, in which both fail, does not count."""
        if time.monotonic() >= self._paused_until:
            self._fallbacks += 1
            if self._fallbacks >= MOST_FALLBACKS:
                self._fallbacks = 0
                self._paused_until = time.monotonic() + PAUSE_S

    def _url(self, request: Request, path: str) -> SplitResult:
        with self._signing:
            url, renew_at = self._urls.get(path, (None, 0.0))
            if url is None or time.monotonic() > renew_at:
                if len(self._urls) >= MOST_URLS:
                    self._urls.clear()
                url = urlsplit(self._sign(request, path, VALID_S))
                self._urls[path] = url, time.monotonic() + VALID_S / 2
            return url

    def _connection(self, request: Request, url: SplitResult) -> "_Connection":
        try:
            return self._idle.pop()
        except IndexError:
            return request.run(lambda: _Connection(url))


class _Connection:
    """A bare HTTP client. `HTTPConnection` would block while it waits, where a request could not be cancelled."""

    def __init__(self, url: SplitResult) -> None:
        secure = url.scheme == "https"
        plain = socket.create_connection((url.hostname, url.port or (443 if secure else 80)), CONNECT_S)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = _tls().wrap_socket(plain, server_hostname=url.hostname) if secure else plain
        self._socket.settimeout(POLL_S)
        weakref.finalize(self, self._socket.close)
        self.reusable = False

    def get(self, request: Request, url: SplitResult, span: range | None) -> Reply | None:
        # The signature covers the host without its scheme's usual port.
        host = url.netloc.removesuffix(":443" if url.scheme == "https" else ":80")
        headers = "".join(f"{name}: {value}\r\n" for name, value in {"Host": host, **range_header(span)}.items())
        self._socket.sendall(f"GET {url.path}?{url.query} HTTP/1.1\r\n{headers}\r\n".encode())
        with http.client.HTTPResponse(cast(socket.socket, _WatchedSocket(self._socket, request))) as response:
            response.begin()
            if response.status != (206 if span else 200):
                return None
            self.reusable = not response.will_close
            tag = response.getheader("ETag")
            return Reply(response.read(), {"ETag": tag} if tag else None)


class _WatchedSocket(io.RawIOBase):
    """A socket's incoming bytes. Between short waits for them, the request may give up."""

    def __init__(self, connected: socket.socket, request: Request) -> None:
        self._socket, self._request = connected, request

    def makefile(self, mode: str) -> io.BufferedReader:
        """All that `HTTPResponse` asks of a socket."""
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            try:
                count = self._socket.recv_into(buffer)
            except TimeoutError as error:
                if error.errno:  # the kernel has given the connection up
                    raise
                self._request.check()
            else:
                self._request.heard()
                return count


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()
