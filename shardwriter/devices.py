"""The check that the encoders and the loaders share. It imports torch, so nothing else should import it."""

import torch

from shardwriter.errors import OptionError, one_line


def usable_device(name: str | int | torch.device, described: str) -> torch.device:
    try:
        return torch.zeros(1, device=name).device  # this also gives "cuda" its index
    except Exception as error:  # torch raises three kinds, depending on how it was built
        raise OptionError(f"cannot use {described}: {one_line(error)}") from error
