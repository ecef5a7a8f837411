"""A model's files are read as its own pipeline reads them, or refused. Updates notice where that changes values."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager

import diffusers
import numpy as np
import open_clip
import pytest
import torch
import transformers
from helpers import build, picture, stored, tree, write
from PIL import Image
from safetensors.torch import save_file
from test_encoders import error, need_hub
from test_models import SMALL, STATISTICS, close, pixels_of

from shardwriter.encoders import locate, runtime
from shardwriter.encoders.clip import files as clip_files
from shardwriter.encoders.text import encoder as text
from shardwriter.encoders.vae import autoencoders
from shardwriter.encoders.vae import encoder as vae
from shardwriter.errors import BuildError, OptionError


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def two(tmp_path):
    return write(tmp_path / "two", {"a.png": picture(0), "a.txt": "a cat", "b.png": picture(1), "b.txt": "one dog"})


def call_it(folder, name, **parts):
    return write(folder, {"model_index.json": json.dumps({"_class_name": name, **parts})})


def shards(dataset):
    return {name: data for name, data in tree(dataset).items() if name.endswith(".tar")}


@contextmanager
def as_revision_1():
    """Builds as they were when a stamp held only the model's own files, and a VAE's class decided everything."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(locate, "_has_one_reading", lambda folder: True)
        patch.setattr(locate, "pipeline_above", lambda folder: None)
        patch.setattr(vae, "pipeline_of", lambda model, family: None)
        patch.setattr(clip_files, "_common_preprocessing", lambda name, model: {})
        patch.setattr(runtime, "_kept_in_float32", lambda network, dtype: [])
        yield


def assert_update_mends(source, dataset, field, **options):
    fresh = dataset.with_name("fresh")
    build(source, fresh, **options)
    with as_revision_1():
        build(source, dataset, **options)
    assert not np.array_equal(stored(dataset)["a.png"][field], stored(fresh)["a.png"][field])
    with pytest.raises(BuildError, match="pass --update"):
        build(source, dataset, **options)
    build(source, dataset, update=True)
    assert np.array_equal(stored(dataset)["a.png"][field], stored(fresh)["a.png"][field])


# Text encoders


def tiny_t5(tiny_pipeline, folder, kind="T5", **sizes):
    shutil.copytree(tiny_pipeline("flux") / "tokenizer_2", folder)
    sizes = {"vocab_size": 40, "d_model": 24, "d_kv": 4, "d_ff": 16, "num_layers": 2, "num_heads": 2} | sizes
    model = getattr(transformers, f"{kind}EncoderModel")(getattr(transformers, f"{kind}Config")(**sizes)).eval()
    model.save_pretrained(folder)
    return model


def hidden_states(model, tokenizer_folder, captions, length):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
    return model(**tokenizer(captions, max_length=length, padding="max_length", return_tensors="pt")).last_hidden_state


@pytest.mark.parametrize(
    "name",
    ["KolorsPipeline", "QwenImage21Pipeline", "ZImageOmniPipeline", "StableDiffusionLatentUpscalePipeline"],
)
@pytest.mark.parametrize("preset", ["", "sdxl:"])
def test_no_preset_is_advised_or_taken_for_a_pipeline_that_encodes_in_another_way(
    two, tiny_pipeline, out, name, preset
):
    folder = call_it(tiny_pipeline("sdxl"), name)
    with pytest.raises(OptionError, match=f"{name}, whose prompts shardwriter cannot encode"):
        build(two, out, text_encoder=f"{preset}{folder}")


def test_a_preset_follows_the_pipelines_family_or_vouches_for_a_custom_one(two, tiny_pipeline, tmp_path):
    folder = call_it(tiny_pipeline("sdxl"), "StableDiffusionXLInpaintPipeline")
    assert build(two, tmp_path / "known", text_encoder=folder).encoders["text_hidden"]["preset"] == "sdxl"
    with pytest.raises(OptionError, match="leave the preset out"):
        build(two, tmp_path / "custom", text_encoder=f"sd:{folder}")
    parts = {name: ["transformers", "CLIPTextModel"] for name in ("text_encoder", "text_encoder_2")}
    call_it(folder, ["my_module", "MyPipeline"], **parts)
    with pytest.raises(OptionError, match="put that and a colon in front"):
        build(two, tmp_path / "custom", text_encoder=folder)
    with pytest.raises(OptionError, match="cannot encode"):
        build(two, tmp_path / "custom", text_encoder=f"sd:{folder}")
    build(two, tmp_path / "custom", text_encoder=f"sdxl:{folder}")
    assert shards(tmp_path / "custom") == shards(tmp_path / "known")


