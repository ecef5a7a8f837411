"""A user's subclass of Transform, written with what `shardwriter.loaders` exports and nothing else."""

import inspect
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import build, picture, plain, stored
from test_transforms import samples

from shardwriter import loaders
from shardwriter.errors import OptionError
from shardwriter.loaders import (
    Affix,
    Batch,
    Choices,
    Dataset,
    Draws,
    Loader,
    Placement,
    RandomCrop,
    RandomFlip,
    Schema,
    ToFloat,
    Transform,
)

EXAMPLE = re.search(r"```python\n(.*?)```", inspect.getdoc(Transform), re.DOTALL)[1]


@pytest.fixture
def cut_hole(tmp_path, monkeypatch):
    """The class in Transform's docstring, from a module of its own."""
    (tmp_path / "inpainting.py").write_text(EXAMPLE)
    monkeypatch.syspath_prepend(tmp_path)
    from inpainting import CutHole

    return CutHole


@pytest.fixture
def squares(out):
    build([{"image": picture(n, (48, 32))} for n in range(8)], out, image_format="png")
    return out


def test_the_example_adds_a_picture_that_moves_with_the_image(cut_hole, squares):
    originals = {sample["key"]: sample["image"] for sample in stored(squares).values()}
    batches = list(Loader(squares, 4, fields=["image", "hole"], transforms=[cut_hole(8), RandomFlip(), ToFloat()]))
    assert {bool(flipped) for batch in batches for flipped in batch["flipped"]} == {False, True}
    for batch in batches:
        assert (batch["hole"].shape, batch["hole"].dtype) == ((4, 1, 32, 48), torch.float32)
        for key, image, hole, flipped in zip(batch["key"], batch["image"], batch["hole"], batch["flipped"]):
            assert hole.sum() == 64
            original = originals[key][:, ::-1] if flipped else originals[key]
            expected = np.where(hole[0, :, :, None] == 1, 128, original) / 127.5 - 1
            assert np.allclose(image.permute(1, 2, 0), expected, atol=1e-6)
    (cropped,) = Loader(squares, 8, transforms=[cut_hole(8), RandomCrop(16)])
    assert cropped["hole"].shape == (8, 1, 16, 16)


def test_the_example_is_reproducible_and_refuses_latents(cut_hole, squares, full):
    loader = Loader(squares, 2, transforms=[cut_hole()], workers=1)
    first, second = plain(loader), plain(loader)
    assert len({batch["hole"] for batch in first + second}) == 8
    assert plain(Loader(squares, 2, transforms=[cut_hole()], processes=1)) == first
    with pytest.raises(OptionError, match=r"CutHole\(side=16\) would not match the cached latent"):
        Loader(full, 2, transforms=[cut_hole()])


