"""Seeded property tests of the epoch plan, which is arithmetic and needs no files."""

from collections import Counter

import numpy as np
import pytest

from shardwriter.loaders.plan.assign_ranks import steps_per_rank
from shardwriter.loaders.plan.epoch_plan import EpochPlan, Segment
from shardwriter.loaders.plan.order import EpochOrder, ShuffleSizes, batch_count
from shardwriter.storage.coalesce import coalesce


def steps_of(counts, sizes, batch_size, segments, drop_last=False, seed=(0, 0)):
    """For each rank, its steps as (samples, bucket, padding)."""
    ranks = []
    for rank in range(segments[-1].world_size):
        plan, steps = EpochPlan(EpochOrder(counts, sizes, batch_size, drop_last, seed), segments, drop_last), []
        for chunk in plan.chunks(rank, first_step_alone=rank % 2 == 1):
            samples = list(zip(chunk.shards.tolist(), chunk.positions.tolist()))
            for end, size, bucket, padding in zip(np.cumsum(chunk.sizes), *chunk[2:]):
                steps.append((samples[end - size : end], bucket, padding))
        assert len(steps) == plan.steps - segments[-1].steps
        ranks.append(steps)
    return ranks


def case(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 9), rng.integers(1, 6)
    counts = rng.integers(0, rng.choice([2, 5, 40]), shape) * (rng.random(shape) < 0.7)
    counts[0, 0] += 1
    block = int(rng.integers(1, 6))
    sizes = ShuffleSizes(block, block * int(rng.integers(1, 12)), int(rng.integers(1, 5)))
    return rng, counts, sizes, int(rng.choice([1, 2, 3, 8, 32]))


def everything(counts):
    return Counter((shard, at) for shard, total in enumerate(counts.sum(axis=1)) for at in range(total))


def delivered(ranks, steps=None):
    return Counter(one for rank in ranks for samples, _, padding in rank[:steps] if not padding for one in samples)


@pytest.mark.parametrize("seed", range(300))
def test_every_sample_once_in_equal_steps(seed):
    rng, counts, sizes, batch_size = case(seed)
    world, accumulate = int(rng.integers(1, 9)), int(rng.choice([1, 1, 2, 3]))
    ranks = steps_of(counts, sizes, batch_size, [Segment(world, accumulate, 0)], seed=(seed, 0) if seed % 5 else None)
    steps = steps_per_rank(batch_count(counts.sum(axis=0), batch_size, False), world, accumulate, False)
    assert {len(rank) for rank in ranks} == {steps}
    assert steps % accumulate == 0
    assert delivered(ranks) == everything(counts)
    assert sum(len(samples) for rank in ranks for samples, _, pad in rank if pad) == max(
        0, steps * world - counts.sum()
    )
    ends = np.cumsum(counts, axis=1)
    for samples, bucket, _ in (step for rank in ranks for step in rank):
        assert 1 <= len(samples) <= batch_size
        assert {np.searchsorted(ends[shard], at, "right") for shard, at in samples} == {bucket}