def test_models_that_only_load_like_t5_or_clip_are_refused(two, tiny_pipeline, tmp_path, out):
    tiny_t5(tiny_pipeline, umt5 := tmp_path / "umt5", "UMT5")
    for preset in ("", "t5:"):
        with pytest.raises(OptionError, match="a umt5 model"):
            build(two, out, text_encoder=f"{preset}{umt5}")
    (umt5 / "config.json").write_text((umt5 / "config.json").read_text().replace('"umt5"', '"mt5"'))
    with pytest.raises(OptionError, match=r"would ignore.*relative_attention_bias"):
        build(two, out, text_encoder=f"t5:{umt5}")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    transformers.SiglipTextModel(transformers.SiglipTextConfig(**sizes)).save_pretrained(tmp_path / "siglip")
    with pytest.raises(OptionError, match="a siglip_text_model model"):
        build(two, out, text_encoder=f"clip:{tmp_path / 'siglip'}")


def test_mt5_is_a_t5(two, tiny_pipeline, tmp_path, out):
    model = tiny_t5(tiny_pipeline, folder := tmp_path / "mt5", "MT5")
    build(two, out, text_encoder=folder, text_length=12, precision="fp32")
    assert close(stored(out)["a.png"]["text_hidden"], hidden_states(model, folder, ["a cat"], 12))


@pytest.mark.parametrize(("suffix", "kind"), [("", "CLIPTextModel"), ("_2", "T5EncoderModel")])
def test_a_part_of_a_pipeline_finds_its_tokenizer_and_a_bare_folder_is_refused(
    two, tiny_pipeline, tmp_path, out, suffix, kind
):
    pipeline = tiny_pipeline("flux")
    folder, tokenizer = pipeline / f"text_encoder{suffix}", pipeline / f"tokenizer{suffix}"
    build(two, out, text_encoder=folder, text_length=12, precision="fp32")
    expected = hidden_states(getattr(transformers, kind).from_pretrained(folder), tokenizer, ["a cat"], 12)
    assert close(stored(out)["a.png"]["text_hidden"][:, :6], expected[:, :6])

    bare = shutil.copytree(folder, tmp_path / "bare")
    for name in ("tokenizer_config.json", "tokenizer.json"):
        with pytest.raises(OptionError, match="has no tokenizer"):
            build(two, tmp_path / "other", text_encoder=bare)
        shutil.copy(tokenizer / name, bare)
    build(two, tmp_path / "other", text_encoder=bare, text_length=12, precision="fp32")
    assert shards(tmp_path / "other") == shards(out)


@pytest.mark.parametrize(
    ("kind", "name", "part", "advice"),
    [
        ("flux", "FluxPipeline", "text_encoder_2", "name the pipeline's folder"),
        ("sdxl", "StableDiffusionXLPipeline", "text_encoder_2", "name the pipeline's folder"),
        ("sdxl", "KolorsPipeline", "text_encoder", "write an encoder of your own"),
        ("sd", "StableDiffusionPipeline", "text_encoder", None),
    ],
)
def test_the_summary_says_where_a_part_may_differ_from_its_pipeline(two, tiny_pipeline, out, kind, name, part, advice):
    pipeline = call_it(tiny_pipeline(kind), name)
    notes = build(two, out, text_encoder=pipeline / part, text_length=12).notes
    told = [note for note in notes if "lone model" in note]
    assert [name in note and advice in note for note in told] == ([True] if advice else [])
    if advice == "name the pipeline's folder":
        whole = build(two, out, text_encoder=pipeline, update=True)
        assert whole.encoders["text_hidden"]["preset"] == kind
        assert not any("lone model" in note for note in whole.notes)


