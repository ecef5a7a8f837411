"""Moves batches to a device. On CUDA the next one is copied while the present one trains."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardwriter.devices import usable_device
from shardwriter.errors import OptionError, one_line

Batch = dict[str, Any]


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


def pinned(batch: Batch, device: torch.device) -> Batch:
    with torch.cuda.device(device):  # a thread's own current device is the first GPU, whatever the rank's is
        return _with_tensors(batch, torch.Tensor.pin_memory)


def tensors_of(batch: Batch) -> Iterator[torch.Tensor]:
    for value in batch.values():
        if isinstance(value, torch.Tensor):
            yield value
        elif _lists_tensors(value):
            yield from (one for one in value if isinstance(one, torch.Tensor))


def on_device(batches: Iterator[Batch], device: torch.device) -> Iterator[Batch]:
    if device.type != "cuda":
        yield from (_moved(batch, device) for batch in batches)
        return
    side = torch.cuda.Stream(device)
    ready: tuple[Batch, torch.cuda.Event] | None = None
    for batch in batches:
        with torch.cuda.stream(side):
            copying = _moved(batch, device), side.record_event()
        if ready:
            yield _arrived(*ready, device)
        ready = copying
    if ready:
        yield _arrived(*ready, device)


def _moved(batch: Batch, device: torch.device) -> Batch:
    eager = device.type == "cuda"  # elsewhere the source might be freed before the copy has run
    return _with_tensors(batch, lambda tensor: tensor.to(device, non_blocking=eager))


def _with_tensors(batch: Batch, change: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
    changed = dict(batch)
    for name, value in batch.items():
        if isinstance(value, torch.Tensor):
            changed[name] = change(value)
        elif _lists_tensors(value):
            changed[name] = [change(one) if isinstance(one, torch.Tensor) else one for one in value]
    return changed


def _lists_tensors(value: Any) -> bool:
    """Arrays of different shapes come as a list, with None for a sample that has none."""
    return isinstance(value, list) and isinstance(next((one for one in value if one is not None), None), torch.Tensor)


def _arrived(batch: Batch, copied: torch.cuda.Event, device: torch.device) -> Batch:
    training = torch.cuda.current_stream(device)
    training.wait_event(copied)
    for tensor in tensors_of(batch):
        tensor.record_stream(training)  # or the allocator could hand it to the next copy too soon
    return batch
