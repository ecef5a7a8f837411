"""Colour that a file gives by other means than an embedded profile, checked against published matrices."""

import io
import struct

import numpy as np
import pytest
from helpers import build, encoded, rejects, stored, tarred, write
from PIL import Image, ImageCms, PngImagePlugin
from test_images import swapped_profile

from shardwriter.building.stored.revision import may_decode_differently
from shardwriter.errors import Rejected
from shardwriter.imaging import heif
from shardwriter.imaging.geometry import Geometry, Placement
from shardwriter.imaging.picture import Picture
from shardwriter.imaging.profiles import copy_of
from shardwriter.loaders import Dataset

STORED = (180, 110, 70)
FLAT = Image.new("RGB", (32, 32), STORED)
# From linear light in each space to linear sRGB.
P3 = [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]]
BT2020 = [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
ADOBE = [[1.3984, -0.3984, 0], [0, 1, 0], [0, -0.0429, 1.0429]]
SAME = np.eye(3)


def srgb_curve(value):
    return ((value + 0.055) / 1.055) ** 2.4


def in_srgb(matrix, curve=srgb_curve):
    light = np.array(matrix) @ curve(np.array(STORED) / 255)
    return 255 * (1.055 * light ** (1 / 2.4) - 0.055)


def png_with(chunks, image=FLAT, **settings):
    info = PngImagePlugin.PngInfo()
    for kind, content in chunks.items():
        info.add(kind.encode(), content)
    return encoded(image, "PNG", pnginfo=info, **settings)


def named(kind, primaries, transfer, **settings):
    """A flat picture whose colour space is given by code points."""
    if kind.startswith("png"):
        image = FLAT.convert({"png": "RGB", "png-alpha": "RGBA", "png-palette": "RGB"}[kind])
        image = image.quantize(2) if kind == "png-palette" else image
        return png_with({"cICP": bytes([primaries, transfer, 0, 1])}, image, **settings)
    if kind == "heic":
        pytest.importorskip("pillow_heif").register_heif_opener()
        codes = {"color_primaries": primaries, "transfer_characteristics": transfer, "matrix_coefficients": 6}
        return encoded(FLAT, "HEIF", quality=95, full_range_flag=1, **codes, **settings)
    data = encoded(FLAT, "AVIF", quality=100, **settings)
    at = data.index(b"nclx") + 4
    return data[:at] + struct.pack(">HH", primaries, transfer) + data[at + 4 :]


def colour_of(source):
    picture = Picture(source)
    return picture.render(Placement.whole(picture.size), Geometry())[8, 8]


KINDS = ["png", "png-alpha", "png-palette", "avif", "heic"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("primaries", "transfer", "expected"),
    [
        (1, 13, STORED),
        (1, 1, STORED),
        (2, 2, STORED),
        (12, 13, in_srgb(P3)),
        (9, 13, in_srgb(BT2020)),
        (9, 14, in_srgb(BT2020, lambda value: ((value + 0.099) / 1.099) ** (1 / 0.45))),
        (1, 8, in_srgb(SAME, lambda value: value)),
    ],
)
def test_code_points_are_converted(kind, primaries, transfer, expected):
    assert np.abs(colour_of(named(kind, primaries, transfer)) - np.array(expected)).max() <= (1 if "png" in kind else 3)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("transfer", "told"), [(16, "HDR: .* PQ"), (18, "HDR: .* HLG"), (9, "unsupported colour")])
def test_what_srgb_cannot_hold_is_rejected_from_the_header(kind, transfer, told):
    with pytest.raises(Rejected, match=told):
        Picture(named(kind, 9, transfer))


def test_only_srgb_is_passed_through_and_hdr_is_counted(tmp_path, out):
    files = {"srgb.png": named("png", 1, 13), "p3.png": named("png", 12, 13), "pq.png": named("png", 9, 16)}
    assert build(write(tmp_path / "in", files), out, max_rejects=1).rejects == {"HDR": 1}
    assert "PQ" in rejects(out)["pq.png"]["detail"]
    assert stored(out)["srgb.png"]["raw"]["png"] == encoded(FLAT, "PNG")
    assert np.abs(stored(out)["p3.png"]["image"] - in_srgb(P3)).max() <= 1


def test_indexed_shards_are_converted_as_they_load(cli, tmp_path):
    shards = write(tmp_path / "theirs", {"0.tar": tarred({"a.png": named("png", 12, 13)})})
    assert cli("index", shards).status == 0
    assert np.abs(Dataset(shards)[0]["image"][:, 8, 8].numpy() - in_srgb(P3)).max() <= 1


def test_a_png_prefers_its_code_points_and_an_avif_its_profile():
    swapped = {"icc_profile": swapped_profile()}
    assert np.abs(colour_of(named("png", 12, 13, **swapped)) - in_srgb(P3)).max() <= 1
    assert np.abs(colour_of(named("png", 2, 2, **swapped)) - np.array(STORED[::-1])).max() <= 1
    assert np.abs(colour_of(named("avif", 12, 13, **swapped)) - np.array(STORED[::-1])).max() <= 3
    with pytest.raises(Rejected, match="PQ"):
        Picture(named("avif", 9, 16, **swapped))


