"""MinIO on loopback, behind a relay that delays every request."""

import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

KEYS = {"AWS_ACCESS_KEY_ID": "benchmark", "AWS_SECRET_ACCESS_KEY": "benchmark", "AWS_DEFAULT_REGION": "us-east-1"}


@contextmanager
def slow_s3(folder: Path, delay_s: float):
    """Points the environment at the relay, and gives a filesystem that goes straight to the server."""
    import s3fs

    if not shutil.which("minio"):
        sys.exit("this race needs `minio` on the PATH, such as conda-forge's minio-server")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = {
        "MINIO_ROOT_USER": "benchmark",
        "MINIO_ROOT_PASSWORD": "benchmark",
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", folder]
    with (
        subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL) as server,
        socket.create_server(("127.0.0.1", 0), backlog=512) as relay,
    ):
        threading.Thread(target=_accept, args=(relay, port, delay_s), daemon=True).start()
        endpoint = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{relay.getsockname()[1]}"}
        try:
            with patch.dict(os.environ, KEYS | endpoint | {"AWS_EC2_METADATA_DISABLED": "true"}):
                time.sleep(2)
                yield s3fs.S3FileSystem(endpoint_url=f"http://127.0.0.1:{port}")
        finally:
            server.terminate()


def _accept(relay: socket.socket, port: int, delay_s: float) -> None:
    with suppress(OSError):
        while True:
            client, server = relay.accept()[0], socket.create_connection(("127.0.0.1", port))
            for one in (client, server):
                one.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=_requests, args=(client, server, delay_s), daemon=True).start()
            threading.Thread(target=_responses, args=(server, client), daemon=True).start()


def _requests(client: socket.socket, server: socket.socket, delay_s: float) -> None:
    with suppress(OSError):
        while data := client.recv(1 << 16):
            if data.startswith((b"GET ", b"HEAD ", b"PUT ", b"POST ", b"DELETE ")):
                time.sleep(delay_s)
            server.sendall(data)
    with suppress(OSError):
        server.shutdown(socket.SHUT_RDWR)


def _responses(server: socket.socket, client: socket.socket) -> None:
    """Spliced in the kernel, since the relay shares the cores with what is measured."""
    import fcntl

    out, into = os.pipe()
    with suppress(OSError), server, client:
        fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, 1 << 20)
        while count := os.splice(server.fileno(), into, 1 << 20):
            while count:
                count -= os.splice(out, client.fileno(), count)
    os.close(out)
    os.close(into)
