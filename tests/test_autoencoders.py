"""The rarer autoencoders against their pipelines' code, files under their makers' names, and variants on a hub."""

import hashlib
import json
import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import diffusers
import huggingface_hub.constants
import numpy as np
import pytest
import torch
from helpers import build, picture, stored, write
from PIL import Image
from safetensors.torch import save_file
from test_models import BLOCKS, SMALL, STATISTICS, VIDEO, by_sdxl, close, original_names, pixels_of

from shardwriter.commands.preview.latents import LatentDecoder
from shardwriter.encoders.vae import autoencoders
from shardwriter.errors import OptionError
from shardwriter.format.dataset import StoredDataset


@pytest.fixture(autouse=True)
def means_only(monkeypatch):
    """The pipelines draw from the posterior, where we store its mean."""
    posterior = diffusers.models.autoencoders.vae.DiagonalGaussianDistribution
    monkeypatch.setattr(posterior, "sample", lambda self, generator=None: self.mean)
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def one(tmp_path):
    return write(tmp_path / "one", {"a.png": picture(0)})


def bare(name, vae):
    """A pipeline that has no part but its autoencoder."""
    pipeline = object.__new__(getattr(diffusers, name))
    vars(pipeline).update(vae=vae, latent_channels=4)
    return pipeline


def by_rgba_pipeline(name, vae, sample):
    pixels = diffusers.image_processor.VaeImageProcessor().preprocess(Image.fromarray(sample["image"]).convert("RGBA"))
    return bare(name, vae)._encode_vae_image(pixels[:, :, None], None)[:, :, 0]


def by_refiner(vae, sample):
    return bare("HunyuanImageRefinerPipeline", vae)._encode_vae_image(pixels_of(sample)[:, :, None], None)[:, :, 0]


def by_fibo2(vae, sample):
    return bare("BriaFibo2Pipeline", vae).prepare_image_latents([pixels_of(sample)], 1, "cpu", torch.float32)[0]


def by_inpainting(vae, sample):
    return bare("StableDiffusionInpaintPipeline", vae)._encode_vae_image(pixels_of(sample), None)


def by_hunyuan(vae, sample):
    """Its pipeline encodes no image. It divides latents by the scale, and decodes them."""
    return vae.encode(pixels_of(sample)).latent_dist.mean * vae.config.scaling_factor


def pixel_statistics(name):
    kind = getattr(diffusers, name)
    return {"pixel_mean": kind.pixel_mean.fget(None), "pixel_std": kind.pixel_std.fget(None)}


def by_p_image(vae, sample):
    from diffusers.modular_pipelines.p_image_oss.encoders import encode_vae_condition

    pixels = torch.tensor(sample["image"]).permute(2, 0, 1)[None, :, None]
    return encode_vae_condition(vae, pixels, **pixel_statistics("PImageOSSModularPipeline"))[:, :, 0]


def by_minimax(vae, sample):
    from diffusers.modular_pipelines.minimax_h3_image.encoders import MiniMaxH3ImageEditVaeEncoderStep

    parts = {"vae": vae, "_execution_device": "cpu", "vae_spatial_compression_ratio": 4, "patch_size": (1, 1, 1)}
    state = diffusers.modular_pipelines.PipelineState()
    state.set("reference_images", [Image.fromarray(sample["image"])])
    MiniMaxH3ImageEditVaeEncoderStep()(
        SimpleNamespace(**parts, **pixel_statistics("MiniMaxH3ImageModularPipeline")), state
    )
    return state.get("reference_latents")[0]


HUNYUAN = {
    "in_channels": 3,
    "out_channels": 3,
    "latent_channels": 4,
    "block_out_channels": [32] * 3,
    "layers_per_block": 1,
    "spatial_compression_ratio": 4,
    "scaling_factor": 0.75289,
}
MINIMAX = STATISTICS | {
    "latent_channels": 4,
    "block_out_channels": [8] * 3,
    "layers_per_block": 1,
    "spatial_downsample_factors": [2, 2, 1],
    "temporal_downsample_factors": [1, 2, 1],
    "norm_num_groups": 4,
    "decoder_num_layers": 1,
    "decoder_num_attention_heads": 1,
    "decoder_attention_head_dim": 24,
}
QWEN21 = VIDEO | {"decoder_base_dim": 4, "dim_mult": [1] * 5}
ASYMMETRIC = BLOCKS | {"down_block_out_channels": [8] * 3, "up_block_out_channels": [8] * 3, "norm_num_groups": 4}
CONSISTENCY = {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"block_out_channels": [8] * 4, "norm_num_groups": 4, "layers_per_block": 1}.items()
}
# The class, its config, its pipeline's latent of a sample, and its stride.
PIPELINES = {
    "HunyuanImagePipeline": ("AutoencoderKLHunyuanImage", HUNYUAN | {"sample_size": 32}, by_hunyuan, 4),
    "HunyuanImageRefinerPipeline": ("AutoencoderKLHunyuanImageRefiner", HUNYUAN, by_refiner, 4),
    "QwenImage21Pipeline": ("AutoencoderKLQwenImage21", QWEN21, partial(by_rgba_pipeline, "QwenImage21Pipeline"), 16),
    "QwenImageLayeredPipeline": (
        "AutoencoderKLQwenImage",
        VIDEO | {"input_channels": 4},
        partial(by_rgba_pipeline, "QwenImageLayeredPipeline"),
        8,
    ),
    "MiniMaxH3ImageModularPipeline": ("AutoencoderKLMiniMaxH3Image", MINIMAX, by_minimax, 4),
    "PImageOSSModularPipeline": ("AutoencoderKLPImageOSS", MINIMAX, by_p_image, 4),
    "BriaFibo2Pipeline": ("AutoencoderKLFlux2", SMALL | {"latent_channels": 3}, by_fibo2, 8),
    "StableDiffusionInpaintPipeline": ("AsymmetricAutoencoderKL", ASYMMETRIC, by_inpainting, 4),
    "StableDiffusionPipeline": ("ConsistencyDecoderVAE", CONSISTENCY, by_inpainting, 8),
}


