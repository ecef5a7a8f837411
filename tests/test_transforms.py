"""Each transform, by the values that it gives."""

from collections import Counter

import cv2
import numpy as np
import open_clip
import pytest
import torch
from helpers import build, distance, picture, plain, real_photo, rejects, stored, write
from PIL import Image
from torchvision.transforms import v2

from shardwriter import loaders
from shardwriter.errors import OptionError
from shardwriter.loaders import (
    Affix,
    CannyHint,
    CenterCrop,
    DropCaption,
    Loader,
    Normalize,
    RandomCaption,
    RandomCrop,
    RandomFlip,
    Rename,
    Resize,
    SampleLatent,
    ShuffleTags,
    SuperResolution,
    ToFloat,
    Tokenize,
)
from shardwriter.loaders.transforms import bsrgan
from shardwriter.loaders.transforms.super_resolution import DEGRADATIONS


def samples(dataset, *transforms, epochs=1, **keywords):
    """Every delivered sample, with pictures as height × width × channels."""
    loader = Loader(dataset, 4, transforms=transforms, **keywords)
    for batch in (batch for _ in range(epochs) for batch in loader):
        for at in range(len(batch["key"])):
            one = {
                name: np.asarray(values[at]) if torch.is_tensor(values) else values[at]
                for name, values in batch.items()
            }
            yield {
                name: v.transpose(1, 2, 0) if name in ("image", "hint", "mask", "conditioning", "low_res") else v
                for name, v in one.items()
            }


@pytest.fixture(scope="module")
def known(full):
    return {sample["key"]: sample for sample in stored(full).values()}


@pytest.fixture(scope="module")
def cat(tmp_path_factory):
    image = real_photo("chelsea.png")
    build([{"image": image, "caption": "a, b ,c,d,, e"}] * 8, folder := tmp_path_factory.mktemp("cat") / "data")
    return folder, image


def test_image_hint_crop_and_latent_flip_together(full, known):
    flips = Counter()
    for one in samples(full, CannyHint(20, 40), RandomFlip(0.5), epochs=3):
        own = known[one["key"]]
        flipped = not np.array_equal(one["image"], own["image"])
        flips[flipped] += 1
        assert one["flipped"] == flipped
        step = -1 if flipped else 1
        assert np.array_equal(one["image"], own["image"][:, ::step])
        assert np.array_equal(one["hint"], np.dstack([cv2.Canny(own["image"], 20, 40)[:, ::step]] * 3))
        assert np.array_equal(one["latent"], own["latent_flip" if flipped else "latent"])
        right = own["resized_width"] - own["width"] - own["crop_left"]
        assert one["crop_top_left"].tolist() == [own["crop_top"], right if flipped else own["crop_left"]]
    assert 45 < flips[True] < 90
    twice = list(Loader(full, 4, transforms=[RandomFlip(1), RandomFlip(1)]))
    assert not any(batch.pop("flipped").any() for batch in twice)
    assert plain(twice) == plain(Loader(full, 4))


def test_cached_text_features_belong_to_the_caption_delivered(full, known, tiny_clip):
    empty = open_clip.create_model(f"local-dir:{tiny_clip}").encode_text(open_clip.tokenize([""]))[0].detach()
    rows = Counter()
    for one in samples(full, RandomCaption(), DropCaption(0.25), epochs=6, fields=["caption", "clip_text"]):
        own = known[one["key"]]
        row = own["captions"].index(one["caption"]) if one["caption"] else None
        rows[row] += 1
        assert np.allclose(one["clip_text"], empty if row is None else own["clip_text"][row], atol=2e-3)
    assert 45 < rows[None] < 90
    assert min(rows[1], rows[2]) > 10


def test_tags_affixes_and_their_order(cat):
    shuffled = [
        one["caption"].split(", ") for one in samples(cat[0], ShuffleTags(keep=2), epochs=10, fields=["caption"])
    ]
    assert {(tuple(tags[:2]), tuple(sorted(tags[2:]))) for tags in shuffled} == {(("a", "b"), ("c", "d", "e"))}
    assert len(set(map(tuple, shuffled))) == 6
    thinned = [
        one["caption"] for one in samples(cat[0], ShuffleTags(1, 0.5, shuffle=False), epochs=20, fields=["caption"])
    ]
    assert 2.6 < np.mean([len(text.split(", ")) for text in thinned]) < 3.4
    assert all(text.split(", ") == sorted(text.split(", ")) and text[0] == "a" for text in thinned)
    assert next(samples(cat[0], ShuffleTags(1, 1), Affix("<", ">"), fields=["caption"]))["caption"] == "<a>"


