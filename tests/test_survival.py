"""Builds that are killed, interrupted, starved of disk, or run twice at once."""

import os
import random
import resource
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import Counting, build, column, jpeg, photo_folder, tree, without_locations, write
from kills import attempt, kill
from servers import Server

from shardwriter.cli import main
from shardwriter.errors import DatasetError, StorageError
from shardwriter.format.dataset import StoredDataset
from shardwriter.storage import LocalStore, lease, open_store, retry

OPTIONS = {"buckets": 64, "bucket_step": 16, "shard_size": "30kB", "workers": 2}


@pytest.fixture
def source(tmp_path):
    return write(photo_folder(tmp_path / "photos", 40), {f"bad{n}.jpg": b"junk" for n in range(5)})


def samples_seen(dest):
    try:
        return StoredDataset.open(dest).manifest.samples
    except DatasetError as error:
        assert "not finished" in str(error) or "no dataset" in str(error)
        return None


@pytest.mark.parametrize("where", ["local", "s3"])
def test_killed_at_20_moments_the_result_is_that_of_an_unbroken_build(source, tmp_path, request, where):
    reference = build(source, tmp_path / "unbroken", encoders=[Counting()], **OPTIONS)
    steps = 2 * (1 + 3 * reference.shards + 7)
    bucket = request.getfixturevalue("s3") if where == "s3" else None
    for moment in sorted(random.Random(0).sample(range(steps - 6), 16)) + list(range(steps - 6, steps - 2)):
        dest = f"{bucket.url if bucket else tmp_path}/{moment}"
        assert attempt(source, dest, moment, dict(os.environ), OPTIONS) == -signal.SIGKILL
        assert samples_seen(dest) in (None, 40)
        committed = sum(file.name.startswith("ledger/shard") for file in open_store(dest).walk())
        assert build(source, dest, encoders=[encoder := Counting()], **OPTIONS) == reference
        assert encoder.seen <= 40 - 3 * committed
        store = open_store(dest)
        resumed, unbroken = {file.name: store.read(file.name) for file in store.walk()}, tree(tmp_path / "unbroken")
        if bucket:
            resumed, unbroken = without_locations(resumed), without_locations(unbroken)
        assert resumed == unbroken, moment


def test_a_killed_update_leaves_the_old_dataset_whole_and_continues(source, tmp_path):
    dests = [tmp_path / str(moment) for moment in (999, 1, 6, 11, 17, 23, 29, 35, 41, 47, 53, 59)]
    for dest in dests:
        build(source, dest, encoders=[Counting()], **OPTIONS)
    write(source, {"new.jpg": jpeg(99)} | {f"{n:03d}.txt": "edited" for n in range(0, 40, 9)})
    for dest in dests:
        attempt(source, dest, int(dest.name), {}, {"update": True})
        dataset = StoredDataset.open(dest)
        assert sum(len(dataset.index(shard).rows) for shard in range(dataset.manifest.shards)) in (40, 41)
        build(source, dest, encoders=[Counting()], update=True)
        assert tree(dest) == tree(dests[0]), dest.name


def test_a_source_that_changed_since_the_kill_is_followed(source, tmp_path, out):
    attempt(source, out, 25, {}, OPTIONS)
    write(source, {f"{n:03d}.txt": "edited" for n in range(0, 40, 4)} | {"bad0.jpg": jpeg(99)}).joinpath(
        "007.jpg"
    ).unlink()
    build(source, out, encoders=[Counting()], **OPTIONS)
    build(source, tmp_path / "fresh", encoders=[Counting()], **OPTIONS)
    assert column(out, "raw") == column(tmp_path / "fresh", "raw")


def test_a_generator_that_fails_continues_where_it_was(tmp_path, out):
    def items(fail_at):
        for n in range(400):
            if n == fail_at:
                raise KeyboardInterrupt
            yield {"image": jpeg(n, (8, 8))}

    with pytest.raises(KeyboardInterrupt):
        build(items(300), out, encoders=[Counting()], shard_samples=20, workers=1)
    assert not list(out.rglob("*.unfinished"))
    build(items(None), out, encoders=[encoder := Counting()], shard_samples=20)
    build(items(None), tmp_path / "unbroken", encoders=[Counting()], shard_samples=20)
    assert encoder.seen < 300
    assert tree(out) == tree(tmp_path / "unbroken")


def test_a_full_shard_is_committed_even_if_the_build_fails_before_its_turn(out, monkeypatch):
    """On a busy machine, the thread that commits may not have started by then."""
    run = threading.Thread.run

    def late(thread):
        if submitted:
            time.sleep(0.3)
        run(thread)

    def submit(pool, function, *arguments, submit=ThreadPoolExecutor.submit):
        if getattr(function, "__name__", "") == "commit":
            submitted.append(function)
        return submit(pool, function, *arguments)

    class Failing(Counting):
        def encode(self, prepared):
            if submitted:
                raise KeyboardInterrupt
            return super().encode(prepared)

    submitted = []
    monkeypatch.setattr(threading.Thread, "run", late)
    monkeypatch.setattr(ThreadPoolExecutor, "submit", submit)
    with pytest.raises(KeyboardInterrupt):
        build([{"image": jpeg(n, (8, 8))} for n in range(6)], out, encoders=[Failing()], shard_samples=3, workers=1)
    assert not list(out.rglob("*.unfinished"))
    assert (out / "ledger/shard-000000.ledger").exists()


def test_an_append_does_not_take_the_number_of_a_killed_updates_shard(cli, photos, tmp_path, out):
    build(photos, out, size=8, encoders=[Counting()])
    more = photo_folder(tmp_path / "more", 12, start=20)  # its shard has the size of the update's
    kill(write(photos, {"001.txt": "edited"}), out, "versions/000002.json", update=True)
    kill(more, out, ("000001.ledger", "000002.ledger"), append=True)
    build(photos, out, update=True, encoders=[Counting()])
    assert cli("verify", out).status == 0
    assert column(out, "caption")["001.jpg"] == "edited"


