"""Seeded property tests of the epoch plan, which is arithmetic and needs no files."""

from collections import Counter

import numpy as np
import pytest

from shardwriter.loaders.plan.aligned.epoch_plan import AlignedPlan
from shardwriter.loaders.plan.aligned.order import AlignedOrder
from shardwriter.loaders.plan.aligned.step_counts import BucketCounts, aligned_steps_per_rank
from shardwriter.loaders.plan.assign_ranks import steps_per_rank
from shardwriter.loaders.plan.blocks import ShuffleSizes
from shardwriter.loaders.plan.epoch_plan import EpochPlan, Segment
from shardwriter.loaders.plan.order import EpochOrder, batch_count, batch_counts
from shardwriter.storage.coalesce import coalesce


def plan_of(counts, sizes, batch_size, segments, drop_last=False, seed=(0, 0), resolutions=None):
    """The plain plan, or the aligned one if each bucket's resolution is given."""
    if resolutions is None:
        return EpochPlan(EpochOrder(counts, sizes, batch_size, drop_last, seed), segments, drop_last)
    return AlignedPlan(AlignedOrder(counts, sizes, batch_size, seed), resolutions, segments, drop_last)


def steps_of(counts, sizes, batch_size, segments, drop_last=False, seed=(0, 0), resolutions=None):
    """For each rank, its steps as (samples, bucket, padding)."""
    ranks = []
    for rank in range(segments[-1].world_size):
        plan, steps = plan_of(counts, sizes, batch_size, segments, drop_last, seed, resolutions), []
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


def case_with_resolutions(seed):
    """Each bucket has a resolution, and each resolution a batch size."""
    rng, counts, sizes, _ = case(seed)
    resolutions = np.sort(rng.integers(0, 3, counts.shape[1]))
    return rng, counts, sizes, rng.choice([1, 1, 2, 3, 8, 32], 3)[resolutions], resolutions


def mixed_steps(ranks, kinds):
    """In how many steps the ranks' buckets are not all of one kind."""
    return sum(len({kinds[bucket] for _, bucket, _ in step}) > 1 for step in zip(*ranks))


def check_steps(ranks, counts, batch_sizes, drop_last):
    """Each step is of one bucket and within its batch size, and a sample is repeated only if no step can be split."""
    ends = np.cumsum(counts, axis=1)
    steps = [step for rank in ranks for step in rank]
    for samples, bucket, _ in steps:
        assert (batch_sizes[bucket] if drop_last else 1) <= len(samples) <= batch_sizes[bucket]
        assert {np.searchsorted(ends[shard], at, "right") for shard, at in samples} == {bucket}
    if any(padding for _, _, padding in steps):
        assert not drop_last
        assert all(len(samples) == 1 for samples, _, _ in steps)


def check_alignment(ranks, resolutions):
    """Buckets differ only in the steps that hold what each bucket has beyond a multiple of the world size."""
    world = len(ranks)
    of_buckets = np.bincount([bucket for rank in ranks for _, bucket, _ in rank], minlength=len(resolutions))
    of_resolutions = np.bincount(resolutions, of_buckets)
    assert mixed_steps(ranks, range(len(resolutions))) == (of_buckets % world).sum() // world
    assert mixed_steps(ranks, resolutions) == (of_resolutions % world).sum() // world


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("seeds", range(0, 300, 50))
def test_a_batch_size_for_each_bucket_with_and_without_alignment(seeds, aligned):
    for seed in range(seeds, seeds + 50):
        rng, counts, sizes, batch_sizes, resolutions = case_with_resolutions(seed)
        world, accumulate, drop_last = int(rng.integers(1, 9)), int(rng.choice([1, 1, 2, 3])), seed % 4 == 0
        shuffle = (seed, 0) if seed % 5 else None
        segments = [Segment(world, accumulate, 0)]
        ranks = steps_of(counts, sizes, batch_sizes, segments, drop_last, shuffle, resolutions if aligned else None)
        check_steps(ranks, counts, batch_sizes, drop_last)
        assert delivered(ranks) <= everything(counts) if drop_last else delivered(ranks) == everything(counts)

        totals = counts.sum(axis=0)
        batches = batch_counts(totals, batch_sizes, drop_last)
        steps = fewest = steps_per_rank(batches.sum(), world, accumulate, drop_last)
        if aligned:
            steps = aligned_steps_per_rank(BucketCounts(batches, totals, resolutions), world, accumulate, drop_last)
            assert fewest <= steps <= fewest + (0 if drop_last else len(set(resolutions)) - 2 + accumulate)
            check_alignment(ranks, resolutions)
            if steps > fewest:
                assert not mixed_steps(ranks, resolutions)
        assert {len(rank) for rank in ranks} == {steps}
        assert steps % accumulate == 0
        assert sum(padding for rank in ranks for _, _, padding in rank) == max(0, fewest * world - counts.sum())


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("seeds", range(0, 100, 25))
def test_those_plans_resume_on_any_world_sizes(seeds, aligned):
    for seed in range(seeds, seeds + 25):
        rng, counts, sizes, batch_sizes, resolutions = case_with_resolutions(seed)
        drop_last, segments, seen = seed % 4 == 0, [], Counter()
        rest = {"drop_last": drop_last, "resolutions": resolutions if aligned else None}
        for last in (False, False, False, True):
            segment = Segment(int(rng.integers(1, 6)), int(rng.integers(1, 3)), 0)
            ranks = steps_of(counts, sizes, batch_sizes, [*segments, segment], **rest)
            check_steps(ranks, counts, batch_sizes, drop_last)
            if aligned and ranks[0]:
                check_alignment(ranks, resolutions)
            done = len(ranks[0]) if last else int(rng.integers(0, len(ranks[0]) + 1))
            segments.append(segment._replace(steps=done))
            assert steps_of(counts, sizes, batch_sizes, segments, **rest) == [rank[done:] for rank in ranks]
            seen += delivered(ranks, done)
        assert seen <= everything(counts) if drop_last else seen == everything(counts)


