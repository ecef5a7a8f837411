"""A loader's memory and descriptors, and how it bears forks, a full disk, outages and Ctrl-C."""

import errno
import fcntl
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest
from helpers import build, jpeg, keys_of, plain
from servers import Server

from shardwriter.errors import OptionError, StorageError
from shardwriter.loaders import Dataset, Loader
from shardwriter.loaders.io import disk_cache, reader, throttle
from shardwriter.loaders.runtime import prefetch
from shardwriter.storage import retry

ARRAY_BYTES = 128 << 10


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """240 tiny images in 120 shards, each with an array of 128 KiB."""
    folder = tmp_path_factory.mktemp("limits") / "data"
    items = ({"image": jpeg(n, (16, 16)), "depth": np.full(ARRAY_BYTES, n, np.uint8)} for n in range(240))
    build(items, folder, shard_samples=2)
    return folder


@pytest.fixture
def http(data):
    with Server(data.parent) as server:
        yield server


def with_noise(sample):
    return sample | {"noise": np.zeros(ARRAY_BYTES, np.uint8)}


@pytest.mark.parametrize("case", ["local", "remote", "transform"])
def test_memory_keeps_to_the_budget(data, http, monkeypatch, case):
    monkeypatch.setattr(prefetch, "AHEAD_BYTES", 2 << 20)
    monkeypatch.setattr(prefetch, "TASK_BYTES", 1 << 19)
    monkeypatch.setattr(reader, "DOWNLOAD_BYTES", 1 << 20)
    keywords = {"fields": ["image"], "transforms": [with_noise]} if case == "transform" else {}
    expected = keys_of(Loader(data, 4, **keywords))
    loader = Loader(f"{http.url}/data" if case == "remote" else data, 4, workers=8, **keywords)
    tracemalloc.start()
    try:
        keys = []
        for batch in loader:
            time.sleep(0 if keys else 0.5)  # for the loader to get as far ahead as it will
            keys += batch["key"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert keys == expected
    assert peak < 240 * ARRAY_BYTES / 2


def open_descriptors():
    return len(os.listdir("/dev/fd"))


@contextmanager
def descriptor_limit(limit):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.mark.parametrize("trainers_files", [0, 150])
def test_loaders_leave_descriptors_for_the_trainer(data, tmp_path, trainers_files):
    copies = [tmp_path / name for name in "abc"]
    for copy in copies:
        copy.mkdir()
        for file in data.glob("*.*"):
            os.link(file, copy / file.name)
    expected = plain(Loader(data, 16, fields=["image"]))
    limit = 256 + open_descriptors()
    taken = [os.open(os.devnull, os.O_RDONLY) for _ in range(trainers_files)]
    try:
        with descriptor_limit(limit):
            passes = zip(*(Loader(copy, 16, fields=["image"], workers=2) for copy in copies))
            for batches, same in zip(passes, expected, strict=True):
                assert plain(batches) == [same] * 3
                assert limit - open_descriptors() > 64
    finally:
        for descriptor in taken:
            os.close(descriptor)


@contextmanager
def forked(target):
    child = multiprocessing.get_context("fork").Process(target=target, daemon=True)
    child.start()
    try:
        yield child
    finally:
        child.kill()
        child.join()


def test_a_child_that_is_forked_during_a_write_does_not_keep_the_cache_locked(tmp_path):
    shared = disk_cache.DiskCache(tmp_path, 1 << 20, ())
    lock = shared._locked()
    lock.__enter__()
    with forked(signal.pause):
        lock.__exit__(None, None, None)
        shared.put(1, 0, b"kept")
    assert shared.get(1) == b"kept"


def test_a_child_does_not_inherit_the_locks_that_threads_hold(http, tmp_path):
    dataset = Dataset(f"{http.url}/data", cache_dir=tmp_path)
    its_reader = dataset._pipeline.reader
    with its_reader.locator._index_cache._lock, its_reader.disk_cache._writing, forked(lambda: dataset[0]) as child:
        child.join(120)
        assert child.exitcode == 0


def test_a_pass_does_not_hang_in_a_forked_child(data):
    batches = iter(Loader(data, 2))
    next(batches)

    def go_on():
        with pytest.raises(OptionError, match="forked process"):
            list(batches)

    with forked(go_on) as child:
        child.join(120)
        assert child.exitcode == 0


def test_a_suspended_job_that_holds_the_cache_does_not_stop_another(http, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(disk_cache, "LOCK_WAIT_S", 0.01)
    with open(tmp_path / "shardwriter-cache.lock", "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert Dataset(f"{http.url}/data", cache_dir=tmp_path)[5]["depth"].shape == (ARRAY_BYTES,)
    assert "keeps it locked" in caplog.text


def test_a_full_disk_under_the_cache_costs_only_the_hits(data, http, tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    url = f"{http.url}/data"
    Dataset(url, cache_dir=tmp_path)[0]
    http.requests.clear()
    monkeypatch.setattr(os, "pwrite", full)
    dataset = Dataset(url, cache_dir=tmp_path)
    assert plain([dataset[0]]) == plain([Dataset(data)[0]])
    assert not http.requests[".tar"]
    assert plain([dataset[9]]) == plain([Dataset(data)[9]])
    assert caplog.text.count(f"cache_dir={tmp_path}: No space left") == 1


def test_a_cache_dir_that_cannot_work_is_refused(data):
    with pytest.raises(OptionError, match="cannot use cache_dir"):
        Loader(data, cache_dir=data / "manifest.json")
    with pytest.raises(OptionError, match="local folder"):
        Loader(data, cache_dir="memory://cache")


def test_a_slow_connection_is_asked_for_little_at_a_time(data, http, monkeypatch):
    """The server sends one answer after another, so each request waits for all before it."""
    monkeypatch.setattr(throttle, "LEAST_BYTES", 1 << 20)
    monkeypatch.setattr(throttle, "QUEUE_S", 0.01)
    connection, waiting, queues = threading.Lock(), [], []

    def delay(size):
        if size > ARRAY_BYTES:
            waiting.append(size)
            with connection:
                queues.append(len(waiting))
                time.sleep(0.02)
                waiting.pop()
        return 0

    http.delay = delay
    assert keys_of(Loader(f"{http.url}/data", 8)) == keys_of(Loader(data, 8, fields=[]))
    assert max(queues) < 32


@pytest.mark.parametrize(("bytes_per_s", "latency_s"), [(2e6, 0.05), (1e8, 0.05), (1e8, 8)])
def test_the_throttle_fills_a_connection_without_a_long_queue(bytes_per_s, latency_s):
    size, connection = 1 << 20, throttle.Throttle()
    for _ in range(30):
        requests = int(connection._allowed_bytes // size)
        took_s = max(latency_s, requests * size / bytes_per_s)
        for _ in range(requests):
            connection._adjust(size, took_s, crowded=True)
    assert requests * size / took_s > 0.9 * bytes_per_s
    assert took_s < latency_s + 5


READS = {
    "loader": lambda url, **more: keys_of(Loader(url, 8, fields=["image"], rank=0, world_size=30, **more)),
    "filter": lambda url, **more: Loader(url, where="width > 0", **more).samples,
    "dataset": lambda url, **more: Dataset(url, **more)[7]["key"],
}


@pytest.mark.parametrize(("read", "failing"), [("loader", ".tar"), ("filter", ".catalog"), ("dataset", ".tar")])
def test_an_outage_is_waited_out_with_a_warning(data, http, monkeypatch, caplog, read, failing):
    monkeypatch.setattr(retry, "PAUSES_S", (0.001,))

    def lasting(requests):
        return lambda _, path: (
            "503" if "shard-" in path and path.endswith(failing) and http.injected["503"] < requests else None
        )

    http.fault = lasting(100)
    assert READS[read](f"{http.url}/data") == READS[read](data)
    assert "trying again for up to" in caplog.text
    http.fault = lasting(float("inf"))
    with pytest.raises(StorageError, match="gave up after"):
        READS[read](f"{http.url}/data", retry_seconds=0.1)


@contextmanager
def ctrl_c_on(event):
    def press():
        event.wait()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    thread = threading.Thread(target=press, daemon=True)
    thread.start()
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("read", READS)
def test_ctrl_c_ends_the_wait_for_a_frozen_server(http, read):
    """The server stays frozen, and the loader would wait for ten minutes."""
    frozen = threading.Event()

    def freeze(method, path):
        if "shard-" in path:
            http.running.clear()
            frozen.set()

    http.fault = freeze
    with pytest.raises(KeyboardInterrupt), ctrl_c_on(frozen):
        READS[read](f"{http.url}/data")


TRAINER = """
import sys
from shardwriter.loaders import Loader
batches = iter(Loader(sys.argv[1], 1))
next(batches)
raise KeyboardInterrupt
"""


def test_ctrl_c_in_a_training_step_ends_the_process_during_an_outage(data, http):
    """Only the last sample's shard is out, so the first batch arrives while its download is tried again and again."""
    last = keys_of(Loader(data, fields=[]))[-1]
    shard = keys_of(Loader(data, fields=[], shuffle=False)).index(last) // 2
    http.fault = lambda method, path: "503" if path.endswith(f"{shard:06d}.tar") else None
    command = [sys.executable, "-c", TRAINER, f"{http.url}/data"]
    assert b"KeyboardInterrupt" in subprocess.run(command, capture_output=True, timeout=240).stderr


CHOOSES_LATE = """
import multiprocessing, sys
from shardwriter.loaders import Loader
for start_method in (None, "spawn"):
    next(iter(Loader(sys.argv[1], 2, processes=1, start_method=start_method)))
    assert multiprocessing.get_start_method(allow_none=True) is None, start_method
multiprocessing.set_start_method("spawn")
next(iter(Loader(sys.argv[1], 2, processes=1, start_method="fork")))
assert multiprocessing.get_start_method() == "spawn"
"""


def test_worker_processes_leave_the_program_free_to_choose_its_start_method(data):
    ran = subprocess.run([sys.executable, "-c", CHOOSES_LATE, data], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
