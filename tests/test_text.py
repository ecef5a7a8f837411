"""--text-encoder stores what a pipeline's own call feeds its denoiser, for every family, at tiny size."""

import functools
import inspect
import json
import shutil
from collections import Counter

import diffusers
import numpy as np
import pytest
import tiny_pipelines
import torch
import transformers
from helpers import build, picture, stored, tree, write
from PIL import Image

import shardwriter
from shardwriter.encoders import CaptionsAndReferences, TextEncoderOptions, encode, load_text_encoder
from shardwriter.encoders.pipelines import _LISTED_TEXT_PRESETS
from shardwriter.encoders.runtime import weights_hash
from shardwriter.encoders.text.families import FAMILIES
from shardwriter.encoders.text.files import TextModel
from shardwriter.errors import OptionError, Rejected
from shardwriter.loaders import DropCaption, Loader

# The pipelines clean a caption in several ways, which the second gives them a reason to.
CAPTIONS = ["a cat", "The <b>DOG</b> &amp; a  cat, www.example.com", "far too long " * 200, ""]
EDITS = ["QwenImageEditPipeline", "QwenImageEditPlusPipeline"]
PLAIN = [name for name in tiny_pipelines.PARTS if name not in EDITS]
UNPADDED = ["QwenImage", "ZImage", "Wan", "Sana", "Lumina2", "PixArtAlpha", "PixArtSigma"]
TRUNCATED = "captions truncated by the text encoder"

pipeline_of = functools.cache(tiny_pipelines.make)


@pytest.fixture(autouse=True)
def on_one_thread_without_gradients():
    """Such tiny models gain nothing from more threads, which wait long for each other on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.no_grad():
        yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    files = {f"{n}.png": picture(n) for n in range(len(CAPTIONS))}
    files |= {f"{n}.txt": caption for n, caption in enumerate(CAPTIONS) if caption}
    return write(tmp_path_factory.mktemp("captioned"), files)


def encoder_of(folder, **options):
    return load_text_encoder(TextEncoderOptions(text_encoder=str(folder), **{"precision": "fp32"} | options))[0]


def denoiser_of(pipeline):
    return pipeline.unet if "unet" in pipeline.components else pipeline.transformer


def denoiser_calls(pipeline, caption, guided=False, **options):
    """The arguments, by name, of each call of the denoiser in the first step of the pipeline's own call."""
    denoiser, calls = denoiser_of(pipeline), []
    signature = inspect.signature(denoiser.forward)
    hook = denoiser.register_forward_pre_hook(
        lambda _, given, named: calls.append(signature.bind(*given, **named).arguments), with_kwargs=True
    )
    taken = inspect.signature(pipeline.__call__).parameters
    small = {"height": 64, "width": 64, "max_area": 64 * 64, "num_frames": 1, "use_resolution_binning": False}
    if not guided:
        small["guidance_scale"] = 0.0
    elif "true_cfg_scale" in taken:
        small |= {"true_cfg_scale": 2.0, "negative_prompt": ""}
    options |= {name: value for name, value in small.items() if name in taken}
    try:
        pipeline(prompt=[caption], num_inference_steps=1, output_type="latent", **options)
    finally:
        hook.remove()
    return calls


def with_our_text(arguments, batch, row):
    """The arguments of a denoiser for one sample, with the text taken from a row of our batch."""
    ours = {name: batch[name][row : row + 1] for name in batch if name.startswith("text_")}
    hidden, mask = ours["text_hidden"].float(), ours["text_mask"]
    replaced = {
        "encoder_hidden_states": hidden,
        "encoder_hidden_states_t5": hidden,
        "cap_feats": [hidden[mask]] if "cap_feats" in arguments else None,
        "encoder_attention_mask": mask,
    }
    if "encoder_hidden_states_mask" in arguments:
        replaced["encoder_hidden_states_mask"] = mask
    if "text_pooled" in ours:
        pooled = replaced["pooled_projections"] = replaced["pooled_embeds"] = ours["text_pooled"].float()
        if arguments.get("added_cond_kwargs"):
            replaced["added_cond_kwargs"] = arguments["added_cond_kwargs"] | {"text_embeds": pooled}
    if "text_llama" in ours:
        replaced["encoder_hidden_states_llama3"] = ours["text_llama"].float().transpose(0, 1)
    if "attention_mask" in arguments:  # Chroma's, which goes on over the image
        replaced["attention_mask"] = torch.cat([mask.float(), arguments["attention_mask"][:, mask.shape[1] :]], dim=1)
    return {name: replaced.get(name, value) for name, value in arguments.items()}


