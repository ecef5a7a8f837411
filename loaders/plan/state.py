"""How far training has come, as a `Cursor` in memory and as a small dict that JSON can hold.

A state names no samples. It has the epoch, the steps taken on each world size, and the settings that the order
depends on, from which any rank works out what is left. For example:

    {"version": 1, "epoch": 3, "done": [{"world_size": 8, "accumulate": 1, "steps": 120}],
     "settings": {"seed": 0, "batch_size": 32, ...}, "samples": 50000}
"""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardwriter.errors import OptionError
from shardwriter.loaders.plan.epoch_plan import Segment
from shardwriter.messages import counted

VERSION = 1  # of the state, and of the order that it refers to

_NOT_A_STATE = "this is not a state from Loader.state_dict()"

_log = logging.getLogger(__name__)


class Cursor(NamedTuple):
    """A point between two steps. Without segments, it is the start of the epoch."""

    epoch: int = 0
    segments: tuple[Segment, ...] = ()

    @property
    def steps(self) -> int:
        """How many each rank has taken in the last segment."""
        return self.segments[-1].steps

    def continued_on(self, world_size: int, accumulate: int) -> "Cursor":
        """The same point, with a last segment for this world size."""
        begun = tuple(segment for segment in self.segments if segment.steps)
        if begun and begun[-1].world_size == world_size and begun[-1].accumulate == accumulate:
            return Cursor(self.epoch, begun)
        return Cursor(self.epoch, (*begun, Segment(world_size, accumulate, 0)))

    def at_step(self, steps: int) -> "Cursor":
        """The point at which the last segment has taken so many steps."""
        last = self.segments[-1]
        return Cursor(self.epoch, (*self.segments[:-1], Segment(last.world_size, last.accumulate, steps)))

    def next_epoch(self) -> "Cursor":
        return Cursor(self.epoch + 1)


def save(cursor: Cursor, settings: Mapping[str, Any], samples: int) -> dict[str, Any]:
    done = [segment._asdict() for segment in cursor.segments if segment.steps]
    return {"version": VERSION, "epoch": cursor.epoch, "done": done, "settings": dict(settings), "samples": samples}


def load(state: Mapping[str, Any], settings: Mapping[str, Any], samples: int) -> Cursor:
    """The state's cursor, or an OptionError if a loader with these settings and samples would have another order."""
    try:
        version = state["version"]
        saved_settings = dict(state["settings"])
        cursor = Cursor(int(state["epoch"]), tuple(Segment(**segment) for segment in state["done"]))
    except (KeyError, TypeError, ValueError):
        raise OptionError(_NOT_A_STATE) from None
    if not all(isinstance(number, int) and number > 0 for segment in cursor.segments for number in segment):
        raise OptionError(_NOT_A_STATE)
    if version != VERSION:
        raise OptionError(f"the state has version {version} and this release reads version {VERSION}")

    differences = _differences(saved_settings, settings)
    counts_samples = "samples" in state  # The first release's states do not.
    if not differences and counts_samples and state["samples"] != samples:
        differences.append(f"the same selection took {counted(state['samples'], 'sample')} and now takes {samples:,}")
    if differences:
        raise OptionError(
            f"the state does not fit this loader: {'; '.join(differences)}. "
            f"To go on from the start of its epoch instead, call set_epoch({cursor.epoch})"
        )
    if not counts_samples and saved_settings.get("where") and cursor.segments:
        _log.warning(
            "the state is from a release whose filters read label, label_name, key and a bare number otherwise, "
            "so where=%r may now take other samples; if it does, call set_epoch(%d)",
            saved_settings["where"],
            cursor.epoch + 1,
        )
    return cursor


def _differences(saved: Mapping[str, Any], present: Mapping[str, Any]) -> list[str]:
    differences = []
    for name in {**present, **saved}:
        if saved.get(name) == present.get(name):
            continue
        if name == "dataset":  # Its value is a checksum, which would tell the user nothing.
            differences.append("the dataset is another one, or was updated")
        else:
            differences.append(f"{name} was {saved.get(name)!r} and is now {present.get(name)!r}")
    return differences
