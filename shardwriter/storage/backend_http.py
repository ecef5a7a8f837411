"""Web servers. Some answer a request for a range with the whole file, and each file is then downloaded once."""

import inspect
import os
import tempfile
import threading
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import aiohttp
from fsspec.implementations.http import HTTPFileSystem

from shardwriter.storage.backend import Backend, Info, Reply, range_header
from shardwriter.storage.request import Request

MOST_COPIES = 256  # of whole files. An epoch reads from no more shards than this at a time.
_VERSION_HEADERS = ("ETag", "Last-Modified")
_NO_TIME_LIMIT = aiohttp.ClientTimeout()  # in place of aiohttp's five minutes, since the request watches for stalls


class HttpBackend(Backend):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, _understood(options))
        self._honours_ranges = False
        self._copies: OrderedDict[str, _Copy] = OrderedDict()
        self._downloading: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._download_slots = threading.Semaphore(4)  # Each download holds a whole file in memory for a moment.

    def info(self, request: Request, path: str) -> Info:
        try:
            info = super().info(request, path)
        except FileNotFoundError as error:  # fsspec says that of every failure
            raise (error.__cause__ or error) from None
        return {**info, "type": "directory"} if info.get("mimetype") == "text/html" else info

    def get(self, request: Request, path: str, span: range | None, with_info: bool) -> Reply:
        if span and not self._honours_ranges:
            reply = self._get_from_unproven_server(request, path, span)
            if reply:
                return reply
        reply, is_part = self._fetch(request, path, span)
        if span and not is_part:
            return Reply(reply.data[span.start : span.stop], reply.info)
        return reply

    def _get_from_unproven_server(self, request: Request, path: str, span: range) -> Reply | None:
        """Ask for the span, and keep a copy if the whole file comes. Other threads wait for that, and use the copy.

        None if another thread has found meanwhile that the server honours ranges."""
        with self._downloading[path]:
            copy = self._copies.get(path)
            if copy is None:
                if self._honours_ranges:
                    return None
                with self._download_slots:
                    reply, is_part = self._fetch(request, path, span)
                    self._honours_ranges = is_part
                    if is_part:
                        return reply
                    copy = self._copies[path] = _Copy(reply)
                while len(self._copies) > MOST_COPIES:
                    self._copies.popitem(last=False)
        return Reply(os.pread(copy.descriptor, len(span), span.start), copy.info)

    def forget(self, path: str) -> None:
        self._copies.pop(path, None)

    def _fetch(self, request: Request, path: str, span: range | None) -> tuple[Reply, bool]:
        """The reply, and whether it is the span alone."""

        async def fetch() -> tuple[Reply, bool]:
            options = {"timeout": _NO_TIME_LIMIT, **self.fs.kwargs}
            # A compressed answer has another size and ETag than the one that was listed.
            options["headers"] = {**options.get("headers", {}), "Accept-Encoding": "identity", **range_header(span)}
            session = await self.fs.set_session()
            async with session.get(self.fs.encode_url(path), **options) as response:
                response.raise_for_status()
                request.heard()
                chunks = []
                async for chunk in response.content.iter_any():
                    request.heard()
                    chunks.append(chunk)
            data, is_part = b"".join(chunks), response.status == 206
            info = {name: response.headers[name] for name in _VERSION_HEADERS if name in response.headers}
            total = response.headers.get("Content-Range", "").rpartition("/")[2]
            if not is_part:
                info["size"] = len(data)
            elif total.isdigit():
                info["size"] = int(total)
            return Reply(data, info or None), is_part

        request.begin()  # the wait for other downloads was no silence of the server's
        return self.wait(request, fetch())


class _Copy:
    """A download in a temporary file, which is closed when the last reader lets go of it."""

    def __init__(self, reply: Reply) -> None:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        file.write(reply.data)
        file.flush()
        self.descriptor, self.info = file.fileno(), reply.info


def _understood(options: Mapping[str, Any]) -> dict[str, Any]:
    """A build's sources get the options of its destination, whose keys and endpoint mean nothing to a web server."""

    def accepted(given: Mapping[str, Any], *functions: Callable[..., Any]) -> dict[str, Any]:
        names = {name for function in functions for name in inspect.signature(function).parameters}
        return {name: value for name, value in given.items() if name in names}

    if not options:
        return {}
    options = {**options, **options.get("http", {}), **options.get("https", {})}  # fsspec's way to name a back end
    # aiohttp's public `get` takes **kwargs, so only this private method's signature lists the options of a request.
    kept = accepted(options, HTTPFileSystem.__init__, aiohttp.ClientSession._request)
    kept["client_kwargs"] = accepted(kept.get("client_kwargs") or {}, aiohttp.ClientSession.__init__)
    return kept
