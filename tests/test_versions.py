"""Every change commits a version. Readers keep theirs, and of two writers only one commits."""

import json
import shutil
import signal
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from itertools import count

import pytest
from helpers import Counting, build, column, free_port, is_whole, jpeg, photo_folder, plain, tree, wait_for, write
from kills import attempt, kill
from servers import Server

import shardwriter
from shardwriter.errors import BuildError, DamagedError, DatasetError, StorageError
from shardwriter.format import versions
from shardwriter.format.checksum import fingerprint
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.manifest import Change
from shardwriter.loaders import Loader
from shardwriter.storage import open_store
from shardwriter.storage.store import LEASE

EVERY_CAPTION = {f"{n:03d}.txt": "edited" for n in range(12)}


def test_each_change_is_a_version_that_says_what_it_did(cli, photos, tmp_path, out):
    build(photos, out, size=16, shard_samples=6)
    (photos / "002.jpg").unlink()
    build(write(photos, {"001.txt": "edited"}), out, update=True, prune=True)
    summary = cli("build", photo_folder(tmp_path / "more", 2, start=20), out, "--append").out
    history = sum(path.stat().st_size for path in out.glob("history/*"))
    assert f"Version:  3, with {history / 1000:.1f} kB of replaced shards in history/" in summary
    assert (
        "        1  build: 12 samples added\n"
        "        2  update: 1 sample changed; 1 sample removed\n"
        "        3  append: 2 samples added\n"
    ) in cli("info", out).out
    assert json.loads(cli("info", out, "--json").out)["dataset_version"] == 3
    assert [StoredDataset.open(out, version=number).manifest.samples for number in (1, 2, 3)] == [12, 11, 13]
    assert sorted(path.name for path in out.rglob("*.tar")) == StoredDataset.open(out).table.names()
    with pytest.raises(DatasetError, match="has no version 4: the newest is 3"):
        StoredDataset.open(out, version=4)


def test_a_command_that_changes_nothing_commits_nothing(photos, tmp_path, out):
    build(write(photos, {"bad.jpg": b"junk"}), out, size=16)
    before = tree(out)
    assert build(photos, out, update=True).dataset_version == 1  # It tries the reject again.
    assert tree(out) == before
    moved = shutil.move(photos, write(tmp_path / "elsewhere", {"a.txt": ""}))
    assert build(moved, out, update=True).dataset_version == 1
    assert shardwriter.build(out, update=True, quiet=True).dataset_version == 1


@contextmanager
def gcs(folder):
    port = free_port()
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen([*command, "--in-memory", "--default-bucket", "b", "--quiet"], cwd=folder) as emulator:
        try:
            wait_for(port)
            yield {"token": "anon", "endpoint_url": f"http://127.0.0.1:{port}", "project": "test"}
        finally:
            emulator.kill()


def check_a_reader_through_an_update(photos, written, read, options=None):
    build(photos, written, size=16, shard_samples=3, storage_options=options)
    expected = plain(Loader(read, 2, storage_options=options))
    not_begun, running = (Loader(read, 2, storage_options=options) for _ in range(2))
    batches = iter(running)
    first = next(batches)
    assert build(write(photos, EVERY_CAPTION), written, update=True, storage_options=options).changes.changed == 12
    assert plain([first, *batches]) == plain(not_begun) == expected
    assert plain(Loader(read, 2, version=1, storage_options=options)) == expected
    assert {caption for batch in Loader(read, 2, storage_options=options) for caption in batch["caption"]} == {"edited"}
    tars = sorted(file.name for file in open_store(written, options).walk() if file.name.endswith(".tar"))
    assert tars == [f"shard-{number:06d}.tar" for number in range(4, 8)]


def test_a_reader_finds_replaced_shards_on_a_disk(photos, out):
    check_a_reader_through_an_update(photos, out, out)


def test_a_reader_finds_replaced_shards_without_hard_links(photos, out, monkeypatch):
    def refuse(*_):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr("os.link", refuse)
    check_a_reader_through_an_update(photos, out, out)


