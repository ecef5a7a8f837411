"""Real ranks under torchrun, with an all-reduce on every step, and the Loader's own worker processes."""

import gc
import json
import multiprocessing
import os
import tracemalloc
from collections import Counter
from pathlib import Path

import pytest
from helpers import build, jpeg, keys_of, plain, torchrun

from shardwriter.loaders import CannyHint, Dataset, Loader, RandomFlip, ToFloat
from shardwriter.loaders.runtime.ranks import cores_per_rank

RANK = Path(__file__).with_name("rank.py")


def ranks(count, jobs, folder):
    """For each job, each rank's keys step by step."""
    (folder / "jobs.json").write_text(json.dumps(jobs, default=str))
    torchrun(count, RANK, folder)
    return list(zip(*(json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(count))))


def items(count):
    return ({"image": jpeg(n, (16 + 16 * (n % 7), 16 + 16 * (n % 3))), "score": n} for n in range(count))


def test_no_rank_hangs_and_no_sample_is_lost_or_repeated(tmp_path):
    build(items(20), tmp_path / "one", size=16)
    build(items(41), tmp_path / "uneven", size=16, shard_samples=19)
    build(items(50), tmp_path / "buckets", buckets=128, bucket_step=16, no_upscale=True, shard_samples=9)
    jobs = [{"data": tmp_path / name} for name in ("one", "uneven", "buckets")]
    jobs += [{"data": tmp_path / "uneven", "where": where} for where in ("score > 23", "score < 2")]
    for job, steps in zip(jobs, ranks(3, jobs, tmp_path)):
        assert len({len(some) for some in steps}) == 1
        delivered = [key for some in steps for keys in some for key in keys]
        assert sorted(delivered) == sorted(sample["key"] for sample in Dataset(**job))


def test_stop_on_4_ranks_resume_on_3_then_on_2(tmp_path, out):
    build(items(150), out, buckets=64, bucket_step=16, shard_samples=23)
    seen = Counter()
    for count, stop in ((4, 3), (3, 4), (2, None)):
        (steps,) = ranks(count, [{"data": out, "stop": stop, "state": tmp_path / "state.json"}], tmp_path)
        assert all(steps)
        seen.update(key for some in steps for keys in some for key in keys)
    assert seen == Counter(keys_of(Loader(out)))
    assert json.loads((tmp_path / "state.json").read_text())["epoch"] == 1


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_worker_processes_give_the_same_batches_and_leave_nothing_behind(full, start_method):
    keywords = {"batch_size": 4, "transforms": [RandomFlip(), CannyHint(), ToFloat()]}
    expected, shared = plain(Loader(full, **keywords)), set(os.listdir("/dev/shm"))
    assert plain(Loader(full, processes=2, start_method=start_method, **keywords)) == expected
    gc.collect()
    assert not multiprocessing.active_children()
    assert set(os.listdir("/dev/shm")) <= shared


def fails(sample):
    raise KeyError("from the transform")


@pytest.mark.parametrize("processes", [0, 1])
def test_a_workers_error_reaches_the_loop(full, processes):
    with pytest.raises(KeyError, match="from the transform"):
        list(Loader(full, 4, transforms=[fails], processes=processes))
    assert not multiprocessing.active_children()


def test_memory_is_flat_over_epochs(full):
    loader, held = Loader(full, 4), []
    tracemalloc.start()
    for _ in range(20):
        list(loader)
        gc.collect()
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[-1] - held[4] < 50_000


def test_ranks_share_a_containers_quota(monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("os.cpu_count", lambda: 96)
    for name in ("cpu_quota", "usable_cores"):
        monkeypatch.setattr(f"shardwriter.loaders.runtime.ranks.{name}", lambda: 8)
    assert cores_per_rank() == 2