def close(ours, theirs):
    """As far as bfloat16 keeps them."""
    ours, theirs = (torch.as_tensor(one).float() for one in (ours, theirs))
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=2**-7, atol=1e-4)


def assert_same_text(ours, theirs):
    """Two sets of a denoiser's arguments agree, but for the padding that a mask hides."""
    ours, theirs = dict(ours), dict(theirs)
    if "encoder_hidden_states_mask" in ours:  # Qwen-Image has no padding for a prompt alone.
        assert theirs.pop("encoder_hidden_states_mask") is None
        ours["encoder_hidden_states"] = ours["encoder_hidden_states"][ours["encoder_hidden_states_mask"]][None]
    if "encoder_attention_mask" in ours:
        theirs["encoder_hidden_states"] = theirs["encoder_hidden_states"] * theirs["encoder_attention_mask"][..., None]
    for name, value in theirs.items():
        if name == "cap_feats":
            assert close(ours[name][0], value[0])
        elif name == "added_cond_kwargs" and value and "text_embeds" in value:
            assert close(ours[name]["text_embeds"], value["text_embeds"])
        elif isinstance(value, torch.Tensor):
            assert close(ours[name], value), name


def assert_same_prediction(pipeline, ours, theirs):
    predicted, expected = (denoiser_of(pipeline)(**arguments)[0][0] for arguments in (ours, theirs))
    assert (predicted - expected).norm() < 0.005 * expected.norm()


def text_batch(dataset, **options):
    fields = shardwriter.info(dataset).encoders["text_hidden"]["fields"]
    (batch,) = Loader(dataset, len(CAPTIONS), fields=["caption", *fields], shuffle=False, **options)
    return batch


def unconditional_part(calls):
    """A pipeline calls its denoiser again for the negative prompt, or once with both, of which that is the first."""
    if len(calls) == 2:
        return calls[1]

    def part(name, value):
        if isinstance(value, dict):
            return {key: part(key, one) for key, one in value.items()}
        if isinstance(value, list):  # Z-Image has it second.
            return value[1:]
        if name == "encoder_hidden_states_llama3":
            return value[:, :1]
        return value[:1] if isinstance(value, torch.Tensor) and value.ndim else value

    return {name: part(name, value) for name, value in calls[0].items()}


@pytest.mark.parametrize("name", PLAIN)
def test_the_denoiser_gets_from_our_batch_what_its_pipeline_gives_it(saved_pipeline, source, out, name):
    pipeline = pipeline_of(name)
    manifest = build(source, out, size=32, text_encoder=saved_pipeline(name), precision="fp32")
    assert manifest.notes[TRUNCATED] == 1
    batch = text_batch(out)
    assert sorted(batch["caption"]) == sorted(caption.strip() for caption in CAPTIONS)
    for row, caption in enumerate(batch["caption"]):
        (theirs,) = denoiser_calls(pipeline, caption)
        ours = with_our_text(theirs, batch, row)
        assert_same_text(ours, theirs)
        assert_same_prediction(pipeline, ours, theirs)

    if name != "Flux2Pipeline":  # It has no negative prompt.
        theirs = unconditional_part(denoiser_calls(pipeline, "a cat", guided=True))
        assert_same_text(with_our_text(theirs, text_batch(out, transforms=[DropCaption(1)]), 0), theirs)


