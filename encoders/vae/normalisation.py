"""The shift and scale that turn a VAE's output into the latents that its pipeline trains on."""

from typing import Any

from shardwriter.encoders.pipelines import Convention, Pipeline
from shardwriter.encoders.vae.autoencoders import Packing, kind_of
from shardwriter.errors import OptionError
from shardwriter.options import VaeOptions

_BY_BATCH_NORM = (Convention.FLUX2, Convention.ERNIE, Convention.IDEOGRAM, Convention.BRIA_FIBO2)
_PACKINGS = {Convention.IDEOGRAM: Packing.PATCH_FIRST, Convention.BRIA_FIBO2: Packing.UNPACKED}
_UPSCALER_SCALE = 0.08333
_ERNIE_EPSILON = 1e-5


def normalisation_of(vae: Any, pipeline: Pipeline | None, options: VaeOptions) -> dict[str, Any]:
    """Part of an identity: latent = (z − shift) · scale, where each is one number, or one per channel."""
    config, convention = vae.config, _convention(vae, pipeline, options)
    shift: float | list[float] = 0.0
    scale: float | list[float]
    if convention in _BY_BATCH_NORM:
        epsilon = _ERNIE_EPSILON if convention is Convention.ERNIE else config.batch_norm_eps
        shift = vae.bn.running_mean.tolist()
        scale = options.vae_scale or (vae.bn.running_var + epsilon).rsqrt().tolist()
    else:
        factor = options.vae_scale or _scaling_factor(vae, convention, options)
        scale = factor
        if convention in (Convention.STATISTICS, Convention.STATISTICS_AND_SCALE) and _has_statistics(config):
            shift, scale = list(config.latents_mean), [factor / std for std in config.latents_std]
        elif convention is Convention.SHIFT_AND_SCALE:
            shift = config.get("shift_factor") or 0.0
    normalisation: dict[str, Any] = {"shift": shift if options.vae_shift is None else options.vae_shift, "scale": scale}
    if convention in _PACKINGS:
        normalisation["packing"] = _PACKINGS[convention].value
    return normalisation


def _convention(vae: Any, pipeline: Pipeline | None, options: VaeOptions) -> Convention:
    kind, config = type(vae).__name__, vae.config
    if agreed := kind_of(vae).convention:
        return agreed
    if pipeline is None:
        return _usual_convention(vae, options)
    convention, packs = pipeline.convention, kind == "AutoencoderKLFlux2"
    if convention is Convention.UNSUPPORTED or packs != (convention in _BY_BATCH_NORM):
        raise OptionError(
            f"--vae {options.vae} belongs to a {pipeline.name}, whose latents shardwriter cannot make: "
            "write an encoder of your own, as docs/encoders.md shows"
        )
    if convention is not None:
        return convention
    # Pipelines differ over these alone. A config without them means the same to all.
    flags = []
    if options.vae_shift is None and config.get("shift_factor"):
        flags.append("--vae-shift")
    if options.vae_scale is None and (_has_statistics(config) or kind == "VQModel"):
        flags.append("--vae-scale")
    if flags:
        raise OptionError(
            f"--vae {options.vae} belongs to a {pipeline.name}, and shardwriter does not know which numbers of the "
            f"VAE's config that applies: pass {' and '.join(flags)}"
        )
    return _usual_convention(vae, options)


def _usual_convention(vae: Any, options: VaeOptions) -> Convention:
    """For an autoencoder on its own: that of the pipelines whose autoencoders are like it."""
    kind, config = type(vae).__name__, vae.config
    if kind == "AutoencoderKLFlux2":
        return Convention.FLUX2
    if kind == "VQModel" and config.get("lookup_from_codebook"):
        raise OptionError(f"--vae {options.vae} is for a model of codebook indices, and shardwriter stores latents")
    if kind == "VQModel" and config.get("norm_type") == "spatial":  # Kandinsky's MoVQ
        return Convention.UNSCALED
    if not _has_statistics(config):
        return Convention.SHIFT_AND_SCALE
    # Four channels are SDXL's. Any other number is GLM-Image's or nobody's.
    if config.latent_channels != 4 and config.scaling_factor != 1 and options.vae_scale is None:
        raise OptionError(
            f"the config of --vae {options.vae} has both latents_std and a scaling_factor, and only some pipelines "
            f"apply both: name the pipeline instead, or pass --vae-scale {config.scaling_factor} to apply both, "
            "or --vae-scale 1 as for GLM-Image"
        )
    return Convention.STATISTICS_AND_SCALE


def _has_statistics(config: Any) -> bool:
    return config.get("latents_mean") is not None and config.get("latents_std") is not None


def _scaling_factor(vae: Any, convention: Convention, options: VaeOptions) -> float:
    kind, config = type(vae).__name__, vae.config
    if convention is Convention.UPSCALER:
        return _UPSCALER_SCALE
    unscaled = convention in (Convention.UNSCALED, Convention.STATISTICS)
    if (kind_of(vae).convention or not unscaled) and _scale_is_a_guess(vae):
        raise OptionError(
            f"the config of --vae {options.vae} states no scale, and the default of {kind} may not be the one it was "
            "trained with: pass --vae-scale (0.18215 for SD 1 and 2, 0.13025 for SDXL)"
        )
    factor: float = 1.0 if unscaled else config.scaling_factor
    return factor


def _scale_is_a_guess(vae: Any) -> bool:
    config, kind = vae.config, type(vae).__name__
    unstated = config.get("_use_default_values", ())
    if kind == "AutoencoderTiny":  # it is trained to give latents that are normalised already
        return False
    if kind_of(vae).convention is Convention.STATISTICS:
        if "z_dim" not in config:  # These classes default to no normalisation at all.
            return "latents_std" in unstated
        # Wan's first configs leave them out, and the class's defaults are theirs.
        return "latents_std" in unstated and config.z_dim != len(config.latents_std)
    if config.get("scaling_factor") is None:
        return True
    # Before 0.13 diffusers had no such setting, and its Stable Diffusion pipelines had 0.18215 written in.
    version = tuple(int(part) for part in config.get("_diffusers_version", "99").split(".")[:2])
    early = kind == "AutoencoderKL" and version < (0, 13)
    of_stable_diffusion = (
        early and config.latent_channels == 4 and list(config.block_out_channels) == [128, 256, 512, 512]
    )
    return "scaling_factor" in unstated and not of_stable_diffusion
