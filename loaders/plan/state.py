"""A place in training, as a small dict that JSON can hold."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardwriter.errors import OptionError
from shardwriter.loaders.plan.epoch_plan import Leg

VERSION = 1  # of the state, and of the order that it refers to

_log = logging.getLogger(__name__)


class Position(NamedTuple):
    epoch: int = 0
    legs: tuple[Leg, ...] = ()

    def continued_on(self, world_size: int, accumulate: int) -> "Position":
        """The same place, with a last leg for this world size."""
        legs = tuple(leg for leg in self.legs if leg.steps)
        if not legs or legs[-1][:2] != (world_size, accumulate):
            legs += (Leg(world_size, accumulate, 0),)
        return Position(self.epoch, legs)

    def at_step(self, steps: int) -> "Position":
        world_size, accumulate, _ = self.legs[-1]
        return Position(self.epoch, (*self.legs[:-1], Leg(world_size, accumulate, steps)))


def save(position: Position, settings: Mapping[str, Any], samples: int) -> dict[str, Any]:
    legs = [leg._asdict() for leg in position.legs if leg.steps]
    return {"version": VERSION, "epoch": position.epoch, "done": legs, "settings": dict(settings), "samples": samples}


def load(state: Mapping[str, Any], settings: Mapping[str, Any], samples: int) -> Position:
    try:
        version, saved = state["version"], dict(state["settings"])
        position = Position(int(state["epoch"]), tuple(Leg(**leg) for leg in state["done"]))
        if not all(isinstance(number, int) and number > 0 for leg in position.legs for number in leg):
            raise ValueError
    except (KeyError, TypeError, ValueError):
        raise OptionError("this is not a state from Loader.state_dict()") from None
    if version != VERSION:
        raise OptionError(f"the state has version {version} and this release reads version {VERSION}")
    differences = [
        "the dataset is another one, or was updated"
        if name == "dataset"
        else f"{name} was {saved.get(name)!r} and is now {settings.get(name)!r}"
        for name in {**settings, **saved}
        if saved.get(name) != settings.get(name)
    ]
    if not differences and state.get("samples", samples) != samples:
        differences.append(f"the same selection took {state['samples']} samples and now takes {samples}")
    if differences:
        raise OptionError(
            f"the state does not fit this loader: {'; '.join(differences)}. "
            f"To go on from the start of its epoch instead, call set_epoch({position.epoch})"
        )
    if "samples" not in state and saved.get("where") and position.legs:
        _log.warning(
            "the state is from a release whose filters read label, label_name, key and a bare number otherwise, "
            "so where=%r may now take other samples; if it does, call set_epoch(%d)",
            saved["where"],
            position.epoch + 1,
        )
    return position