def random_vae(name, config):
    vae = getattr(diffusers, name)(**config).eval()
    if name == "AutoencoderKLFlux2":
        vae.bn.running_mean.normal_()
        vae.bn.running_var.uniform_(0.5, 2)
    return vae


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_latents_equal_the_pipelines_and_decode_again(one, tmp_path, out, pipeline):
    name, config, reference, stride = PIPELINES[pipeline]
    vae = random_vae(name, config)
    folder = write(tmp_path / "pipeline", {"model_index.json": json.dumps({"_class_name": pipeline})})
    vae.save_pretrained(folder / "vae")
    identity = build(one, out, size="64x32", vae=folder, precision="fp32", latent_std=True).encoders["latent"]
    sample = stored(out)["a.png"]
    expected = reference(vae, sample)[0]
    assert sample["latent"].shape == sample["latent_std"].shape == expected.shape
    assert np.allclose(sample["latent"], expected, rtol=2e-3, atol=1e-3)
    assert autoencoders.stride_of(vae) == stride

    decoded = LatentDecoder(StoredDataset.open(str(out)), str(folder)).pixels(sample["latent"])
    (latent,) = autoencoders.encode(vae, pixels_of(sample), False, identity.get("packing"))
    direct = autoencoders.decode(vae, latent, identity.get("packing"))[0].permute(1, 2, 0)
    assert decoded.shape == (32, 64, 3)
    assert np.allclose(decoded, (direct.clamp(-1, 1) + 1) * 127.5, atol=2)

    halved = build(one, tmp_path / "bf16", size="64x32", vae=folder, precision="bf16").encoders["latent"]
    assert halved["precision"] == ("fp32" if config is MINIMAX else "bf16")
    assert np.linalg.norm(stored(tmp_path / "bf16")["a.png"]["latent"] - expected.numpy()) < 0.1 * expected.norm()


def test_a_class_that_no_pipeline_scales_needs_a_scale(one, tmp_path, out):
    vae = random_vae("AutoencoderKLKVAE", {"channels": 32, "ch_mult": [1, 1], "num_enc_blocks": 1, "num_dec_blocks": 1})
    vae.save_pretrained(tmp_path / "vae")
    with pytest.raises(OptionError, match="pass --vae-scale"):
        build(one, out, size=32, vae=tmp_path / "vae")
    build(one, out, size=32, vae=tmp_path / "vae", vae_scale=2, precision="fp32")
    sample = stored(out)["a.png"]
    assert close(sample["latent"], vae.encode(pixels_of(sample)).latent_dist.mean[0] * 2)


# Single files


def flux2_names(vae):
    weights = {}
    for name, tensor in vae.state_dict().items():
        is_attention = "attentions" in name and tensor.ndim == 2
        name = original_names(name).replace("conv_shortcut", "nin_shortcut")
        name = re.sub("^post_quant", "decoder.post_quant", re.sub("^quant", "encoder.quant", name))
        weights[name] = tensor[..., None, None] if is_attention else tensor
    return weights


def wan_names(vae):
    """Its makers number the layers of each part in one sequence."""

    def renamed(name):
        for pattern, replacement in (
            (r"up_blocks\.(\d)\.resnets\.(\d)", lambda match: f"upsamples.{4 * int(match[1]) + int(match[2])}"),
            (r"up_blocks\.(\d)\.upsamplers\.0", lambda match: f"upsamples.{4 * int(match[1]) + 3}"),
            (r"mid_block\.resnets\.(\d)", lambda match: f"middle.{2 * int(match[1])}"),
            (r"mid_block\.attentions\.0", "middle.1"),
            ("down_blocks", "downsamples"),
            ("norm1", "residual.0"),
            ("conv1", "residual.2"),
            ("norm2", "residual.3"),
            ("conv2", "residual.6"),
            ("conv_shortcut", "shortcut"),
            ("norm_out", "head.0"),
            ("conv_out", "head.2"),
            ("conv_in|^quant_conv", "conv1"),
            ("post_quant_conv", "conv2"),
        ):
            name = re.sub(pattern, replacement, name)
        return name

    return {renamed(name): tensor for name, tensor in vae.state_dict().items()}


