"""Randomness as a pure function of its inputs.

The shuffle is built on SplitMix64 here and not on numpy's generators, whose streams may change from
one release to the next. A saved state must mean the same batches on every machine.
"""

from dataclasses import dataclass

import numpy as np

from shardwriter.format.checksum import checksum

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # as a fraction of 2**64


def derive_seed(*parts: int | str) -> int:
    """A 64-bit seed from numbers and names. Seeds from different parts are unrelated, so (1, 0) is not (0, 1)."""
    return checksum(" ".join(map(str, parts)).encode())


def splitmix64(values: np.ndarray, seed: int | np.ndarray) -> np.ndarray:
    """A 64-bit hash of each value. Under one seed, different values never share a hash."""
    mixed = values.astype(np.uint64) * _GOLDEN_RATIO + np.asarray(seed, np.uint64)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(mixed ^ (mixed >> np.uint64(31)))


def permutation(count: int, *seed: int | str) -> np.ndarray:
    """The numbers below `count`, sorted by their hashes. There are no ties, so every sort gives the same order."""
    return np.argsort(splitmix64(np.arange(count), derive_seed(*seed)))


@dataclass(frozen=True)
class Draws:
    """Random numbers for each sample of a batch, fixed by the loader's seed, the epoch and the sample.

    It has no state, so asking twice gives the same numbers. For a second, independent number, ask a fork:

        left = draws.fork("left").below(widths)
        top = draws.fork("top").below(heights)

    Attributes:
        seeds: A 64-bit seed for each sample.
    """

    seeds: np.ndarray

    def __len__(self) -> int:
        return len(self.seeds)

    def fork(self, *name: int | str) -> "Draws":
        """Draws that are independent of these, and of every fork with another name."""
        return Draws(splitmix64(self.seeds, derive_seed(*name)))

    def uniform(self) -> np.ndarray:
        """A number in [0, 1) for each sample."""
        top_bits = self.seeds >> np.uint64(11)  # 53 of them, which is what a float64 holds
        return np.asarray(top_bits * 2.0**-53)

    def below(self, limits: int | np.ndarray) -> np.ndarray:
        """A whole number in [0, limit) for each sample, with one limit for all or one for each."""
        return np.asarray(self.uniform() * limits, np.int64)

    def generators(self) -> list[np.random.Generator]:
        """A new numpy generator for each sample, for a transform that needs many numbers."""
        return [np.random.default_rng(seed) for seed in self.seeds.tolist()]
