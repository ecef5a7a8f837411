"""Remote stores as they really answer: MinIO, web servers, GCS, the hub, and back ends with real folders."""

import http.server
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from helpers import build, column, free_port, jpeg, tree, wait_for, without_locations, write, zipped
from servers import S3_KEY, S3_SECRET, Server

from shardwriter.errors import AccessError, CancelledError, ChangedError, ExistsError, OptionError, StorageError
from shardwriter.storage import lease, open_store, read_location, remote, retry, signed_reads
from shardwriter.storage.store import LEASE

DIGITS = b"0123456789"
THROUGH_S3FS = {"config_kwargs": {"retries": {"max_attempts": 0}}}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(retry, "PAUSES_S", (0.001,) * 8)


@pytest.fixture
def web(tmp_path):
    with Server(tmp_path) as server:
        server.etags = True
        yield server


@pytest.fixture
def proxy(s3):
    with Server(upstream=s3.port) as server:
        yield server


@pytest.fixture(scope="module")
def gcs(tmp_path_factory):
    port = free_port()
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--in-memory", "--default-bucket", "b", "--quiet"]
    with subprocess.Popen(command, cwd=tmp_path_factory.mktemp("gcs")) as emulator:
        try:
            wait_for(port)
            yield {"token": "anon", "endpoint_url": f"http://127.0.0.1:{port}", "project": "test"}
        finally:
            emulator.kill()


class Place(NamedTuple):
    store: object  # holds a.tar
    owner: object  # the same folder, for changing it
    server: Server | None


@pytest.fixture
def place(request, tmp_path):
    kind, server = request.param, None
    if kind in ("s3", "s3fs"):
        server, url = request.getfixturevalue("proxy"), request.getfixturevalue("s3").url
        options = {"endpoint_url": server.url} | (THROUGH_S3FS if kind == "s3fs" else {})
        store, owner = open_store(url, options), open_store(url)
    elif kind.startswith("http"):
        server = request.getfixturevalue("web")
        server.ranges = kind == "http"
        store, owner = open_store(server.url), open_store(tmp_path)
    elif kind == "gcs":
        store = owner = open_store(f"gs://b/{uuid.uuid4().hex}", request.getfixturevalue("gcs"))
    else:
        store = owner = open_store(f"{kind}://{tmp_path}")
    owner.write("a.tar", DIGITS)
    return Place(store, owner, server)


def at(*kinds):
    return pytest.mark.parametrize("place", kinds, indirect=True)


@at("s3", "s3fs", "http", "gcs", "local")
@pytest.mark.parametrize("content", [b"abcdefghij", b"0", None], ids=["replaced", "truncated", "deleted"])
def test_a_pinned_file_that_changes_is_noticed(place, content):
    store = place.store
    file = store.stat("a.tar") if store.url.startswith("http") else next(store.walk())
    pinned = pickle.loads(pickle.dumps(store.pinned(file)))
    assert (pinned.read("a.tar"), pinned.read_range("a.tar", 7, 3)) == (DIGITS, b"789")
    store.check_unchanged(file)
    time.sleep(0.02)  # a file's times move in ticks
    if content:
        place.owner.write("a.tar", content)
    else:
        place.owner.delete("a.tar")
    for read in (
        lambda: pinned.read("a.tar"),
        lambda: pinned.read_range("a.tar", 2, 3),
        lambda: pinned.for_scanning().read_range("a.tar", 2, 3),
        lambda: pinned.open("a.tar").read(),
        lambda: store.check_unchanged(file),
    ):
        with pytest.raises(ChangedError, match=r"a\.tar has .* run the command again"):
            read()


@at("s3", "s3fs", "http")
def test_a_pin_costs_no_request_and_a_short_answer_is_tried_again(place):
    pinned = place.store.pinned(place.store.stat("a.tar"))
    place.server.log.clear()
    assert (pinned.read_range("a.tar", 2, 4), len(place.server.log)) == (b"2345", 1)
    faults = ["short"]
    place.server.fault = lambda method, path: faults.pop() if faults else None
    assert pinned.read_range("a.tar", 2, 4) == b"2345"


