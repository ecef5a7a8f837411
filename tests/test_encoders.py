"""Features and latents, against the libraries' own float32 results on the same pixels."""

import json
import shutil
import socket

import numpy as np
import open_clip
import pytest
import torch
from diffusers import AutoencoderKL
from helpers import REAL_PHOTOS, build, real_photo, rejects, stored, write
from PIL import Image

from shardwriter.encoders import ClipOptions, VaeOptions, encode, load_clip, load_vae
from shardwriter.encoders.protocol import QueueingEncoder
from shardwriter.errors import OptionError
from shardwriter.loaders import Loader

LONG = ", ".join(f"a {colour} kite number {n}" for n in range(9) for colour in ("red", "green")) + ". The end."


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def posterior(vae, image, flip=False):
    pixels = np.array(Image.fromarray(image[:, ::-1] if flip else image).convert("RGB"))
    return vae.encode(torch.from_numpy(pixels).permute(2, 0, 1)[None] / 127.5 - 1).latent_dist


def error(ours, theirs):
    return np.linalg.norm(ours.astype("f4") - np.asarray(theirs)) / np.linalg.norm(theirs)


def cosine(ours, theirs):
    return float(torch.cosine_similarity(torch.tensor(ours).float(), theirs, dim=-1).min())


def assert_float16_of(ours, theirs):
    np.testing.assert_allclose(ours.astype("f4"), theirs, rtol=1e-3, atol=2e-5 * float(theirs.abs().max()))


def test_float32_equals_the_libraries_to_float16_rounding(full, tiny_vae, tiny_clip):
    vae = AutoencoderKL.from_pretrained(tiny_vae)
    clip, preprocess = open_clip.create_model_from_pretrained(f"local-dir:{tiny_clip}")
    for sample in stored(full).values():
        for name, flip in (("latent", False), ("latent_flip", True)):
            assert_float16_of(sample[name], (posterior(vae, sample["image"], flip).mean[0] - 0.25) * 0.5)
        assert_float16_of(
            sample["clip_image"], clip.encode_image(preprocess(Image.fromarray(sample["image"]))[None])[0]
        )
        assert_float16_of(sample["clip_text"], clip.encode_text(open_clip.tokenize(sample["captions"])))


def test_the_manifest_names_each_encoder_without_its_path(full):
    encoders = json.loads((full / "manifest.json").read_text())["encoders"]
    latent = encoders["latent"]
    assert (latent["model"], latent["precision"], latent["shift"], latent["scale"]) == ("tiny-vae", "fp32", 0.25, 0.5)
    assert len({encoders[name]["weights"] for name in ("latent", "clip_image")}) == 2


def test_latents_come_from_the_pixels_before_compression_at_any_batch_size(full, tiny_vae, out):
    options = {"buckets": 64, "bucket_step": 16, "precision": "fp32", "quality": 10, "batch_size": 4}
    build(full.parent / "photos", out, vae=tiny_vae, **options)
    lossless = stored(full)
    assert all(
        error(sample["latent"], lossless[name]["latent"].astype("f4")) < 1e-3 for name, sample in stored(out).items()
    )


def test_long_captions_are_split_and_averaged(photos, tiny_clip, out):
    exactly_fits, one_over = "dog " * 74 + "dog", "dog " * 75 + "dog"
    write(
        photos, {"000.txt": f"short, with a comma\n{LONG}", "001.txt": exactly_fits, "002.txt": one_over, "003.txt": ""}
    )
    manifest = build(photos, out, clip=tiny_clip, precision="fp32")
    clip = open_clip.create_model(f"local-dir:{tiny_clip}").eval()

    def features(*texts):
        return clip.encode_text(open_clip.tokenize(list(texts))).mean(dim=0)

    samples = stored(out)
    parts = [part.strip() for part in LONG.replace(".", ",").split(",") if part.strip()]
    assert_float16_of(samples["000.jpg"]["clip_text"], torch.stack([features("short, with a comma"), features(*parts)]))
    assert_float16_of(samples["001.jpg"]["clip_text"][0], features(exactly_fits))
    assert_float16_of(samples["002.jpg"]["clip_text"][0], features("dog " * 38))
    assert_float16_of(samples["003.jpg"]["clip_text"][0], features(""))
    assert manifest.notes["long captions split and averaged"] == 2


def changed_vae(tiny_vae, folder, factor):
    vae = AutoencoderKL.from_pretrained(tiny_vae)
    vae.encoder.conv_in.weight *= factor
    vae.save_pretrained(folder)
    return vae


def test_a_float16_overflow_is_redone_in_float32(photos, tiny_vae, tmp_path, out):
    vae = changed_vae(tiny_vae, tmp_path / "hot", 1e6)
    build(photos, out, size=32, vae=tmp_path / "hot", precision="fp16", image_format="png")
    for sample in stored(out).values():
        assert error(sample["latent"], (posterior(vae, sample["image"]).mean[0] - 0.25) * 0.5) < 1e-3


def test_nan_is_never_stored(cli, photos, tiny_vae, tmp_path, out):
    changed_vae(tiny_vae, tmp_path / "broken", float("nan"))
    assert cli("build", photos, out, "--size", 32, "--vae", tmp_path / "broken").status == 1
    assert {reject["reason"] for reject in rejects(out).values()} == {"not finite"}
    assert not stored(out)