@pytest.mark.parametrize("name", PLAIN)
def test_a_result_does_not_depend_on_its_neighbours_and_the_length_can_be_set(saved_pipeline, name):
    encoder = encoder_of(saved_pipeline(name), text_length=70, batch_size=3)
    together, other = encode(encoder, [CAPTIONS, ["one dog"]])
    assert len(other["text_hidden"]) == 1
    assert together["text_hidden"].shape[1] == 70 + 77 * (name == "StableDiffusion3Pipeline")
    for row, caption in enumerate(CAPTIONS):
        (alone,) = encode(encoder, [[caption]])
        for field, rows in alone.items():
            length = rows.shape[1]
            assert close(together[field][row, :length], rows[0])
            assert not together[field][row, length:].any()


@pytest.mark.parametrize("name", UNPADDED)
def test_padding_that_reaches_no_denoiser_is_neither_computed_nor_stored(saved_pipeline, name):
    encoder, widths = encoder_of(saved_pipeline(name + "Pipeline")), []

    def note_width(module, given):
        if isinstance(module, torch.nn.Embedding) and module.embedding_dim == tiny_pipelines.WIDTH:
            widths.append(given[0].shape[1])

    with torch.nn.modules.module.register_module_forward_pre_hook(note_width):
        short, longer = (encode(encoder, [[caption]])[0] for caption in ("a cat", "a cat and a dog"))
    assert short["text_mask"].all()
    assert 0 < longer["text_hidden"].shape[1] - short["text_hidden"].shape[1] == widths[1] - widths[0]


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_pipelines_text_has_seen_the_references(saved_pipeline, name, monkeypatch):
    pipeline, encoder = pipeline_of(name), encoder_of(saved_pipeline(name))
    # The pipeline would encode each reference at a megapixel.
    monkeypatch.setattr(pipeline, "_encode_vae_image", lambda image, generator: torch.zeros(1, 4, 1, 8, 8))
    monkeypatch.setattr(pipeline.transformer, "forward", functools.wraps(pipeline.transformer.forward)(denoise_nothing))
    noise = np.random.default_rng(0)
    references = [noise.integers(256, size=shape, dtype="u1") for shape in ((48, 96, 3), (64, 32, 3))]
    references = references[: 1 + ("Plus" in name)]
    captions = [CAPTIONS[0], CAPTIONS[2], ""]
    mirrored = [one[::-1].copy() for one in references]
    other, fields = encode(encoder, [CaptionsAndReferences(captions, some) for some in (mirrored, references)])
    assert not close(other["text_hidden"], fields["text_hidden"])
    batch = {field: torch.tensor(rows) for field, rows in fields.items()}
    images = list(map(Image.fromarray, references))
    for row, caption in enumerate(captions):
        (theirs,) = denoiser_calls(pipeline, caption, image=images if "Plus" in name else images[0])
        assert_same_text(with_our_text(theirs, batch, row), theirs)

    with pytest.raises(Rejected, match="image_pad"):
        encode(encoder, [CaptionsAndReferences(["<|image_pad|>", ""], references)])
    with pytest.raises(OptionError, match="leave --text-length out"):
        encoder_of(saved_pipeline(name), text_length=8)
    if "Plus" in name:
        assert encode(encoder, [CaptionsAndReferences(captions, [])])[0]["text_mask"].sum(axis=1)[-1] < 8
    else:
        with pytest.raises(Rejected, match="2 references.*exactly 1"):
            encode(encoder, [CaptionsAndReferences(captions, references * 2)])


def denoise_nothing(hidden_states, **_):
    return (hidden_states,)


def renamed(folder, copy, name, **settings):
    index = json.loads((folder / "model_index.json").read_text()) | {"_class_name": name, **settings}
    return write(shutil.copytree(folder, copy), {"model_index.json": json.dumps(index)})


SIBLINGS = [(preset, name) for preset, names in _LISTED_TEXT_PRESETS.items() for name in names.split()[1:]]
SIBLINGS += [("flux", "FluxFill"), ("flux", "FluxControlNet"), ("sdxl", "StableDiffusionXLControlNet")]


