"""Where and how precisely a model runs, and what every model needs around it."""

import logging
import warnings
from collections.abc import Callable, Generator, Iterable
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import xxhash

from shardwriter.errors import OptionError, ShardwriterError, one_line
from shardwriter.options import BuildOptions

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str

    @classmethod
    def choose(cls, options: BuildOptions) -> "Runtime":
        device = _device(options.device)
        return cls(device, _native_precision(device) if options.precision == "auto" else options.precision)

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision]

    @property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"


class Model:
    """A network in the runtime's precision, which redoes a batch in float32 if that overflows.

    `load(dtype)` gives the network on the device. It is called a second time only after an overflow.
    """

    def __init__(
        self, network: torch.nn.Module, load: Callable[[torch.dtype], torch.nn.Module], runtime: Runtime
    ) -> None:
        self._network, self._load, self._runtime = network, load, runtime
        self._exact = runtime.dtype == torch.float32

    def run(
        self, forward: Callable[[torch.nn.Module, torch.Tensor], torch.Tensor], batch: torch.Tensor
    ) -> torch.Tensor:
        """float32 on the CPU. A batch that does not fit in the device's memory is halved."""
        try:
            with torch.inference_mode(), _float32_exactly(self._exact):
                result = forward(self._network, batch.to(self._runtime.device)).float().cpu()
        except torch.OutOfMemoryError as error:
            if len(batch) == 1:
                raise ShardwriterError(f"one image does not fit in the memory of {self._runtime.device}") from error
            result = None
        if result is None:
            return torch.cat([self.run(forward, half) for half in batch.chunk(2)])
        if not self._exact and not result.isfinite().all():
            # A model that overflows once does so again and again, so it stays in float32.
            self._network, self._exact = self._load(torch.float32), True
            return self.run(forward, batch)
        return result


def weights_hash(tensors: Iterable[tuple[str, torch.Tensor]]) -> str:
    """Of the values, so that the file format and the place they came from do not matter."""
    digest = xxhash.xxh3_128()
    for name, tensor in sorted(tensors, key=lambda pair: pair[0]):
        digest.update(name.encode())
        digest.update(tensor.detach().float().contiguous().reshape(-1).numpy().data)
    return digest.hexdigest()


@contextmanager
def loading(flag: str, model: str) -> Generator[None]:
    """Hush the libraries, and turn whatever they raise into one line."""
    hushed = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            yield
    except ShardwriterError:
        raise
    except Exception as error:
        raise OptionError(f"cannot load {flag} {model}: {one_line(error)}") from error
    finally:
        logging.disable(hushed)


@contextmanager
def _float32_exactly(wanted: bool) -> Generator[None]:
    """cuDNN rounds float32 convolutions to 10 bits unless it is told not to."""
    allowed = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = allowed and not wanted
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = allowed


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except Exception as error:  # torch raises three kinds, depending on how it was built
        raise OptionError(f"cannot use --device {name}: {one_line(error)}") from error


def _native_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"
    if device.type == "cpu":
        return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"
    return "fp16"