@pytest.mark.parametrize("embeddings", [20, 1000])
def test_another_models_tokenizer_is_refused(two, tiny_pipeline, tmp_path, out, embeddings):
    tiny_t5(tiny_pipeline, tmp_path / "t5", vocab_size=embeddings)
    with pytest.raises(OptionError, match=f"40 tokens for a model of {embeddings:,}"):
        build(two, out, text_encoder=tmp_path / "t5")


def test_an_update_replaces_embeddings_that_were_made_without_a_vocabulary(two, tiny_pipeline, out, monkeypatch):
    folder = tiny_pipeline("flux") / "text_encoder_2"
    with as_revision_1(), monkeypatch.context() as patch:
        patch.setattr(locate, "tokenizer_beside", lambda folder: None)
        patch.setattr(text.TextModel, "read_tokenizers", lambda *_: text.Tokenizers([transformers.T5Tokenizer()]))
        build(two, out, text_encoder=folder, text_length=12)
    assert np.array_equal(*(sample["text_hidden"] for sample in stored(out).values()))
    build(two, out, update=True)
    assert not np.array_equal(*(sample["text_hidden"] for sample in stored(out).values()))


def test_stable_diffusion_passes_a_mask_where_the_config_asks(two, tiny_pipeline, out):
    folder = tiny_pipeline("sd")
    model = transformers.CLIPTextModel.from_pretrained(folder / "text_encoder")
    model.config.use_attention_mask = True
    model.config.save_pretrained(folder / "text_encoder")
    build(two, out, text_encoder=folder, precision="fp32")
    assert close(stored(out)["a.png"]["text_hidden"], hidden_states(model, folder / "tokenizer", ["a cat"], 16))


@pytest.mark.parametrize("layer", ["layer.1.DenseReluDense.wo", "layer.0.SelfAttention.o"])
def test_t5_does_not_hide_an_overflow_of_float16(two, tiny_pipeline, tmp_path, out, layer):
    model = tiny_t5(tiny_pipeline, folder := tmp_path / "t5")
    weights = model.encoder.block[0].get_submodule(layer).weight
    weights *= 60_000 / weights.abs().max()
    model.encoder.block[0].layer[0].SelfAttention.v.weight *= 10
    model.save_pretrained(folder)
    options = {"text_encoder": folder, "text_length": 12, "precision": "fp16"}
    assert_update_mends(two, out, "text_hidden", **options)
    expected = hidden_states(model, folder, ["a cat"], 12)
    assert error(stored(out)["a.png"]["text_hidden"], expected) < 0.005

    with as_revision_1():
        build(two, tmp_path / "old", **options)
    build(tmp_path / "old", tmp_path / "copy", **options)
    assert error(stored(tmp_path / "copy")["a.png"]["text_hidden"], expected) < 0.005


def test_a_real_flan_t5_in_float16(two, out):
    need_hub(name := "google/flan-t5-small", "config.json")
    build(two, out, text_encoder=name, text_length=8, precision="fp16")
    model = transformers.T5EncoderModel.from_pretrained(name)
    for sample in stored(out).values():
        assert error(sample["text_hidden"], hidden_states(model, name, sample["captions"], 8)) < 0.01


# CLIP from a file


@pytest.fixture
def clip_file(tiny_clip, tmp_path, monkeypatch):
    """Gives a file of the architecture "tiny", which has the tags of the real architecture that is named."""

    def make(like):
        config = json.loads((tiny_clip / "open_clip_config.json").read_text())["model_cfg"]
        monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "tiny", config)
        monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "tiny", open_clip.pretrained._PRETRAINED[like])
        return shutil.copy(tiny_clip / "open_clip_model.safetensors", tmp_path / "tuned.safetensors")

    return make


def assert_preprocessed(dataset, file, **preprocessing):
    model, preprocess = open_clip.create_model_from_pretrained("tiny", str(file), **preprocessing)
    sample = stored(dataset)["a.png"]
    assert close(sample["clip_image"], model.encode_image(preprocess(Image.fromarray(sample["image"]))[None])[0])