@pytest.mark.parametrize(("preset", "name"), SIBLINGS)
def test_a_sibling_encodes_like_its_family(saved_pipeline, tmp_path, preset, name):
    """The sibling's own `encode_prompt` is given the parts of the family's pipeline, and its own call's defaults."""
    family, kind = FAMILIES[preset], getattr(diffusers, name + "Pipeline")
    parts = pipeline_of(family.pipeline).components
    if name.startswith("ZImageControlNet"):  # It cannot be made without a ControlNet, and sets nothing for its prompts.
        sibling = object.__new__(kind)
        vars(sibling).update(parts)
    else:
        constructor = inspect.signature(kind).parameters
        sibling = kind(**{part: parts.get(part) for part, one in constructor.items() if one.default is one.empty})
    taken = inspect.signature(sibling.encode_prompt).parameters
    call = inspect.signature(sibling.__call__).parameters
    arguments = {key: one.default for key, one in call.items() if key in taken and one.default is not one.empty}
    encoder = encoder_of(renamed(saved_pipeline(family.pipeline), tmp_path / name, name + "Pipeline"))
    for caption in CAPTIONS[1:3]:
        item = [caption]
        if family.reference_area:
            arguments["image"] = Image.new("RGB", (1024, 1024), "red")
            item = CaptionsAndReferences([caption, ""], [np.asarray(arguments["image"])])
        ours = encode(encoder, [item])[0]["text_hidden"][0]
        theirs = sibling.encode_prompt(**arguments | {"prompt": [caption], "device": "cpu"})[0][0]
        assert close(ours, theirs[: len(ours)] if family.skips_padding else theirs)
    assert len(ours) == len(theirs)


def test_sdxl_drops_a_caption_to_zeros_only_where_its_config_says_so(saved_pipeline, source, tmp_path):
    name = "StableDiffusionXLPipeline"
    for zeros in (True, False):
        folder = renamed(saved_pipeline(name), tmp_path / str(zeros), name, force_zeros_for_empty_prompt=zeros)
        build(source, out := tmp_path / f"out-{zeros}", size=32, text_encoder=folder, precision="fp32")
        dropped, uncaptioned = text_batch(out, transforms=[DropCaption(1)]), stored(out)["3.png"]
        for field in ("text_hidden", "text_pooled"):
            assert close(dropped[field][0], uncaptioned[field][0] * (not zeros))
    both = [tmp_path / "out-False", tmp_path / "out-True"]
    for mix in (both, both[::-1]):
        assert not next(iter(Loader(mix, 8, transforms=[DropCaption(1)])))["text_hidden"].any()


def test_a_preset_vouches_for_a_pipeline_with_code_of_its_own(saved_pipeline, tmp_path):
    folder = renamed(saved_pipeline("ZImagePipeline"), tmp_path / "mine", ["my_module", "MyPipeline"])
    with pytest.raises(OptionError, match="put that and a colon in front"):
        encoder_of(folder)
    with pytest.raises(OptionError, match="a qwen3 model, which is no Gemma2Model"):
        encoder_of(f"sana:{folder}")
    known = encoder_of(saved_pipeline("ZImagePipeline")).identity
    assert encoder_of(f"z-image:{folder}").identity == known | {"model": "z-image:mine"}


def test_hidream_as_it_is_published_says_where_its_llama_goes(saved_pipeline, tmp_path):
    whole = saved_pipeline("HiDreamImagePipeline")
    folder = shutil.copytree(whole, tmp_path / "published", ignore=shutil.ignore_patterns("*_4"))
    with pytest.raises(OptionError, match="put Llama 3.1 8B Instruct there, and its tokenizer in tokenizer_4"):
        encoder_of(folder)
    for part in ("text_encoder_4", "tokenizer_4"):
        shutil.copytree(whole / part, folder / part)
    assert "text_llama" in encoder_of(folder).fields


