"""Moves batches to a device. On CUDA the next one is copied while the present one trains."""

from collections.abc import Iterator
from typing import Any

import torch

Batch = dict[str, Any]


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
    return {
        name: value.to(device, non_blocking=eager) if isinstance(value, torch.Tensor) else value
        for name, value in batch.items()
    }


def _arrived(batch: Batch, copied: torch.cuda.Event, device: torch.device) -> Batch:
    training = torch.cuda.current_stream(device)
    training.wait_event(copied)
    for value in batch.values():
        if isinstance(value, torch.Tensor):
            value.record_stream(training)  # or the allocator could hand it to the next copy too soon
    return batch
