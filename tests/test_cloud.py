"""Loading over a network: S3, GCS and HTTP on loopback, with faults, a cache and many ranks."""

import multiprocessing
import subprocess
import sys

import numpy as np
import pytest
from helpers import build, encoded, free_port, keys_of, members, plain, wait_for
from PIL import Image
from servers import Server

from shardwriter.errors import AccessError, DamagedError, NotFoundError
from shardwriter.loaders import Dataset, Loader, RandomFlip
from shardwriter.storage import blocks, remote, retry


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """300 samples, each of an 80 kB image and an 8 kB array."""

    def items():
        chance = np.random.default_rng(0)
        for n in range(300):
            noise = Image.fromarray(chance.integers(0, 256, (256, 256 + 16 * (n % 2), 3), np.uint8))
            yield {"image": encoded(noise), "caption": f"noise {n}", "code": chance.random(1024)}

    folder = tmp_path_factory.mktemp("served") / "data"
    build(items(), folder, buckets=272, bucket_step=16, no_upscale=True, shard_samples=40)
    return folder


@pytest.fixture
def http(data):
    with Server(data.parent) as server:
        yield server


@pytest.fixture
def on_s3(data, s3):
    s3.fs.put(str(data), f"{s3.url}/data", recursive=True)
    return f"{s3.url}/data"


def stored_bytes(data):
    return sum(path.stat().st_size for path in data.glob("*.tar"))


@pytest.mark.parametrize("ranges", [True, False])
def test_http_gives_the_local_batches_and_downloads_once(data, http, ranges):
    http.ranges = ranges
    assert plain(Loader(f"{http.url}/data", 16)) == plain(Loader(data, 16))
    assert http.sent[".tar"] <= 1.1 * stored_bytes(data)
    assert http.requests[".tar"] < 100


def test_gcs(data, photos, tmp_path):
    port = free_port()
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen([*command, "--in-memory", "--default-bucket", "b", "--quiet"], cwd=tmp_path) as emulator:
        try:
            wait_for(port)
            options = {"token": "anon", "endpoint_url": f"http://127.0.0.1:{port}", "project": "test"}
            build(photos, "gs://b/out", size=32, shard_samples=5, storage_options=options)
            build(photos, tmp_path / "out", size=32, shard_samples=5)
            assert plain(Loader("gs://b/out", 4, storage_options=options)) == plain(Loader(tmp_path / "out", 4))
        finally:
            emulator.kill()


@pytest.mark.parametrize("world_size", [3, 64])
def test_all_ranks_together_download_little_more_than_the_dataset(data, http, world_size):
    loaders = (Loader(f"{http.url}/data", 4, rank=rank, world_size=world_size) for rank in range(world_size))
    assert len(set(keys_of(batch for loader in loaders for batch in loader))) == 300
    assert http.sent[".tar"] <= 1.15 * stored_bytes(data)


# Reading through everything would give 1. On a busy machine requests are dear too, and some of it is right.
@pytest.mark.parametrize(("read_through", "second_per_byte", "share"), [("48KiB", 0, 0.15), (None, 1e-6, 0.6)])
def test_a_field_that_is_not_asked_for_is_skipped_where_bytes_are_dear(
    data, http, read_through, second_per_byte, share
):
    http.delay = lambda size: size * second_per_byte
    assert len(keys_of(Loader(f"{http.url}/data", 16, fields=["code"], read_through=read_through))) == 300
    assert http.sent[".tar"] < share * stored_bytes(data)


def test_it_is_read_through_where_requests_are_dear(data, http):
    http.delay = lambda size: 0.15
    assert plain(Loader(f"{http.url}/data", 16, fields=["code"])) == plain(Loader(data, 16, fields=["code"]))
    assert http.requests[".tar"] < 200
    assert http.sent[".tar"] < 1.15 * stored_bytes(data)


@pytest.mark.parametrize("faults", [0, 0.1])
def test_a_copy_of_a_remote_dataset_takes_few_requests(data, http, tmp_path, monkeypatch, faults):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1 << 20)
    http.misbehave(faults, ("503", "short", "corrupt"))
    build(f"{http.url}/data", tmp_path / "remote", workers=2)
    build(data, tmp_path / "local")
    assert members(tmp_path / "remote") == members(tmp_path / "local")
    assert faults or http.requests[".tar"] < 300  # of 900 members
    assert faults or http.sent[".tar"] < 1.5 * stored_bytes(data)


def test_a_few_samples_of_a_remote_dataset_take_few_bytes(data, http, tmp_path):
    assert build(f"{http.url}/data", tmp_path / "out", positions="0,100,200").samples == 3
    assert http.sent[".tar"] < 0.03 * stored_bytes(data)