HALVES = {"image_mean": (0.5,) * 3, "image_std": (0.5,) * 3}


def test_a_clip_file_gets_its_architectures_preprocessing(two, clip_file, out):
    file = clip_file("ViT-B-16-SigLIP")
    assert_update_mends(two, out, "clip_image", clip=f"tiny:{file}", precision="fp32")
    assert_preprocessed(out, file, **HALVES, image_resize_mode="squash")


def test_a_clip_file_whose_preprocessing_is_in_doubt_needs_a_tag_or_a_config(two, clip_file, tiny_clip, tmp_path, out):
    file = clip_file("ViT-L-14")
    write(tmp_path, {"open_clip_config.json": json.dumps({"model_cfg": {"embed_dim": 9}, "preprocess_cfg": {}})})
    with pytest.raises(OptionError, match="openai and laion2b_s32b_b82k.*tiny@TAG:FILE"):
        build(two, out, clip=f"tiny:{file}")
    build(two, out, clip=f"tiny@laion2b_s32b_b82k:{file}", precision="fp32")
    assert_preprocessed(out, file, **HALVES)
    build(two, out, clip=f"tiny@openai:{file}", update=True)
    assert_preprocessed(out, file, force_quick_gelu=True)
    config = json.loads((tiny_clip / "open_clip_config.json").read_text())
    config["preprocess_cfg"] = {"mean": [0.5] * 3, "std": [0.5] * 3}
    write(tmp_path, {"open_clip_config.json": json.dumps(config)})
    build(two, out, clip=f"tiny:{file}", update=True)
    assert_preprocessed(out, file, **HALVES)


def test_an_open_clip_folder_without_its_vocabulary_is_refused(two, tiny_clip, tiny_pipeline, tmp_path, out):
    folder = shutil.copytree(tiny_clip, tmp_path / "clip")
    config = json.loads((folder / "open_clip_config.json").read_text())
    config["model_cfg"]["text_cfg"] |= {"hf_tokenizer_name": "t5", "pool_type": "last"}
    write(folder, {"open_clip_config.json": json.dumps(config)})
    shutil.copy(tiny_pipeline("flux") / "tokenizer_2" / "tokenizer_config.json", folder)
    with pytest.raises(OptionError, match="has no tokenizer's vocabulary"):
        build(two, out, clip=folder)


# Latents


def saved_vae(folder, pipeline, kind, config, part="vae"):
    model = getattr(diffusers, kind)(**SMALL | config).eval()
    if kind == "AutoencoderKLFlux2":
        model.bn.running_mean.normal_()
        model.bn.running_var.uniform_(1e-4, 1e-3)
    model.save_pretrained(folder / part)
    if pipeline:
        call_it(folder, pipeline)
    return model


def by_statistics(model, z):
    mean, std = (torch.tensor(STATISTICS[name]).view(1, -1, 1, 1) for name in ("latents_mean", "latents_std"))
    return z * std + mean


def by_ideogram(model, z):
    tokens = z.permute(0, 2, 3, 1) * (model.bn.running_var + model.config.batch_norm_eps).sqrt() + model.bn.running_mean
    _, height, width, _ = tokens.shape
    return tokens.reshape(1, height, width, 2, 2, -1).permute(0, 5, 1, 3, 2, 4).reshape(1, -1, 2 * height, 2 * width)


def by_ernie(model, z):
    z = z * (model.bn.running_var.view(-1, 1, 1) + 1e-5).sqrt() + model.bn.running_mean.view(-1, 1, 1)
    return diffusers.ErnieImagePipeline._unpatchify_latents(z)


