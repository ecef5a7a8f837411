"""A local folder whose files change, whose disk fails, and whose locks do not hold."""

import errno
import fcntl
import os
import pickle
import threading
import time

import pytest
from helpers import build, jpeg

from shardwriter.config import MAX_CONFIG_BYTES, read_config
from shardwriter.errors import CancelledError, ChangedError, ExistsError, OptionError, Rejected, StorageError
from shardwriter.parallel import cpu_quota
from shardwriter.sources.trees.folder import FolderTree
from shardwriter.storage import LocalStore, lease, local, read_location, retry
from shardwriter.storage.store import LEASE


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(retry, "PAUSES_S", (0.001,) * 8)


@pytest.fixture
def store(tmp_path):
    (tmp_path / "a.tar").write_bytes(b"0123456789")
    return LocalStore(str(tmp_path))


def fail(monkeypatch, module, name, code, times=1 << 30, when=lambda *_: True):
    """Has a system call fail so many times. Gives the list of its failures."""
    real, failures = getattr(module, name), []

    def call(*arguments, **options):
        if len(failures) < times and when(*arguments):
            failures.append(arguments)
            raise OSError(code, os.strerror(code))
        return real(*arguments, **options)

    monkeypatch.setattr(module, name, call)
    return failures


def disguised(path, in_place):
    """Other content of the same size and modification time."""
    time.sleep(0.02)  # a file's times move in ticks
    before, written = path.stat(), path if in_place else path.with_name("new")
    written.write_bytes(b"x" * before.st_size)
    os.utime(written, ns=(before.st_atime_ns, before.st_mtime_ns))
    written.replace(path)


