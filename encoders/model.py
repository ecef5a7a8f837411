"""Runs a network on batches, and copes with too little memory and with an overflow in 16 bits."""

import logging
import threading
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from shardwriter.encoders.runtime import Runtime
from shardwriter.encoders.turns import shared_device
from shardwriter.errors import ShardwriterError

Outputs = tuple[torch.Tensor, ...]
Forward = Callable[[Any, torch.Tensor], Outputs]

_log = logging.getLogger(__name__)


class Model:
    """A network on its device, or in host memory while another has its turn there.

    `place(network, dtype)` moves and casts a network. `read()` reads the network again. That is called only after an
    overflow or a failed `place`, so that the weights need not be held twice. After an overflow the network goes on in
    the type `widest`. For a language model that is bfloat16, which has float32's range in half the memory.
    """

    def __init__(
        self,
        network: Any,
        read: Callable[[], Any],
        place: Callable[[Any, torch.dtype], Any],
        runtime: Runtime,
        widest: torch.dtype = torch.float32,
    ) -> None:
        self.runtime = runtime
        self._read, self._place = read, place
        self._dtype = runtime.dtype
        self._widest = torch.float32 if runtime.dtype == torch.float32 else widest
        self._largest_batch: int | None = None  # set once a batch has run out of memory
        self._network: Any = None
        self._is_on_device = False
        self._device = shared_device(str(runtime.device))
        with self._device.lock:
            self._device.models.add(self)
            self._load(network)

    def start(
        self, forward: Forward, batches: Iterable[torch.Tensor], floats_as: torch.dtype = torch.float32
    ) -> Callable[[], list[Outputs]]:
        """Begin `forward(network, batch)` for each batch. The result is a function that waits for their outputs.

        On CUDA the work is only queued here, so the caller can gather the next batches while the GPU is busy. Any other
        device has finished when this returns. The outputs are on the CPU.
        """
        runtime, dtype = self.runtime, self._dtype
        inputs, results, are_finite = [], [], []
        with self._device.lock:
            self._take_turn()
            with torch.inference_mode(), _without_tf32() if dtype == torch.float32 else nullcontext():
                for batch in batches:
                    inputs.append(batch)
                    outputs = self._forward(forward, batch)
                    are_finite += [runtime.to_cpu(output.isfinite().all()) for output in outputs]
                    cast = (output.to(floats_as) if output.is_floating_point() else output for output in outputs)
                    results.append(tuple(map(runtime.to_cpu, cast)))
        wait_for_device = runtime.mark()

        def finish() -> list[Outputs]:
            wait_for_device()
            if dtype == self._widest or all(are_finite):
                return results
            self._widen()
            return self.start(forward, inputs, floats_as)()

        return finish

    def leave_device(self) -> None:
        if self._is_on_device:
            with torch.inference_mode(False):  # Another model may be running, whose mode the weights must not take on.
                self._network.to("cpu")
            self._is_on_device = False

    def _take_turn(self) -> None:
        self._device.make_room_for(self)
        if not self._is_on_device:
            self._network.to(self.runtime.device)
            self._is_on_device = True
            self._largest_batch = None  # It may have been set while the others were on the device too.

    def _load(self, network: Any) -> None:
        self._device.make_room_for(self)
        try:
            self._network = self._place(network, self._dtype)
            self._is_on_device = True
            return
        except torch.OutOfMemoryError as error:
            if not self._device.begin_turns():
                raise ShardwriterError(
                    f"a model does not fit in the memory of {self.runtime.device} as {_name_of(self._dtype)}: "
                    "pass a --device with more, such as cpu"
                ) from error
        # Some of its weights have been moved and cast, so it cannot be placed again.
        network.to("cpu")
        self._load(self._read())

    def _widen(self) -> None:
        """A model that overflows once does so again and again, so it does not go back."""
        with self._device.lock:
            if self._dtype == self._widest:
                return
            _log.info(f"A model overflowed in {self.runtime.precision}, and goes on in {_name_of(self._widest)}")
            self._network, self._is_on_device = None, False  # or the device would have to hold both
            self._dtype = self._widest
            self._load(self._read())

    def _forward(self, forward: Forward, batch: torch.Tensor) -> Outputs:
        if self._largest_batch is None or len(batch) <= self._largest_batch:
            try:
                return forward(self._network, self.runtime.to_device(batch))
            except torch.OutOfMemoryError as error:
                if len(batch) > 1:
                    self._largest_batch = len(batch) // 2
                elif self._device.begin_turns():
                    self._device.make_room_for(self)
                    self._largest_batch = None
                else:
                    raise ShardwriterError(f"one input does not fit in the memory of {self.runtime.device}") from error
        parts = [self._forward(forward, part) for part in batch.split(self._largest_batch or 1)]
        return tuple(torch.cat(outputs) for outputs in zip(*parts))


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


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
