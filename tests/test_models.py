"""Every family of model, at tiny size, against diffusers' own pipelines."""

import json
import re
import shutil
from types import SimpleNamespace

import diffusers
import numpy as np
import open_clip
import pytest
import torch
import transformers
from helpers import build, column, picture, stored, tree, write
from PIL import Image
from safetensors.torch import save_file

import shardwriter
from shardwriter.building.settings.local_paths import local_path
from shardwriter.encoders.clip import towers as clip_towers
from shardwriter.encoders.model import Model
from shardwriter.encoders.runtime import Runtime
from shardwriter.encoders.vae import single_file
from shardwriter.errors import OptionError

BLOCKS = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
SMALL = BLOCKS | {"block_out_channels": [8] * 3, "norm_num_groups": 4, "layers_per_block": 1}
STATISTICS = {"latents_mean": [0.1, -0.2, 0.3, 0.0], "latents_std": [1.5, 0.5, 2.0, 1.0]}
VIDEO = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1} | STATISTICS
DC = {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"block_out_channels": [8] * 6, "layers_per_block": [1] * 6, "qkv_multiscales": [()] * 6}.items()
}


def by_pipeline(name):
    """A pipeline's own method, run on the autoencoder alone."""
    kind = getattr(diffusers, name)

    def encode(vae, pixels):
        pixels = pixels[:, :, None] if "Qwen" in name else pixels
        pipeline = SimpleNamespace(vae=vae, _patchify_latents=getattr(kind, "_patchify_latents", None))
        return kind._encode_vae_image(pipeline, pixels, None).squeeze(2)

    return encode


def by_sdxl(vae, pixels):
    pipeline = SimpleNamespace(vae=vae)
    return diffusers.StableDiffusionXLImg2ImgPipeline.prepare_latents(
        pipeline, pixels, None, 1, 1, torch.float32, "cpu", add_noise=False
    )


FAMILIES = {
    "shifted": (
        "AutoencoderKL",
        SMALL | {"scaling_factor": 0.36, "shift_factor": 0.12},
        by_pipeline("FluxImg2ImgPipeline"),
        4,
    ),
    "statistics": ("AutoencoderKL", SMALL | STATISTICS | {"scaling_factor": 0.5}, by_sdxl, 4),
    "tiny": (
        "AutoencoderTiny",
        {"encoder_block_out_channels": [8] * 4, "decoder_block_out_channels": [8] * 4},
        by_sdxl,
        8,
    ),
    "dc": (
        "AutoencoderDC",
        DC | {"latent_channels": 4, "scaling_factor": 0.41},
        lambda vae, x: vae.encode(x).latent * 0.41,
        32,
    ),
    "vq": ("VQModel", SMALL | {"scaling_factor": 0.3}, by_sdxl, 4),
    "qwen": ("AutoencoderKLQwenImage", VIDEO, by_pipeline("QwenImageImg2ImgPipeline"), 8),
    "wan": ("AutoencoderKLWan", VIDEO, by_pipeline("QwenImageImg2ImgPipeline"), 8),
    "flux2": ("AutoencoderKLFlux2", SMALL | {"latent_channels": 2}, by_pipeline("Flux2Pipeline"), 8),
}


@pytest.fixture(autouse=True)
def means_only(monkeypatch):
    """The pipelines draw from the posterior, where we store its mean."""
    monkeypatch.setattr(
        diffusers.models.autoencoders.vae.DiagonalGaussianDistribution, "sample", lambda self, generator=None: self.mean
    )
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def two(tmp_path):
    return write(tmp_path / "two", {"a.png": picture(0), "a.txt": "a cat\n" + "far too long " * 9, "b.png": picture(1)})


def pixels_of(sample):
    return torch.tensor(sample["image"]).permute(2, 0, 1)[None] / 127.5 - 1


