"""Where and how precisely a model runs, and what every loader of one needs."""

from collections.abc import Callable, Generator, Iterable
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
import xxhash

from shardwriter.devices import usable_device
from shardwriter.errors import OptionError, ShardwriterError, one_line
from shardwriter.options import ModelOptions

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str

    @classmethod
    def choose(cls, options: ModelOptions) -> "Runtime":
        device = _device(options.device)
        return cls(device, _native_precision(device) if options.precision == "auto" else options.precision)

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision]

    @property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def on_cuda(self) -> bool:
        return self.device.type == "cuda"

    def to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        """On CUDA the copy is queued behind the work so far, and nobody waits for it."""
        if not self.on_cuda:
            return tensor.to(self.device)
        with torch.cuda.device(self.device):  # or pinning would start the first GPU too
            return tensor.pin_memory().to(self.device, non_blocking=True)

    def to_cpu(self, tensor: torch.Tensor) -> torch.Tensor:
        """On CUDA the result may be read only after waiting for a later `mark`."""
        return tensor.to("cpu", non_blocking=self.on_cuda)

    def mark(self) -> Callable[[], None]:
        """Gives a function that waits for all that has been queued on the device until now, and not for later work."""
        if not self.on_cuda:
            return lambda: None
        event = torch.cuda.Event(blocking=True)  # The thread sleeps, and leaves its core to the decoders.
        event.record(torch.cuda.current_stream(self.device))
        return event.synchronize

    def precision_of(self, network: torch.nn.Module) -> str:
        """What an identity records for a network that goes through `cast`."""
        return f"{self.precision}-mixed" if _kept_in_float32(network, self.dtype) else self.precision


def cast(network: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
    """Like `network.to`, but the layers that transformers keeps in float32, since they overflow, stay so."""
    kept = _kept_in_float32(network, dtype)
    exact = [(weights, weights.data) for layer in kept for weights in layer.parameters()]
    for weights, _ in exact:
        weights.data = torch.empty(0)  # or the device would have to hold them twice
    network.to(device, dtype)
    for weights, values in exact:
        weights.data = values.to(device, torch.float32)
    if kept:
        # T5 hides an overflow of its residual stream by clamping it, if that stream is float16. In float32, one
        # reaches the output, and the batch is redone.
        for module in network.modules():
            if type(module).__name__.endswith("T5Attention"):
                module.get_submodule("o").register_forward_hook(lambda module, inputs, output: output.float())
    return network


def _kept_in_float32(network: torch.nn.Module, dtype: torch.dtype) -> list[torch.nn.Module]:
    if dtype != torch.float16:
        return []
    names = {name for module in network.modules() for name in getattr(module, "_keep_in_fp32_modules", None) or ()}
    return [module for path, module in network.named_modules() if path.rpartition(".")[2] in names]


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A view of a tensor on the CPU as an encoder hands it over. numpy has no bfloat16, so that gives its bits."""
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(np.uint16)
    return tensor.numpy()


def weights_hash(tensors: Iterable[tuple[str, torch.Tensor]]) -> str:
    """Of the values, so that the file format and the place they came from do not matter."""
    digest = xxhash.xxh3_128()
    for name, tensor in sorted(tensors, key=lambda pair: pair[0]):
        digest.update(name.encode())
        digest.update(tensor.detach().float().contiguous().reshape(-1).numpy().data)
    return digest.hexdigest()


@contextmanager
def loading(flag: str, model: str) -> Generator[None]:
    """Turn whatever the libraries raise into one line."""
    try:
        with torch.random.fork_rng(devices=[]):  # A new network draws random weights, but not at the host's expense.
            yield
    except ShardwriterError:
        raise
    except Exception as error:
        raise OptionError(f"cannot load {flag} {model}: {one_line(error)}") from error


def _device(name: str) -> torch.device:
    if name == "auto":
        name = _best_device()
    return usable_device(name, f"--device {name}")


def _best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def _native_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"
    if device.type == "cpu":
        return "bf16" if _cpu_has_bfloat16() else "fp32"
    return "fp16"


def _cpu_has_bfloat16() -> bool:
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.cpu._is_avx512_bf16_supported()  # Older releases of torch have no public way to ask.