def test_tokenizers(full, tiny_pipeline):
    from transformers import AutoTokenizer

    hugging_face = AutoTokenizer.from_pretrained(tiny_pipeline("sd"), subfolder="tokenizer")
    transforms = [
        DropCaption(0.5),
        Tokenize(open_clip.get_tokenizer("ViT-B-32"), name="text"),
        Tokenize(hugging_face, 9),
    ]
    for batch in Loader(full, 4, fields=["caption"], transforms=transforms, workers=4):
        expected = hugging_face(batch["caption"], max_length=9, padding="max_length", truncation=True)
        assert torch.equal(batch["text"], open_clip.tokenize(batch["caption"]))
        assert [batch[name].tolist() for name in ("input_ids", "attention_mask")] == [
            expected.input_ids,
            expected.attention_mask,
        ]


def test_resize_crops_and_floats(cat):
    resized = np.asarray(cat[1].resize((150, 100), Image.Resampling.LANCZOS))
    corners = set()
    for one in samples(cat[0], Resize(100), RandomCrop(96), ToFloat(), epochs=4):
        top, left = one["crop_top_left"]
        corners.add((top, left))
        assert one["image"].dtype == np.float32
        assert distance((one["image"] + 1) * 127.5, resized[top : top + 96, left : left + 96]) < 0.3
        assert (one["original_size"].tolist(), one["target_size"].tolist()) == ([300, 451], [96, 96])
    assert len(corners) > 25
    assert {top for top, _ in corners} == set(range(5))
    assert np.array_equal(next(samples(cat[0], CenterCrop((51, 100))))["image"], np.asarray(cat[1])[100:200, 200:251])
    with pytest.raises(OptionError, match="put Resize before it"):
        next(samples(cat[0], RandomCrop(400)))


def test_a_hint_as_floats_without_the_image(cat):
    one = next(samples(cat[0], CannyHint(), ToFloat(), Rename(hint="control"), fields=["hint"]))
    assert one.keys() == {"key", "padding", "control"}
    assert np.array_equal(one["control"], np.stack([cv2.Canny(np.asarray(cat[1]), 100, 200) / 255] * 3))


@pytest.mark.parametrize("how", ["folder", "inside", "column", "dicts"])
def test_conditioning_images_and_masks_move_with_their_image(tmp_path, out, how):
    images = [picture(n, (120, 80)) for n in range(4)]
    controls = [
        Image.fromarray(255 - np.asarray(image)).resize((240, 160), Image.Resampling.NEAREST) for image in images
    ]
    masks = [image.getchannel("R") for image in images]
    source, apart = tmp_path / "in", tmp_path / ("apart" if how == "folder" else "in")
    for n in range(4):
        write(source, {f"images/{n}.png": images[n]})
        sub = "images/" * (how == "folder")
        write(apart, {f"control/{sub}{n}.png": controls[n], f"masks/{sub}{n}.png": masks[n]})
    options = {"conditioning": apart / "control", "mask": apart / "masks"}
    if how == "column":
        write(
            source,
            {
                "metadata.csv": "file_name,c,m\n"
                + "".join(f"images/{n}.png,control/{n}.png,masks/{n}.png\n" for n in range(4))
            },
        )
    if how == "dicts":
        source = [{"image": i, "c": c, "m": np.asarray(m)} for i, c, m in zip(images, controls, masks)]
    manifest = build(
        source, out, size=64, **{"conditioning": "c", "mask": "m"} if how in ("column", "dicts") else options
    )
    assert (manifest.samples, manifest.rejects, manifest.class_names) == (4, {}, [])
    for transforms in ([RandomFlip(), Resize(48), RandomCrop(32)], [v2.RandomCrop(32), v2.RandomHorizontalFlip()]):
        for one in samples(out, *transforms, epochs=2, fields=["image", "conditioning", "mask"]):
            assert distance(one["conditioning"], 255 - one["image"]) < 1
            assert distance(one["mask"], one["image"][..., :1]) < 0.1