def test_narrow_range_and_linear_grey():
    narrow = png_with({"cICP": bytes([1, 13, 0, 0])}, Image.new("RGB", (16, 16), (16, 235, 126)))
    assert colour_of(narrow).tolist() == [0, 255, 128]
    assert colour_of(png_with({"cICP": bytes([1, 8, 0, 1])}, Image.new("L", (16, 16), 128))).tolist() == [188]


@pytest.mark.parametrize("kind", ["png", "avif", "heic"])
def test_an_opened_image_keeps_its_colour(kind, out):
    opened = [Image.open(io.BytesIO(named(kind, *codes))) for codes in [(12, 13), (9, 18)]]
    build([{"image": image} for image in opened], out, image_format="png")
    assert np.abs(Dataset(out)[0]["image"][:, 16, 16].numpy() - in_srgb(P3)).max() <= 3
    assert "HLG" in (out / "rejects.jsonl").read_text()


def test_a_profile_that_names_pq_is_rejected():
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    struct.pack_into(">4sII", profile, profile.index(b"cprt"), b"cicp", len(profile), 12)
    profile += b"cicp" + bytes([0, 0, 0, 0, 9, 16, 0, 1])
    struct.pack_into(">I", profile, 0, len(profile))
    with pytest.raises(Rejected, match="PQ"):
        Picture(encoded(FLAT, icc_profile=bytes(profile)))


def test_the_chromaticities_of_a_png():
    def chunks(*green):
        return {
            "cHRM": struct.pack(">8I", 31270, 32900, 64000, 33000, *green, 15000, 6000),
            "gAMA": (45455).to_bytes(4),
        }

    adobe, srgb = chunks(21000, 71000), chunks(30000, 60000)
    assert np.abs(colour_of(png_with(adobe)) - in_srgb(ADOBE, lambda value: value**2.2)).max() <= 1
    for plain in (srgb, adobe | {"sRGB": b"\0"}, {"cHRM": bytes(32)}, {"gAMA": (100_000).to_bytes(4)}):
        assert Picture(png_with(plain)).untouched("png") == encoded(FLAT, "PNG")


@pytest.mark.parametrize(("space", "expected"), [(0xFFFF, in_srgb(ADOBE, lambda value: value**2.2)), (1, STORED)])
def test_a_camera_names_adobe_rgb_in_its_exif(space, expected):
    tags = Image.Exif()
    tags[0x8769] = {0xA001: space, 0xA005: {1: "R03"}}
    assert np.abs(colour_of(encoded(FLAT, exif=tags)) - np.array(expected)).max() <= 2


def box(kind, *parts):
    return struct.pack(">I4s", 8 + sum(map(len, parts)), kind) + b"".join(parts)


@pytest.mark.parametrize(("primary", "expected"), [(1, (12, 13)), (2, (9, 16)), (3, (12, 13)), (4, None)])
def test_the_colour_is_that_of_the_primary_item_or_its_tiles(primary, expected):
    """Item 1 is a tile, 2 the HDR rendition that a gain map gives, 3 a grid of tiles, and 4 has no colour."""
    colours = [box(b"colr", b"nclx", struct.pack(">HHHB", *codes, 6, 128)) for codes in ((9, 16), (12, 13))]
    associations = box(b"ipma", struct.pack(">4xI", 2), struct.pack(">HBB", 1, 1, 0x82), struct.pack(">HBB", 2, 1, 1))
    meta = box(
        b"meta",
        bytes(4),
        box(b"pitm", struct.pack(">4xH", primary)),
        box(b"iref", bytes(4), box(b"dimg", struct.pack(">HHH", 3, 1, 1))),
        box(b"iprp", box(b"ipco", *colours), associations),
    )
    points = heif.code_points(box(b"ftyp", b"avif") + meta)
    assert (points and points[:2]) == expected


def bmp_with(profile):
    """With the header of version 5, which Pillow does not write."""
    pixels = FLAT.tobytes("raw", "BGR")
    header = struct.pack("<IiiHH40x4s52xII4x", 124, *FLAT.size, 1, 24, b"DEBM", 124 + len(pixels), len(profile))
    return struct.pack("<2sI4xI", b"BM", 138 + len(pixels + profile), 138) + header + pixels + profile


def jp2_with(profile):
    data = encoded(FLAT, "JPEG2000")
    start, colour, end = (data.index(kind) - 4 for kind in (b"jp2h", b"colr", b"jp2c"))
    return data[:start] + box(b"jp2h", data[start + 8 : colour], box(b"colr", b"\2\0\0", profile)) + data[end:]


@pytest.mark.parametrize(("kind", "tagged"), [("BMP", bmp_with), ("JPEG2000", jp2_with)])
def test_profiles_that_pillow_does_not_report(kind, tagged):
    for data, expected in ((tagged(swapped_profile()), STORED[::-1]), (encoded(FLAT, kind), STORED)):
        for source in (data, copy_of(Image.open(io.BytesIO(data)))):
            assert np.allclose(colour_of(source), expected, atol=1)
            assert may_decode_differently(source) == (expected != STORED)
    assert Picture(tagged(swapped_profile()[:100])).broken_profile
