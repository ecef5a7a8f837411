"""Reads from S3 by plain HTTP on a signed URL.

s3fs signs, routes and parses every request on one event loop, which costs ten times what the request
itself does, and it asks for the size of a file before it reads it whole. Here it only signs, once for
each file. Anything but the expected answer is left to s3fs, which knows about errors, redirects and retries.
"""

import http.client
import ssl
import threading
import time
from collections.abc import Callable
from functools import cache
from urllib.parse import SplitResult, urlsplit

VALID_S = 900
MOST_FAILURES = 200  # in a row: more than the idle connections that a server may have closed
MOST_URLS = 4096


class SignedReads:
    def __init__(self, sign: Callable[[str, int], str]) -> None:
        self._sign, self._signing = sign, threading.Lock()
        self._urls: dict[str, tuple[SplitResult, float]] = {}
        self._idle: list[http.client.HTTPConnection] = []
        self._failures = 0

    def __del__(self) -> None:
        for connection in self._idle:
            connection.close()

    def read(self, path: str, timeout_s: float, span: range | None = None) -> bytes | None:
        if self._failures >= MOST_FAILURES:
            return None
        connection = None
        try:
            url = self._url(path)
            connection = self._connection(url, timeout_s)
            headers = {"Range": f"bytes={span.start}-{span.stop - 1}"} if span else {}
            connection.request("GET", f"{url.path}?{url.query}", headers=headers)
            response = connection.getresponse()
            if response.status == (206 if span else 200):
                data = response.read()
                self._idle.append(connection)
                self._failures = 0
                return data
        except Exception:  # s3fs meets the same fault next, and reports it
            pass
        self._failures += 1
        self._urls.pop(path, None)
        if connection:
            connection.close()
        return None

    def _url(self, path: str) -> SplitResult:
        with self._signing:
            url, renew_at = self._urls.get(path, (None, 0.0))
            if url is None or time.monotonic() > renew_at:
                if len(self._urls) >= MOST_URLS:
                    self._urls.clear()
                url = urlsplit(self._sign(path, VALID_S))
                self._urls[path] = url, time.monotonic() + VALID_S / 2
            return url

    def _connection(self, url: SplitResult, timeout_s: float) -> http.client.HTTPConnection:
        try:
            return self._idle.pop()
        except IndexError:
            if url.scheme == "https":
                return http.client.HTTPSConnection(url.netloc, timeout=timeout_s, context=_tls())
            return http.client.HTTPConnection(url.netloc, timeout=timeout_s)


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()