def test_an_alpha_mask_and_a_missing_or_misshapen_conditioning_image(tmp_path, out):
    half = np.full((32, 32, 4), 255, np.uint8)
    half[:, :16, 3] = 0
    source = write(
        tmp_path / "in",
        {"half.png": Image.fromarray(half)} | {f"{n}.jpg": picture(n, (32, 32)) for n in b"123"},
    )
    control = write(
        tmp_path / "c",
        {"half.png": picture(0, (32, 32)), "49.png": picture(0, (32, 32)), "50.png": picture(0, (64, 32))},
    )
    build(source, out, mask="alpha", conditioning=control)
    assert np.array_equal(stored(out)["half.png"]["mask"], half[..., 3])
    assert (stored(out)["49.jpg"]["mask"] == 255).all()
    assert {path: one["reason"] for path, one in rejects(out).items()} == {
        "50.jpg": "bad conditioning",
        "51.jpg": "no conditioning",
    }


@pytest.mark.parametrize("degradation", DEGRADATIONS)
def test_super_resolution_pairs(cat, degradation):
    assert len(DEGRADATIONS) == 13
    library, _, name = degradation.partition("_")
    for one in samples(cat[0], SuperResolution(64, 4, degradation)):
        assert (one["image"].shape, one["low_res"].shape) == ((64, 64, 3), (16, 16, 3))
        image = np.ascontiguousarray(one["image"])
        if library == "cv":
            flag = {"bilinear": "LINEAR", "bicubic": "CUBIC", "lanczos": "LANCZOS4"}.get(name, name.upper())
            assert np.array_equal(
                one["low_res"], cv2.resize(image, (16, 16), interpolation=getattr(cv2, f"INTER_{flag}"))
            )
        elif library == "pil":
            assert np.array_equal(
                one["low_res"], Image.fromarray(image).resize((16, 16), Image.Resampling[name.upper()])
            )
        else:
            assert 0 < distance(one["low_res"], cv2.resize(image, (16, 16), interpolation=cv2.INTER_AREA)) < 30


def test_the_super_resolution_crop(cat):
    one = next(samples(cat[0], SuperResolution(64, crop=(0.5, 0.5), random_crop=False)))
    assert np.array_equal(
        one["image"], cv2.resize(np.asarray(cat[1])[75:225, 150:300], (64, 64), interpolation=cv2.INTER_AREA)
    )


@pytest.mark.parametrize("factor", [2, 4])
def test_bsrgan_does_not_shift_the_image_and_light_is_lighter(factor):
    ramp = np.tile(np.arange(64, 192, dtype=np.uint8)[None, :, None], (128, 1, 3))
    errors = []
    for strength in (bsrgan.FULL, bsrgan.LIGHT):
        results = np.array([bsrgan.degrade(ramp, factor, strength, np.random.default_rng(seed)) for seed in range(150)])
        assert results[:, :, 4:-4].mean() == pytest.approx(127.5, abs=0.7)
        errors.append(
            np.abs(results - cv2.resize(ramp, results.shape[1:3], interpolation=cv2.INTER_AREA).astype(int)).mean()
        )
    assert errors[0] > 2 * errors[1]


def test_latents_are_drawn_from_the_stored_deviation(photos, tiny_vae, out):
    build(photos, out, size=64, vae=tiny_vae, flip=True, latent_std=True)
    known = {sample["key"]: sample for sample in stored(out).values()}
    noise = [
        (one["latent"].astype("f4") - known[one["key"]]["latent_flip"]) / known[one["key"]]["latent_flip_std"]
        for one in samples(out, RandomFlip(1), SampleLatent(), epochs=2, fields=["latent"])
    ]
    assert (np.mean(noise), np.std(noise)) == (pytest.approx(0, abs=0.05), pytest.approx(1, abs=0.05))


def test_normalised_features(full):
    for one in samples(full, Normalize(), DropCaption(0.5)):
        assert np.linalg.norm([one["clip_image"], one["clip_text"]], axis=1) == pytest.approx([1, 1])


def jitter(sample, rng):
    return sample | {
        "image": sample["image"].roll(int(rng.integers(9)), 2),
        "draw": torch.rand(2),
        "length": len(sample["caption"]),
    }