@at("s3", "http", "gcs", "local", "memory")
def test_a_stamp_is_the_size_and_what_the_back_end_calls_a_version(place, request):
    kind = request.node.callspec.params["place"]
    fs = place.store._backend.fs
    info = fs.info(f"{place.store.root}/a.tar")
    key = {"s3": "ETag", "http": "ETag", "gcs": "etag", "local": "mtime", "memory": "created"}[kind]
    assert place.store.stat("a.tar").stamp == f"10-{info[key]}"


@at("s3", "s3fs", "http", "http without ranges", "local")
def test_ranges_at_the_end_of_a_file(place):
    assert [place.store.read_range("a.tar", offset, 20) for offset in (7, 0, 10, 30)] == [b"789", DIGITS, b"", b""]


@at("s3", "http", "local")
def test_a_file_past_its_limit_is_refused_unread(place):
    url = place.store.describe("a.tar")
    with pytest.raises(OptionError, match="has 10 bytes"):
        read_location(url, limit=9)
    assert not place.server or not place.server.sent[".tar"]
    assert read_location(url, limit=10) == DIGITS


@at("s3", "gcs", "local", "memory")
def test_an_exclusive_write_never_replaces(place):
    place.store.write("ledger/b", b"first", exclusive=True)
    for content in (b"first", b"other"):
        with pytest.raises(ExistsError, match="ledger/b"):
            place.store.write("ledger/b", content, exclusive=True)
    assert {file.name: place.store.read(file.name) for file in place.store.walk()} == {
        "a.tar": DIGITS,
        "ledger/b": b"first",
    }


@at("s3", "s3fs")
def test_an_exclusive_write_that_is_overtaken_on_its_way_loses(place):
    def overtake(method, path):
        if method == "PUT":
            place.owner.write("b.tar", b"first")

    place.server.fault = overtake
    with pytest.raises(ExistsError):
        place.store.write("b.tar", b"later", exclusive=True)
    assert place.owner.read("b.tar") == b"first"


@at("s3", "s3fs")
def test_an_exclusive_write_whose_reply_is_lost_succeeds(place):
    faults = ["lost"]
    place.server.fault = lambda method, path: faults.pop() if faults and method == "PUT" else None
    place.store.write("b.tar", b"mine", exclusive=True)
    assert (place.owner.read("b.tar"), place.server.injected["lost"]) == (b"mine", 1)


