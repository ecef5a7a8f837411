"""How far training has come, as a `Cursor` in memory and as a small dict that JSON can hold.

A state names no samples. It has the epoch, the steps taken on each world size, and the settings and the
versions that the order depends on, from which any rank works out what is left. For example:

    {"version": 1, "epoch": 3, "done": [{"world_size": 8, "accumulate": 1, "steps": 120}],
     "settings": {"seed": 0, "batch_size": 32, ...}, "samples": 50000, "dataset_versions": [2], "order": "5f0c..."}
"""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from shardwriter.errors import OptionError
from shardwriter.loaders.plan.epoch_plan import Segment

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


class State(NamedTuple):
    cursor: Cursor
    settings: Mapping[str, Any]
    versions: list[int]  # of each dataset
    # The first release's states have neither of these.
    samples: int | None
    order: str | None  # the `Mix.fingerprint`

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "epoch": self.cursor.epoch,
            "done": [segment._asdict() for segment in self.cursor.segments if segment.steps],
            "settings": dict(self.settings),
            "samples": self.samples,
            "dataset_versions": list(self.versions),
            "order": self.order,
        }

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        try:
            version = saved["version"]
            settings = dict(saved["settings"])
            cursor = Cursor(int(saved["epoch"]), tuple(Segment(**segment) for segment in saved["done"]))
            # Before there were versions, every dataset was what is now its version 1.
            versions = list(saved.get("dataset_versions") or [1] * len(str(settings["dataset"]).split()))
        except (KeyError, TypeError, ValueError):
            raise OptionError(_NOT_A_STATE) from None
        numbers = [*versions, *(number for segment in cursor.segments for number in segment)]
        if not all(isinstance(number, int) and number > 0 for number in numbers):
            raise OptionError(_NOT_A_STATE)
        if version != VERSION:
            raise OptionError(f"the state has version {version} and this release reads version {VERSION}")
        return cls(cursor, settings, versions, saved.get("samples"), saved.get("order"))

    def differences(self, settings: Mapping[str, Any]) -> list[str]:
        """How these settings differ from the state's, apart from the dataset, which may be at another version."""
        return [
            f"{name} was {self.settings.get(name)!r} and is now {settings.get(name)!r}"
            for name in {**settings, **self.settings}
            if name != "dataset" and self.settings.get(name) != settings.get(name)
        ]

    def refused(self, problem: str) -> OptionError:
        return OptionError(
            f"the state does not fit this loader: {problem}. "
            f"To go on from the start of its epoch instead, call set_epoch({self.cursor.epoch})"
        )

    def warn_of_older_filter(self) -> None:
        if self.samples is None and self.settings.get("where") and self.cursor.segments:
            _log.warning(
                "the state is from a release whose filters read label, label_name, key and a bare number otherwise, "
                "so where=%r may now take other samples; if it does, call set_epoch(%d)",
                self.settings["where"],
                self.cursor.epoch + 1,
            )
