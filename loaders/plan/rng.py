"""Randomness as a pure function of its inputs.

The shuffle is built on SplitMix64 here and not on numpy's generators, whose streams may change from
one release to the next. A saved state must mean the same batches on every machine.
"""

from dataclasses import dataclass

import numpy as np

from shardwriter.format.checksum import checksum

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def seed_of(*parts: int | str) -> int:
    return checksum(" ".join(map(str, parts)).encode())


def hashed(values: np.ndarray, seed: int | np.ndarray) -> np.ndarray:
    mixed = values.astype(np.uint64) * _GOLDEN + np.asarray(seed, np.uint64)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(mixed ^ (mixed >> np.uint64(31)))


def permutation(count: int, *seed: int | str) -> np.ndarray:
    return np.argsort(hashed(np.arange(count), seed_of(*seed)))  # the hash is one to one, so there are no ties


@dataclass(frozen=True)
class Draws:
    """A source of chance for each sample of a batch, fixed by the seed, the epoch and the sample."""

    seeds: np.ndarray

    def __len__(self) -> int:
        return len(self.seeds)

    def fork(self, *name: int | str) -> "Draws":
        """Independent of this one and of every other fork."""
        return Draws(hashed(self.seeds, seed_of(*name)))

    def uniform(self) -> np.ndarray:
        """A number in [0, 1) for each sample, the same on every call."""
        return np.asarray((self.seeds >> np.uint64(11)) * 2.0**-53)

    def below(self, limits: int | np.ndarray) -> np.ndarray:
        return np.asarray(self.uniform() * limits, np.int64)

    def generators(self) -> list[np.random.Generator]:
        return [np.random.default_rng(seed) for seed in self.seeds.tolist()]
