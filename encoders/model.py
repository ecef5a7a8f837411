"""Runs a network on batches, and copes with a batch that does not fit in memory and with an overflow in 16 bits."""

import logging
import threading
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from shardwriter.encoders.runtime import Runtime
from shardwriter.errors import ShardwriterError

Outputs = tuple[torch.Tensor, ...]
Forward = Callable[[Any, torch.Tensor], Outputs]

_log = logging.getLogger(__name__)


class Model:
    """A network on its device.

    `place(network, dtype)` moves and casts a network. `read()` reads the network again in float32, and is called only
    after an overflow, so that the weights need not be held twice.
    """

    def __init__(
        self, network: Any, read: Callable[[], Any], place: Callable[[Any, torch.dtype], Any], runtime: Runtime
    ) -> None:
        self.runtime = runtime
        self._read, self._place = read, place
        self._network = place(network, runtime.dtype)
        self._in_float32 = runtime.dtype == torch.float32
        self._largest_batch: int | None = None  # set once a batch has run out of memory

    def start(
        self, forward: Forward, batches: Iterable[torch.Tensor], floats_as: torch.dtype = torch.float32
    ) -> Callable[[], list[Outputs]]:
        """Begin `forward(network, batch)` for each batch. The result is a function that waits for their outputs.

        On CUDA the work is only queued here, so the caller can gather the next batches while the GPU is busy. Any other
        device has finished when this returns. The outputs are on the CPU.
        """
        runtime, in_float32 = self.runtime, self._in_float32
        inputs, results, are_finite = [], [], []
        with torch.inference_mode(), _without_tf32() if in_float32 else nullcontext():
            for batch in batches:
                inputs.append(batch)
                outputs = self._forward(forward, batch)
                are_finite += [runtime.to_cpu(output.isfinite().all()) for output in outputs]
                cast = (output.to(floats_as) if output.is_floating_point() else output for output in outputs)
                results.append(tuple(map(runtime.to_cpu, cast)))
        wait_for_device = runtime.mark()

        def finish() -> list[Outputs]:
            wait_for_device()
            if in_float32 or all(are_finite):
                return results
            self._change_to_float32()
            return self.start(forward, inputs, floats_as)()

        return finish

    def _change_to_float32(self) -> None:
        """A model that overflows once does so again and again, so it does not go back to 16 bits."""
        if self._in_float32:
            return
        _log.info(f"A model overflowed in {self.runtime.precision}, and goes on in float32")
        self._network = None  # or the device would have to hold both
        self._network = self._place(self._read(), torch.float32)
        self._in_float32 = True

    def _forward(self, forward: Forward, batch: torch.Tensor) -> Outputs:
        if self._largest_batch is None or len(batch) <= self._largest_batch:
            try:
                return forward(self._network, self.runtime.to_device(batch))
            except torch.OutOfMemoryError as error:
                if len(batch) == 1:
                    raise ShardwriterError(f"one input does not fit in the memory of {self.runtime.device}") from error
                self._largest_batch = len(batch) // 2
        parts = [self._forward(forward, part) for part in batch.split(self._largest_batch)]
        return tuple(torch.cat(outputs) for outputs in zip(*parts))


# torch's switches belong to the process. Two builds at once must not put back what the other has set.
_tf32_lock = threading.RLock()


@contextmanager
def _without_tf32() -> Generator[None]:
    """cuDNN rounds float32 convolutions to 10 bits by default, and the host program may have allowed more rounding.

    torch has no such switch for a single call, so the host's settings are changed for the moment and then put back.
    """
    backends: Any = torch.backends
    wanted: list[tuple[Any, str, Any]]
    if hasattr(backends, "fp32_precision"):  # from torch 2.9, where the older flags raise once these are set
        # A setting that was never made reads as its parent's. Going from the top, those follow by themselves, and
        # only what the host has set is changed and put back.
        leaves = backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.conv, backends.mkldnn.matmul
        wanted = [(level, "fp32_precision", "ieee") for level in (backends, backends.cudnn, *leaves)]
    else:
        wanted = [(backends.cudnn, "allow_tf32", False)]
    with _tf32_lock, ExitStack() as restore:
        for level, name, value in wanted:
            before = getattr(level, name)
            if before != value:
                restore.callback(setattr, level, name, before)
                setattr(level, name, value)
        yield
