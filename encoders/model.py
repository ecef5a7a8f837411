"""Runs a network on batches, and copes with what can go wrong on the way."""

import time
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from shardwriter.encoders.runtime import Runtime
from shardwriter.errors import ShardwriterError

Outputs = tuple[torch.Tensor, ...]
Forward = Callable[[Any, torch.Tensor], Outputs]

# Compiling takes a minute or two. A job that has run this long is likely to run as long again.
COMPILE_AFTER_S = 300.0


class Model:
    """`place(network, dtype)` readies a network from `read()`, which is called again only after an overflow."""

    def __init__(
        self,
        network: Any,
        read: Callable[[], Any],
        place: Callable[[Any, torch.dtype], Any],
        runtime: Runtime,
        compiles: bool = False,
    ) -> None:
        self._read, self._place, self._runtime = read, place, runtime
        self._network, self._exact = place(network, runtime.dtype), runtime.dtype == torch.float32
        self._cuda = runtime.device.type == "cuda"
        self._compile_in_s = COMPILE_AFTER_S if compiles and self._cuda else float("inf")
        self._compiled: dict[Forward, Forward] = {}
        self._most: int | None = None  # the largest batch that is known to fit, once one has not

    def run(self, forward: Forward, batches: Iterable[torch.Tensor]) -> list[Outputs]:
        """The outputs for each batch, on the CPU, with floats as float32.

        On CUDA every batch is queued before any result is awaited, so that gathering and copying the
        next batch overlap with computing the present one.
        """
        started, given, queued = time.monotonic(), [], []
        with torch.inference_mode(), _float32_exactly() if self._exact else nullcontext():
            for batch in batches:
                given.append(batch)
                queued.append(self._forward(forward, batch))
            results = [tuple(_on_cpu(one) for one in outputs) for outputs in queued]
        self._compile_in_s -= time.monotonic() - started
        if not self._exact and not all(one.isfinite().all() for outputs in results for one in outputs):
            # A model that overflows once does so again and again, so it stays in float32.
            self._network, self._exact = self._place(self._read(), torch.float32), True
            return self.run(forward, given)
        return results

    def _forward(self, forward: Forward, batch: torch.Tensor) -> Outputs:
        if self._most is None or len(batch) <= self._most:
            try:
                return self._call(
                    forward,
                    (batch.pin_memory() if self._cuda else batch).to(self._runtime.device, non_blocking=self._cuda),
                )
            except torch.OutOfMemoryError as error:
                if len(batch) == 1:
                    raise ShardwriterError(f"one input does not fit in the memory of {self._runtime.device}") from error
                self._most = len(batch) // 2
        parts = [self._forward(forward, part) for part in batch.split(self._most)]
        return tuple(torch.cat(outputs) for outputs in zip(*parts))

    def _call(self, forward: Forward, batch: torch.Tensor) -> Outputs:
        if self._compile_in_s <= 0:
            try:
                if forward not in self._compiled:
                    self._compiled[forward] = torch.compile(forward)
                return self._compiled[forward](self._network, batch)
            except torch._dynamo.exc.TorchDynamoException:  # no compiler on this machine, or an old GPU
                self._compile_in_s = float("inf")
        return forward(self._network, batch)


def _on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.float() if tensor.is_floating_point() else tensor).cpu()


@contextmanager
def _float32_exactly() -> Generator[None]:
    """cuDNN rounds float32 convolutions to 10 bits by default, and the host program may have allowed more rounding."""
    backends: Any = torch.backends
    wanted: list[tuple[Any, str, Any]]
    if hasattr(backends, "fp32_precision"):  # from torch 2.9, where the older flags raise once these are set
        # A setting that was never made reads as its parent's. Going from the top, those follow by themselves, and
        # only what the host has set is changed and put back.
        leaves = backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.conv, backends.mkldnn.matmul
        wanted = [(level, "fp32_precision", "ieee") for level in (backends, backends.cudnn, *leaves)]
    else:
        wanted = [(backends.cudnn, "allow_tf32", False)]
    with ExitStack() as restore:
        for level, name, value in wanted:
            if (before := getattr(level, name)) != value:
                restore.callback(setattr, level, name, before)
                setattr(level, name, value)
        yield
