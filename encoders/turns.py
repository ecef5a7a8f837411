"""Lets the models on one device take turns, if they do not fit in its memory together.

All models start out on the device. If one runs out of memory while it loads, or on a single input, they take turns from
then on: the one that is about to run moves to the device, and the others wait in host memory. Moving a large model
takes seconds, so the stages of a build ask `are_taken`, and then each works far ahead of the next.
"""

import logging
import threading
from typing import Protocol
from weakref import WeakSet, WeakValueDictionary

_log = logging.getLogger(__name__)


class Movable(Protocol):
    def leave_device(self) -> None:
        """Moves the weights to host memory."""


class SharedDevice:
    """The models on one device. It lives as long as any of them does."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.models: WeakSet[Movable] = WeakSet()
        self.takes_turns = False
        self.lock = threading.RLock()  # held by the model that runs, which another thread's build must not move

    def begin_turns(self) -> bool:
        """Whether that can free any memory."""
        if self.takes_turns or len(self.models) < 2:
            return False
        _log.info(f"The models do not fit in the memory of {self.name} together, so they take turns")
        self.takes_turns = True
        return True

    def make_room_for(self, model: Movable) -> None:
        if self.takes_turns:
            for other in self.models:
                if other is not model:
                    other.leave_device()


_devices: WeakValueDictionary[str, SharedDevice] = WeakValueDictionary()


def shared_device(name: str) -> SharedDevice:
    return _devices.setdefault(name, SharedDevice(name))


def are_taken() -> bool:
    return any(device.takes_turns for device in _devices.values())