def test_functions_and_torchvision_are_a_pure_function_of_seed_and_epoch(cat):
    def make(**keywords):
        transforms = [v2.RandomResizedCrop(32), v2.ColorJitter(0.5), jitter, v2.GaussianNoise(), RandomFlip()]
        return Loader(cat[0], 2, fields=["image", "caption"], transforms=transforms, **keywords)

    before, loader = torch.get_rng_state(), make(workers=1)
    first, second = list(loader), list(loader)
    assert torch.equal(torch.get_rng_state(), before)
    assert len({one.numpy().tobytes() for batch in first + second for one in batch["image"]}) == 16
    assert (first[0]["draw"].shape, first[0]["length"].tolist()) == ((2, 2), [13, 13])
    torch.manual_seed(5)
    assert plain(make(workers=4)) == plain(first)


@pytest.mark.parametrize(
    ("transforms", "fields", "told"),
    [
        ([RandomCrop(32)], ["latent", "image"], "cached latent.*take it out of fields="),
        ([Resize(32)], None, "cached latent.*pass fields="),
        ([v2.RandomCrop(32)], ["latent", "image"], "cached latent"),
        ([v2.RandomCrop(32)], ["crop_top_left", "image"], "crop_top_left"),
        ([ShuffleTags()], ["clip_text", "caption"], "cached clip_text"),
        ([Affix("x")], ["clip_text"], "cached clip_text"),
        ([SampleLatent()], ["latent"], "--latent-std"),
        ([ToFloat(), CannyHint()], ["image"], "before ToFloat"),
        ([Tokenize(open_clip.get_tokenizer("ViT-B-32")), DropCaption()], ["caption"], "before Tokenize"),
        ([Rename(imag="x")], ["image"], "did you mean 'image'"),
        ([Rename(image="caption")], ["image", "caption"], "two fields"),
        ([RandomFlip], ["image"], "not the class"),
        ([], ["hint"], "CannyHint adds it"),
    ],
)
def test_mismatches_are_refused_when_the_loader_is_made(full, transforms, fields, told):
    with pytest.raises(OptionError, match=told):
        Loader(full, 2, fields=fields, transforms=transforms)


def test_flipping_without_flipped_latents_is_refused(photos, tiny_vae, out):
    build(photos, out, size=32, vae=tiny_vae)
    with pytest.raises(OptionError, match="--flip --update"):
        Loader(out, 2, transforms=[RandomFlip()])
    build(photos, out, flip=True, update=True)
    assert len(list(Loader(out, 2, transforms=[RandomFlip()]))) == 6


def cropping(sample):
    return sample | {"image": sample["image"][:, :8, :8]}


@pytest.mark.parametrize(
    ("transforms", "fields", "told"),
    [
        ([v2.ToDtype(torch.float32, scale=True), Resize(32)], ["image"], "uint8 pixels and got float32"),
        ([v2.ToDtype(torch.float32, scale=True), ToFloat()], ["image"], "uint8 pixels and got float32"),
        ([Rename(image="hint"), CannyHint()], ["image"], "two fields"),
        ([cropping], ["image", "latent"], "not the latent"),
        ([cropping], ["image", "captoin"], "no field 'captoin'"),
    ],
)
def test_what_only_a_batch_can_show_is_refused_then(full, transforms, fields, told):
    with pytest.raises(OptionError, match=told):
        next(iter(Loader(full, 2, fields=fields, transforms=transforms)))


def test_crop_coordinates_leave_padding_out(out):
    build([{"image": picture(0, (64, 96))}], out, size=64, fit="pad")  # 43 pixels wide, 10 from the left
    assert next(samples(out, CenterCrop(32)))["crop_top_left"].tolist() == [16, 6]
    assert next(samples(out, CenterCrop(32), RandomFlip(1)))["crop_top_left"].tolist() == [16, 5]


def with_global_chance(sample):
    return sample | {"r": np.random.rand()}


def test_worker_processes_do_not_repeat_numpys_global_draws(cat):
    drawn = [float(one["r"]) for one in samples(cat[0], with_global_chance, epochs=2, fields=[], processes=2)]
    assert len(set(drawn)) == 16


@pytest.mark.parametrize(
    ("name", "arguments", "told"),
    [
        ("CannyHint", {"low": "soft"}, "low= takes a number"),
        ("Affix", {"prefix": 3}, "Affix takes text"),
        ("SuperResolution", {"size": 32, "crop": 0.5}, "crop= takes the least and the greatest"),
        ("Tokenize", {"tokenizer": None, "length": "long"}, "length= takes a whole number"),
    ],
)
def test_a_bad_argument_is_named(name, arguments, told):
    with pytest.raises(OptionError, match=told):
        getattr(loaders, name)(**arguments)
