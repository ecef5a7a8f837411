"""Moves batches to a device. On CUDA the next one is copied while the present one trains."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from shardwriter.devices import usable_device
from shardwriter.errors import OptionError, one_line


class _Copy(NamedTuple):
    batch: dict[str, Any]  # on the device, but not to be read before `done`
    done: torch.cuda.Event


def checked_device(name: str | int | torch.device) -> torch.device:
    """A GPU is not touched yet: the trainer may not have chosen this rank's, and may still fork."""
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise OptionError(f"cannot use the device {name!r}: {one_line(error)}") from error
    if device.type != "cuda":
        resolved_device(device)
    elif (device.index or 0) >= torch.cuda.device_count():
        raise OptionError(f"cannot use the device {name!r}: torch finds {torch.cuda.device_count()} CUDA devices")
    return device


def resolved_device(device: torch.device) -> torch.device:
    """A device without an index is the one that is current at this moment."""
    return usable_device(device, f"the device {str(device)!r}")


def pinned(batch: dict[str, Any], device: torch.device) -> dict[str, Any]:
    with torch.cuda.device(device):  # a thread's own current device is the first GPU, whatever the rank's is
        return _with_tensors(batch, torch.Tensor.pin_memory)


def tensors_of(batch: dict[str, Any]) -> Iterator[torch.Tensor]:
    for value in batch.values():
        if isinstance(value, torch.Tensor):
            yield value
        elif _lists_tensors(value):
            yield from (one for one in value if isinstance(one, torch.Tensor))


def on_device(batches: Iterator[dict[str, Any]], device: torch.device) -> Iterator[dict[str, Any]]:
    """On CUDA, each batch's copy begins on a stream of its own before the batch ahead of it is handed over."""
    if device.type != "cuda":
        yield from (_moved(batch, device) for batch in batches)
        return
    copy_stream = torch.cuda.Stream(device)
    ahead: _Copy | None = None
    for batch in batches:
        with torch.cuda.stream(copy_stream):
            copy = _Copy(_moved(batch, device), copy_stream.record_event())
        if ahead:
            yield _for_training(ahead, device)
        ahead = copy
    if ahead:
        yield _for_training(ahead, device)


def _moved(batch: dict[str, Any], device: torch.device) -> dict[str, Any]:
    non_blocking = device.type == "cuda"  # Elsewhere the source might be freed before the copy has run.
    return _with_tensors(batch, lambda tensor: tensor.to(device, non_blocking=non_blocking))


def _with_tensors(batch: dict[str, Any], change: Callable[[torch.Tensor], torch.Tensor]) -> dict[str, Any]:
    changed = dict(batch)
    for name, value in batch.items():
        if isinstance(value, torch.Tensor):
            changed[name] = change(value)
        elif _lists_tensors(value):
            changed[name] = [change(one) if isinstance(one, torch.Tensor) else one for one in value]
    return changed


def _lists_tensors(value: Any) -> bool:
    """Arrays of different shapes come as a list, with None for a sample that has none."""
    if not isinstance(value, list):
        return False
    first = next((one for one in value if one is not None), None)
    return isinstance(first, torch.Tensor)


def _for_training(copy: _Copy, device: torch.device) -> dict[str, Any]:
    """Has the trainer's stream wait for the copy. The trainer's thread does not wait."""
    training = torch.cuda.current_stream(device)
    training.wait_event(copy.done)
    for tensor in tensors_of(copy.batch):
        tensor.record_stream(training)  # or the allocator could hand its memory to the next copy too soon
    return copy.batch