FILES = {
    "flux2": ("AutoencoderKLFlux2", BLOCKS | {"block_out_channels": [32, 64, 64], "layers_per_block": 1}, flux2_names),
    "qwen-image": ("AutoencoderKLQwenImage", {"base_dim": 4}, wan_names),
    "wan": ("AutoencoderKLWan", {"base_dim": 4}, wan_names),
}


@pytest.mark.parametrize("family", FILES)
def test_a_makers_file_gives_the_latents_of_its_folder(cli, one, tmp_path, out, family):
    name, config, makers_names = FILES[family]
    vae = random_vae(name, config)
    vae.save_pretrained(folder := tmp_path / "folder")
    save_file(makers_names(vae), makers := tmp_path / "makers.safetensors")
    expected = build(one, tmp_path / "expected", size=32, vae=folder).encoders["latent"]
    ways = [(makers, family), (makers, folder), (folder / "diffusion_pytorch_model.safetensors", family)]
    for number, (file, told) in enumerate(ways):
        identity = build(one, out / str(number), size=32, vae=file, vae_family=told).encoders["latent"]
        assert identity | {"model": "folder"} == expected
        assert np.array_equal(*(stored(at)["a.png"]["latent"] for at in (out / str(number), tmp_path / "expected")))
    assert cli("preview", out / "0", tmp_path / "page.html", "--latents", makers).status == 0

    for other in {"flux", "flux2", "wan"} - {family.replace("qwen-image", "wan")}:
        with pytest.raises(OptionError, match=f"of --vae-family {other}"):
            build(one, tmp_path / "other", size=32, vae=makers, vae_family=other)


@pytest.mark.parametrize(
    ("family", "without", "extra", "told"),
    [
        ("flux2", "bn.", {}, "lacks some of its weights, such as bn.running_mean"),
        ("wan", "conv1.", {}, "lacks some of its weights, such as quant_conv"),
        ("wan", "nothing", {"encoder.downsamples.11.residual.0.gamma": torch.ones(1)}, "has layers that"),
    ],
)
def test_a_file_that_does_not_fit_its_family_is_refused(one, tmp_path, out, family, without, extra, told):
    name, config, makers_names = FILES[family]
    weights = makers_names(random_vae(name, config)) | extra
    save_file({key: weights[key] for key in weights if not key.startswith(without)}, file := tmp_path / "f.safetensors")
    with pytest.raises(OptionError, match=told):
        build(one, out, size=32, vae=file, vae_family=family)


def test_a_file_with_diffusers_former_names_is_read_and_a_missing_layer_is_named(one, tmp_path, out):
    vae = random_vae("AutoencoderKL", FILES["flux2"][1])
    vae.save_pretrained(folder := tmp_path / "folder")
    weights = vae.state_dict()
    for present, former in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
        weights = {name.replace(present, former): tensor for name, tensor in weights.items()}
    save_file(weights, file := tmp_path / "former.safetensors")
    expected = build(one, tmp_path / "expected", size=32, vae=folder).encoders["latent"]
    assert build(one, out, size=32, vae=file, vae_family="sd").encoders["latent"] | {"model": "folder"} == expected

    save_file({name: tensor for name, tensor in flux2_names(vae).items() if "mid.block_2" not in name}, file)
    with pytest.raises(OptionError, match="lacks some of its weights, such as encoder.mid_block.resnets.1"):
        build(one, tmp_path / "other", size=32, vae=file, vae_family="sd")


# A hub


class Hub(SimpleHTTPRequestHandler):
    """Serves a folder as the repository org/model."""

    def translate_path(self, path):
        return super().translate_path(re.sub(r"^/org/model/resolve/\w+|^/api/models/org", "", path))

    def send_error(self, code, *_):
        self.send_response(code)
        self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()

    def end_headers(self):
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", hashlib.sha1(self.translate_path(self.path).encode()).hexdigest())
        super().end_headers()


def test_a_hub_id_with_only_a_variant_loads_also_from_the_cache(one, tmp_path, out, monkeypatch):
    vae = random_vae("AutoencoderKL", SMALL).half()
    vae.save_pretrained(tmp_path / "hub" / "vae", variant="fp16")
    files = ["vae/config.json", "vae/diffusion_pytorch_model.fp16.safetensors", "unet/diffusion_pytorch_model.bin"]
    listing = {"id": "org/model", "siblings": [{"rfilename": name} for name in files]}
    write(tmp_path / "hub", {"model": json.dumps(listing), "model_index.json": '{"_class_name": "FluxPipeline"}'})
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Hub, directory=tmp_path / "hub")) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        build(one, out, size=32, vae="org/model", precision="fp32")
        server.shutdown()
    sample = stored(out)["a.png"]
    assert close(sample["latent"], by_sdxl(vae.float(), pixels_of(sample))[0])

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    build(one, tmp_path / "offline", size=32, vae="org/model", precision="fp32")
    assert np.array_equal(stored(tmp_path / "offline")["a.png"]["latent"], sample["latent"])