CHANGES = {
    "renamed over": lambda path: disguised(path, in_place=False),
    "rewritten": lambda path: disguised(path, in_place=True),
    "truncated": lambda path: os.truncate(path, 4),
    "deleted": lambda path: (time.sleep(0.02), path.unlink()),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("listing", ["stat", "tree"])
def test_a_pinned_file_that_changes_is_noticed(store, tmp_path, change, listing):
    file = store.stat("a.tar") if listing == "stat" else FolderTree(store, store.walk()).file(0)
    pinned = pickle.loads(pickle.dumps(store.pinned(file)))
    assert (pinned.read("a.tar"), pinned.read_range("a.tar", 8, 5)) == (b"0123456789", b"89")
    store.check_unchanged(file)
    with pinned.open("a.tar") as held:
        CHANGES[change](tmp_path / "a.tar")
        for read in (
            held.read,
            lambda: pinned.read("a.tar"),
            lambda: pinned.read_range("a.tar", 2, 3),
            lambda: pinned.open("a.tar"),
            lambda: pinned.parent.read(f"{tmp_path.name}/a.tar"),
            lambda: store.check_unchanged(file),
        ):
            with pytest.raises(ChangedError, match=r"a\.tar has .* run the command again"):
                read()


def test_another_machine_may_read_its_own_copy(store, tmp_path, monkeypatch):
    pinned = store.pinned(store.stat("a.tar"))
    monkeypatch.setattr(local, "_MACHINE", "another")
    disguised(tmp_path / "a.tar", in_place=False)
    assert len(pinned.read("a.tar")) == 10
    os.utime(tmp_path / "a.tar", (1, 1))
    with pytest.raises(ChangedError, match="rsync -a"):
        pinned.read("a.tar")


def test_a_stamp_is_the_size_and_modification_time(store, tmp_path):
    os.utime(tmp_path / "a.tar", ns=(1, 5_000_000_000))
    assert [file.stamp for file in store.walk()] == [store.stat("a.tar").stamp] == ["10-5000000000"]


@pytest.mark.parametrize("change", [os.unlink, lambda path: os.utime(path, (1, 1)), lambda path: os.truncate(path, 20)])
def test_a_loose_file_that_changes_after_the_listing_is_noticed(store, tmp_path, change):
    read = FolderTree(store, store.walk()).reader(0)
    assert read() == b"0123456789"
    change(tmp_path / "a.tar")
    with pytest.raises(ChangedError):
        read()


@pytest.mark.parametrize("use", [lambda file: file.read(), lambda file: file.peek(), lambda file: file.read(10)])
def test_an_open_file_retries_and_never_raises_a_bare_os_error(store, monkeypatch, use):
    with store.open("a.tar") as first, store.open("a.tar") as second:
        failures = fail(monkeypatch, os, "pread", errno.ESTALE, times=3)
        assert (use(first), len(failures)) == (b"0123456789", 3)
        fail(monkeypatch, os, "pread", errno.EIO)
        with pytest.raises(StorageError, match=r"a\.tar: Input/output error"):
            use(second)


def test_a_short_read_is_not_the_end_of_the_file(store, monkeypatch):
    pread = os.pread
    monkeypatch.setattr(os, "pread", lambda descriptor, size, offset: pread(descriptor, min(size, 3), offset))
    assert store.read_range("a.tar", 1, 20) == b"123456789"


class StaleEntry:
    def __init__(self, entry):
        self.name, self.is_symlink = entry.name, entry.is_symlink

    def stat(self):
        raise OSError(errno.ESTALE, "Stale file handle")


@pytest.mark.parametrize("fault", ["entry", "midway", "root"])
def test_a_listing_that_fails_is_retried_and_never_comes_out_short(store, tmp_path, monkeypatch, fault):
    store.write("cats/1.jpg", b"1")
    scandir, left = os.scandir, [2]

    class Listing:
        def __init__(self, path):
            self.entries = list(scandir(path))

        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

        def __iter__(self):
            for entry in self.entries:
                yield StaleEntry(entry) if fault == "entry" else entry
                if fault == "midway" and left[0]:
                    left[0] -= 1
                    raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", Listing)
        failing = {"entry": str(tmp_path / "cats"), "root": str(tmp_path)}.get(fault)
        fail(patch, os, "stat", errno.EIO, 2, lambda path: path == failing)
        assert sorted(file.name for file in store.walk()) == ["a.tar", "cats/1.jpg"]
        left[0] = 100
        fail(patch, os, "stat", errno.EIO, when=lambda path: path == failing)
        with pytest.raises(StorageError, match="Input/output error"):
            list(store.walk())


@pytest.mark.parametrize("target", ["nowhere", "link.jpg"])
def test_a_broken_link_is_a_reject(tmp_path, target):
    (tmp_path / "link.jpg").symlink_to(target)
    store = LocalStore(str(tmp_path))
    with pytest.raises(Rejected, match="broken link"):
        FolderTree(store, store.walk()).reader(0)()


def test_a_failed_fsync_is_final(store, tmp_path, monkeypatch):
    fail(monkeypatch, os, "fsync", errno.EIO, times=1)
    with pytest.raises(StorageError, match=r"b\.tar: Input/output error"):
        store.write("b.tar", b"lost")
    assert os.listdir(tmp_path) == ["a.tar"]


@pytest.mark.parametrize("hard_links", [True, False])
def test_an_exclusive_write_never_replaces(store, tmp_path, monkeypatch, hard_links):
    if not hard_links:
        fail(monkeypatch, os, "link", errno.EPERM)
    store.write("b.tar", b"first", exclusive=True)
    with pytest.raises(ExistsError, match=r"b\.tar"):
        store.write("b.tar", b"second", exclusive=True)
    assert store.read("b.tar") == b"first"
    assert sorted(os.listdir(tmp_path)) == ["a.tar", "b.tar"]


@pytest.mark.parametrize(("call", "exclusive"), [("link", True), ("replace", False)])
def test_a_write_whose_reply_is_lost_succeeds(store, tmp_path, monkeypatch, call, exclusive):
    real = getattr(os, call)

    def lost(*paths):
        real(*paths)
        raise OSError(errno.ETIMEDOUT, "Connection timed out")

    monkeypatch.setattr(os, call, lost)
    store.write("b.tar", b"mine", exclusive)
    assert (store.read("b.tar"), sorted(os.listdir(tmp_path))) == (b"mine", ["a.tar", "b.tar"])


def test_a_patient_store_outlasts_a_disk_that_is_away(store, monkeypatch, caplog):
    cancelled = threading.Event()
    patient = store.patient(600, cancelled)
    fail(monkeypatch, os, "pread", errno.EIO, times=30)
    assert pickle.loads(pickle.dumps(patient)).read_range("a.tar", 0, 2) == b"01"
    assert [record.levelname for record in caplog.records if "trying again" in record.message] == ["WARNING"]
    fail(monkeypatch, os, "pread", errno.EIO)
    with pytest.raises(StorageError, match="gave up after"):
        store.patient(0.05, cancelled).read_range("a.tar", 0, 2)
    cancelled.set()
    with pytest.raises(CancelledError):
        patient.read_range("a.tar", 0, 2)


@pytest.mark.parametrize("flock", ["fails", "holds on one machine only"])
def test_a_second_build_is_turned_away_without_flock(photos, out, monkeypatch, flock):
    monkeypatch.setattr(lease, "RENEW_S", 0.05)
    if flock == "fails":
        fail(monkeypatch, fcntl, "flock", errno.ENOLCK)
    else:
        monkeypatch.setattr(fcntl, "flock", lambda *_: None)
        monkeypatch.setattr(lease, "_machine", lambda: os.urandom(4).hex().encode())

    def items():
        yield {"image": jpeg(0)}
        with pytest.raises(StorageError, match="another build is writing"):
            build(photos, out)
        yield {"image": jpeg(1)}

    assert build(items(), out).samples == 2
    assert not (out / LEASE).exists()


def test_a_writer_that_lost_its_lease_changes_nothing_more(store, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_S", 600)
    with store.lock():
        worker = pickle.loads(pickle.dumps(store))
        worker.write("b.tar", b"in time")
        (tmp_path / LEASE).write_bytes(b"another-machine 1 token")
        for writer in (store, worker):
            with pytest.raises(StorageError, match="lost its claim"):
                writer.write("a.tar", b"late")
            with pytest.raises(StorageError, match="lost its claim"):
                writer.delete("a.tar")
    assert (store.read("a.tar"), store.read(LEASE)) == (b"0123456789", b"another-machine 1 token")


def test_a_renewal_that_arrives_after_the_lease_ran_out_does_not_win_it_back(store, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_S", 0.01)
    monkeypatch.setattr(lease, "STALE_S", 0.05)
    arrived = threading.Event()

    def put(content, only_if_absent):
        if not only_if_absent:
            time.sleep(0.1)
        store.write(LEASE, content)
        if not only_if_absent:
            arrived.set()
        return True

    with lease.Lease(store, LEASE, put) as held:
        arrived.wait()
        with pytest.raises(StorageError, match="lost its claim"):
            held.check()


def test_a_lease_that_this_process_failed_to_give_back_costs_no_wait(store, monkeypatch):
    monkeypatch.setattr(lease, "STALE_S", 10_000)
    with store.lock():
        left = store.read(LEASE)
    store.write(LEASE, left)
    with store.lock():
        assert store.read(LEASE) != left


def test_a_file_past_its_limit_is_refused_unread(store, tmp_path, monkeypatch):
    assert read_location(tmp_path / "a.tar", limit=10) == b"0123456789"
    monkeypatch.setattr(LocalStore, "read", None)
    with pytest.raises(OptionError, match="has 10 bytes, and the limit for such a file is 9"):
        read_location(tmp_path / "a.tar", limit=9)


@pytest.mark.parametrize("limit", [4, 5])
def test_a_pipe_is_read_up_to_the_limit(limit):
    source, sink = os.pipe()
    with open(source, "rb"):
        with open(sink, "wb") as writing:
            writing.write(b"12345")
        if limit == 5:
            assert read_location(f"/dev/fd/{source}", limit=limit) == b"12345"
        else:
            with pytest.raises(OptionError, match="more than 4 bytes"):
                read_location(f"/dev/fd/{source}", limit=limit)


@pytest.mark.parametrize(
    ("text", "size", "told"),
    [
        ('image-format = "png"\nimage_format = "jpg"', 0, "image_format twice"),
        ("size = " + "[" * 100_000, 0, "not TOML"),
        ("", MAX_CONFIG_BYTES + 1, "limit"),
    ],
    ids=["twice", "nested", "large"],
)
def test_a_bad_config_is_refused(tmp_path, text, size, told):
    (tmp_path / "run.toml").write_text(text)
    os.truncate(tmp_path / "run.toml", size or len(text))
    with pytest.raises(OptionError, match=told):
        read_config(tmp_path / "run.toml")


V1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "quota"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"cpu.max": "max 100000\n"}, None),
        ("0::/pod/box", {"pod/cpu.max": "50000 100000", "pod/box/cpu.max": "800000 100000"}, 1),
        ("5:cpuset:/x\n4:cpu,cpuacct:/docker/1", V1 | {"cpu/cpu.cfs_quota_us": "400000\n"}, 4),
        ("4:cpu,cpuacct:/", V1 | {"cpu/cpu.cfs_quota_us": "-1\n"}, None),
    ],
)
def test_the_cpu_quota_of_a_container(tmp_path, groups, files, quota):
    root = LocalStore(str(tmp_path))
    root.write("proc/self/cgroup", groups.encode())
    for name, text in files.items():
        root.write(f"sys/fs/cgroup/{name}", text.encode())
    assert cpu_quota(tmp_path) == quota


def test_cores_are_counted_within_the_quota(monkeypatch):
    from shardwriter import parallel

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(parallel, "cpu_quota", lambda: 3)
    assert parallel.usable_cores() == 3