@pytest.mark.parametrize("moment", ["versions/000002.json", "000001.index", "000001.ledger"])
def test_an_update_that_was_killed_and_given_up_leaves_nothing(cli, photos, out, moment):
    build(photos, out, size=8, encoders=[Counting()])
    before = tree(out)
    kill(write(photos, {"new.jpg": jpeg(99), "worse.jpg": b"junk"}), out, moment, update=True)
    for name in ("new.jpg", "worse.jpg"):
        (photos / name).unlink()
    build(photos, out, size=8, encoders=[Counting()])
    assert all(tree(out)[name] == data for name, data in before.items())
    build(photos, out, update=True, encoders=[Counting()])
    assert cli("verify", out).status == 0
    assert tree(out) == before


def test_an_append_keeps_the_rejects_that_a_killed_update_was_about_to_replace(source, tmp_path, out):
    build(source, out, size=8, encoders=[Counting()])
    kill(write(source, {"bad0.jpg": jpeg(99)}), out, "versions/000002.json", update=True)
    assert build(photo_folder(tmp_path / "more", 1), out, append=True, encoders=[Counting()]).rejects == {
        "not an image": 5
    }


@pytest.mark.parametrize("name", ["shard-000000.tar", "shard-000000.index", "ledger/shard-000000.ledger"])
def test_a_file_that_another_builder_has_published_is_not_overwritten(out, name):
    def items():
        yield from ({"image": jpeg(n, (8, 8))} for n in range(70))
        write(out, {name: "theirs"})

    with pytest.raises(StorageError, match="another build has written"):
        build(items(), out)
    assert (out / name).read_text() == "theirs"
    assert samples_seen(out) is None


def hindered_command(hindrance, arguments):
    if hindrance == "disk":
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    else:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        publish = LocalStore.publish
        LocalStore.publish = lambda *given, **more: (
            publish(*given, **more),
            "1.index" in given[2] and os.kill(os.getpid(), signal.SIGINT),
        )
    raise SystemExit(main(arguments))


@pytest.mark.parametrize(("hindrance", "status"), [("disk", 1), ("ctrl-c", 130)])
def test_a_full_disk_or_ctrl_c_leaves_no_litter_and_continues(source, tmp_path, out, hindrance, status):
    assert (
        attempt(hindrance, ["build", str(source), str(out), "--shard-samples", "10"], target=hindered_command) == status
    )
    assert not list(out.rglob("*.unfinished"))
    assert samples_seen(out) is None
    build(source, out, shard_samples=10)
    build(source, tmp_path / "unbroken", shard_samples=10)
    assert tree(out) == tree(tmp_path / "unbroken")


@pytest.fixture
def proxied(s3, monkeypatch):
    monkeypatch.setattr(retry, "PAUSES_S", (0.001,) * 8)
    with Server(upstream=s3.port) as proxy:
        proxy.options = {"endpoint_url": proxy.url, "config_kwargs": {"retries": {"max_attempts": 0}}}
        yield proxy


def test_a_failing_upload_stops_the_build_and_it_continues(source, s3, proxied, tmp_path):
    reference = build(source, tmp_path / "local", **OPTIONS)
    proxied.fault = lambda method, path: "403" if method == "PUT" and "000002.tar" in path else None
    with pytest.raises(StorageError, match=r"shard-000002\.tar: access denied"):
        build(source, f"{s3.url}/out", storage_options=proxied.options, **OPTIONS)
    s3.fs.call_s3("create_multipart_upload", Bucket=s3.url[5:], Key="out/shard-000002.tar")
    assert build(source, f"{s3.url}/out", **OPTIONS) == reference
    assert not s3.fs.list_multipart_uploads(s3.url[5:])


def test_a_read_that_fails_is_retried_and_never_becomes_a_reject(source, s3, proxied, tmp_path, out):
    reference = build(source, tmp_path / "local", **OPTIONS)
    s3.fs.put(str(source), f"{s3.url}/photos", recursive=True)
    proxied.fault = lambda method, path: "403" if path.endswith("017.jpg") else None
    with pytest.raises(StorageError, match=r"017\.jpg"):
        build(f"{s3.url}/photos", out, storage_options=proxied.options, **OPTIONS)
    proxied.misbehave(0.2, ["reset", "503"])
    assert build(f"{s3.url}/photos", out, storage_options=proxied.options, **OPTIONS) == reference
    assert proxied.injected["reset"] > 0 < proxied.injected["503"]


@pytest.mark.parametrize("where", ["local", "s3"])
def test_a_second_build_is_turned_away(photos, out, request, monkeypatch, where):
    monkeypatch.setattr(lease, "RENEW_S", 0.1)
    dest = f"{request.getfixturevalue('s3').url}/out" if where == "s3" else out

    def items():
        yield {"image": jpeg(0)}
        with ThreadPoolExecutor() as pool, pytest.raises(StorageError, match="another build"):
            pool.submit(build, photos, dest).result()
        yield {"image": jpeg(1)}

    assert build(items(), dest).samples == 2


def test_a_lease_from_a_machine_that_died_runs_out(photos, s3, monkeypatch):
    monkeypatch.setattr(lease, "STALE_S", 0.2)
    s3.fs.pipe(f"{s3.url}/out/.shardwriter-lock", b"another-machine 1 token")
    assert build(photos, f"{s3.url}/out").samples == 12
    assert not s3.fs.exists(f"{s3.url}/out/.shardwriter-lock")