def test_a_shard_that_is_cut_short_on_s3_is_damage(photos, out, s3):
    build(photos, out, size=32)
    shard = out / "shard-000000.tar"
    shard.write_bytes(shard.read_bytes()[: shard.stat().st_size * 3 // 4])
    s3.fs.put(str(out), f"{s3.url}/cut", recursive=True)
    with pytest.raises(DamagedError, match="of sample"):
        list(Loader(f"{s3.url}/cut", 4))
    with pytest.warns(match="takes its place"):
        assert plain(Loader(f"{s3.url}/cut", 4, on_damage="substitute")) == plain(
            Loader(out, 4, on_damage="substitute")
        )
    assert Dataset(f"{s3.url}/cut").__getitems__([]) == []


def test_a_resume_does_not_download_what_was_delivered(data, http):
    loader = Loader(data, 10)
    for _ in zip(range(len(loader) - 3), loader):
        pass
    resumed = Loader(f"{http.url}/data", 10)
    resumed.load_state_dict(loader.state_dict())
    assert len(list(resumed)) == 3
    assert http.sent[".tar"] < 0.15 * stored_bytes(data)


@pytest.mark.parametrize("store", ["http", "s3"])
def test_an_epoch_through_faults_is_identical_to_a_clean_one(data, http, request, monkeypatch, store):
    monkeypatch.setattr(remote, "SILENCE_S", 1.0)
    monkeypatch.setattr(retry, "PAUSES_S", (0.01,) * 8)
    url, options = f"{http.url}/data", None
    if store == "s3":
        url, options = request.getfixturevalue("on_s3"), {"endpoint_url": http.url}
        http.upstream = request.getfixturevalue("s3").port
    http.misbehave(0.1)
    for fields, gap in ((["code"], "48KiB"), (["code"], None), (None, None)):
        loader = Loader(url, 16, fields=fields, storage_options=options, read_through=gap)
        assert plain(loader) == plain(Loader(data, 16, fields=fields))
    assert len(http.injected) == 6


@pytest.mark.parametrize("store", ["http", "s3"])
@pytest.mark.parametrize(
    ("status", "error", "told"), [("403", AccessError, "access denied"), ("404", NotFoundError, "not found")]
)
def test_403_and_404_fail_at_once(http, request, store, status, error, told):
    url, options = f"{http.url}/data", None
    if store == "s3":
        url, options = request.getfixturevalue("on_s3"), {"endpoint_url": http.url}
        http.upstream = request.getfixturevalue("s3").port
    dataset = Dataset(url, fields=["image"], storage_options=options)
    http.fault = lambda method, path: status if path.endswith(".tar") else None
    with pytest.raises(error, match=rf"shard-000000\.tar: {told}"):
        dataset[0]
    assert http.injected[status] <= 2  # S3 is asked directly first, and then through s3fs


def disk_use(folder):
    return sum(path.stat().st_blocks * 512 for path in folder.iterdir())


def test_a_second_epoch_comes_from_the_cache_that_ranks_share(data, http, tmp_path):
    def epoch(number):
        loaders = [Loader(f"{http.url}/data", 8, rank=rank, world_size=2, cache_dir=tmp_path) for rank in (0, 1)]
        for loader in loaders:
            loader.set_epoch(number)
        return plain(batch for pair in zip(*loaders) for batch in pair)

    first = epoch(0)
    http.requests.clear()
    assert sorted(keys_of(epoch(1))) == sorted(keys_of(first))
    assert http.requests[".tar"] == 0
    for path in tmp_path.glob("*.cache"):
        path.write_bytes(path.read_bytes()[::-1])
    assert epoch(0) == first


def test_the_cache_keeps_to_its_cap_and_tells_shards_of_one_name_apart(data, http, photos, tmp_path):
    cache = tmp_path / "cache"
    build(photos, data.parent / "other", size=32)
    for name in ("other", "data", "other", "data"):
        cached = Loader(f"{http.url}/{name}", 8, cache_dir=cache, cache_size="5MB")
        assert plain(cached) == plain(Loader(data.parent / name, 8))
        assert disk_use(cache) <= 5_000_000
    assert disk_use(cache) > 2_000_000


def read_an_epoch(loader, results):
    results.put(keys_of(loader))


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_child_process_reads_s3_after_its_parent_has(on_s3, start_method):
    loader = Loader(on_s3, 50, fields=["image"])
    expected = keys_of(loader)
    loader.set_epoch(0)
    context = multiprocessing.get_context(start_method)
    results = context.Queue()
    child = context.Process(target=read_an_epoch, args=(loader, results), daemon=True)
    child.start()
    assert results.get(timeout=120) == expected


def test_the_cache_holds_both_latents_of_a_sample(full, tmp_path):
    with Server(full.parent) as server:
        loader = Loader(
            f"{server.url}/{full.name}", 4, fields=["latent"], transforms=[RandomFlip()], cache_dir=tmp_path
        )
        assert plain(loader) == plain(Loader(full, 4, fields=["latent"], transforms=[RandomFlip()]))
        server.requests.clear()
        assert len(keys_of(loader)) == 45
    assert not server.requests
