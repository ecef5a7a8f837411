"""A batch size for each resolution, and aligned ranks, through the Loader. test_plan.py tests their arithmetic."""

import json
import shutil
from collections import Counter
from itertools import islice

import pytest
from helpers import build, jpeg, plain, write
from servers import Server

import shardwriter
from shardwriter.errors import OptionError
from shardwriter.loaders import Loader, RandomFlip

SIZES = {32: 6, 48: 3, 64: 2}
SHAPES = [(80, 80), (120, 70), (70, 120), (80, 80), (40, 40)]  # The last is too small for two of the resolutions.
OPTIONS = {"resolutions": list(SIZES), "bucket_step": 8, "no_upscale": True, "shard_samples": 7}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("batch_sizes")
    write(folder / "photos", {f"{n}.jpg": jpeg(n, SHAPES[n % 5]) for n in range(40)})
    write(folder / "refs", {f"{n}.jpg": jpeg(n, (32, 64)) for n in range(0, 40, 4)})
    build(folder / "photos", folder / "out", **OPTIONS)
    return folder / "out"


def ranks_of(data, world_size, state=None, batch_size=SIZES, **keywords):
    loaders = [Loader(data, batch_size, rank=rank, world_size=world_size, **keywords) for rank in range(world_size)]
    for loader in loaders:
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def occurrences(batches):
    return Counter(
        (key, int(resolution))
        for batch in batches
        for key, resolution, padding in zip(batch["key"], batch["resolution"], batch["padding"])
        if not padding
    )


def resolution_of(batch):
    (resolution,) = set(batch["resolution"].tolist())
    return resolution


@pytest.mark.parametrize("align_ranks", [False, True])
@pytest.mark.parametrize(("world_size", "accumulate"), [(1, 1), (2, 3), (4, 1)])
def test_every_occurrence_comes_once_in_batches_of_its_size(data, world_size, accumulate, align_ranks):
    loaders = ranks_of(data, world_size, accumulate=accumulate, align_ranks=align_ranks)
    ranks = [list(loader) for loader in loaders]
    assert {len(batches) for batches in ranks} == {len(loaders[0])}
    assert len(loaders[0]) % accumulate == 0
    batches = [batch for some in ranks for batch in some]
    assert occurrences(batches) == occurrences(Loader(data, 8))
    assert sum(len(batch["key"]) for batch in batches) == loaders[0].samples == 40 + 32 + 32
    assert {size: max(len(one["key"]) for one in batches if resolution_of(one) == size) for size in SIZES} == SIZES
    if align_ranks:
        assert all(len(set(map(resolution_of, step))) == 1 for step in zip(*ranks))
        unaligned = sum(len({batch["image"].shape[2:] for batch in step}) > 1 for step in zip(*ranks))
        assert unaligned < len({batch["image"].shape[2:] for batch in batches})


@pytest.mark.parametrize("align_ranks", [False, True])
def test_drop_last_gives_full_batches(data, align_ranks):
    for loader in ranks_of(data, 3, drop_last=True, align_ranks=align_ranks):
        assert [len(batch["key"]) == SIZES[resolution_of(batch)] for batch in loader] == [True] * len(loader)
    with pytest.warns(UserWarning, match=r"never train: \d+x\d+ at resolution 64"):
        Loader(data, SIZES | {64: 9}, drop_last=True, align_ranks=align_ranks)


@pytest.mark.parametrize("align_ranks", [False, True])
def test_a_state_survives_json_and_resumes_on_other_world_sizes(data, align_ranks):
    state, seen = None, Counter()
    for world_size, steps in ((4, 3), (3, 2), (3, 2), (2, None)):
        for loader in ranks_of(data, world_size, state, align_ranks=align_ranks):
            seen += occurrences(islice(loader, steps))
        state = loader.state_dict()
    assert seen == occurrences(Loader(data, 8))
    assert state["epoch"] == 1