SHIFTED = {"scaling_factor": 0.36, "shift_factor": 0.12}
# What each pipeline does with its latents before it calls the decoder.
BEFORE_DECODING = {
    "GlmImagePipeline": ("AutoencoderKL", STATISTICS | {"scaling_factor": 0.5}, by_statistics),
    "Ideogram4Pipeline": ("AutoencoderKLFlux2", {"latent_channels": 3}, by_ideogram),
    "ErnieImagePipeline": ("AutoencoderKLFlux2", {"latent_channels": 3}, by_ernie),
    "Kandinsky5T2IPipeline": ("AutoencoderKL", SHIFTED, lambda model, z: z / 0.36),
    "LuminaPipeline": ("AutoencoderKL", SHIFTED, lambda model, z: z / 0.36),
    "StableDiffusionUpscalePipeline": ("AutoencoderKL", {}, lambda model, z: z / 0.08333),
    "LDMSuperResolutionPipeline": ("VQModel", {}, lambda model, z: z),
}


@pytest.mark.parametrize("name", BEFORE_DECODING)
def test_latents_are_normalised_as_their_pipeline_does(two, tmp_path, out, name):
    kind, config, undo = BEFORE_DECODING[name]
    model = saved_vae(tmp_path / "pipeline", name, kind, config)
    assert_update_mends(two, out, "latent", size=32, vae=tmp_path / "pipeline", precision="fp32")
    sample = stored(out)["a.png"]
    encoded = model.encode(pixels_of(sample))
    expected = encoded.latents if kind == "VQModel" else encoded.latent_dist.mean
    assert error(undo(model, torch.tensor(sample["latent"]).float()[None]).numpy(), expected) < 0.003


def test_a_part_or_a_file_of_a_pipeline_is_read_like_the_whole(two, tmp_path, out):
    model = saved_vae(pipeline := tmp_path / "pipeline", "Ideogram4Pipeline", "AutoencoderKLFlux2", {})
    save_file(model.state_dict(), tmp_path / "vae.safetensors")
    ways = [
        {"vae": pipeline},
        {"vae": pipeline / "vae"},
        {"vae": pipeline / "vae" / "diffusion_pytorch_model.safetensors"},
        {"vae": tmp_path / "vae.safetensors", "vae_family": pipeline},
    ]
    for number, way in enumerate(ways):
        assert (
            build(two, out / str(number), size=32, **way).encoders["latent"]["packing"]
            == autoencoders.Packing.PATCH_FIRST
        )
    pixels = torch.rand(1, 3, 32, 32)
    (packed,) = autoencoders.encode(model, pixels, False, autoencoders.Packing.PATCH_FIRST)
    assert torch.allclose(
        autoencoders.decode(model, packed, autoencoders.Packing.PATCH_FIRST), model(pixels).sample, atol=1e-5
    )


@pytest.mark.parametrize("name", ["KandinskyV22Pipeline", None])
def test_kandinskys_movq_has_no_scale(two, tmp_path, out, name):
    config = {"norm_type": "spatial", "block_out_channels": [32] * 3}
    model = saved_vae(tmp_path / "pipeline", name, "VQModel", config, "movq")
    build(two, out, size=32, vae=tmp_path / "pipeline", precision="fp32")
    sample = stored(out)["a.png"]
    assert close(sample["latent"], model.encode(pixels_of(sample)).latents[0])


@pytest.mark.parametrize(
    ("name", "kind", "config", "told", "remedy"),
    [
        ("NewPipeline", "AutoencoderKL", SHIFTED, "pass --vae-shift", {"vae_shift": 0}),
        ("Flux9Pipeline", "AutoencoderKL", STATISTICS, "pass --vae-scale", {"vae_scale": 1}),
        (None, "AutoencoderKL", dict.fromkeys(STATISTICS, (1, 2)) | {"latent_channels": 2}, "GLM", {"vae_scale": 1}),
        ("NewPipeline", "AutoencoderKLFlux2", {}, "cannot make", None),
        ("AmusedPipeline", "VQModel", {}, "cannot make", None),
        (None, "VQModel", {"lookup_from_codebook": True}, "codebook indices", None),
        ("AudioLDM2Pipeline", "AutoencoderKL", {"in_channels": 1}, "an image has 3", None),
    ],
)
def test_latents_that_would_be_a_guess_are_refused(two, tmp_path, out, name, kind, config, told, remedy):
    saved_vae(tmp_path / "pipeline", name, kind, config)
    with pytest.raises(OptionError, match=told):
        build(two, out, size=32, vae=tmp_path / "pipeline")
    if remedy:
        assert build(two, out, size=32, vae=tmp_path / "pipeline", **remedy).samples == 2