SMALL = ShuffleSizes(4, 32, 4)


@pytest.mark.parametrize("world", [2, 3, 8])
def test_no_step_has_two_resolutions_where_batches_can_be_split(world):
    resolutions = np.array([512, 512, 768, 768, 1024, 1024])
    for seed in range(10):
        counts = np.random.default_rng(seed).integers(3, 20, (3, 6))
        segments = [Segment(world, 1 + seed % 3, 0)]
        ranks = steps_of(counts, SMALL, np.array([8, 8, 4, 4, 2, 2]), segments, resolutions=resolutions)
        assert not mixed_steps(ranks, resolutions)


def test_the_batch_that_is_split_is_the_one_that_aligns_its_bucket():
    ranks = steps_of(np.array([[12, 16]]), SMALL, 4, [Segment(2, 1, 0)], resolutions=np.zeros(2, int))
    assert (len(ranks[0]), mixed_steps(ranks, [0, 1])) == (4, 0)


def test_a_far_batch_is_split_before_a_sample_is_repeated():
    counts = np.array([[8, 0], *[[0, 50]] * 20])  # Unshuffled, the only batch of several samples is the first.
    ranks = steps_of(counts, SMALL, np.array([8, 1]), [Segment(8, 1, 0)], seed=None)
    assert not any(padding for rank in ranks for _, _, padding in rank)
    assert delivered(ranks) == everything(counts)


def test_aligned_drop_last_starves_no_bucket_and_the_mixed_steps_come_anywhere():
    counts, places = np.array([[400, 6]]), set()  # Three batches must go, and the rare bucket has just three.
    for epoch in range(8):
        ranks = steps_of(counts, SMALL, 2, [Segment(4, 1, 0)], True, (0, epoch), np.zeros(2, int))
        places |= {at for rank in ranks for at, (_, bucket, _) in enumerate(rank) if bucket == 1}
    assert len(places) > 4
    assert min(places) < 25 < max(places)


def test_the_aligned_shuffle_is_pinned():
    segments = [Segment(3, 1, 2), Segment(2, 1, 0)]
    ranks = steps_of(np.array([[30, 9], [25, 11]]), SMALL, np.array([4, 2]), segments, resolutions=np.array([1, 2]))
    assert [bucket for _, bucket, _ in ranks[0]] == [0, 1, 1, 0, 0, 0, 1, 0, 1, 1, 0]
    assert ranks[1][0][0] == [(1, 3), (0, 11), (1, 23), (1, 14)]


def reads(plan, rank):
    """How many stretches of neighbouring samples a rank reads, which is its requests, and from how many shards."""
    requests, shards = 0, set()
    for chunk in plan.chunks(rank):
        numbers = np.sort(chunk.shards << 32 | chunk.positions)
        requests += 1 + np.count_nonzero(np.diff(numbers) != 1)
        shards.update(chunk.shards.tolist())
    return np.array([requests, len(shards)])


@pytest.mark.parametrize("earlier", [[], [Segment(24, 1, 1000)]])
def test_an_aligned_rank_reads_about_as_few_stretches_and_shards(earlier):
    shares = [0.4, 0.25, 0.15, 0.1, 0.05, 0.04, 0.009, 0.001]
    counts = np.random.default_rng(0).multinomial(2000, shares, 2000)
    arguments = counts, ShuffleSizes.suited_to(110_000, 2000), 32, [*earlier, Segment(32, 1, 0)]
    plain, aligned = (reads(plan_of(*arguments, resolutions=given), 5) for given in (None, np.zeros(8, int)))
    assert (aligned < plain * [1.1, 2.5]).all()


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


@pytest.mark.parametrize("resolutions", [None, np.arange(17) // 6])
def test_a_billion_samples_resume_without_being_listed(resolutions):
    counts = np.random.default_rng(0).integers(0, 940, (125_000, 17), np.uint32)
    segments = [Segment(1024, 1, 9000), Segment(1000, 4, 77)]
    plan = plan_of(counts, ShuffleSizes.suited_to(32_000, 8000), 32, segments, resolutions=resolutions)
    chunk = next(plan.chunks(999))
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