def test_a_reader_finds_replaced_shards_on_s3(photos, s3):
    check_a_reader_through_an_update(photos, f"{s3.url}/out", f"{s3.url}/out")


def test_a_reader_finds_replaced_shards_on_gcs(photos, tmp_path):
    with gcs(tmp_path) as options:
        check_a_reader_through_an_update(photos, "gs://b/out", "gs://b/out", options)


@pytest.mark.parametrize("missing", [None, "403"])
def test_a_reader_finds_replaced_shards_on_a_web_server(photos, tmp_path, out, missing):
    with Server(tmp_path) as server:
        server.fault = lambda method, path: None if (tmp_path / path.lstrip("/")).exists() else missing
        check_a_reader_through_an_update(photos, out, f"{server.url}/out")


def test_after_a_kill_at_any_moment_the_next_writer_finishes_the_commit(photos, tmp_path, out):
    build(write(photos, {"bad.jpg": b"junk"}), out, size=8, shard_samples=7, encoders=[Counting()])
    write(photos, {"001.txt": "edited", "worse.jpg": b"junk"})
    unbroken = shutil.copytree(out, tmp_path / "unbroken")
    build(photos, unbroken, update=True, encoders=[Counting()])
    seen = set()
    for moment in count(9, 2):  # The steps before these write the new shard.
        copy = shutil.copytree(out, tmp_path / str(moment))
        status = attempt(photos, copy, moment, {}, {"update": True})
        newest = StoredDataset.open(copy)
        seen.add(newest.manifest.dataset_version)
        for dataset in (newest, StoredDataset.open(copy, version=1)):
            for shard in range(dataset.manifest.shards):
                dataset.index(shard).read_sample(dataset.shards, 0)
        build(photos, copy, update=True, encoders=[Counting()])
        assert tree(copy) == tree(unbroken), moment
        if status != -signal.SIGKILL:
            break
    assert (status, seen) == (0, {1, 2})


def test_verify_names_an_interrupted_commit_and_its_remedy(cli, photos, out):
    build(photos, out, size=8, encoders=[Counting()])
    kill(write(photos, {"001.txt": "edited"}), out, "manifest.json", update=True)
    assert "manifest.json lags behind version 2" in cli("verify", out).out
    build(photos, out, update=True, encoders=[Counting()])
    assert is_whole(out)


def test_a_damaged_manifest_json_may_be_deleted(photos, out):
    build(photos, out, size=8, shard_samples=4)
    for name in ("001.txt", "009.txt", "005.txt"):
        build(write(photos, {name: "edited"}), out, update=True)
    shardwriter.clean(out, keep=2)
    before = tree(out)
    (out / "manifest.json").write_text("{")
    with pytest.raises(DamagedError, match="you may delete it"):
        shardwriter.info(out)
    (out / "manifest.json").unlink()
    assert shardwriter.info(out).dataset_version == 4
    build(photos, out, update=True)
    assert tree(out) == before


def test_a_dataset_that_was_copied_over_another_is_not_taken_for_its_first_version(photos, tmp_path, out):
    build(photos, out, size=8)
    build(write(photos, {"001.txt": "edited"}), out, update=True)
    build(photos, tmp_path / "other", size=16)
    shutil.copytree(tmp_path / "other", out, dirs_exist_ok=True)
    with pytest.raises(DatasetError, match="copy it into an empty folder"):
        Loader(out, 2)


@pytest.fixture(params=["disk", "s3"])
def place(request, out):
    return str(out) if request.param == "disk" else f"{request.getfixturevalue('s3').url}/out"


def contents(place):
    store = open_store(place)
    return {file.name: store.read(file.name) for file in store.walk()}