def close(ours, theirs):
    return ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_latents_equal_the_pipelines(cli, two, tmp_path, out, family):
    name, config, reference, stride = FAMILIES[family]
    vae = getattr(diffusers, name)(**config).eval()
    if family == "flux2":
        vae.bn.running_mean.normal_()
        vae.bn.running_var.uniform_(0.5, 2)
    vae.save_pretrained(tmp_path / "pipeline" / "vae")
    build(two, out, size="64x32", vae=tmp_path / "pipeline", precision="fp32")
    for sample in stored(out).values():
        assert close(sample["latent"], reference(vae, pixels_of(sample))[0])
    with pytest.raises(OptionError, match=f"stride, {stride}"):
        build(two, tmp_path / "odd", size=64 + stride // 2, vae=tmp_path / "pipeline")

    save_file({key: value.contiguous() for key, value in vae.state_dict().items()}, tmp_path / "one.safetensors")
    build(
        two,
        tmp_path / "single",
        size="64x32",
        vae=tmp_path / "one.safetensors",
        vae_family=tmp_path / "pipeline",
        precision="bf16",
    )
    for path, latent in column(tmp_path / "single", "latent").items():
        exact = stored(out)[path]["latent"].astype("f4")
        assert np.linalg.norm(latent - exact) < 0.1 * np.linalg.norm(exact)
    assert cli("preview", out, tmp_path / "page.html", "--latents", tmp_path / "pipeline").status == 0


def original_names(name):
    """diffusers' names of a VAE's weights, as the original checkpoints have them."""
    name = re.sub(r"up_blocks\.(\d)", lambda match: f"up.{2 - int(match[1])}", name)
    for pattern, replacement in (
        (r"mid_block\.resnets\.(\d)", lambda match: f"mid.block_{int(match[1]) + 1}"),
        (r"mid_block\.attentions\.0", "mid.attn_1"),
        ("down_blocks", "down"),
        ("resnets", "block"),
        (r"samplers\.0", "sample"),
        ("conv_norm_out", "norm_out"),
        ("group_norm", "norm"),
        (r"to_out\.0", "proj_out"),
        ("to_", ""),
    ):
        name = re.sub(pattern, replacement, name)
    return name


def test_the_folder_of_a_local_family_is_found_again_and_stays_out_of_the_manifest(two, tmp_path, out):
    vae = diffusers.AutoencoderKL(**SMALL).eval()
    vae.save_pretrained(family := tmp_path / "private" / "family")
    save_file(vae.state_dict(), file := tmp_path / "vae.safetensors")
    assert build(two, out, size=32, vae=file, vae_family=family).settings["vae_family"] == "family"
    assert build(two, out, update=True, size=16).settings["vae_family"] == "family"
    assert not [name for name, data in tree(out).items() if str(family).encode() in data]

    build(two, added := tmp_path / "added", size=16)
    shardwriter.add(added, vae=file, vae_family=family, quiet=True)
    for dataset in (out, added):
        shardwriter.preview(dataset, tmp_path / f"{dataset.name}.html", latents=file)


def test_the_name_of_a_family_is_no_path_although_a_folder_has_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for family in single_file.FAMILIES:
        (tmp_path / family).mkdir()
        assert local_path("vae_family", family) is None


@pytest.mark.parametrize("prefix", ["", "first_stage_model."])
def test_a_single_file_needs_its_family_and_gets_that_scale(two, tmp_path, out, prefix):
    vae = diffusers.AutoencoderKL(**BLOCKS, block_out_channels=[32] * 3).eval()
    weights = {
        prefix + original_names(name): one[..., None, None] if "attentions" in name and one.ndim == 2 else one
        for name, one in vae.state_dict().items()
    }
    save_file(weights, file := tmp_path / "vae.safetensors")
    with pytest.raises(OptionError, match="--vae-family"):
        build(two, out, size=32, vae=file)
    with pytest.raises(OptionError, match="4 latent channels"):
        build(two, out, size=32, vae=file, vae_family="flux")
    build(two, out, size=32, vae=file, vae_family="sdxl", precision="fp32", latent_std=True)
    for sample in stored(out).values():
        posterior = vae.encode(pixels_of(sample)).latent_dist
        assert close(sample["latent"], posterior.mean[0] * 0.13025)
        assert close(sample["latent_std"], posterior.std[0] * 0.13025)


def test_a_scale_that_would_be_a_guess_must_be_given(two, tiny_vae, tmp_path, out):
    config = shutil.copytree(tiny_vae, tmp_path / "vae") / "config.json"
    config.write_text(
        json.dumps({name: value for name, value in json.loads(config.read_text()).items() if name != "scaling_factor"})
    )
    with pytest.raises(OptionError, match="--vae-scale"):
        build(two, out, size=32, vae=config.parent)
    assert build(two, out, size=32, vae=config.parent, vae_scale=2).encoders["latent"]["scale"] == 2


@pytest.mark.parametrize("kind", ["sd", "sdxl", "flux"])
def test_text_presets_equal_encode_prompt(two, tiny_pipeline, out, kind):
    folder = tiny_pipeline(kind)
    manifest = build(two, out, text_encoder=folder, precision="fp32", text_length=24 if kind == "flux" else None)
    parts = {path.name: transformers.AutoTokenizer.from_pretrained(path) for path in folder.glob("tokenizer*")}
    for path in folder.glob("text_encoder*"):
        parts[path.name] = getattr(
            transformers, json.loads((path / "config.json").read_text())["architectures"][0]
        ).from_pretrained(path)
    parts |= {"vae": None, "scheduler": diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)}
    for sample in stored(out).values():
        prompts, pooled = sample["captions"], None
        if kind == "sd":
            pipeline = diffusers.StableDiffusionPipeline(
                **parts, unet=None, safety_checker=None, feature_extractor=None, requires_safety_checker=False
            )
            hidden, _ = pipeline.encode_prompt(prompts, "cpu", 1, False)
        elif kind == "sdxl":
            hidden, _, pooled, _ = diffusers.StableDiffusionXLPipeline(**parts, unet=None).encode_prompt(
                prompts, device="cpu", do_classifier_free_guidance=False
            )
        else:
            hidden, pooled, _ = diffusers.FluxPipeline(**parts, transformer=None).encode_prompt(
                prompts, None, "cpu", max_sequence_length=24
            )
        assert close(sample["text_hidden"], hidden)
        assert pooled is None or close(sample["text_pooled"], pooled)
    assert stored(out)["a.png"]["text_mask"].sum(axis=1).tolist() == ([7, 24] if kind == "flux" else [6, 16])
    assert manifest.notes["captions truncated by the text encoder"] == 1