@pytest.mark.parametrize("name", ["Flux2KleinPipeline", "QwenImagePipeline", "Lumina2Pipeline"])
def test_bfloat16_gives_what_the_pipeline_gives_in_bfloat16(saved_pipeline, name):
    """Exactly, which it would not if the rotary frequencies were rounded with the weights."""
    folder = saved_pipeline(name)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=torch.bfloat16)
    theirs = pipeline.encode_prompt(CAPTIONS[2], max_sequence_length=200)[0]
    encoder = encoder_of(folder, precision="bf16", text_length=200)
    ours = encode(encoder, [[CAPTIONS[2]]])[0]["text_hidden"]
    assert (ours != theirs.float().numpy()).mean() < 0.02
    assert encoder.identity["weights"] == encoder_of(folder).identity["weights"]


def test_weights_are_never_widened_and_those_that_no_pipeline_reads_are_left_out(saved_pipeline, tmp_path):
    plain = saved_pipeline("Flux2KleinPipeline")
    folder = shutil.copytree(plain, tmp_path / "halved", ignore=shutil.ignore_patterns("model.safetensors"))
    network = transformers.Qwen3ForCausalLM.from_pretrained(plain / "text_encoder").half()
    network.save_pretrained(folder / "text_encoder", variant="fp16")
    shutil.copy(plain / "text_encoder" / "config.json", folder / "text_encoder")  # as on the hub, it says float32
    weights = TextModel.find(str(folder)).read_networks().state_dict()
    assert {one.dtype for one in weights.values()} == {torch.float16}
    assert not [name for name in weights if "lm_head" in name or "layers.28" in name]

    config = json.loads((plain / "text_encoder" / "config.json").read_text())
    write(folder, {"text_encoder/config.json": json.dumps(config | {"quantization_config": {"quant_method": "fp8"}})})
    with pytest.raises(OptionError, match="name the unquantised pipeline"):
        encoder_of(folder)


def test_values_past_float16_are_kept(saved_pipeline, source, tmp_path, out):
    folder = shutil.copytree(saved_pipeline("ZImagePipeline"), tmp_path / "large")
    network = transformers.Qwen3Model.from_pretrained(saved_pipeline("ZImagePipeline") / "text_encoder")
    network.embed_tokens.weight *= 1e7
    network.save_pretrained(folder / "text_encoder")
    assert build(source, out, size=32, text_encoder=folder, precision="fp16").samples == len(CAPTIONS)
    assert 65_504 < text_batch(out)["text_hidden"].abs().max() < torch.inf


def test_a_batch_without_padding_that_does_not_fit_is_split(saved_pipeline):
    encoder = encoder_of(saved_pipeline("QwenImagePipeline"))
    (whole,) = encode(encoder, [CAPTIONS])

    def run_out(module, given):
        if isinstance(module, torch.nn.Embedding) and len(given[0]) > 1:
            raise torch.OutOfMemoryError

    with torch.nn.modules.module.register_module_forward_pre_hook(run_out):
        (split,) = encode(encoder, [CAPTIONS])
    assert all(close(split[field], whole[field]) for field in whole)


def test_flux_keeps_the_identity_that_its_datasets_have(saved_pipeline):
    """With another, an update would encode everything again and an append would be refused."""
    pipeline = pipeline_of("FluxPipeline")
    identity = encoder_of(saved_pipeline("FluxPipeline"), precision="bf16").identity
    networks = torch.nn.ModuleList([pipeline.text_encoder, pipeline.text_encoder_2])
    assert identity == {
        "model": "FluxPipeline",
        "weights": weights_hash(networks.state_dict().items()),
        "vocabularies": identity["vocabularies"],
        "activations": ["quick_gelu", None],
        "preset": "flux",
        "lengths": [77, 512],
        "precision": "bf16",
    }


