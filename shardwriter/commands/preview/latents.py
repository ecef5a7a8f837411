"""Decodes stored latents, so that a user sees what the trainer will learn from. Importing this imports torch."""

from typing import Any

import numpy as np
import torch

from shardwriter.building.adding.models import vae_family_of
from shardwriter.encoders.runtime import weights_hash
from shardwriter.encoders.vae import autoencoders
from shardwriter.encoders.vae.files import read_vae
from shardwriter.errors import OptionError
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.stored_samples import unnormalised


class LatentDecoder:
    def __init__(self, dataset: StoredDataset, model: str) -> None:
        """`model` is the VAE that the dataset was built with. If it is "", the manifest must name one on the hub."""
        self._identity: dict[str, Any] = dataset.manifest.encoders["latent"]
        stored_name = self._identity["model"]
        if not model and "/" not in stored_name:
            raise OptionError(f"the dataset's VAE, {stored_name}, was a local one: pass its path after --latents")
        self._vae = read_vae(model or stored_name, vae_family_of(dataset), decoder=True)
        weights = self._vae.state_dict().items()
        encoder_weights = [(name, tensor) for name, tensor in weights if not autoencoders.is_of_decoder(name)]
        if weights_hash(encoder_weights) != self._identity["weights"]:
            raise OptionError(f"--latents {model}: this is not the VAE that the dataset was built with")

    def pixels(self, latent: np.ndarray) -> np.ndarray:
        """The image of one stored latent, as uint8 of height × width × channels."""
        packing = self._identity.get("packing")
        with torch.inference_mode():
            if packing == autoencoders.Packing.UNPACKED:  # Its shift and scale are those of whole patches.
                latent = torch.nn.functional.pixel_unshuffle(torch.tensor(latent), 2).numpy()
            batch = torch.from_numpy(unnormalised(latent, self._identity))[None]
            decoded = autoencoders.decode(self._vae, batch, packing)[0]
        levels = (decoded.clamp(-1, 1) + 1) * 127.5
        return np.asarray(levels.round().byte().permute(1, 2, 0).contiguous().numpy())