def test_aligned_batches_depend_on_neither_workers_nor_resuming_nor_the_store(data):
    keywords = {"rank": 1, "world_size": 2, "align_ranks": True, "transforms": [RandomFlip()]}
    expected = plain(Loader(data, SIZES, workers=1, **keywords))
    with Server(data) as server:
        assert plain(Loader(server.url, SIZES, workers=3, **keywords)) == expected

    loader = Loader(data, SIZES, **keywords)
    list(islice(loader, 5))
    resumed = Loader(data, {str(resolution): size for resolution, size in SIZES.items()}, processes=1, **keywords)
    resumed.load_state_dict(loader.state_dict())
    assert plain(resumed) == expected[5:]


def test_a_state_of_other_batches_is_refused(data):
    state = Loader(data, SIZES).state_dict()
    assert "align_ranks" not in state["settings"]
    with pytest.raises(OptionError, match="batch_size was"):
        Loader(data, SIZES | {64: 1}).load_state_dict(state)
    with pytest.raises(OptionError, match="align_ranks was"):
        Loader(data, SIZES, align_ranks=True).load_state_dict(state)


@pytest.mark.parametrize(
    ("batch_size", "keywords", "told"),
    [
        ({32: 4, 64: 1}, {}, "no size for the resolution 48: add one, or leave"),
        ({}, {}, "no size for the resolution 32"),
        (SIZES | {512: 1}, {}, "names the resolution 512, which the data does not have. It has 32, 48, 64"),
        (SIZES | {64: 0}, {}, "from 1 up for each resolution"),
        ({"large": 1}, {}, "from 1 up for each resolution"),
        (SIZES, {"size": 32}, "pass one number"),
    ],
)
def test_bad_batch_sizes_are_refused(data, batch_size, keywords, told):
    with pytest.raises(OptionError, match=told):
        Loader(data, batch_size, **keywords)


def test_a_resolution_that_is_left_out_needs_no_size_and_may_keep_one(data):
    assert len(Loader(data, {32: 6, 64: 2}, resolutions=[32, 64])) == len(Loader(data, SIZES, resolutions=[32, 64]))
    assert len(Loader(data, SIZES, where="short_side < 48")) == 2


def test_a_weighted_mix_with_a_plain_dataset(data, out):
    build(data.with_name("photos"), out, size=16)
    mix = {data: 1, out: 1}
    with pytest.raises(OptionError, match="add one under the resolution 0"):
        Loader(mix, SIZES, fields=["image"])
    ranks = [list(one) for one in ranks_of(mix, 2, batch_size=SIZES | {0: 13}, fields=["image"], align_ranks=True)]
    assert [batch["image"].shape[0] for some in ranks for batch in some if batch["image"].shape[-1] == 16] == [13] * 8


def test_aligned_ranks_have_the_same_references(data, out):
    build(data.with_name("photos"), out, size=32, reference=data.with_name("refs"), optional_references=True)
    first, second = (
        [len(batch["references"]) for batch in loader] for loader in ranks_of(out, 2, batch_size=5, align_ranks=True)
    )
    assert first == second
    assert sorted(first) == [0, 0, 0, 1]


def test_an_aligned_epoch_is_finished_on_its_version_and_a_removed_bucket_is_filled_from_no_higher_one(data, out):
    shutil.copytree(data, out)
    loader = Loader(out, SIZES, align_ranks=True)
    list(islice(loader, 2))
    state = loader.state_dict()
    expected = Loader(out, SIZES, align_ranks=True)
    expected.load_state_dict(state)
    expected = [(resolution_of(batch), len(batch["key"])) for batch in expected]

    shardwriter.remove(out, where="original_width > 100")  # the widest bucket, which is the last of each resolution
    resumed = Loader(out, SIZES, align_ranks=True)
    resumed.load_state_dict(state)
    assert [(resolution_of(batch), len(batch["key"])) for batch in resumed] == expected