@pytest.mark.parametrize("options", [{"size": 60}, {"buckets": 64, "bucket_step": 4}])
def test_a_size_that_the_stride_does_not_divide_is_refused(photos, tiny_vae, out, options):
    with pytest.raises(OptionError, match="stride, 8"):
        build(photos, out, vae=tiny_vae, **options)


def test_models_without_all_their_weights_are_refused(photos, tiny_vae, tiny_clip, tmp_path, out):
    from safetensors.torch import load_file, save_file

    bare = shutil.copytree(tiny_clip, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(OptionError, match="cannot load --clip"):
        build(photos, out, clip=bare)
    weights = next(shutil.copytree(tiny_vae, tmp_path / "partial").glob("*.safetensors"))
    save_file({name: one.clone() for name, one in load_file(weights).items() if "encoder.conv_in" not in name}, weights)
    with pytest.raises(OptionError, match="--vae"):
        build(photos, out, size=32, vae=weights.parent)
    assert not out.exists()


def need_hub(repository, name):
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(try_to_load_from_cache(repository, name), str):
        try:
            socket.create_connection(("huggingface.co", 443), timeout=10).close()
        except OSError:
            pytest.skip("the model hub is out of reach")


@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_the_main_job_on_real_weights(tmp_path, out, precision):
    need_hub("stabilityai/sd-vae-ft-mse", "config.json")
    for name in REAL_PHOTOS:
        write(tmp_path / "in", {name: real_photo(name), f"{name}.txt": f"a photo of {name[:-4]}, in sharp focus"})
    models = {"clip": "ViT-B-32:openai", "vae": "stabilityai/sd-vae-ft-mse", "precision": precision}
    build(tmp_path / "in", out, buckets=128, bucket_step=32, flip=True, **models)

    vae = AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse")
    clip, preprocess = open_clip.create_model_from_pretrained("ViT-B-32-quickgelu", "openai")
    for sample in stored(out).values():
        image = clip.encode_image(preprocess(Image.fromarray(sample["image"]))[None])[0]
        text = clip.encode_text(open_clip.tokenize(sample["captions"]))
        assert min(cosine(sample["clip_image"], image), cosine(sample["clip_text"], text)) >= 0.999
        for name, flip in (("latent", False), ("latent_flip", True)):
            latent = posterior(vae, sample["image"], flip).mean[0] * 0.18215
            assert error(sample[name], latent) < (0.02 if precision == "auto" else 5e-4)
        if precision == "fp32":
            assert_float16_of(sample["clip_image"], image)
            assert_float16_of(sample["clip_text"], text)
    batches = list(Loader(out, batch_size=8, fields=["latent", "clip_text", "caption"]))
    assert sum(len(batch["latent"]) for batch in batches) == len(REAL_PHOTOS)


def test_encoders_alone_give_what_a_build_stores(full, tiny_vae, tiny_clip):
    samples = list(stored(full).values())[:9]
    encoders = load_vae(VaeOptions(vae=tiny_vae, flip=True, precision="fp32"))
    encoders += load_clip(ClipOptions(clip=tiny_clip, precision="fp32", batch_size=4))
    assert [encoder.name for encoder in encoders] == ["latent", "latent_flip", "clip_image", "clip_text"]
    for encoder in encoders:
        items = [sample["image" if encoder.reads == "pixels" else "captions"] for sample in samples]
        for sample, fields in zip(samples, encode(encoder, items), strict=True):
            assert error(fields[encoder.name], sample[encoder.name].astype("f4")) < 1e-3


def test_an_encoder_alone_refuses_what_it_would_misread(tiny_vae, tiny_clip):
    [vae] = load_vae(VaeOptions(vae=tiny_vae))
    _, text = load_clip(ClipOptions(clip=tiny_clip))
    for encoder, item, told in [
        (vae, np.zeros((16, 16, 3), "f4"), "takes uint8 arrays"),
        (vae, np.zeros((3, 16, 16), "u1"), "height × width"),
        (vae, np.zeros((16, 20, 3), "u1"), "20x16 is not a multiple"),
        (text, "one caption", "a list of captions"),
    ]:
        with pytest.raises(OptionError, match=told):
            encode(encoder, [item])
    with pytest.raises(OptionError, match="pass vae="):
        load_vae(VaeOptions())


class Queueing(QueueingEncoder):
    """Notes the order in which chunks begin and end."""

    name, fields, reads, identity, chunk_size, queues = "mean", ["mean"], "pixels", {}, 5, True

    def __init__(self):
        self.calls = []

    def start(self, prepared):
        self.calls.append(f"start {len(prepared)}")

        def finish():
            self.calls.append(f"finish {len(prepared)}")
            return [{"mean": pixels.mean(axis=(0, 1))} for pixels in prepared]

        return finish


def test_a_device_gets_the_next_chunk_before_the_last_is_stored(photos, out):
    build(photos, out, size=32, image_format="png", shard_samples=12, encoders=[encoder := Queueing()])
    assert encoder.calls == ["start 5", "start 5", "finish 5", "start 2", "finish 5", "finish 2"]
    assert all(np.array_equal(sample["mean"], sample["image"].mean(axis=(0, 1))) for sample in stored(out).values())