@pytest.mark.parametrize("saving", [{}, {"max_shard_size": "10KB"}])
def test_a_variant_of_the_weights_is_read_where_it_is_the_only_one(two, tiny_pipeline, tmp_path, saving):
    plain = tiny_pipeline("sd")
    parts = {
        "vae": saved_vae(plain, None, "AutoencoderKL", {}),
        "text_encoder": transformers.CLIPTextModel.from_pretrained(plain / "text_encoder"),
    }
    halved = shutil.copytree(plain, tmp_path / "halved", ignore=shutil.ignore_patterns("*.safetensors"))

    def weights(pipeline, name):
        built = build(two, tmp_path / name, size=32, vae=pipeline, text_encoder=pipeline, precision="fp32")
        return [built.encoders[field]["weights"] for field in ("latent", "text_hidden")]

    exact = weights(plain, "exact")
    for part, model in parts.items():
        model.half().save_pretrained(halved / part, variant="fp16", **saving)
        for file in (halved / part).glob("*fp16*"):
            shutil.copy(file, plain / part)
    assert weights(plain, "both") == exact
    rounded = weights(halved, "rounded")
    assert not set(rounded) & set(exact)
    for field in ("latent", "text_hidden"):
        ours, theirs = (stored(tmp_path / name)["a.png"][field] for name in ("rounded", "exact"))
        assert error(ours, torch.tensor(theirs).float()) < 0.01

    parts["vae"].save_pretrained(halved / "vae", variant="bf16")
    with pytest.raises(OptionError, match="variants bf16, fp16"):
        weights(halved, "either")
    (halved / "vae" / "diffusion_pytorch_model.bf16.safetensors").unlink()
    assert weights(halved, "either") == rounded


def test_values_that_were_right_are_kept_and_appended_to(two, tiny_pipeline, clip_file, tmp_path, out):
    pipeline = tiny_pipeline("flux")
    saved_vae(pipeline, "FluxPipeline", "AutoencoderKL", SHIFTED)
    models = {"vae": pipeline, "text_encoder": pipeline, "text_length": 8, "clip": f"tiny:{clip_file('ViT-B-32')}"}
    with as_revision_1():
        build(two, out, size=32, **models)
    before = shards(out)
    appended = shutil.copytree(out, tmp_path / "appended")
    build(two, out, update=True)
    assert shards(out) == before
    assert build(write(tmp_path / "more", {"c.png": picture(2)}), appended, append=True).samples == 3


def test_a_model_with_one_reading_keeps_its_stamp(tiny_vae, tiny_clip):
    models = [str(tiny_vae), str(tiny_clip), "ViT-B-32:openai"]
    with as_revision_1():
        before = list(map(locate.weights_stamp, models))
    assert list(map(locate.weights_stamp, models)) == before


# The host's settings

HOST = """
import torch
from shardwriter.encoders.model import Model
from shardwriter.encoders.runtime import Runtime

backends = torch.backends
levels = backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.conv, backends.mkldnn.matmul

def settings():
    return [level.fp32_precision for level in (*levels, backends, backends.cudnn, backends.cudnn.rnn)]

def forward(network, batch):
    assert settings()[:4] == ["ieee"] * 4
    return (batch,)

def encode():
    before = settings()
    Model(None, None, lambda *_: None, Runtime(torch.device("cpu"), "fp32")).start(forward, [torch.zeros(1)])()
    assert settings() == before

encode()
assert backends.cudnn.allow_tf32
backends.fp32_precision = "tf32"
encode()
backends.fp32_precision = "ieee"
assert settings()[1:4] == ["ieee"] * 3  # they still follow their parent
backends.cudnn.conv.fp32_precision = "tf32"
torch.set_float32_matmul_precision("medium")
encode()
"""


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="torch is older than 2.9")
def test_the_hosts_float32_precision_is_overruled_and_put_back():
    result = subprocess.run([sys.executable, "-c", HOST], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
