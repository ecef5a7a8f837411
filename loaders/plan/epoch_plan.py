"""What one rank delivers in the rest of an epoch: the order and the deal, put together."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardwriter.loaders.plan.assign_ranks import Deal, Piece, Steps
from shardwriter.loaders.plan.order import Order, Window


class Leg(NamedTuple):
    """A part of an epoch that ran on one world size."""

    world_size: int
    accumulate: int
    steps: int


class Stretch(NamedTuple):
    """Consecutive steps from one window, which are fetched together."""

    shards: np.ndarray  # these two have an entry per sample
    positions: np.ndarray
    sizes: np.ndarray  # and these three an entry per step
    buckets: np.ndarray
    padding: np.ndarray

    def between(self, first: int, stop: int) -> "Stretch":
        """These steps alone."""
        samples, steps = slice(self.sizes[:first].sum(), self.sizes[:stop].sum()), slice(first, stop)
        return Stretch(
            self.shards[samples], self.positions[samples], self.sizes[steps], self.buckets[steps], self.padding[steps]
        )


class Plan:
    def __init__(self, order: Order, legs: Sequence[Leg], drop_last: bool) -> None:
        """The last leg is the present one. Replaying the others gives what they left."""
        self._order = order
        self._window: Window | None = None
        work: Steps = [range(order.batches)]
        for number, leg in enumerate(legs, 1):
            self._deal = Deal(work, self._size_of, order.bucket_count, leg.world_size, leg.accumulate, drop_last)
            if number < len(legs):
                work = self._deal.left_after(leg.steps)
        self._done = legs[-1].steps
        self.steps = self._deal.steps  # of the present leg, those done included

    def stretches(self, rank: int, first_alone: bool = False) -> Iterator[Stretch]:
        spans: list[np.ndarray] = []
        first = None
        for window, span in self._spans(self._deal.share(rank, self._done)):
            if first_alone:
                yield self._stretch([span[:, :1]])
                span, first_alone = span[:, 1:], False
            if spans and window.first != first:
                yield self._stretch(spans)
                spans = []
            if span.size:
                spans.append(span)
                first = window.first
        if spans:
            yield self._stretch(spans)

    def _spans(self, steps: Steps) -> Iterator[tuple[Window, np.ndarray]]:
        """Steps within one window, as rows of bucket, start in its stream, size and padding."""
        for part in steps:
            if isinstance(part, Piece):
                window = self._window_of(part.batch)
                at = part.batch - window.first
                span = (
                    window.buckets[at],
                    window.starts[at] + part.start,
                    part.stop - part.start,
                    part.padding,
                )
                yield window, np.array(span, np.int64)[:, None]
                continue
            while part:
                window = self._window_of(part.start)
                taken = slice(part.start - window.first, part.stop - window.first)
                sizes = window.sizes[taken]
                yield (
                    window,
                    np.stack([window.buckets[taken], window.starts[taken], sizes, np.zeros_like(sizes)]),
                )
                part = part[len(sizes) :]

    def _stretch(self, spans: list[np.ndarray]) -> Stretch:
        buckets, starts, sizes, padding = np.concatenate(spans, axis=1)
        return Stretch(*self._order.samples(buckets, starts, sizes), sizes, buckets, padding.astype(bool))

    def _window_of(self, batch: int) -> Window:
        window = self._window
        if window is None or not 0 <= batch - window.first < len(window.sizes):
            window = self._window = self._order.window_of(batch)
        return window

    def _size_of(self, batch: int) -> int:
        window = self._window_of(batch)
        return int(window.sizes[batch - window.first])
