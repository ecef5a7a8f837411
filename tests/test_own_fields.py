"""Fields from a user's encoder, and pictures beside the image, reach training whole and in step with the image."""

import io

import numpy as np
import pytest
import torch
from helpers import Counting, build, distance, encoded, picture, stored, tarred, write
from PIL import Image
from test_transforms import cropping, samples
from torchvision.transforms import v2

from shardwriter.errors import BuildError, DamagedError, OptionError
from shardwriter.loaders import CannyHint, Dataset, DropCaption, Loader, RandomCaption, RandomCrop, RandomFlip


class Own:
    name, chunk_size = "own", 3

    def __init__(self, reads, spatial=None, **functions):
        self.reads, self.fields, self.identity, self._functions = reads, list(functions), {"version": 1}, functions
        if spatial is not None:
            self.spatial = spatial

    def prepare(self, item, notes):
        return item

    def encode(self, prepared):
        return [{name: function(item) for name, function in self._functions.items()} for item in prepared]


def letters(captions):
    """A row per caption, as long as the longest, after a start token."""
    longest = max(map(len, captions))
    return np.array([[1, *text.encode().ljust(longest, b"\0")] for text in captions], np.int16)


def rows(count):
    captions = [["x" * n, "second", "third one"][: 1 + n % 3] for n in range(1, count + 1)]
    return [{"image": picture(n, (16, 16)), "caption": some} for n, some in enumerate(captions)]


def text_of(tokens):
    assert tokens[0] == 1
    return bytes(tokens[1:].tolist()).rstrip(b"\0").decode()


@pytest.mark.parametrize("transforms", [[], [RandomCaption()], [RandomCaption(), DropCaption(0.5)]])
def test_caption_fields_may_vary_in_length(out, transforms):
    build(rows(12), out, encoders=[Own("captions", tokens=letters)])
    delivered = list(samples(out, *transforms, epochs=3, fields=["caption", "tokens"]))
    assert [text_of(one["tokens"]) for one in delivered] == [one["caption"] for one in delivered]
    for one in Dataset(out, fields=["caption", "tokens"]).__getitems__(range(12)):
        assert text_of(one["tokens"]) == one["caption"]


def test_a_dropped_caption_is_not_stretched_to_the_length_of_the_others(out):
    build([{"image": picture(n), "caption": "same"} for n in range(4)], out, encoders=[Own("captions", tokens=letters)])
    (batch,) = Loader(out, 4, fields=["tokens"], transforms=[DropCaption(1)])
    assert batch["tokens"].tolist() == [[1]] * 4


@pytest.mark.parametrize(
    ("function", "told"),
    [
        (lambda captions: np.zeros((5, 8)), r"shape \(5, 8\) for \d caption.*a row for each caption"),
        (lambda captions: np.zeros((1, 8)), "a row for each caption"),
        (lambda captions: np.array(1.0), r"shape \(\)"),
        (lambda captions: np.zeros(len(captions) if captions[0] else 0), r"shape \(0,\) for 1 caption"),
        (np.array, "must give numbers"),
        (lambda captions: torch.zeros(len(captions)), "a numpy array"),
    ],
)
def test_an_output_that_cannot_be_delivered_stops_the_build(out, function, told):
    with pytest.raises(BuildError, match=told):
        build(rows(4), out, encoders=[Own("captions", tokens=function)])
    assert not (out / "manifest.json").exists()


def test_a_stored_field_without_the_caption_axis_is_not_delivered(out, monkeypatch):
    monkeypatch.setattr("shardwriter.encoders.protocol._checked_array", lambda encoder, arrays, name, _: arrays[name])
    build(rows(4), out, encoders=[Own("captions", tokens=lambda captions: np.zeros((5, 8)))])
    with pytest.raises(OptionError, match=r"stored tokens has the shape \(5, 8\)"):
        list(Loader(out, 2))
    assert len(list(Loader(out, 2, fields=["image", "caption"]))) == 2


def test_nan_for_the_empty_prompt_never_reaches_training(out):
    encoder = Own("captions", mean=lambda captions: np.array([1.0 if text else np.nan for text in captions]))
    build(rows(2), out, encoders=[encoder])
    with pytest.raises(OptionError, match="NaN or infinity for the empty prompt"):
        Loader(out, 2, transforms=[DropCaption()])


def patches(pixels):
    return pixels[::4, ::4].astype("f4")