@pytest.mark.parametrize("seed", range(100))
def test_drop_last_gives_full_batches_and_drops_the_least(seed):
    rng, counts, sizes, batch_size = case(seed)
    world = int(rng.integers(1, 4))
    ranks = steps_of(counts, sizes, batch_size, [Segment(world, 1, 0)], drop_last=True)
    assert {len(rank) for rank in ranks} == {(counts.sum(axis=0) // batch_size).sum() // world}
    assert all(len(samples) == batch_size and not padding for rank in ranks for samples, _, padding in rank)
    assert delivered(ranks) <= everything(counts)


@pytest.mark.parametrize("seed", range(200))
def test_the_rest_of_an_epoch_comes_once_on_any_world_sizes(seed):
    rng, counts, sizes, batch_size = case(seed)
    drop_last, segments, seen = seed % 4 == 0, [], Counter()
    for last in (False, False, False, True):
        segment = Segment(int(rng.integers(1, 7)), int(rng.integers(1, 3)), 0)
        ranks = steps_of(counts, sizes, batch_size, [*segments, segment], drop_last)
        done = len(ranks[0]) if last else int(rng.integers(0, len(ranks[0]) // 2 + 1))
        segments.append(segment._replace(steps=done))
        assert steps_of(counts, sizes, batch_size, segments, drop_last) == [rank[done:] for rank in ranks]
        seen += delivered(ranks, done)
    assert seen <= everything(counts) if drop_last else seen == everything(counts)


def test_1001_samples_on_8_ranks_repeat_seven():
    ranks = steps_of(np.array([[1001]]), ShuffleSizes(8, 256, 4), 1, [Segment(8, 1, 0)])
    assert ([len(rank) for rank in ranks], sum(step[2] for rank in ranks for step in rank)) == ([126] * 8, 7)


def test_the_samples_that_drop_last_leaves_out_change_with_the_epoch():
    counts = np.array([[53, 21], [50, 20]])
    left_out = [
        everything(counts)
        - delivered(steps_of(counts, ShuffleSizes(4, 32, 4), 8, [Segment(2, 1, 0)], True, (0, epoch)))
        for epoch in range(4)
    ]
    assert all(left_out)
    assert not left_out[0] & left_out[1] & left_out[2] & left_out[3]


def test_the_shuffle_is_pinned_and_seed_and_epoch_do_not_trade_off():
    def first(seed):
        return steps_of(np.array([[30, 9], [25, 11]]), ShuffleSizes(4, 32, 4), 4, [Segment(1, 1, 0)], seed=seed)[0][0][
            0
        ]

    assert first((0, 0)) == [(0, 16), (1, 8), (0, 7), (1, 11)]
    assert len({tuple(first(seed)) for seed in ((0, 0), (0, 1), (1, 0), (1, 1))}) == 4


def test_class_sorted_shards_interleave_from_the_first_batch():
    counts = np.full((400, 1), 1000)  # 400 classes of 1,000 samples of 110 kB, each in its own shard
    order = EpochOrder(counts, ShuffleSizes.suited_to(110_000, 1000), 64, False, (0, 0))
    shards = next(EpochPlan(order, [Segment(1, 1, 0)], False).chunks(0)).shards
    perfect = 400 * (1 - (1 - 1 / 400) ** 64)
    assert np.mean([len(set(batch)) for batch in shards[: 64 * 20].reshape(20, 64)]) > 0.7 * perfect


def test_a_billion_samples_resume_without_being_listed():
    counts = np.random.default_rng(0).integers(0, 940, (125_000, 17), np.uint32)
    order = EpochOrder(counts, ShuffleSizes.suited_to(32_000, 8000), 32, False, (0, 0))
    chunk = next(EpochPlan(order, [Segment(1024, 1, 9000), Segment(1000, 4, 77)], False).chunks(999))
    assert 0 < len(chunk.shards) < 10_000
    assert (chunk.positions < counts.sum(axis=1)[chunk.shards]).all()


@pytest.mark.parametrize("seed", range(50))
def test_merged_ranges_hold_every_member_within_the_budget(seed):
    rng = np.random.default_rng(seed)
    sizes, gaps = rng.integers(0, 90_000, 200), rng.choice([512, 3000, 40_000, 900_000], 200)
    order = rng.permutation(200)
    files, offsets, sizes = (np.arange(200) // 70)[order], (np.cumsum(sizes + gaps) - sizes)[order], sizes[order]
    waste = int(rng.integers(0, 2_000_000))
    ranges = coalesce(files, offsets, sizes, 50_000, waste)
    of = ranges.of_part
    assert (ranges.files[of] == files).all()
    assert (ranges.offsets[of] <= offsets).all()
    assert (offsets + sizes <= (ranges.offsets + ranges.sizes)[of]).all()
    assert ranges.sizes.sum() - sizes.sum() <= max(waste, 512 * 200)
    assert len(ranges.sizes) < 200