def test_a_second_writer_is_turned_away(photos, place, monkeypatch):
    monkeypatch.setattr("shardwriter.storage.lease.RENEW_S", 0.2)
    build(photos, place, size=8)
    with versions.changing(open_store(place)):
        with pytest.raises(StorageError, match="is writing to"):
            build(write(photos, {"001.txt": "edited"}), place, update=True)
        with pytest.raises(StorageError, match="is writing to"):
            shardwriter.clean(place)
    assert build(photos, place, update=True).dataset_version == 2


@pytest.mark.parametrize("cleaned", [False, True])
def test_a_writer_that_no_lock_stopped_cannot_commit_a_number_again(photos, place, cleaned):
    build(photos, place, size=8, shard_samples=6)
    stale = StoredDataset.open(place)
    for name in ("001.txt", "009.txt"):
        build(write(photos, {name: "edited"}), place, update=True)
    if cleaned:
        shardwriter.clean(place)
    before = contents(place)
    with pytest.raises(BuildError, match="another writer has just committed version 2"):
        versions.commit(stale, replace(stale.manifest, notes={"late": 1}), {}, Change("add"))
    assert contents(place) == before


def test_a_writer_whose_lease_has_lapsed_is_told_and_damages_nothing(photos, tmp_path, s3):
    """Its encoder stands still while another writer takes the lease over and commits."""
    out = f"{s3.url}/out"
    build(photos, out, size=8, shard_samples=6, encoders=[Counting()])

    class Overtaken(Counting):
        def encode(self, prepared):
            if not self.seen:
                open_store(out).delete(LEASE)
                build(photo_folder(tmp_path / "more", 2, start=20), out, append=True, encoders=[Counting()])
            return super().encode(prepared)

    with pytest.raises(StorageError, match="lost its claim"):
        build(write(photos, {"001.jpg": jpeg(99)}), out, update=True, append=True, encoders=[Overtaken()])
    assert (shardwriter.info(out).dataset_version, shardwriter.info(out).samples) == (2, 14)
    assert is_whole(out)
    assert build(photos, out, update=True, append=True, encoders=[Counting()]).changes == (0, 1, 0)


def test_a_commit_takes_no_more_requests_with_more_versions_or_shards(tmp_path, s3):
    def requests_of_a_commit(place, number):
        with Server(upstream=s3.port) as server:
            with versions.changing(open_store(place, {"endpoint_url": server.url})) as old:
                versions.commit(old, replace(old.manifest, notes={"commits": number}), {}, Change("add"))
            return Counter(method for method, path, _ in server.log if LEASE not in path)

    photos = photo_folder(tmp_path / "photos", 8)
    build(photos, f"{s3.url}/small", size=8)
    build(photos, f"{s3.url}/large", size=8, shard_samples=1)
    first = requests_of_a_commit(f"{s3.url}/small", 1)
    assert [requests_of_a_commit(f"{s3.url}/large", number) for number in (1, 2, 3)] == [first] * 3


def rewrite_manifest(dataset, **keys):
    """As a later release might have written it."""
    content = json.loads((dataset / "manifest.json").read_text()) | keys
    header = {key: content.pop(key) for key in ("format", "version", "checksum")}
    text = json.dumps(header | content | {"checksum": fingerprint(content)})
    write(dataset, {"manifest.json": text, "versions/000001.json": text})


def test_unknown_keys_are_ignored_and_unknown_needs_are_refused(photos, out):
    build(photos, out, size=8)
    expected = plain(Loader(out, 4))
    rewrite_manifest(out, subsets={"best": 3}, change={"command": "build", "by": "a later release"})
    assert plain(Loader(out, 4)) == expected
    assert is_whole(out)

    rewrite_manifest(out, needs=["holograms"])
    before = tree(out)
    for use in (lambda: Loader(out, 4), lambda: shardwriter.clean(out), lambda: build(photos, out, update=True)):
        with pytest.raises(DatasetError, match="needs holograms, which this release lacks: upgrade shardwriter"):
            use()
    assert tree(out) == before
    assert column(out, "caption")["001.jpg"] == "photo 1"
