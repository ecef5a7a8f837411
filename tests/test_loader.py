"""The Loader and the Dataset on one machine."""

import copy
import gc
import json
import os
import pickle
import shutil
import threading
from itertools import islice

import numpy as np
import pytest
import torch
from helpers import build, damage, jpeg, keys_of, members, plain, stored

from shardwriter.errors import DamagedError, NotFoundError, OptionError
from shardwriter.loaders import Dataset, DropCaption, Loader, RandomCaption, RandomFlip
from shardwriter.loaders.decode import buffers
from shardwriter.loaders.runtime import device, ranks

RANDOMISED = {"fields": ["image", "latent", "caption"], "transforms": [RandomFlip(), RandomCaption(), DropCaption(0.3)]}


def test_batches_hold_what_is_stored(full):
    expected = {sample["key"]: sample for sample in stored(full).values()}
    loader = Loader(full, 4)
    batches = list(loader)
    assert len(batches) == len(loader)
    assert sorted(keys_of(batches)) == sorted(expected)
    for batch in batches:
        assert (batch["image"].dtype, batch["latent"].dtype) == (torch.uint8, torch.float16)
        assert batch["padding"].tolist() == [False] * len(batch["key"])
        for at, sample in enumerate(map(expected.get, batch["key"])):
            assert np.array_equal(batch["image"][at].permute(1, 2, 0), sample["image"])
            assert np.array_equal(batch["latent"][at], sample["latent"])
            assert np.array_equal(batch["clip_image"][at], sample["clip_image"])
            assert np.array_equal(batch["clip_text"][at], sample["clip_text"][0])
            assert (batch["caption"][at], batch["source"][at]) == (sample["caption"], sample["source"])
            assert batch["original_size"][at].tolist() == [sample["original_height"], sample["original_width"]]
            assert batch["crop_top_left"][at].tolist() == [sample["crop_top"], sample["crop_left"]]
            assert batch["target_size"][at].tolist() == [sample["height"], sample["width"]]


def test_only_the_fields_asked_for_are_read(full, out):
    shutil.copytree(full, out)
    damage(out, next(iter(members(out))), "png")
    assert {tuple(batch) for batch in Loader(out, 8, fields=["latent"])} == {("key", "padding", "latent")}
    assert {tuple(batch) for batch in Loader(out, 8, fields=[])} == {("key", "padding")}


@pytest.mark.parametrize("world_size", [2, 7, 50])
def test_ranks_share_an_epoch_exactly(full, world_size):
    loaders = [Loader(full, 4, fields=[], rank=rank, world_size=world_size, accumulate=2) for rank in range(world_size)]
    epochs = [list(loader) for loader in loaders]
    assert {len(epoch) for epoch in epochs} == {len(loaders[0])}
    assert len(loaders[0]) % 2 == 0
    assert sorted(keys_of(b for epoch in epochs for b in epoch if not b["padding"].any())) == sorted(members(full))


def test_the_launchers_variables_give_the_rank(full, monkeypatch):
    expected = keys_of(Loader(full, 4, rank=2, world_size=3))
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert keys_of(Loader(full, 4)) == expected
    assert len(keys_of(Loader(full, 4, world_size=1))) == 45


def test_order_and_augmentation_depend_on_seed_and_epoch_alone(full, out):
    reference = plain(Loader(full, 4, workers=1, **RANDOMISED))
    assert plain(Loader(shutil.copytree(full, out), 4, workers=5, **RANDOMISED)) == reference
    order = keys_of(reference)
    assert keys_of(Loader(full, 4, fields=["clip_image"])) == order
    assert keys_of(Loader(full, 4, seed=1)) != order
    loader = Loader(full, 4)
    first, second = keys_of(loader), keys_of(loader)
    assert first == order != second
    loader.set_epoch(1)
    assert keys_of(loader) == second


def test_without_shuffle_the_order_is_the_stored_one(photos, out):
    build(photos, out, size=16, shard_samples=5)
    loader = Loader(out, 5, shuffle=False)
    assert keys_of(loader) == keys_of(loader) == list(members(out))