def test_a_builder_that_is_frozen_past_its_lease_overwrites_nothing(photos, s3, proxy, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_S", 600)
    dest, frozen = f"{s3.url}/out", threading.Event()

    def freeze(method, path):
        if method == "PUT" and path.endswith(".tar") and not frozen.is_set():
            proxy.running.clear()
            frozen.set()

    proxy.fault = freeze
    with ThreadPoolExecutor() as pool:
        try:
            late = pool.submit(build, photos, dest, size=32, storage_options={"endpoint_url": proxy.url})
            assert frozen.wait(120)
            s3.fs.rm(f"{dest}/{LEASE}")  # it has run out
            build(photos, dest, size=48)
            published = s3.fs.cat(s3.fs.find(dest))
        finally:
            proxy.running.set()
        with pytest.raises(StorageError, match="another build"):
            late.result()
    assert s3.fs.cat(s3.fs.find(dest)) == published


def test_a_store_without_conditional_writes_can_be_built_to(photos, s3, proxy, out):
    proxy.fault = lambda method, path: "501" if "If-None-Match" in proxy.log[-1][2] else None
    assert build(photos, f"{s3.url}/out", storage_options={"endpoint_url": proxy.url}) == build(photos, out)
    assert proxy.injected["501"] == 1


def test_a_lease_that_is_taken_between_the_look_and_the_write_is_respected(s3, proxy, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_S", 0.05)

    def rival(method, path):
        if proxy.log[0][0] != method:  # from the first write on, it renews its lease
            s3.fs.pipe(f"{s3.url}/{LEASE}", f"another-machine 1 {uuid.uuid4()}".encode())

    proxy.fault = rival
    with pytest.raises(StorageError, match="another build"), open_store(s3.url, {"endpoint_url": proxy.url}).lock():
        pass


@at("s3", "s3fs", "http")
def test_a_patient_store_outlasts_an_outage_and_warns_once(place, caplog):
    patient = place.store.patient(600, threading.Event())
    place.server.fault = lambda method, path: "408" if place.server.injected["408"] < 24 else None
    assert patient.read_range("a.tar", 2, 3) == b"234"
    assert len([record for record in caplog.records if "a.tar" in record.message]) == 1


@at("s3", "s3fs", "http")
@pytest.mark.parametrize("call", [lambda store: store.read_range("a.tar", 2, 3), lambda store: store.stat("a.tar")])
def test_a_request_to_a_frozen_server_can_be_cancelled(place, monkeypatch, call):
    monkeypatch.setattr(remote, "SILENCE_S", 10_000)
    cancelled = threading.Event()
    place.server.running.clear()
    place.server.fault = lambda method, path: cancelled.set()
    with pytest.raises(CancelledError):
        call(place.store.patient(10_000, cancelled))


def test_ctrl_c_ends_a_build_whose_store_is_frozen(photos, s3, proxy):
    s3.fs.put(str(photos), f"{s3.url}/photos", recursive=True)
    frozen = threading.Event()

    def freeze(method, path):
        if path.endswith(".tar") or (path.endswith(".jpg") and proxy.requests[".txt"]):
            proxy.running.clear()
            frozen.set()

    proxy.fault = freeze
    program = (
        "import signal, sys; from shardwriter.cli import main; from shardwriter.storage import remote;"
        "signal.signal(signal.SIGINT, signal.default_int_handler); remote.SILENCE_S = 10_000;"
        "sys.exit(main(sys.argv[1:]))"
    )
    command = [sys.executable, "-c", program, "build", f"{s3.url}/photos", f"{s3.url}/out"]
    with subprocess.Popen(command, env=os.environ | {"AWS_ENDPOINT_URL": proxy.url}) as process:
        try:
            assert frozen.wait(120)
            process.send_signal(signal.SIGINT)
            assert process.wait(120) == 130
        finally:
            process.kill()


@at("s3", "s3fs", "http")
def test_a_slow_link_that_many_requests_share_is_no_stall(place, monkeypatch):
    """Each request takes twice the time that it may be silent for."""
    monkeypatch.setattr(remote, "SILENCE_S", 1.0)
    data, size = os.urandom(32 * 32_768), 32_768
    place.owner.write("b.tar", data)
    place.store.read_range("b.tar", 1, 1)
    place.server.sent.clear()
    place.server.bytes_per_s = len(data) / 2
    with ThreadPoolExecutor(32) as pool:
        parts = pool.map(lambda offset: place.store.read_range("b.tar", offset, size), range(0, len(data), size))
    assert b"".join(parts) == data
    assert place.server.sent[".tar"] <= 1.15 * len(data)


def test_a_folder_that_cannot_be_listed_is_never_left_out(web, tmp_path):
    for name in ("cats/1.jpg", "dogs/2.jpg"):
        open_store(tmp_path).write(name, b"image")
    web.listings, store = True, open_store(web.url)
    web.fault = lambda method, path: "lost" if path == "/dogs" and web.injected["lost"] < 4 else None
    assert sorted(file[:2] for file in store.walk()) == [("cats/1.jpg", 5), ("dogs/2.jpg", 5)]
    for fault in ("lost", "404", "403", "503"):
        web.fault = lambda method, path, fault=fault: fault if path == "/dogs" else None
        with pytest.raises(StorageError, match=r"cannot list .*/dogs"):
            list(store.walk())


def test_a_chained_url_is_listed_to_the_bottom(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("cats/black/1.jpg", DIGITS)
    store = open_store(f"zip://::{tmp_path}/a.zip")
    assert [(file.name, store.read_range(file.name, 8, 5)) for file in store.walk()] == [("cats/black/1.jpg", b"89")]


@at("http")
@pytest.mark.parametrize("status", ["503", "429", "403"])
def test_only_404_means_that_a_file_is_not_there(place, status):
    store, server = place.store, place.server
    assert store.stat("b.tar") is None
    server.fault = lambda method, path: status
    for ask in (lambda: store.stat("a.tar"), lambda: open_store(f"{server.url}/a.tar").stat("")):
        with pytest.raises(AccessError if status == "403" else StorageError, match=status):
            ask()
    server.injected.clear()
    server.fault = lambda method, path: status if server.injected[status] < 4 else None
    assert status == "403" or store.stat("a.tar").size == 10


def test_a_dataset_is_read_from_a_server_that_forbids_its_folder(photos, web, tmp_path, out):
    build(photos, tmp_path / "set")
    web.fault = lambda method, path: "403" if path.rstrip("/") == "/set" else None
    assert build(f"{web.url}/set", out).samples == 12


def test_a_web_server_gets_the_options_that_are_for_it_and_no_others(photos, web, s3):
    options = {"key": S3_KEY, "secret": S3_SECRET, "client_kwargs": {"region_name": "us-east-1"}}
    assert build(f"{web.url}/photos/{{000..003}}.jpg", f"{s3.url}/out", storage_options=options).samples
    assert S3_SECRET not in str([(path, str(headers)) for _, path, headers in web.log])
    read_location(f"{web.url}/photos/000.jpg", options | {"headers": {"X-Pass": "word"}})
    assert web.log[-1][2]["X-Pass"] == "word"


def test_a_403_from_gcs_is_not_tried_again(web):
    web.fault = lambda method, path: "403"
    store = open_store("gs://b/set", {"token": "anon", "endpoint_url": web.url, "project": "test"})
    with pytest.raises(AccessError):
        store.read_range("a.tar", 0, 5)
    assert len(web.log) == 1


@pytest.fixture
def hub(web, tmp_path):
    """The store of a dataset repository, on the few pages that the hub's client asks for."""
    open_store(tmp_path).write("datasets/me/set/resolve/main/a.tar", bytes(range(256)) * 30_000)
    listing = [{"type": "file", "path": "a.tar", "size": 256 * 30_000, "oid": "1" * 40}]
    web.pages = {"/api/datasets/me/set": {"id": "me/set"}, "/api/datasets/me/set/tree/main": listing}
    web.options = {"endpoint": web.url, "token": False, "skip_instance_cache": True}
    return open_store("hf://datasets/me/set", web.options)


def test_the_hub_sends_only_the_range_and_is_listed_once(hub, web):
    pinned = hub.pinned(hub.stat("a.tar"))
    asked = web.requests[""]
    for offset in range(0, 5000, 1000):
        assert pinned.read_range("a.tar", offset, 100) == (bytes(range(256)) * 30)[offset : offset + 100]
        assert hub.stat("a.tar").stamp == f"{256 * 30_000}-{'1' * 40}"
    assert (web.sent[".tar"], web.requests[""]) == (500, asked)
    listed = hub.stat("a.tar")
    web.pages["/api/datasets/me/set/tree/main"][0]["oid"] = "2" * 40
    with pytest.raises(ChangedError):
        hub.check_unchanged(listed)


def test_a_403_from_the_hub_is_not_tried_again(hub, web):
    web.fault = lambda method, path: "403" if path.endswith(".tar") else None
    with pytest.raises(AccessError):
        hub.read_range("a.tar", 0, 5)
    assert web.injected["403"] == 1


def test_the_hub_is_no_destination(hub, web, photos):
    web.pages["/api/datasets/me/set/tree/main"] = []
    with pytest.raises(OptionError, match="local folder"):
        build(photos, hub.url, storage_options=web.options)
    assert {method for method, *_ in web.log} <= {"GET", "HEAD"}


def test_a_back_end_with_real_folders_takes_a_new_destination(photos, tmp_path, out):
    build(photos, f"local://{tmp_path}/new/set", shard_samples=5)
    build(photos, out, shard_samples=5)
    assert without_locations(tree(tmp_path / "new/set")) == without_locations(tree(out))


def test_an_upload_to_real_folders_that_breaks_off_is_never_seen(tmp_path, monkeypatch):
    store = open_store(f"local://{tmp_path}")
    store.write("manifest.json", b"old")

    def half(fs, local, path):
        fsspec.filesystem("local").pipe_file(path, b"ne")
        raise KeyboardInterrupt

    monkeypatch.setattr(LocalFileSystem, "put_file", half)
    with pytest.raises(KeyboardInterrupt):
        store.write("manifest.json", b"new")
    store.clear_unfinished()
    assert tree(tmp_path) == {"manifest.json": b"old"}


def last_read_was_signed(server):
    return "X-Amz-Algorithm=AWS4-HMAC-SHA256" in server.log[-1][1]


@pytest.mark.parametrize(
    ("variables", "direct"),
    [
        ({}, True),
        ({"no_proxy": "localhost"}, True),
        ({"http_proxy": "PROXY", "no_proxy": "127.0.0.1"}, True),
        ({"http_proxy": "PROXY"}, False),
    ],
)
def test_urls_are_signed_with_version_4_and_used_unless_a_proxy_applies(s3, proxy, monkeypatch, variables, direct):
    s3.fs.pipe(f"{s3.url}/a.tar", DIGITS)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value.replace("PROXY", proxy.url))
    assert open_store(s3.url, {"endpoint_url": proxy.url}).read("a.tar") == DIGITS
    assert last_read_was_signed(proxy) == direct


@at("s3")
def test_signed_urls_are_used_again_after_failures(place, monkeypatch):
    store, server = place.store, place.server
    monkeypatch.setattr(signed_reads, "MOST_FALLBACKS", 3)
    monkeypatch.setattr(signed_reads, "PAUSE_S", 600)
    server.fault = lambda method, path: "403"
    for _ in range(5):
        with pytest.raises(AccessError):
            store.read("a.tar")
    server.fault = lambda method, path: None
    assert store.read("a.tar") == DIGITS and last_read_was_signed(server)

    server.injected.clear()
    server.fault = lambda method, path: "403" if last_read_was_signed(server) else None
    assert [store.read("a.tar") for _ in range(6)] == [DIGITS] * 6
    assert server.injected["403"] == 3
    server.fault = lambda method, path: None
    monotonic = time.monotonic
    monkeypatch.setattr(signed_reads, "time", type("Later", (), {"monotonic": lambda: monotonic() + 601}))
    assert store.read("a.tar") == DIGITS and last_read_was_signed(server)


FORKING = """
import os, signal, sys, threading

register, os.register_at_fork = os.register_at_fork, lambda **hooks: None
import fsspec.asyn  # without its hook, as in 2025.3.0
os.register_at_fork = register

from shardwriter.storage import open_store

store = open_store(sys.argv[1]).patient(600, threading.Event())
store.read("a.tar")
if os.fork() == 0:
    signal.alarm(120)
    os._exit(store.read("a.tar") != b"0123456789")
assert os.wait()[1] == 0 and store.read("a.tar") == b"0123456789"
"""


@at("http")
def test_a_forked_child_reads_although_fsspec_keeps_its_parents_loop(place):
    subprocess.run([sys.executable, "-c", FORKING, place.store.url], check=True)


@pytest.mark.parametrize("wording", [lambda time: time, str])
def test_a_version_that_listings_word_in_another_way_is_no_change(tmp_path, monkeypatch, wording):
    memory = fsspec.filesystem("memory")
    memory.pipe(f"{tmp_path}/a", b"one")
    info = type(memory).info
    monkeypatch.setattr(
        type(memory), "info", lambda fs, path: info(fs, path) | {"created": wording(info(fs, path).get("created"))}
    )
    store = open_store(f"memory://{tmp_path}")
    (file,) = store.walk()
    assert store.pinned(file).read("a") == b"one"
    memory.pipe(f"{tmp_path}/a", b"two")
    with pytest.raises(ChangedError):
        store.pinned(file).read("a")


def test_an_edit_of_the_same_size_inside_a_zip_url_is_noticed(tmp_path, out):
    for caption in ("a red cat", "a big dog"):
        write(tmp_path, {"a.zip": zipped({"in/a.jpg": jpeg(0), "in/a.txt": caption})})
        build(f"zip://in::{tmp_path}/a.zip", out, update=True, source_storage_options={"skip_instance_cache": True})
        assert column(out, "caption") == {"a.jpg": caption}


def test_a_web_page_gives_the_names_that_its_files_have(tmp_path, out):
    files = {
        "red fox/été 1.jpg": jpeg(0),
        "owl/50%.jpg": jpeg(1),
        "metadata.csv": "file_name,text\nred fox/été 1.jpg,a fox",
    }
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=write(tmp_path / "served" / "in", files).parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            manifest = build(f"http://127.0.0.1:{server.server_port}/in/", out)
        finally:
            server.shutdown()
    assert manifest.class_names == ["owl", "red fox"]
    assert column(out, "caption") == {"red fox/été 1.jpg": "a fox", "owl/50%25.jpg": ""}