def test_the_example_passes_strict_mypy_which_catches_a_slip(tmp_path):
    # mypy does not follow setuptools' package-dir, so it gets the folders as they are installed.
    root = Path(__file__).parents[1]
    for folder in ("shardwriter", "loaders", "encoders"):
        shutil.copytree(root / folder, tmp_path / "shardwriter" / folder.removeprefix("shardwriter"))
    (tmp_path / "right.py").write_text(EXAMPLE)
    (tmp_path / "wrong.py").write_text(EXAMPLE.replace("draws.generators", "draws.generator"))
    # The example uses none of these, and reading them takes most of mypy's time.
    unread = "torch.*,torchvision.*,transformers.*,diffusers.*,ray.*,pyarrow.*"
    (tmp_path / "mypy.ini").write_text(f"[mypy]\nfollow_imports = silent\n[mypy-{unread}]\nfollow_imports = skip\n")
    command = [sys.executable, "-m", "mypy", "--strict", "right.py", "wrong.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    errors = [line for line in report.splitlines() if ": error:" in line]
    assert len(errors) == 1, report
    assert re.match(r'wrong.py.*has no attribute "generator"', errors[0])


class LeftHalf(Transform):
    def check(self, schema: Schema) -> None:
        schema.will_reframe(self)

    def apply(self, batch: Batch, draws: Draws) -> None:
        batch.reframe([Placement.cut(size, (0, 0), (size[0] // 2, size[1])) for size in batch.image_sizes()])


def test_a_crop_of_ones_own_keeps_the_coordinates_true(squares, full):
    whole = Dataset(squares)[0]
    half = Dataset(squares, transforms=[LeftHalf(), RandomFlip(1)])[0]
    assert torch.equal(half["image"], whole["image"][..., :24].flip(-1))
    assert (half["crop_top_left"].tolist(), half["target_size"].tolist()) == ([0, 24], [32, 24])
    with pytest.raises(OptionError, match="LeftHalf would not match the cached latent"):
        Dataset(full, transforms=[LeftHalf()])


class UnannouncedHalf(LeftHalf):
    def check(self, schema: Schema) -> None:
        schema.need_uint8_image(self)


@dataclass(frozen=True)
class Mirror(Transform):
    announces: bool = True
    chooses: bool = True

    def check(self, schema: Schema) -> None:
        if self.announces:
            schema.will_mirror(self)

    def choose(self, choices: Choices, draws: Draws) -> None:
        if self.chooses:
            choices.flipped[draws.uniform() < 0.5] ^= True

    def apply(self, batch: Batch, draws: Draws) -> None:
        batch.mirror(draws.uniform() < 0.5)


@pytest.mark.parametrize(
    ("transforms", "told"),
    [
        ([UnannouncedHalf()], "call schema.will_reframe"),
        ([Mirror(announces=False)], "call schema.will_mirror"),
        ([Mirror(announces=False, chooses=False)], "call schema.will_mirror"),
        ([Mirror(chooses=False)], "choices.flipped.* in choose"),
        ([RandomFlip(), Mirror(announces=False, chooses=False)], "choices.flipped.* in choose"),
    ],
)
def test_pictures_cannot_move_away_from_their_latents(full, transforms, told):
    with pytest.raises(OptionError, match=told):
        list(samples(full, *transforms, fields=["image", "latent"]))
    assert len(list(samples(full, *transforms, fields=["image"]))) == 45


def test_a_flip_of_ones_own_beside_another_reads_the_right_latent(full):
    known = {sample["key"]: sample for sample in stored(full).values()}
    delivered = list(samples(full, Mirror(), RandomFlip(), fields=["image", "latent"]))
    assert {bool(one["flipped"]) for one in delivered} == {False, True}
    for one in delivered:
        assert np.array_equal(one["latent"], known[one["key"]]["latent_flip" if one["flipped"] else "latent"])


@dataclass(frozen=True)
class Copy(Transform):
    """Reads a field that `fields=` does not name."""

    name: str

    def check(self, schema: Schema) -> None:
        schema.need(self.name, self)
        schema.add("copy")

    def apply(self, batch: Batch, draws: Draws) -> None:
        batch.fields["copy"] = batch.fields[self.name].copy()


def test_a_needed_field_is_hidden_and_follows_earlier_transforms(full):
    known = {sample["key"]: sample for sample in stored(full).values()}
    for one in samples(full, RandomFlip(), Copy("latent"), fields=["copy"]):
        assert one.keys() == {"key", "padding", "flipped", "copy"}
        assert np.array_equal(one["copy"], known[one["key"]]["latent_flip" if one["flipped"] else "latent"])
    assert next(samples(full, RandomCrop(16), Copy("target_size"), fields=["image"]))["copy"].tolist() == [16, 16]


@pytest.mark.parametrize(
    ("transforms", "told"),
    [
        ([RandomCrop(16), Copy("latent")], "needs the cached latent, which would not match after RandomCrop"),
        ([Affix("a "), Copy("clip_text")], "needs the cached clip_text, which would not match after Affix"),
        ([Copy("depth")], r"Copy\(name='depth'\) needs the field 'depth', which is not there"),
    ],
)
def test_a_field_that_would_not_match_cannot_be_needed(full, transforms, told):
    with pytest.raises(OptionError, match=told):
        Loader(full, 2, fields=["image"], transforms=transforms)


def test_a_function_may_add_the_hint(squares):
    sample = Dataset(squares, fields=["image", "hint"], transforms=[lambda one: one | {"hint": 255 - one["image"]}])[0]
    assert torch.equal(sample["hint"], 255 - sample["image"])


def test_every_argument_of_a_built_in_transform_is_documented():
    exported = [getattr(loaders, name) for name in loaders.__all__]
    transforms = [one for one in exported if isinstance(one, type) and issubclass(one, Transform)]
    assert len(transforms) > 10
    for transform in transforms:
        documented = re.findall(r"^    \**(\w+): ", inspect.getdoc(transform).partition("Args:")[2], re.MULTILINE)
        assert documented == list(inspect.signature(transform).parameters), transform