@pytest.mark.parametrize(("rank", "world_size"), [(0, 1), (2, 3)])
def test_resume_at_every_step(full, rank, world_size):
    def make(rank):
        return Loader(full, 4, rank=rank, world_size=world_size, **RANDOMISED)

    unbroken = make(rank)
    expected = plain([*unbroken, *unbroken, *unbroken])
    saver = make(0)
    states = [saver.state_dict()] + [saver.state_dict() for _ in range(2) for _ in saver]
    for step, state in enumerate(states):
        resumed = make(rank)
        resumed.load_state_dict(json.loads(json.dumps(state)))
        assert resumed.state_dict() == state
        resumed.set_epoch(step // len(resumed))
        assert len(resumed) == len(unbroken)
        assert plain([batch for _ in range(resumed.epoch, 3) for batch in resumed]) == expected[step:]


def test_taking_exactly_len_batches_completes_the_epoch(full):
    loader, reference = Loader(full, 4), Loader(full, 4)
    for epoch in range(3):
        assert loader.epoch == epoch
        batches = iter(loader)
        assert keys_of(next(batches) for _ in range(len(loader))) == keys_of(reference)


def test_a_peek_leaves_nothing_running_or_open(full):
    gc.collect()
    gc.disable()
    try:
        loader = Loader(full, 2, workers=3)
        before = threading.active_count(), len(os.listdir("/dev/fd"))
        next(iter(loader))
        assert (threading.active_count(), len(os.listdir("/dev/fd"))) == before
    finally:
        gc.enable()


def test_a_state_from_other_settings_is_refused(full, photos, out):
    state = Loader(full, 4).state_dict()
    with pytest.raises(OptionError, match="seed was 0 and is now 1; batch_size was 4 and is now 8"):
        Loader(full, 8, seed=1).load_state_dict(state)
    build(photos, out, size=16)
    with pytest.raises(OptionError, match="dataset is another one"):
        Loader(out, 4).load_state_dict(state)
    with pytest.raises(OptionError, match="not a state"):
        Loader(full, 4).load_state_dict({"step": 3})


def test_drop_last_warns_of_small_buckets_and_refuses_an_empty_epoch(full):
    with pytest.warns(UserWarning, match="never train: 48x80"):
        assert {len(batch["key"]) for batch in Loader(full, 10, drop_last=True)} == {10}
    with pytest.raises(OptionError, match="no steps"):
        Loader(full, 40, drop_last=True)


@pytest.mark.parametrize(("suffix", "field"), [("png", "image"), ("latent.npy", "latent"), ("txt", "caption")])
def test_damage_names_the_shard_and_the_sample(full, out, suffix, field):
    order = keys_of(Loader(full, 1))
    shard = damage(shutil.copytree(full, out), order[20], suffix)
    seen = []
    with pytest.raises(
        DamagedError, match=f"{field}.* of sample {order[20]} in .*{shard.name}|txt of sample {order[20]}"
    ):
        seen.extend(batch["key"][0] for batch in Loader(out, 1, fields=[field]))
    assert seen == order[:20]


def test_a_shard_cut_short_or_missing_is_an_error(full, out):
    shard = shutil.copytree(full, out) / "shard-000002.tar"
    os.truncate(shard, shard.stat().st_size // 2)
    with pytest.raises(DamagedError, match=shard.name):
        list(Loader(out, 4))
    shard.unlink()
    with pytest.raises(NotFoundError, match=shard.name):
        list(Loader(out, 4))


def test_a_damaged_sample_can_be_substituted(full, out):
    clean = list(Loader(full, 4))
    key = clean[3]["key"][0]
    damage(shutil.copytree(full, out), key, "latent.npy")
    loader = Loader(out, 4, on_damage="substitute")
    with pytest.warns(UserWarning, match=key):
        batches = list(loader)
    assert loader.substituted == [key]
    assert plain(batches[:3] + batches[4:]) == plain(clean[:3] + clean[4:])
    assert batches[3]["key"][1:] == clean[3]["key"][1:]
    assert batches[3]["padding"].nonzero().tolist() == [[0]]
    assert torch.equal(batches[3]["latent"][0], Dataset(full)[batches[3]["key"][0]]["latent"])


@pytest.mark.parametrize(
    ("keywords", "told"),
    [
        ({"batch_size": 0}, "batch_size= takes a whole number"),
        ({"fields": ["latnet"]}, "did you mean 'latent'"),
        ({"fields": ["label"]}, "no field 'label'"),
        ({"fields": "image"}, "takes a list"),
        ({"rank": 3, "world_size": 2}, "rank=3"),
        ({"world_size": 2}, "needs rank="),
        ({"num_workers": 2}, "workers="),
        ({"device": "abacus"}, "abacus"),
    ],
)
def test_wrong_keywords_fail_when_the_loader_is_made(full, keywords, told):
    with pytest.raises(OptionError, match=told):
        Loader(full, **keywords)


def test_images_of_mixed_sizes_name_the_fix(photos, out):
    build(photos, out)
    with pytest.raises(OptionError, match="size= or buckets="):
        Loader(out, 4)
    assert len({batch["image"].shape for batch in Loader(out, 1)}) == 5
    assert [len(batch["caption"]) for batch in Loader(out, 12, fields=["caption"])] == [12]


def test_device(full):
    batch = next(iter(Loader(full, 2, device="meta")))
    assert batch["latent"].is_meta
    assert isinstance(batch["caption"][0], str)


class Wrapping(torch.utils.data.IterableDataset):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


def test_a_loader_inside_a_dataloader_worker_is_an_error(full):
    with pytest.raises(OptionError, match="workers="):
        list(torch.utils.data.DataLoader(Wrapping(Loader(full, 2)), batch_size=None, num_workers=1))


def test_dataset_by_position_and_by_key(full):
    dataset, keys = Dataset(full), list(members(full))
    assert [sample["key"] for sample in dataset] == keys
    assert plain([dataset[keys[17]]]) == plain([dataset[17]]) == plain([pickle.loads(pickle.dumps(dataset))[17 - 45]])
    assert np.array_equal(dataset[17]["image"].permute(1, 2, 0), stored(full)[dataset[17]["source"]]["image"])
    with pytest.raises(IndexError):
        dataset[45]
    with pytest.raises(KeyError):
        dataset["nobody"]


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_dataset_works_in_a_dataloader(full, start_method):
    dataset = Dataset(full, fields=["clip_image", "caption"])
    first = dataset[0]
    batches = list(torch.utils.data.DataLoader(dataset, 8, num_workers=1, multiprocessing_context=start_method))
    assert keys_of(batches) == list(members(full))
    assert torch.equal(batches[0]["clip_image"][0], first["clip_image"])


def test_a_trainer_that_cuts_epochs_short_still_moves_on(full):
    loader, seen = Loader(full, 4, fields=[]), set()
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        seen.add(tuple(keys_of(islice(loader, 2))))
    assert len(seen) == 3
    batches = iter(loader)
    next(batches)
    loader.set_epoch(7)
    list(batches)
    assert loader.epoch == loader.state_dict()["epoch"] == 7


@pytest.mark.parametrize("steps", [999, -1])
def test_a_state_outside_the_epoch_is_refused(full, steps):
    with pytest.raises(OptionError):
        Loader(full).load_state_dict(
            Loader(full).state_dict() | {"done": [{"world_size": 1, "accumulate": 1, "steps": steps}]}
        )


def test_persistent_workers_see_a_datasets_epoch(full):
    dataset = Dataset(full, fields=["clip_image", "caption"], transforms=[DropCaption(0.5)])
    batches = torch.utils.data.DataLoader(dataset, 45, num_workers=1, persistent_workers=True)
    first = next(iter(batches))["caption"]
    dataset.set_epoch(1)
    assert next(iter(batches))["caption"] != first


def test_memory_is_used_again_only_when_no_view_of_a_batch_is_left(photos, out, monkeypatch):
    build(photos, out, size=32)
    expected = [batch["image"][0, :, 3].clone() for batch in Loader(out, 1)]
    monkeypatch.setattr(buffers, "LEAST_BYTES", 0)
    loader = Loader(out, 1)
    kept = [batch["image"][0, :, 3].numpy() for batch in loader]
    assert sum(1 for _ in loader) == len(kept)
    assert all((torch.from_numpy(one) == same).all() for one, same in zip(kept, expected, strict=True))

    pool = buffers.Buffers()
    first = pool.empty((100, 4), np.uint8)
    address, view = first.ctypes.data, torch.from_numpy(first[5:].T)
    del first
    assert pool.empty((100, 4), np.uint8).ctypes.data != address
    del view
    assert address in [one.ctypes.data for one in [pool.empty((90,), np.float32) for _ in range(2)]]


def test_the_device_is_chosen_when_a_pass_begins(full, monkeypatch):
    """With no GPU at hand, the CPU and "meta" stand for the GPUs that are current at different times."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(device, "usable_device", lambda *_: current.pop())
    current = [torch.device("meta"), torch.device("cpu")]
    loader = Loader(full, 2, device="cuda")
    assert len(current) == 2
    assert [next(iter(loader))["latent"].device.type for _ in range(2)] == ["cpu", "meta"]
    with pytest.raises(OptionError, match="finds 2 CUDA devices"):
        Loader(full, 2, device="cuda:2")


def test_arrays_of_different_shapes_go_to_the_device_too(out):
    build(({"image": jpeg(n), "boxes": np.zeros((n + 1, 4))} for n in range(3)), out)
    assert [one.is_meta for one in next(iter(Loader(out, 3, device="meta")))["boxes"]] == [True] * 3


@pytest.mark.parametrize("copied", [False, True])
def test_a_key_gives_its_sample_in_every_epoch_of_a_mix_under_persistent_workers(tmp_path, copied):
    build(({"image": jpeg(n)} for n in range(5)), tmp_path / "few")
    build(({"image": jpeg(n)} for n in range(5, 12)), tmp_path / "many")
    dataset = Dataset({tmp_path / "few": 1, tmp_path / "many": 1}, fields=[])
    dataset = copy.deepcopy(dataset) if copied else dataset
    keys = list(members(tmp_path / "few"))
    batches = torch.utils.data.DataLoader(dataset, 6, sampler=[*keys, 0], num_workers=1, persistent_workers=True)
    for epoch in range(3):
        dataset.set_epoch(epoch)
        assert keys_of(batches) == [*keys, dataset[0]["key"]]


SRUN = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "8", "SLURM_NTASKS": "8", "SLURM_JOB_NAME": "train"}


@pytest.mark.parametrize(
    ("variables", "world_size", "warns"),
    [
        (SRUN, 8, False),
        (SRUN | {"SLURM_JOB_NAME": "bash"}, 1, True),
        (SRUN | {"SLURM_JOB_NAME": "interactive"}, 1, True),
        (SRUN | {"SLURM_PTY_PORT": "4000", "PMI_RANK": "0", "PMI_SIZE": "8"}, 1, True),
        (SRUN | {"SLURM_JOB_NAME": "bash", "RANK": "1", "WORLD_SIZE": "2"}, 2, False),
        (SRUN | {"PMI_RANK": "3", "PMI_SIZE": "16", "MPI_LOCALNRANKS": "2"}, 16, False),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, 1, False),
        ({"RANK": "", "WORLD_SIZE": ""}, 1, False),
        ({"RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "0"}, 1, False),
    ],
)
def test_only_variables_that_describe_this_process_count(full, monkeypatch, caplog, variables, world_size, warns):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    ranks._warn_of_tasks.cache_clear()
    loader = Loader(full)
    assert len(list(loader)) == -(-45 // world_size)
    assert ("looks interactive" in caplog.text) == warns


def test_variables_that_name_no_rank_are_refused(full, monkeypatch):
    monkeypatch.setenv("RANK", "-1")
    monkeypatch.setenv("WORLD_SIZE", "many")
    with pytest.raises(OptionError, match="RANK='-1' and WORLD_SIZE='many'.*pass rank= and world_size="):
        Loader(full)
    assert len(Loader(full, rank=0, world_size=1)) == 45
