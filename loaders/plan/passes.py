"""Where the next pass over a Loader begins, and what has been handed over. Bookkeeping, with no I/O.

A *pass* is one `for batch in loader`. It can end in three ways:

- It hands over the epoch's last batch. The next pass is the next epoch.
- It ends after one batch, as `next(iter(loader))` does. That was a *peek*, and leaves no trace. So a pass only
  *counts* from its second batch on, or from the epoch's last.
- It is *cut short* later. Starting again would replay the same samples, so a single rank that shuffles goes on to the
  next epoch. One of several ranks cannot know what the others did. It starts again with a warning, and in the end
  with an error.

`set_epoch` and a loaded state overrule all this.
"""

import logging
from dataclasses import dataclass

from shardwriter.errors import OptionError
from shardwriter.loaders.plan.state import Cursor

MOST_PASSES_CUT_SHORT = 2  # in a row, on several ranks

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Pass:
    start: Cursor
    reached: Cursor
    earlier_cut_short: int  # how many passes in a row began at the same start before this one, and were cut short
    batches: int = 0  # that it has handed over


class PassTracker:
    def __init__(self, shuffle: bool) -> None:
        self._shuffle = shuffle
        self._open: set[Pass] = set()  # without those that `set_epoch` or a state has overruled
        self._possible_peeks: list[Pass] = []  # open passes that have handed over one batch, and no more
        self._under_way: Pass | None = None  # the open pass that counts
        # These describe the last pass that counted, or else the point that the loader was sent to.
        self._start = Cursor()
        self._reached = Cursor()
        self._cut_short = 0  # how many passes in a row have begun at that start, and not reached their last batch
        self._loaded: Cursor | None = None  # that of a loaded state, until a pass counts

    @property
    def cursor(self) -> Cursor:
        """The point after the last batch that was handed over."""
        if self._possible_peeks:
            return self._possible_peeks[-1].reached
        return self._reached

    def epoch(self, world_size: int) -> int:
        """The epoch that is under way, or else that of the next pass."""
        if self._possible_peeks:
            return self._possible_peeks[-1].reached.epoch
        if self._under_way:
            return self._under_way.reached.epoch
        return self._next_start(world_size).epoch

    def set_epoch(self, epoch: int) -> None:
        """A point that was loaded within that same epoch is kept, and an open pass over that epoch goes on."""
        self._move_to(self._start if self._start.epoch == epoch else Cursor(epoch))
        self._open = {one for one in self._open if one.start.epoch == epoch}
        for one in self._open:
            one.earlier_cut_short = 0

    def resume_at(self, cursor: Cursor) -> None:
        self._open.clear()
        self._loaded = cursor
        self._move_to(cursor)

    def begin(self, world_size: int) -> Pass:
        start = self._next_start(world_size)
        replays = self._shuffle and start == self._start
        earlier_cut_short = self._cut_short if replays else 0
        if earlier_cut_short >= MOST_PASSES_CUT_SHORT:
            raise OptionError(
                f"the last {earlier_cut_short} passes over epoch {start.epoch} were cut short, and this one would "
                "deliver the same samples again: call loader.set_epoch(epoch) on every rank before each pass"
            )
        begun = Pass(start, start, earlier_cut_short)
        self._open.add(begun)
        return begun

    def hand_over(self, current: Pass, reached: Cursor) -> None:
        """Notes one more batch of this pass. After an epoch's last batch, `reached` lies in the next epoch."""
        if current not in self._open:
            return
        current.reached = reached
        current.batches += 1
        if current.batches == 2:  # It is no peek after all.
            self._warn_of_replay(current)
            self._loaded = None

        if reached.epoch > current.start.epoch:
            self._move_to(reached)
        elif current.batches == 1:
            self._possible_peeks.append(current)
        else:
            self._possible_peeks = []
            self._under_way = current
            self._start = current.start
            self._reached = reached
            self._cut_short = current.earlier_cut_short + 1  # until its last batch shows otherwise

    def end(self, current: Pass) -> None:
        self._open.discard(current)
        if current in self._possible_peeks:
            self._possible_peeks.remove(current)
        if self._under_way is current:
            self._under_way = None

    def _warn_of_replay(self, current: Pass) -> None:
        epoch = current.start.epoch
        if self._loaded == current.start.next_epoch():
            _log.warning(
                "epoch %d comes again, though the loaded state had completed it; to go on instead, "
                "start the loop at loader.epoch",
                epoch,
            )
        if current.earlier_cut_short and current.reached.epoch == epoch:
            _log.warning(
                "epoch %d starts again, since the last pass over it was cut short; to move on instead, "
                "call loader.set_epoch(epoch) on every rank",
                epoch,
            )

    def _move_to(self, cursor: Cursor) -> None:
        self._start = cursor
        self._reached = cursor
        self._cut_short = 0
        self._under_way = None
        self._possible_peeks = []

    def _next_start(self, world_size: int) -> Cursor:
        # Of several ranks, this may be the only one that took a few batches. Moving on would part it from the rest.
        if self._cut_short and self._shuffle and world_size == 1:
            return self._start.next_epoch()
        return self._start
