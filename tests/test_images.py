"""Image files as people have them, each checked by its pixel values."""

import io
import multiprocessing
import struct
import zlib

import numpy as np
import pytest
from helpers import build, distance, encoded, picture, real_photo, rejects, stored, tarred, write
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from shardwriter.errors import Rejected
from shardwriter.imaging import memory_budget
from shardwriter.imaging.exif import without_metadata
from shardwriter.imaging.picture import Picture
from shardwriter.loaders import Dataset


@pytest.fixture
def built(tmp_path, out):
    def run(contents, **options):
        run.manifest = build(
            write(tmp_path / "in", contents), out, **{"image_format": "png", "max_rejects": 1} | options
        )
        return {name: sample["image"] for name, sample in stored(out).items()}

    return run


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def swapped_profile():
    """sRGB with its red and blue primaries exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_every_orientation_is_upright_before_it_is_bucketed(built, format):
    photo = real_photo("chelsea.png")
    files = {f"{n}.jpg": encoded(photo, format, exif=exif(n)) for n in range(1, 9)}
    images = built(files, buckets=128, bucket_step=32)
    for name, data in files.items():
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        resized, box = ((160, 106), (0, 5, 160, 101)) if name < "5" else ((106, 160), (5, 0, 101, 160))
        assert distance(images[name], upright.resize(resized, Image.Resampling.LANCZOS).crop(box)) < 0.4, name


def test_a_turned_jpeg_is_not_turned_again_by_its_reader(built, out):
    built({"a.jpg": encoded(picture(0, (60, 40)), exif=exif(6))}, image_format="jpg")
    image = Image.open(io.BytesIO(stored(out)["a.jpg"]["raw"]["jpg"]))
    assert image.size == (40, 60)
    assert not image.getexif()


@pytest.mark.parametrize(("background", "behind"), [("white", (255, 255, 255)), ("#0000ff", (0, 0, 255))])
def test_transparency_is_composited(built, background, behind):
    palette = Image.new("P", (8, 8), 1)
    palette.putpalette([0, 0, 0, 200, 0, 0])
    images = built(
        {
            "rgba.png": Image.new("RGBA", (8, 8), (200, 0, 0, 0)),
            "half.png": Image.new("RGBA", (8, 8), (0, 0, 0, 128)),
            "grey.png": Image.new("LA", (8, 8), (10, 0)),
            "palette.png": encoded(palette, "PNG", transparency=1),
            "keyed.png": encoded(Image.new("L", (8, 8), 7), "PNG", transparency=7),
            "deep.png": encoded(Image.new("I;16", (8, 8), 700), "PNG", transparency=700),
        },
        background=background,
    )
    for name, image in images.items():
        expected = np.array(behind) * (127 / 255 if name == "half.png" else 1)
        assert np.abs(image[0, 0] - expected).max() <= 1, name


def test_profiles_are_converted_and_a_broken_one_is_counted(built, out):
    red = Image.new("RGB", (16, 16), (220, 30, 30))
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    files = {
        "swapped.jpg": encoded(red, icc_profile=swapped_profile()),
        "swapped.png": encoded(red, "PNG", icc_profile=swapped_profile()),
        "srgb.jpg": encoded(red, icc_profile=srgb),
        "broken.jpg": encoded(red, icc_profile=b"nonsense" * 20),
    }
    for name, image in built(files, image_format="jpg").items():
        assert np.abs(image[8, 8] - np.array((30, 30, 220) if "swapped" in name else (220, 30, 30))).max() <= 3, name
    assert built.manifest.notes["broken colour profiles ignored"] == 1
    assert stored(out)["srgb.jpg"]["raw"]["jpg"] == encoded(red)  # it was not compressed again


def test_cmyk_and_misnamed_files(built):
    colour = Image.new("RGB", (16, 16), (200, 100, 50))
    images = built({"cmyk.jpg": encoded(colour.convert("CMYK")), "really-png.JPEG": encoded(colour, "PNG")})
    assert distance(images["cmyk.jpg"], colour) < 2
    assert distance(images["really-png.JPEG"], colour) == 0


def test_sixteen_bit_grey_is_scaled_and_stays_grey(built):
    deep = Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16))
    for image in built({"a.png": deep, "b.tif": deep, "c.pgm": deep}).values():
        assert image.tolist() == [[0, 100, 255]]


def test_the_first_frame_is_taken(built):
    first, second = Image.new("RGB", (16, 16), "red"), Image.new("RGB", (16, 16), "blue")
    formats = {"a.gif": "GIF", "a.tif": "TIFF", "a.png": "PNG", "a.webp": "WEBP", "a.mpo": "MPO"}
    images = built(
        {name: encoded(first, kind, save_all=True, append_images=[second]) for name, kind in formats.items()}
    )
    assert images.keys() == formats.keys()
    assert all(distance(image, first) < 2 for image in images.values())


@pytest.mark.parametrize("options", [{"image_format": "jpg"}, {"size": 32}])
def test_bad_files_are_rejected_with_their_reason(built, out, options):
    photo = real_photo("chelsea.png")
    jpeg, png = encoded(photo), encoded(photo, "PNG")
    files = {
        "good.jpg": jpeg,
        "cut.jpg": jpeg[: len(jpeg) // 2],
        "cut-and-closed.jpg": jpeg[: len(jpeg) // 2] + b"\xff\xd9",
        "cut-progressive.jpg": encoded(photo, progressive=True)[:-3000],
        "cut.png": png[: len(png) // 2],
        "empty.jpg": b"",
        "page.jpg": b"<html>404</html>",
    }
    assert list(built(files, **options)) == ["good.jpg"]
    reasons = {path: reject["reason"] for path, reject in rejects(out).items()}
    assert reasons == dict.fromkeys(list(files)[1:5], "truncated or damaged") | {
        "empty.jpg": "empty file",
        "page.jpg": "not an image",
    }


@pytest.mark.parametrize("progressive", [False, True])
def test_an_unchanged_jpeg_keeps_its_data_and_loses_its_metadata(built, out, progressive):
    tags = exif(1)
    tags.get_ifd(0x8825)[2] = (48.0, 51.0, 29.0)
    tags[0x013B] = "SECRET artist"
    photo = real_photo("chelsea.png")
    private = encoded(photo, exif=tags, xmp=b"<x>SECRET</x>", comment="SECRET", progressive=progressive) + b"SECRET"
    built({"a.jpg": private}, image_format="auto")
    assert stored(out)["a.jpg"]["raw"]["jpg"] == encoded(photo, progressive=progressive)


def test_a_jpeg_with_stray_bytes_between_its_segments_is_read(built):
    clean = encoded(picture(0))
    at = clean.index(b"\xff\xdb")
    images = built({"stray.jpg": clean[:at] + b"\0\0\0" + clean[at:]}, image_format="auto")
    assert distance(images["stray.jpg"], picture(0)) < 3


def segment(marker, content):
    return struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content


THUMBNAIL = encoded(picture(1, (8, 8)), comment="SECRET")
BEFORE_THE_EXIF = {
    "JFXX thumbnail": segment(0xE0, b"JFXX\0\x10" + THUMBNAIL),
    "Photoshop thumbnail": segment(0xED, b"Photoshop 3.0\0" + THUMBNAIL),
    "comment": segment(0xFE, b"SECRET \xff\xda"),
    "padding": segment(0xFE, b"SECRET \xff\xda") + b"\xff\xff",
    "stray bytes": segment(0xFE, b"\xff\xda") + b"SECRET",
}


@pytest.mark.parametrize("first", BEFORE_THE_EXIF)
def test_no_segment_hides_an_orientation_or_a_profile(built, cli, tmp_path, out, first):
    photo = picture(0, (60, 40))
    plain = encoded(photo)
    files = {"plain.jpg": plain, "turned.jpg": encoded(photo, exif=exif(6))}
    files["swapped.jpg"] = encoded(photo, icc_profile=swapped_profile())
    files = {name: data[:20] + BEFORE_THE_EXIF[first] + data[20:] for name, data in files.items()}
    expected = {"plain": photo, "turned": photo.rotate(-90, expand=True), "swapped": np.asarray(photo)[..., ::-1]}
    for name, image in built(files, image_format="jpg").items():
        assert distance(image, expected[name.removesuffix(".jpg")]) < 5, name
    assert stored(out)["plain.jpg"]["raw"]["jpg"] == plain
    shards = write(tmp_path / "theirs", {"0.tar": tarred(files)})
    assert cli("index", shards).status == 0
    for sample in Dataset(shards):
        assert distance(sample["image"].permute(1, 2, 0).numpy(), expected[sample["key"].removeprefix("0/")]) < 5


def test_nothing_private_survives_anywhere_in_a_jpeg(built, out):
    clean = encoded(picture(0), progressive=True)
    second_scan = clean.index(b"\xff\xda", clean.index(b"\xff\xda") + 2)
    hidden = {
        "exif": segment(0xE1, b"Exif\0\0SECRET"),
        "jfif": segment(0xE0, b"JFIF\0\1\1\0\0\1\0\1\2\1SECRET"),
        "lines": segment(0xDC, b"SECRET"),
        "extension": segment(0xF7, b"SECRET"),
        "stray": b"SECRET",
    }
    places = {"header": 20, "scans": second_scan, "end": len(clean) - 2}
    files = {
        f"{name} {place}.jpg": clean[:at] + data + clean[at:]
        for name, data in hidden.items()
        for place, at in places.items()
    }
    assert {"exif scans.jpg", "lines header.jpg", "stray header.jpg"} <= built(files, image_format="jpg").keys()
    assert [name for name, sample in stored(out).items() if b"SECRET" in sample["raw"]["jpg"]] == []


def test_a_thumbnail_does_not_stand_in_for_the_end_of_a_cut_jpeg(built, out):
    whole = encoded(picture(0), progressive=True)
    cut = whole[:20] + BEFORE_THE_EXIF["JFXX thumbnail"] + whole[20 : whole.rindex(b"\xff\xda")]
    assert list(built({"whole.jpg": whole, "cut.jpg": cut}, image_format="jpg")) == ["whole.jpg"]
    assert rejects(out)["cut.jpg"]["reason"] == "truncated or damaged"


def located(orientation):
    tags = exif(orientation)
    tags.get_ifd(0x8825)[2] = (48.0, 51.0, 29.0)
    tags[0x013B] = "SECRET"
    return tags


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_a_further_picture_looks_the_same_without_its_metadata(format, orientation):
    data = encoded(picture(0), format, exif=located(orientation), xmp=b"SECRET", icc_profile=swapped_profile())
    bare = without_metadata(data, "reference.jpg")
    before, after = (Image.open(io.BytesIO(one)) for one in (data, bare))
    assert b"SECRET" not in bare
    assert dict(after.getexif()) == ({} if orientation == 1 else {0x0112: 6})
    assert (after.info["icc_profile"], after.tobytes()) == (before.info["icc_profile"], before.tobytes())


@pytest.mark.parametrize("format", ["WEBP", "TIFF", "AVIF"])
def test_a_further_picture_that_cannot_lose_its_position_is_rejected(format):
    for harmless in (encoded(picture(0), format), b"RIFF....WAVE", b"text"):
        assert without_metadata(harmless, "reference.x") == harmless
    with pytest.raises(Rejected, match=r"GPS position: .* --drop reference\.x"):
        without_metadata(encoded(picture(0), format, exif=located(1).tobytes()), "reference.x")


def chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def test_an_unchanged_png_keeps_its_data_and_loses_the_rest(built, out):
    info = PngImagePlugin.PngInfo()
    info.add_text("Author", "SECRET")
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    built({"a.png": encoded(picture(0), "PNG", pnginfo=info, icc_profile=srgb) + b"SECRET"})
    assert stored(out)["a.png"]["raw"]["png"] == encoded(picture(0), "PNG")


def test_a_png_with_right_checksums_and_wrong_content_is_never_stored_as_it_is(built, out):
    row = b"\0" + bytes(range(120))
    streams = {
        "sound": zlib.compress(row * 20),
        "a row short": zlib.compress(row * 19 + row[:50]),
        "a row more": zlib.compress(row * 21),
        "no such filter": zlib.compress(row * 19 + b"\5" + row[1:]),
        "cut stream": zlib.compress(row * 20)[:-30],
        "wrong adler": zlib.compress(row * 20)[:-4] + bytes(4),
        "small window": b"\x08\x1d" + zlib.compress(row * 20)[2:],
    }
    start = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">IIBBBBB", 40, 20, 8, 2, 0, 0, 0))
    files = {f"{name}.png": start + chunk(b"IDAT", data) + chunk(b"IEND", b"") for name, data in streams.items()}
    files["second header.png"] = start + chunk(b"IHDR", streams["sound"]) + chunk(b"IEND", b"")
    files["wrong crc.png"] = files["sound.png"][:-16] + bytes(4) + files["sound.png"][-12:]
    built(files)
    assert [name for name, one in stored(out).items() if one["raw"]["png"] == files[name]] == ["sound.png"]
    assert {"no such filter.png", "cut stream.png", "second header.png"} <= rejects(out).keys()


def test_an_orientation_after_the_pixels_of_a_png_counts(built):
    plain, xmp = encoded(picture(0, (60, 40)), "PNG"), b'XML:com.adobe.xmp\0\0\0\0\0<x tiff:Orientation="6"/>'
    images = built({"a.png": plain[:-12] + chunk(b"iTXt", xmp) + plain[-12:]})
    assert distance(images["a.png"], picture(0, (60, 40)).rotate(-90, expand=True)) == 0


def test_the_orientation_of_a_png_is_read_without_decoding_it():
    """A few bytes can claim a gigabyte of pixels."""
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 20_000, 10_000, 8, 2, 0, 0, 0))
    tags = chunk(b"eXIf", exif(6).tobytes().removeprefix(b"Exif\0\0"))
    data = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b"no pixels") + tags + chunk(b"IEND", b"")
    assert Picture(data).size == (10_000, 20_000)


def test_a_large_text_chunk_is_read(built):
    info = PngImagePlugin.PngInfo()
    info.add_text("workflow", "x" * 5_000_000, zip=True)
    assert distance(built({"a.png": encoded(picture(0), "PNG", pnginfo=info)})["a.png"], picture(0)) == 0


def test_a_200_megapixel_photo_works_and_a_larger_claim_is_rejected_undecoded(built, out):
    header = struct.pack(">IIBBBBB", 20_000, 20_000, 8, 2, 0, 0, 0)
    png = encoded(picture(0), "PNG")
    bomb = png[:16] + header + struct.pack(">I", zlib.crc32(b"IHDR" + header)) + png[33:]
    images = built({"phone.jpg": encoded(Image.new("L", (16320, 12240), 90)), "bomb.png": bomb}, size=64)
    assert distance(images["phone.jpg"], np.full((64, 64), 90)) < 1
    assert rejects(out)["bomb.png"]["reason"] == "too large"


def test_auto_follows_most_of_the_source_with_one_member_name(built, out):
    built({"a.png": picture(0), "b.png": picture(1), "c.jpg": picture(2)}, image_format="auto")
    assert {tuple(sorted(sample["raw"])) for sample in stored(out).values()} == {("cls", "json", "png", "txt")}


def test_an_avif_with_a_damaged_header_is_a_reject_while_the_format_is_chosen(built, out):
    damaged = encoded(picture(0), "AVIF").replace(b"av01", b"xxxx")
    assert list(built({"a.avif": damaged, "b.jpg": picture(1)}, image_format="auto")) == ["b.jpg"]
    assert rejects(out)["a.avif"]["reason"] == "truncated or damaged"


def test_webp_is_stored(built):
    assert distance(built({"a.png": picture(0)}, image_format="webp")["a.png"], picture(0)) < 4


def test_every_real_format_builds(corpus, out):
    manifest = build(corpus / "formats", out, image_format="png")
    samples = {name: sample["image"] for name, sample in stored(out).items()}
    assert not manifest.rejects
    assert samples.keys() == {
        str(path.relative_to(corpus / "formats")) for path in (corpus / "formats").rglob("*.*") if path.suffix != ".txt"
    }
    for n in range(2, 9):
        assert distance(samples[f"exif_orientation/Portrait_{n}.jpg"], samples["exif_orientation/Portrait_1.jpg"]) < 6
    for name in (name for name in samples if name.startswith("pillow/avif/rot")):
        assert distance(samples[name], samples["pillow/avif/rot0mir0.avif"]) < 10, name
    assert distance(samples["pillow/hopper.Lab.tif"], samples["pillow/hopper.tif"]) < 8
    # Each of these is transparent in its corner, at every depth and in every colour type.
    for name in (name for name in samples if name.startswith(("pngsuite/tb", "pngsuite/tp1"))):
        assert (samples[name][0, 0] == 255).all(), name


def test_a_lower_quality_is_applied_even_where_nothing_else_changes(built, out):
    built({"a.jpg": encoded(real_photo("chelsea.png"))}, image_format="auto", quality=30)
    assert len(stored(out)["a.jpg"]["raw"]["jpg"]) < len(encoded(real_photo("chelsea.png"), quality=35))


def test_an_unchanged_png_keeps_its_data_and_loses_its_text(built, out):
    info = PngImagePlugin.PngInfo()
    info.add_text("Author", "SECRET")
    built({"a.png": encoded(picture(0), "PNG", pnginfo=info, dpi=(300, 300))})
    assert stored(out)["a.png"]["raw"]["png"] == encoded(picture(0), "PNG")


def test_a_child_forked_while_a_large_image_decodes_can_decode_its_own():
    def decode():
        with memory_budget.decoding(memory_budget.BUDGET_BYTES):
            pass

    with memory_budget.decoding(memory_budget.BUDGET_BYTES):
        child = multiprocessing.get_context("fork").Process(target=decode, daemon=True)
        child.start()
        child.join(60)
    assert child.exitcode == 0
