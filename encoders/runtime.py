"""Where and how precisely a model runs, and what every loader of one needs."""

import logging
import warnings
from collections.abc import Generator, Iterable
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import xxhash

from shardwriter.devices import usable_device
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
        weights.data = values.to(device)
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


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    return usable_device(name, f"--device {name}")


def _native_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"
    if device.type == "cpu":
        return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"
    return "fp16"
