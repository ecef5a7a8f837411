"""Where the next pass over a Loader begins, and what has been handed over. Bookkeeping, with no I/O.

A pass counts from its second batch on, or from the epoch's last. Until then it may be a peek, as in
`next(iter(loader))`, which leaves no trace once it is closed.
"""

import logging
from dataclasses import dataclass

from shardwriter.errors import OptionError
from shardwriter.loaders.plan.state import Position

MOST_PASSES_CUT_SHORT = 2  # in a row, on several ranks

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Pass:
    origin: Position
    earlier: int  # how many passes in a row began at this origin and were cut short
    reached: Position
    batches: int = 0


class Epochs:
    def __init__(self, shuffle: bool) -> None:
        self._shuffle = shuffle
        self._open: set[Pass] = set()  # without those that `set_epoch` or a state has overruled
        self._origin = self._reached = Position()  # of the last pass that counts, or where the loader was sent
        self._cut_short = 0  # how many passes in a row have begun at the origin, and not reached their last batch
        self._under_way: Pass | None = None
        self._resumed: Position | None = None  # of a loaded state, until a pass counts
        self._possible_peeks: list[Pass] = []  # open passes that have handed over one batch, and no more

    @property
    def position(self) -> Position:
        """After the last batch that was handed over."""
        return self._possible_peeks[-1].reached if self._possible_peeks else self._reached

    def epoch(self, world_size: int) -> int:
        """The one that is under way, or else that of the next pass."""
        under_way = self._possible_peeks[-1] if self._possible_peeks else self._under_way
        return under_way.reached.epoch if under_way else self._next_origin(world_size).epoch

    def set_epoch(self, epoch: int) -> None:
        """A position that was loaded within that same epoch is kept, and a pass over it goes on."""
        going_on = {one for one in self._open if one.origin.epoch == epoch}
        self._rest_at(self._origin if self._origin.epoch == epoch else Position(epoch))
        self._open = going_on
        for one in going_on:
            one.earlier = 0

    def resume_at(self, position: Position) -> None:
        self._open.clear()
        self._resumed = position
        self._rest_at(position)

    def begin(self, world_size: int) -> Pass:
        origin = self._next_origin(world_size)
        earlier = self._cut_short if self._shuffle and origin == self._origin else 0
        if earlier >= MOST_PASSES_CUT_SHORT:
            raise OptionError(
                f"the last {earlier} passes over epoch {origin.epoch} were cut short, and this one would deliver the "
                "same samples again: call loader.set_epoch(epoch) on every rank before each pass"
            )
        begun = Pass(origin, earlier, origin)
        self._open.add(begun)
        return begun

    def hand_over(self, current: Pass, reached: Position) -> None:
        """`reached` lies in the next epoch if the batch is the last."""
        if current not in self._open:
            return
        current.reached = reached
        current.batches += 1
        if current.batches == 2:
            if self._resumed == Position(current.origin.epoch + 1):
                _log.warning(
                    "epoch %d comes again, though the loaded state had completed it; to go on instead, "
                    "start the loop at loader.epoch",
                    current.origin.epoch,
                )
            self._resumed = None
        if reached.epoch > current.origin.epoch:
            self._rest_at(reached)
        elif current.batches == 1:
            self._possible_peeks.append(current)
        else:
            self._possible_peeks, self._under_way = [], current
            self._origin, self._reached, self._cut_short = current.origin, reached, current.earlier + 1
            if current.earlier and current.batches == 2:
                _log.warning(
                    "epoch %d starts again, since the last pass over it was cut short; to move on instead, "
                    "call loader.set_epoch(epoch) on every rank",
                    reached.epoch,
                )

    def end(self, current: Pass) -> None:
        self._open.discard(current)
        if current in self._possible_peeks:
            self._possible_peeks.remove(current)
        if self._under_way is current:
            self._under_way = None

    def _rest_at(self, position: Position) -> None:
        self._origin = self._reached = position
        self._cut_short = 0
        self._under_way = None
        self._possible_peeks = []

    def _next_origin(self, world_size: int) -> Position:
        # Of several ranks, this may be the only one that took a few batches. Moving on would part it from the rest.
        if self._cut_short and self._shuffle and world_size == 1:
            return Position(self._origin.epoch + 1)
        return self._origin