@pytest.mark.parametrize("fields", [None, ["image", "patches"], ["image", "patches", "flipped"]])
def test_a_flipped_sample_reads_the_flipped_field(photos, out, fields):
    encoder = Own("pixels", patches=patches, patches_flip=lambda pixels: patches(pixels[:, ::-1]))
    build(photos, out, size=32, image_format="png", encoders=[encoder])
    originals = {sample["key"]: sample["image"] for sample in stored(out).values()}
    delivered = list(samples(out, RandomFlip(), epochs=2, fields=fields))
    assert {bool(one["flipped"]) for one in delivered} == {False, True}
    for one in delivered:
        assert one["flipped"] != np.array_equal(one["image"], originals[one["key"]])
        assert np.array_equal(one["patches"], patches(one["image"]))
        if fields is None:
            assert np.array_equal(one["patches_flip"], patches(one["image"][:, ::-1]))
    with pytest.raises(OptionError, match="cached patches"):
        Loader(out, 2, fields=["image", "patches"], transforms=[RandomCrop(16)])


def test_nothing_moves_the_image_under_a_spatial_field(photos, tmp_path, out):
    functions = {"patches": patches, "colour": lambda pixels: pixels.mean(axis=(0, 1))}
    with pytest.raises(OptionError, match="a list of some of its fields"):
        build(photos, out, size=32, encoders=[Own("pixels", "patches", **functions)])
    build(photos, tmp_path / "first", size=32, encoders=[Own("pixels", ["patches"], **functions)])
    build(tmp_path / "first", out)
    for transform in (RandomFlip(), RandomCrop(16), v2.RandomCrop(16), cropping):
        with pytest.raises(OptionError, match="(cached|not the) patches"):
            list(Loader(out, 4, fields=["image", "patches"], transforms=[transform]))
        assert len(list(Loader(out, 4, fields=["image", "colour"], transforms=[transform]))) == 3
    with pytest.raises(OptionError, match="cached patches"):
        Loader(out, 4, size=16)


@pytest.mark.parametrize(
    "transform",
    [
        v2.Resize(16),
        v2.RandomResizedCrop(16, (0.9, 1)),
        v2.RandomRotation((30, 30), v2.InterpolationMode.BILINEAR),
        v2.RandomAffine(0, scale=(0.4, 0.6), interpolation=v2.InterpolationMode.BILINEAR),
        v2.RandomPerspective(p=1),
        v2.ElasticTransform(),
    ],
)
def test_torchvision_resamples_a_conditioning_image_like_the_image(out, transform):
    lines = np.zeros((64, 64, 3), np.uint8)
    lines[:, 5::8] = 255
    build([{"image": lines, "c": lines, "m": lines[..., 0]}], out, conditioning="c", mask="m")
    fields = ["image", "conditioning", "mask"]
    one = next(samples(out, transform, fields=fields))
    assert np.array_equal(one["conditioning"], one["image"])
    assert set(np.unique(one["mask"])) <= {0, 255}
    dark = next(samples(out, v2.Compose([transform, v2.ColorJitter((0, 0))]), fields=fields))
    assert dark["conditioning"].any()
    assert not dark["image"].any()


def test_a_hint_of_a_grey_image_is_whole_and_keeps_its_lines_when_resized(out):
    step = np.zeros((64, 64, 3), np.uint8)
    step[:, 30:] = 255
    build([{"image": step}], out)
    hint = next(samples(out, v2.Grayscale(), CannyHint(), fields=["image"]))["hint"]
    assert np.array_equal(hint, next(samples(out, CannyHint(), fields=["image"]))["hint"])
    assert next(samples(out, CannyHint(), v2.Resize(16), fields=["image"]))["hint"].any()


def indexed(cli, folder, more):
    members = {}
    for n in range(4):
        members |= {
            f"{n}.jpg": encoded(picture(n, (64, 48))),
            **{f"{n}.{name}": data for name, data in more(n).items()},
        }
    write(folder, {"0.tar": tarred(members)})
    assert cli("index", folder).status == 0
    return folder


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("size", [(32, 24), (64, 48), (128, 96)])
def test_a_companion_of_another_size_is_fitted_with_its_image(cli, tmp_path, out, size, suffix):
    def companions(n):
        data = encoded(picture(n, size), Image.registered_extensions()[f".{suffix}"])
        return {f"conditioning.{suffix}": data, f"mask.{suffix}": data}

    shards = indexed(cli, tmp_path / "shards", companions)
    build(shards, out, size=(64, 48))
    for dataset, keywords in ((shards, {}), (shards, {"size": 32}), (out, {})):
        for one in samples(dataset, fields=["image", "conditioning", "mask"], **keywords):
            assert distance(one["conditioning"], one["image"]) < 6
            assert distance(one["mask"][..., 0], Image.fromarray(one["image"]).convert("L")) < 3


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize(
    ("member", "sound", "unsound", "told"),
    [
        ("conditioning.jpg", encoded(picture(0)), encoded(picture(0, (48, 64))), "it is 48x64, and the image is 64x48"),
        ("depth.npy", npy(np.zeros(8)), npy(np.zeros(8))[:-8], "too few"),
    ],
    ids=["shape", "array"],
)
def test_a_member_that_does_not_fit_names_its_sample(cli, tmp_path, member, sound, unsound, told):
    shards = indexed(cli, tmp_path / "shards", lambda n: {member: unsound if n == 2 else sound})
    field = member.partition(".")[0]
    with pytest.raises(DamagedError, match=f"the {field} of sample 0/2 .*{told}"):
        list(Loader(shards, 4, fields=["image", field]))


