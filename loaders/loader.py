"""The Loader, which takes the place of torch's DataLoader."""

import warnings
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from typing import Any

import torch

from shardwriter import values
from shardwriter.errors import OptionError
from shardwriter.loaders.pipeline import Data, Feed
from shardwriter.loaders.plan import state
from shardwriter.loaders.plan.assign_ranks import steps_per_rank
from shardwriter.loaders.plan.epoch_plan import Plan
from shardwriter.loaders.plan.order import Order, batch_count
from shardwriter.loaders.plan.passes import Epochs
from shardwriter.loaders.plan.state import Position
from shardwriter.loaders.runtime.device import checked_device, on_device, resolved_device
from shardwriter.loaders.runtime.prefetch import Delivery
from shardwriter.loaders.runtime.ranks import find_rank, warn_if_tasks_are_ignored


class Loader:
    """Batches of one bucket each. An epoch delivers every sample exactly once across all ranks, and
    every rank takes `len(loader)` steps. Each pass that reaches its last batch is one epoch.

    It also takes every keyword of `Dataset`: `fields`, `transforms`, `seed`, `where`, `keys`, `split`,
    `val_share`, `size`, `fit`, `buckets`, `bucket_step`, `index`, `storage_options`, `cache_dir`,
    `cache_size`, `read_through` and `retry_seconds`. docs/loading.md describes them all.
    """

    batch_sampler = None  # Lightning reads it from a validation loader that has a `sampler`

    def __init__(
        self,
        data: Data,
        batch_size: int = 1,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        accumulate: int = 1,
        device: str | int | torch.device | None = None,
        workers: int | None = None,
        processes: int = 0,
        start_method: str | None = None,
        on_damage: str = "raise",
        **reading: Any,
    ) -> None:
        self.batch_size: int = values.checked("batch_size", batch_size, values.whole(1))
        self.accumulate: int = values.checked("accumulate", accumulate, values.whole(1))
        self._shuffle, self._drop_last = bool(shuffle), bool(drop_last)
        self._given_rank = rank, world_size
        self._substitutes = values.checked("on_damage", on_damage, values.one_of("raise", "substitute")) == "substitute"
        self.substituted: list[str] = []  # the keys of the damaged samples that were replaced
        self._device = None if device is None else checked_device(device)
        self._feed = feed = Feed(data, **reading)
        if feed.schema.any_size and feed.schema.pictures and self.batch_size > 1:
            raise OptionError(
                "the images differ in size, so they cannot share a batch: pass size= or buckets=, or a crop "
                "among the transforms, or build with --size or --buckets"
            )
        self._delivery = Delivery(
            feed,
            None if workers is None else max(1, values.checked("workers", workers, values.whole(0))),
            values.checked("processes", processes, values.whole(0)),
            start_method and values.checked("start_method", start_method, values.one_of("fork", "spawn", "forkserver")),
        )
        self._epochs = Epochs(self._shuffle)
        len(self)
        small = [size for size, total in zip(feed.view.buckets, feed.view.totals) if 0 < total < self.batch_size]
        if drop_last and small:
            warnings.warn(
                f"with drop_last=True, buckets of fewer than {self.batch_size} samples never train: "
                + ", ".join(f"{width}x{height}" for width, height in small),
                stacklevel=2,
            )

    # Looked up on each use, since a trainer may start its process group after the loader is made.
    @property
    def rank(self) -> int:
        return find_rank(*self._given_rank)[0]

    @property
    def world_size(self) -> int:
        return find_rank(*self._given_rank)[1]

    @property
    def epoch(self) -> int:
        """The epoch that is under way, or that the next pass delivers."""
        return self._epochs.epoch(self.world_size)

    @property
    def samples(self) -> int:
        """How many samples an epoch has on all ranks together, before `drop_last`."""
        return int(self._feed.view.totals.sum())

    @property
    def class_names(self) -> list[str]:
        return list(self._feed.datasets[0].manifest.class_names)

    @property
    def sampler(self) -> "Loader":
        """Trainers call `loader.sampler.set_epoch`, which moves on an epoch that they cut short."""
        return self

    def __len__(self) -> int:
        batches = batch_count(self._feed.view.totals, self.batch_size, self._drop_last)
        steps = steps_per_rank(batches, self.world_size, self.accumulate, self._drop_last)
        if not steps:
            raise OptionError(
                f"an epoch would have no steps: {self.samples:,} samples make {batches:,} full batches of "
                f"{self.batch_size}, and world_size × accumulate is {self.world_size * self.accumulate}. "
                "Lower batch_size or pass drop_last=False"
            )
        return steps

    def set_epoch(self, epoch: int) -> None:
        """A position loaded within that same epoch is kept."""
        self._epochs.set_epoch(values.checked("epoch", epoch, values.whole(0)))

    def state_dict(self) -> dict[str, Any]:
        """The batches handed over so far. It is the same on every rank while they are in step."""
        return state.save(self._epochs.position, self._settings(), self.samples)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        position = state.load(saved, self._settings(), self.samples)
        # On another world size, all that was left of the epoch may have been padding.
        plan = self._plan(continued := position.continued_on(self.world_size, self.accumulate))
        if continued.legs[-1].steps > plan.steps:
            raise OptionError(f"the state is at step {continued.legs[-1].steps} of an epoch of {plan.steps}")
        if continued.legs[-1].steps == plan.steps:
            position = Position(position.epoch + 1)
        self._epochs.resume_at(position)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if torch.utils.data.get_worker_info() is not None:
            raise OptionError(
                "a Loader takes the place of torch's DataLoader and cannot run inside one: iterate it "
                "directly and set workers=, or give the DataLoader a shardwriter Dataset"
            )
        len(self)
        if self._given_rank == (None, None):
            warn_if_tasks_are_ignored()
        return self._pass()

    def _pass(self) -> Iterator[dict[str, Any]]:
        # Not in `__iter__`: Lightning makes its iterator before it loads a state and sets the epoch.
        current = self._epochs.begin(self.world_size)
        try:
            with closing(self._batches_from(current.origin)) as batches:
                for batch, reached in batches:
                    self._epochs.hand_over(current, reached)
                    yield batch
        finally:
            self._epochs.end(current)

    def _batches_from(self, origin: Position) -> Generator[tuple[dict[str, Any], Position]]:
        """The rest of an epoch, each batch with the position after it."""
        start = origin.continued_on(self.world_size, self.accumulate)
        plan = self._plan(start)
        stretches = plan.stretches(self.rank, first_alone=self._feed.remote)
        substituted = self.substituted if self._substitutes else None
        device = None if self._device is None else resolved_device(self._device)
        with closing(self._delivery.run(stretches, start.epoch, substituted, device)) as made:
            batches = made if device is None else on_device(made, device)
            for done, batch in enumerate(batches, start.legs[-1].steps + 1):
                if done < plan.steps:
                    yield batch, start.at_step(done)
                else:
                    made.close()  # Lightning takes exactly len() batches and never asks for the end.
                    yield batch, Position(start.epoch + 1)

    def _plan(self, position: Position) -> Plan:
        view = self._feed.view
        seed = (self._feed.seed, position.epoch) if self._shuffle else None
        order = Order(view.counts, view.grain, self.batch_size, self._drop_last, seed)
        return Plan(order, position.legs, self._drop_last)

    def _settings(self) -> dict[str, Any]:
        own = {"batch_size": self.batch_size, "shuffle": self._shuffle, "drop_last": self._drop_last}
        return self._feed.settings() | own