def test_a_real_t5_with_its_mask_and_the_empty_prompt(two, out):
    from test_encoders import need_hub

    from shardwriter.loaders import DropCaption, Loader

    need_hub("google-t5/t5-small", "config.json")
    build(two, out, text_encoder="google-t5/t5-small", text_length=12, precision="fp32")
    model, tokenizer = (
        kind.from_pretrained("google-t5/t5-small") for kind in (transformers.T5EncoderModel, transformers.AutoTokenizer)
    )
    for chance in (0, 1):
        (batch,) = Loader(out, 2, fields=["caption", "text_hidden", "text_mask"], transforms=[DropCaption(chance)])
        tokens = tokenizer(batch["caption"], max_length=12, padding="max_length", return_tensors="pt")
        assert close(batch["text_hidden"].numpy(), model(**tokens).last_hidden_state)
        assert torch.equal(batch["text_mask"], tokens.attention_mask.bool())


def test_siglip_with_its_own_preprocessing_and_tokenizer(two, tiny_pipeline, tmp_path, out):
    folder = shutil.copytree(tiny_pipeline("flux") / "tokenizer_2", tmp_path / "siglip")
    vision = {
        "image_size": 160,
        "timm_model_name": "test_vit",
        "timm_model_pretrained": False,
        "timm_pool": "map",
        "timm_proj": "none",
    }
    text = {
        "context_length": 16,
        "vocab_size": 40,
        "width": 16,
        "heads": 2,
        "layers": 1,
        "no_causal_mask": True,
        "pool_type": "last",
    }
    config = {
        "embed_dim": 64,
        "init_logit_bias": -10,
        "vision_cfg": vision,
        "text_cfg": text | {"hf_tokenizer_name": "siglip"},
    }
    preprocessing = {"mean": [0.5] * 3, "std": [0.5] * 3, "resize_mode": "squash"}
    write(
        folder,
        {
            "open_clip_config.json": json.dumps(
                {"model_cfg": config | {"custom_text": True}, "preprocess_cfg": preprocessing}
            )
        },
    )
    save_file(open_clip.CustomTextCLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
    assert build(two, out, clip=folder, precision="fp32").notes["long captions split and averaged"] == 1
    model, sample = open_clip.create_model(f"local-dir:{folder}").eval(), stored(out)["a.png"]
    squashed = {"image": np.asarray(Image.fromarray(sample["image"]).resize((160, 160), Image.Resampling.BICUBIC))}
    assert close(sample["clip_image"], model.encode_image(pixels_of(squashed))[0])
    assert close(
        sample["clip_text"][0], model.encode_text(open_clip.get_tokenizer(f"local-dir:{folder}")(["a cat"]))[0]
    )


def test_features_averaged_over_crops(tiny_clip, tmp_path):
    source = write(
        tmp_path / "in", {"large.png": picture(0, (200, 200)), "small.png": Image.new("RGB", (8, 8), "white")}
    )
    results = []
    for name, crops in (("plain", 0), ("crops", 4), ("again", 4)):
        build(source, tmp_path / name, clip=tiny_clip, clip_crops=crops, precision="fp32")
        results.append(column(tmp_path / name, "clip_image"))
    plain, crops, again = (result["large.png"].astype("f4") for result in results)
    assert np.array_equal(crops, again)
    assert 0 < np.linalg.norm(crops - plain) < 0.05 * np.linalg.norm(plain)
    assert close(results[1]["small.png"], results[0]["small.png"])  # white on white


def test_a_batch_that_does_not_fit_is_halved():
    sizes = []

    def forward(network, batch):
        sizes.append(len(batch))
        if len(batch) > 3:
            raise torch.OutOfMemoryError
        return (batch * 2,)

    model = Model(None, None, lambda network, dtype: network, Runtime(torch.device("cpu"), "fp32"))
    results = model.start(forward, torch.arange(20.0).split(10))()
    assert torch.equal(torch.cat([one for (one,) in results]), torch.arange(20.0) * 2)
    assert [size for size in sizes if size > 3] == [10, 5]


@pytest.mark.parametrize("architecture", ["RN50", "ViT-B-32-SigLIP2-256", "MobileCLIP-S1"])
def test_every_kind_of_image_tower_runs_in_16_bits(architecture):
    torch.manual_seed(0)
    clip = open_clip.create_model(architecture, text_cfg={"width": 32, "heads": 1, "layers": 1}).eval()
    images = torch.randn(1, 3, *[224 if architecture == "RN50" else 256] * 2)
    with torch.inference_mode():
        exact = clip.encode_image(images, normalize=False)
    clip_towers.place(torch.device("cpu"), clip, torch.bfloat16)
    with torch.inference_mode():
        (features,) = clip_towers.encode_image(clip, images)
    assert (features.float() - exact).norm() < 0.05 * exact.norm()
