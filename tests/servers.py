"""Servers on loopback: MinIO, and one that serves a folder or stands before another, counts, and misbehaves."""

import hashlib
import http.client
import json
import os
import random
import re
import socket
import struct
import subprocess
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from helpers import free_port

FAULTS = ("reset", "503", "stall", "short", "corrupt")
S3_KEY, S3_SECRET = "the-key", "the-secret"


@contextmanager
def minio(folder):
    """Gives its port once it takes requests."""
    port = free_port()
    settings = {"ROOT_USER": S3_KEY, "ROOT_PASSWORD": S3_SECRET, "UPDATE": "off", "BROWSER": "off"}
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder)} | {f"MINIO_{k}": v for k, v in settings.items()}
    command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", folder / "data"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as server:
        try:
            while not _is_ready(port):
                assert server.poll() is None, "MinIO did not start"
                time.sleep(0.05)
            yield port
        finally:
            server.kill()


def _is_ready(port):
    with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200
    return False


class Server(ThreadingHTTPServer):
    daemon_threads, request_queue_size = True, 256

    def __init__(self, folder=None, upstream=None, ranges=True):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.upstream, self.ranges = folder, upstream, ranges
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda method, path: None  # one of FAULTS, a status, or "lost" for a reply that never comes
        self.delay = lambda size: 0  # in seconds
        self.sent, self.requests, self.injected = Counter(), Counter(), Counter()  # the first two by extension
        self.etags = self.listings = False  # whether a folder is served with them
        self.pages = {}  # JSON by path, served in place of files
        self.bytes_per_s = None  # of one link that all connections share
        self.running, self.link = threading.Event(), threading.Lock()  # clear `running` to freeze the server
        self.running.set()
        self.log = []  # the method, path with query, and headers of every request
        self.counting = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.running.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        pass  # clients hang up on a stall

    def misbehave(self, share, faults=FAULTS):
        chance = random.Random(0)
        self.fault = lambda method, path: chance.choice(faults) if method == "GET" and chance.random() < share else None


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def answer(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with server.counting:
            server.log.append((self.command, self.path, self.headers))
            fault = server.fault(self.command, path)
            server.injected[fault] += 1
            server.requests[Path(path).suffix] += 1
        server.running.wait()
        if fault and fault.isdigit():
            status, headers, data = int(fault), {}, b""
        else:
            status, headers, data = self.forward(body) if server.upstream else self.serve(path)
        if fault == "lost":
            self.close_connection = True
            return
        if fault == "stall":
            time.sleep(3)
        if fault == "corrupt" and status < 300 and path.endswith((".tar", ".index")):
            data = bytes(byte ^ 1 for byte in data[:2000]) + data[2000:]
        data = data[: len(data) // 2] if fault == "short" and status == 206 else data
        time.sleep(server.delay(len(data)))
        self.send_response(status)
        length = headers.pop("content-length", len(data)) if self.command == "HEAD" else len(data)
        for name, value in (headers | {"content-length": length}).items():
            if name not in ("connection", "transfer-encoding", "date", "server"):
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            with server.counting:
                server.sent[Path(path).suffix] += len(data)
            self.send(data[: len(data) // 2] if fault == "reset" else data)
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def send(self, data):
        if not self.server.bytes_per_s:
            self.wfile.write(data)
            return
        for start in range(0, len(data), 4096):
            with self.server.link:
                time.sleep(4096 / self.server.bytes_per_s)
            self.wfile.write(data[start : start + 4096])

    def forward(self, body):
        connection = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        connection.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
        response = connection.getresponse()
        return response.status, {name.lower(): value for name, value in response.getheaders()}, response.read()

    def serve(self, path):
        file = Path(self.server.folder, path.lstrip("/"))
        if path in self.server.pages:
            return 200, {"content-type": "application/json"}, json.dumps(self.server.pages[path]).encode()
        if self.server.listings and file.is_dir():
            names = [one.name + "/" if one.is_dir() else one.name for one in file.iterdir()]
            links = "".join(f'<a href="{name}">{name}</a>' for name in ["../", "./", *names])
            return 200, {"content-type": "text/html"}, links.encode()
        if not file.is_file():
            return 404, {}, b""
        data, wanted = file.read_bytes(), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        headers = {"etag": f'"{hashlib.md5(data).hexdigest()}"'} if self.server.etags else {}
        if wanted and self.server.ranges:
            return 206, headers, data[int(wanted[1]) : int(wanted[2]) + 1]
        return 200, headers, data
