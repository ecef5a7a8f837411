import json
from pathlib import Path

import numpy as np
import pytest
from helpers import build, distance, jpeg, real_photo, rejects, stored, write
from PIL import Image

from shardwriter.errors import Rejected
from shardwriter.imaging.buckets import Buckets
from shardwriter.imaging.geometry import Geometry, Placement
from shardwriter.imaging.picture import Picture

# The answers of kohya's sd-scripts. A case is a size, a bucket and a resized size, or a size that it fails on.
KOHYA = json.loads(Path(__file__).with_name("data").joinpath("kohya_buckets.json").read_text())
LANCZOS = Image.Resampling.LANCZOS
ROUNDING = 0.3  # Pillow rounds to 8 bits after its horizontal pass, and we after our vertical one


@pytest.mark.parametrize("setting", KOHYA, ids=lambda s: f"{s['target'][0]}-{s['step']}-{s['upscale']}")
def test_buckets_equal_kohyas(setting):
    limits = (setting["min"], setting["max"]) if setting["upscale"] else (None, None)
    buckets = Buckets.around(tuple(setting["target"]), setting["step"], *limits, setting["upscale"])
    if setting["upscale"]:
        assert [list(size) for size in buckets.sizes] == setting["buckets"]
    assert len(setting["cases"]) == 300
    for width, height, *answer in setting["cases"]:
        if answer:
            assert buckets.choose((width, height)) == (tuple(answer[:2]), tuple(answer[2:]))
        else:
            with pytest.raises(Rejected, match="too small"):
                buckets.choose((width, height))


def test_default_limits_are_half_and_twice_the_target():
    assert [list(size) for size in Buckets.around((512, 512), 64, None, None, True).sizes] == KOHYA[0]["buckets"]


@pytest.fixture
def cat(tmp_path):
    image = real_photo("chelsea.png")  # 451x300
    return image, write(tmp_path / "cat", {"cat.png": image})


def fitted(cat, out, **options):
    build(cat[1], out, **options)
    return stored(out)["cat.png"]


def test_no_geometry_keeps_every_pixel(cat, out):
    assert distance(fitted(cat, out)["image"], cat[0]) == 0


def test_bucket_is_resized_then_cropped_at_half_the_excess(cat, out):
    sample = fitted(cat, out, buckets=256)
    assert (sample["width"], sample["height"], sample["crop_left"], sample["crop_top"]) == (320, 192, 0, 10)
    assert distance(sample["image"], cat[0].resize((320, 213), LANCZOS).crop((0, 10, 320, 202))) < ROUNDING


def test_no_upscale_only_crops_a_small_image(cat, out):
    assert distance(fitted(cat, out, buckets=512, no_upscale=True)["image"], cat[0].crop((1, 22, 449, 278))) == 0


@pytest.mark.parametrize("filter", ["lanczos", "bicubic", "box"])
def test_crop_agrees_with_pillow(cat, out, filter):
    expected = cat[0].resize((150, 100), Image.Resampling[filter.upper()]).crop((25, 0, 125, 100))
    assert distance(fitted(cat, out, size=100, filter=filter)["image"], expected) < ROUNDING


def test_area_agrees_with_opencv(cat, out):
    import cv2

    expected = cv2.resize(np.asarray(cat[0]), (90, 70), interpolation=cv2.INTER_AREA)
    assert distance(fitted(cat, out, size="90x70", fit="stretch", filter="area")["image"], expected) == 0


def test_short_side(cat, out):
    assert (
        distance(fitted(cat, out, size=100, fit="short-side")["image"], cat[0].resize((150, 100), LANCZOS)) < ROUNDING
    )


def test_pad_centres_on_the_background(cat, out):
    expected = Image.new("RGB", (128, 128), "red")
    expected.paste(cat[0].resize((128, 85), LANCZOS), (0, 21))
    assert distance(fitted(cat, out, size=128, fit="pad", background="red")["image"], expected) < ROUNDING


def test_wide_centres_on_a_black_square_and_drops_small_images(cat, out):
    write(cat[1], {"narrow.png": cat[0].resize((100, 100))})
    expected = Image.new("RGB", (128, 128))
    expected.paste(cat[0].resize((128, 85), LANCZOS).crop((0, 10, 128, 74)), (0, 32))
    assert distance(fitted(cat, out, size="128x64", fit="wide")["image"], expected) < ROUNDING
    assert rejects(out)["narrow.png"]["reason"] == "too small"


def test_a_large_jpeg_decoded_at_reduced_scale_is_not_shifted(tmp_path, out):
    source = write(tmp_path / "in", {"big.jpg": real_photo("coffee.png").resize((2403, 1605), LANCZOS)})
    build(source, out, size=128, image_format="png")
    expected = Image.open(source / "big.jpg").resize((192, 128), LANCZOS).crop((32, 0, 160, 128))
    assert distance(stored(out)["big.jpg"]["image"], expected) < 0.8


def test_any_size_fits_any_geometry():
    chance = np.random.default_rng(0)
    for _ in range(400):
        size, target = (tuple(int(2 ** chance.uniform(0, 8)) for _ in range(2)) for _ in range(2))
        fit, filter = chance.choice(["crop", "pad", "stretch"]), chance.choice(["lanczos", "box", "area", "bicubic"])
        geometry = Geometry(target, fit, filter=filter, background=(9, 9, 9))
        pixels = Picture(Image.new("RGB", size, (9, 9, 9))).render(geometry.place(size), geometry)
        assert pixels.shape == (target[1], target[0], 3)
        assert (pixels == 9).all(), (size, target, fit, filter)


def test_two_placements_make_one():
    first = Placement.cut((150, 100), (25, 0), (100, 100))
    second = Placement.cut((50, 50), (5, 10), (40, 30))
    assert second.after(first) == Placement.cut((75, 50), (18, 10), (40, 30))  # 12.5 rounds up
    assert Placement.whole((100, 100)).after(first) == first


def test_a_crop_of_a_padded_dataset_is_measured_from_the_image_and_not_from_the_padding(tmp_path, out):
    build([{"image": jpeg(0, (128, 96))}], tmp_path / "padded", size=128, fit="pad")
    build(tmp_path / "padded", out, size="128x32")
    build(tmp_path / "padded", tmp_path / "smaller", size=64)
    [cropped], [smaller] = stored(out).values(), stored(tmp_path / "smaller").values()
    assert (cropped["resized_height"], cropped["crop_top"]) == (96, 32)
    assert (smaller["resized_height"], smaller["crop_top"]) == (48, 0)