def test_add_stores_what_a_build_does_and_an_update_keeps_it(saved_pipeline, source, tmp_path, out, capfd):
    options = {"text_encoder": saved_pipeline("PixArtSigmaPipeline"), "precision": "fp32"}
    build(source, out, size=32, **options)
    build(source, added := tmp_path / "added", size=32)
    assert shardwriter.add(added, quiet=True, **options).notes[TRUNCATED] == 1
    assert torch.equal(text_batch(added)["text_hidden"], text_batch(out)["text_hidden"])
    before = tree(out)
    build(source, out, update=True)
    assert tree(out) == before


def test_an_edit_dataset_delivers_each_samples_own_unconditional_text(saved_pipeline, tmp_path, out):
    folder = saved_pipeline("QwenImageEditPipeline")
    images = write(tmp_path / "after", {"a.png": picture(0), "a.txt": "a cat", "b.png": picture(1), "b.txt": "a dog"})
    before = write(tmp_path / "before", {f"{name}.png": picture(n) for n, name in enumerate(["a", "b_0", "b_1"], 2)})
    manifest = build(images, out, size=32, reference=before, text_encoder=folder, image_format="png", precision="fp32")
    assert (manifest.samples, manifest.rejects) == (1, {"wrong number of references": 1})
    for chance in (0, 1):
        fields = ["caption", "references", "text_hidden"]
        (batch,) = Loader(out, 1, fields=fields, transforms=[DropCaption(chance)])
        reference = Image.fromarray(batch["references"][0][0].permute(1, 2, 0).numpy())
        resized = pipeline_of("QwenImageEditPipeline").image_processor.resize(reference, 1024, 1024)
        theirs, _ = pipeline_of("QwenImageEditPipeline").encode_prompt(batch["caption"], resized)
        assert close(batch["text_hidden"], theirs)


def test_captions_are_counted_once_at_several_resolutions(saved_pipeline, source, out):
    manifest = build(source, out, resolutions="32,48", bucket_step=16, text_encoder=saved_pipeline("WanPipeline"))
    assert manifest.notes[TRUNCATED] == 1
    assert build(source, out, update=True, resolutions="32,64").notes[TRUNCATED] == 1  # which reuses the text


def with_tokenizer(saved, folder, **settings):
    """A copy of a pipeline whose tokenizer has these settings."""
    config = json.loads((saved / "tokenizer" / "tokenizer_config.json").read_text())
    return write(shutil.copytree(saved, folder), {"tokenizer/tokenizer_config.json": json.dumps(config | settings)})


def test_a_tokenizer_that_pads_on_the_left_loses_no_token(saved_pipeline, tmp_path):
    saved = saved_pipeline("PixArtSigmaPipeline")
    left = encoder_of(with_tokenizer(saved, tmp_path / "left", padding_side="left"))
    samples = [[caption] for caption in CAPTIONS]
    for ours, theirs in zip(encode(left, samples), encode(encoder_of(saved), samples)):
        assert close(ours["text_hidden"], theirs["text_hidden"])


def test_another_padding_token_is_another_model(saved_pipeline, tmp_path):
    saved = saved_pipeline("StableDiffusion3Pipeline")
    changed = with_tokenizer(saved, tmp_path / saved.name, pad_token="<|startoftext|>")
    assert encoder_of(changed).identity != encoder_of(saved).identity


def test_a_pipeline_that_lacks_a_text_encoder_is_told_which(saved_pipeline, tmp_path):
    name = "StableDiffusion3Pipeline"
    parts = {part: ["transformers", "CLIPTextModelWithProjection"] for part in ("text_encoder", "text_encoder_2")}
    folder = renamed(saved_pipeline(name), tmp_path / "without-t5", name, text_encoder_3=[None, None], **parts)
    with pytest.raises(OptionError, match="it has text_encoder, text_encoder_2 and sd3 takes .*text_encoder_3"):
        encoder_of(folder)


def test_a_caption_with_the_placeholder_of_a_video_rejects_only_its_sample(saved_pipeline):
    encoder = encoder_of(saved_pipeline("QwenImageEditPlusPipeline"))
    with pytest.raises(Rejected, match="video_pad"):
        encoder.prepare(CaptionsAndReferences(["a <|video_pad|>", ""], []), Counter())
