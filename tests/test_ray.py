"""The same build on Ray: a local instance, and a cluster of two nodes on loopback."""

import os
import threading
import time
from pathlib import Path

import pytest
import ray
from added import Describing, add
from helpers import Counting, build, jpeg, photo_folder, stored, tarred, tree, write
from ray._private import node, ray_constants
from ray.cluster_utils import Cluster
from servers import S3_KEY, S3_SECRET

import shardwriter
from shardwriter.building.engines import ray_workers
from shardwriter.building.engines.ray import kept_on_this_machine
from shardwriter.errors import BuildError, OptionError

NODE = {"num_cpus": 1, "num_gpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}
OPTIONS = {"buckets": 64, "bucket_step": 16, "shard_size": "30kB"}


class Gated(Counting):
    """Notes which worker runs it. After a few calls it waits until the gate exists."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def encode(self, prepared):
        (self.folder / ray.get_runtime_context().get_node_id()).write_text(os.environ.get("CUDA_VISIBLE_DEVICES", ""))
        deadline = time.monotonic() + 120
        while self.seen > 10 and not (self.folder / "gate").exists() and time.monotonic() < deadline:
            (self.folder / f"waiting-{os.getpid()}").touch()
            time.sleep(0.05)
        return super().encode(prepared)


@pytest.fixture
def cluster(monkeypatch):
    """A head with one core and one GPU, as far as Ray can tell."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    with kept_on_this_machine():
        cluster = Cluster(initialize_head=True, head_node_args=NODE | {"include_dashboard": False})
        yield cluster
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture
def source(tmp_path):
    return write(photo_folder(tmp_path / "photos", 90), {"bad.jpg": b"junk"})


def test_a_local_instance_gives_the_same_bytes(cli, source, tmp_path, out, tiny_vae):
    options = ["--size", 32, "--shard-samples", 25, "--vae", tiny_vae, "--precision", "fp32"]
    assert cli("build", source, tmp_path / "local", *options).status == 0
    result = cli("build", source, out, *options, "--ray")
    assert (result.status, "Ray worker" in result.err) == (0, True)
    assert tree(out) == tree(tmp_path / "local")


def test_a_local_instance_stays_on_loopback_and_starts_no_dashboard(source, out):
    def items():
        node = ray._private.worker._global_node
        assert (node.node_ip_address, "dashboard" in node.all_processes) == ("127.0.0.1", False)
        assert ray.get(ray.remote(num_cpus=0)(lambda: os.nice(0)).remote()) == os.nice(0)
        yield {"image": jpeg(0)}

    assert build(items(), out, ray=True).samples == 1


def test_the_guard_leaves_ray_and_the_environment_as_they_were():
    def state():
        return dict(os.environ), node.Node.start_api_server, ray_constants.ENABLE_RAY_CLUSTER

    before = state()
    with pytest.raises(KeyboardInterrupt), kept_on_this_machine():
        assert (os.environ["RAY_USAGE_STATS_ENABLED"], ray_constants.ENABLE_RAY_CLUSTER) == ("0", False)
        assert node.Node.start_api_server is not before[1]
        os.environ["SET_WHILE_STARTING"] = "1"
        raise KeyboardInterrupt
    assert state() == before


@pytest.mark.parametrize(("owner", "name"), [(node.Node, "start_api_server"), (ray_constants, "ENABLE_RAY_CLUSTER")])
def test_the_guard_cannot_be_entered_once_ray_has_dropped_a_name_that_it_needs(monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    with pytest.raises(AttributeError, match=name), kept_on_this_machine():
        pytest.fail("Ray would have started unguarded")


def test_two_nodes_of_which_one_is_killed(cluster, source, tmp_path, out):
    second = cluster.add_node(**NODE)
    ray.init(cluster.address, _node_ip_address="127.0.0.1", log_to_driver=False)

    # Other people's shards, then an update, then a model that cannot load.
    samples = [{f"{n}.jpg": jpeg(n, (200, 150)) for n in range(9)} | {"8.txt": f"shard {shard}"} for shard in range(3)]
    shards = write(tmp_path / "shards", {f"{shard}.tar": tarred(some) for shard, some in enumerate(samples)})
    for update in (False, True):
        for dest, engine in ((tmp_path / "on-ray", cluster.address), (tmp_path / "here", None)):
            build(shards, dest, ray=engine, update=update, encoders=[Counting()], **OPTIONS)
        assert tree(tmp_path / "on-ray") == tree(tmp_path / "here")
        write(shards, {"1.tar": tarred(samples[1] | {"8.txt": "edited"})})
    with pytest.raises(OptionError, match="missing"):
        build(source, out, ray=cluster.address, size=32, vae="./missing")

    marks = tmp_path / "marks"
    marks.mkdir()

    def kill_mid_build():
        deadline = time.monotonic() + 120
        while len(list(marks.glob("waiting-*"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        cluster.remove_node(second, allow_graceful=False)
        (marks / "gate").touch()

    killer = threading.Thread(target=kill_mid_build)
    killer.start()
    build(
        source,
        out,
        ray=cluster.address,
        encoders=[Gated(marks)],
        buckets=64,
        bucket_step=16,
        shard_samples=5,
    )
    killer.join()
    assert [path.read_text() for path in marks.iterdir() if len(path.name) > 20] == ["0", "0"]  # a GPU on each node
    build(source, tmp_path / "local", encoders=[Counting()], buckets=64, bucket_step=16, shard_samples=5)
    assert tree(out) == tree(tmp_path / "local")


@pytest.fixture(scope="module")
def two_cores():
    """The tests that share this instance come last, since a process has one at a time."""
    with kept_on_this_machine(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent))
        ray.init("local", num_cpus=2, num_gpus=0, object_store_memory=100 << 20, log_to_driver=False)
        yield
        ray.shutdown()


def test_an_input_that_kills_its_worker_is_named(two_cores, out):
    class Fragile(Counting):
        def prepare(self, item, notes):
            if len(item) == 13:
                os._exit(1)
            return super().prepare(item, notes)

    items = [{"id": f"side-{side}", "image": jpeg(side, (side, side))} for side in range(10, 16)]
    options = {"ray": True, "encoders": [Fragile()], "shard_samples": 2}
    with pytest.raises(BuildError, match=r"'side-13' of samples kills.*--exclude"):
        build(items, out, **options)
    build(items, out, exclude="side-13", **options)
    assert len(stored(out)) == 5


def test_a_result_that_is_lost_is_made_again(two_cores, photos, tmp_path, out, monkeypatch):
    """Neither can be brought about at will, so Ray's errors take the place of two results."""
    get = ray.get
    losses = [ray.exceptions.OutOfMemoryError("low on memory"), ray.exceptions.ObjectLostError("00", None, "")]

    def losing(reference):
        result = get(reference)
        if losses and hasattr(result, "ledger") and result.ledger.number == 2 - len(losses):
            raise losses.pop()
        return result

    monkeypatch.setattr(ray, "get", losing)
    build(photos, out, ray=True, shard_samples=4)
    build(photos, tmp_path / "local", shard_samples=4)
    assert (tree(out), losses) == (tree(tmp_path / "local"), [])


def test_add_and_the_refresh_give_the_same_bytes_although_a_worker_dies(two_cores, photos, tmp_path, out):
    mark = tmp_path / "has-died"

    class Dying(Describing):
        def encode(self, prepared):
            if self.seen > 4 and not mark.exists():
                mark.touch()
                os._exit(1)
            return super().encode(prepared)

    more = photo_folder(tmp_path / "more", 3, start=50)
    for dest, engine, kind in ((out, True, Dying), (tmp_path / "local", None, Describing)):
        build(photos, dest, size=32, shard_samples=4)
        add(dest, ray=engine, encoders=[kind(), Counting("length", "captions")])
        build(more, dest, append=True, ray=engine, encoders=[kind(), Counting("length", "captions")])
    assert (tree(out), mark.exists()) == (tree(tmp_path / "local"), True)


def test_resolutions_give_the_same_bytes(two_cores, photos, tmp_path, out):
    flipping = [Counting("mean"), Counting("mean_flip")]  # A field with a mirror is stored for each resolution.
    for dest, engine in ((out, True), (tmp_path / "local", None)):
        build(photos, dest, resolutions=[32, 48], bucket_step=16, no_upscale=True, shard_samples=4, ray=engine)
        build(photos, dest, resolutions=[16, 32, 48], update=True, ray=engine)
        add(dest, ray=engine, encoders=flipping)
    assert tree(out) == tree(tmp_path / "local")


def test_a_busy_node_gives_the_cores_that_are_free(two_cores, photos, tmp_path, out, monkeypatch):
    @ray.remote(num_cpus=1)
    class Other:
        def started(self):
            pass

    others = [Other.remote()]
    ray.get(others[0].started.remote())
    while ray.available_resources().get("CPU") != 1:
        time.sleep(0.05)
    monkeypatch.setattr(ray_workers, "SETTLING_S", 0)
    assert build(photos, out, ray=True).samples == 12
    others.append(Other.remote())
    ray.get(others[1].started.remote())
    while ray.available_resources().get("CPU"):
        time.sleep(0.05)
    with pytest.raises(BuildError, match="no free CPU"):
        build(photos, tmp_path / "later", ray=True)


def test_add_to_a_bucket(two_cores, photos, out, s3):
    url = f"{s3.url}/dataset"
    # The workers were started before the fixture set the environment.
    access = {"key": S3_KEY, "secret": S3_SECRET, "endpoint_url": f"http://127.0.0.1:{s3.port}"}
    for dest, options in ((url, {"ray": True, "storage_options": access}), (out, {})):
        build(photos, dest, size=32, shard_samples=4)
        add(dest, encoders=[Describing()], **options)
    assert shardwriter.info(url).columns == shardwriter.info(out).columns != {}  # They name their files by content.
    assert shardwriter.verify(url)