def test_a_sequential_of_torchvision_transforms_moves_every_picture(out):
    build([{"image": picture(n), "edges": picture(n)} for n in range(3)], out, size=32, conditioning="edges")
    flip, pure = v2.RandomHorizontalFlip(1), v2.ToPureTensor()
    before = Dataset(out)[0]
    for transform in (torch.nn.Sequential(torch.nn.Sequential(flip)), v2.Compose([flip, pure])):
        after = Dataset(out, transforms=[transform])[0]
        assert all(torch.equal(after[name], before[name].flip(-1)) for name in ("image", "conditioning"))
    with pytest.raises(OptionError, match="put that last"):
        Dataset(out, transforms=[v2.Compose([pure, flip])])


def test_a_field_that_one_dataset_of_a_mix_stores_flipped_is_spatial(tmp_path):
    red, mirrored = (lambda pixels: pixels[..., 0]), (lambda pixels: pixels[:, ::-1, 0])
    build(rows(2), tmp_path / "a", encoders=[Own("pixels", red=red, red_flip=mirrored)])
    build(rows(2), tmp_path / "b", encoders=[Own("pixels", red=red)])
    for transform in (RandomFlip(1), RandomCrop(8)):
        with pytest.raises(OptionError, match="would not match the cached red"):
            Dataset([tmp_path / "b", tmp_path / "a"], fields=["image", "red"], transforms=[transform])


@pytest.mark.parametrize("name", ["low_res", "hint", "mask", "conditioning"])
def test_an_array_with_the_name_of_a_picture_arrives_as_it_was_stored(out, name):
    array = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    build([row | {name: array} for row in rows(2)], out)
    assert np.array_equal(Dataset(out, transforms=[lambda sample: sample])[0][name], array)
    with pytest.raises(OptionError, match=f"would not match the cached {name}"):
        Dataset(out, transforms=[RandomFlip(1)])


@pytest.mark.parametrize("name", ["hint", "mask", "json", "txt", "flipped"])
def test_metadata_may_have_the_name_of_a_picture_or_a_member(out, name):
    build([row | {name: "theirs"} for row in rows(2)], out)
    assert Dataset(out, fields=["image", name], transforms=[RandomFlip(1)])[0][name] == "theirs"


def test_indexed_pictures_in_two_formats_are_one_field_and_mix_with_ours(cli, tmp_path, out):
    members = {"a.jpg": encoded(picture(0)), "a.mask.png": encoded(picture(1), "PNG"), "a.caption": "a fox"}
    members |= {"b.jpg": encoded(picture(2)), "b.mask.jpg": encoded(picture(3)), "b.caption": "an owl"}
    shards = write(tmp_path / "theirs", {"0.tar": tarred(members)})
    assert cli("index", shards).status == 0
    build([{"image": picture(4), "caption": "ours", "area": picture(5)}], out, mask="area")
    mixed = Dataset([shards, out], fields=["caption", "mask"])
    assert [(one["caption"], one["mask"].shape) for one in mixed] == [
        (caption, (1, 48, 64)) for caption in ("a fox", "an owl", "ours")
    ]


class Blanking(Own):
    """Changes what it is given, in place."""

    def prepare(self, item, notes):
        item[0] = "" if self.reads == "captions" else 0
        return item


@pytest.mark.parametrize("size", [32, 16])
def test_an_encoder_may_change_its_input_without_touching_the_others(tiny_vae, tmp_path, size):
    source = write(tmp_path / "one", {"a.png": picture(0, (32, 32)), "a.txt": "a cat"})
    watching = [Own("pixels", seen=np.asarray), Own("captions", read=letters)]
    blanking = [Blanking("pixels", blanked=np.asarray), Blanking("captions", emptied=letters)]
    for encoder in watching + blanking:
        encoder.name = encoder.fields[0]
    build(source, tmp_path / "alone", size=size, vae=tiny_vae, encoders=watching)
    build(source, tmp_path / "together", size=size, vae=tiny_vae, encoders=blanking + watching)
    alone, together = (stored(tmp_path / name)["a.png"] for name in ("alone", "together"))
    assert not together["blanked"][0].any()
    for field in ("image", "latent", "seen", "read"):
        assert np.array_equal(together[field], alone[field]), field


@pytest.mark.parametrize("identity", ["v1", None, ["v", 1], {"scale": np.float32(1)}])
def test_an_identity_must_be_a_dict_that_json_can_hold(photos, out, identity):
    encoder = Counting()
    encoder.identity = identity
    with pytest.raises(OptionError, match="identity is a dict that JSON can hold"):
        build(photos, out, encoders=[encoder])
