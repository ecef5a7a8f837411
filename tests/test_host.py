"""As a library, shardwriter leaves a program's global settings alone, and builds the same whatever they are."""

import io
import json
import platform
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
from helpers import encoded, picture, rejects, stored, tree, write
from PIL import Image, PngImagePlugin

HUGE = (16320, 12240)  # a phone's 200 megapixels
CAPTION = "word " * 100_000 + "end"


def with_text(*texts):
    info = PngImagePlugin.PngInfo()
    for number, text in enumerate(texts):
        info.add_text(f"text{number}", text, zip=True)
    return encoded(picture(0).convert("RGBA"), "PNG", pnginfo=info)


def claiming(width, height):
    png, header = encoded(picture(0), "PNG"), struct.pack(">IIBBBBB", width, height, 8, 6, 0, 0, 0)
    return png[:16] + header + struct.pack(">I", zlib.crc32(b"IHDR" + header)) + png[33:]


def heic(image):
    pillow_heif = pytest.importorskip("pillow_heif")

    file = io.BytesIO()
    pillow_heif.from_pillow(image).save(file)
    return file.getvalue()


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """A folder of files that Pillow's or csv's settings bear on, and what the command line builds from it."""
    folder, huge = tmp_path_factory.mktemp("awkward"), Image.new("L", HUGE, 90)
    turned = Image.Exif()
    turned[0x0112] = 6
    small = {f"small.{kind}": picture(1) for kind in ("webp", "gif", "bmp", "avif", "tiff", "jp2", "ppm", "tga")}
    files = small | {
        "huge.jpg": encoded(huge, exif=turned),
        "huge.png": encoded(huge, "PNG", compress_level=1),
        "huge.tif": encoded(huge, "TIFF", compression="packbits"),
        "small.heic": heic(picture(2)),
        "text.png": with_text("x" * 5_000_000, "y" * 5_000_000),
        "bad-exif.jpg": encoded(picture(3), exif=b"Exif\0\0II*\0\x08\0\0\0\xff\xff"),
        "too-much-text.png": with_text("x" * 70_000_000),
        "too-many-pixels.png": claiming(20_000, 20_000),
        "far-too-many-pixels.png": claiming(90_000, 90_000),
        "cut.gif": encoded(picture(4), "GIF")[:-500],
        "cut.png": encoded(picture(4), "PNG")[:-500],
        "cut.heic": heic(picture(4))[:-50],
        "metadata.csv": f"file_name,text\nhuge.jpg,{CAPTION}",
    }
    source = write(folder / "in", files)
    out = folder / "command-line" / "out"
    command = [sys.executable, "-m", "shardwriter", "build", source, out, "--size", "64"]
    result = subprocess.run([*command, "--max-rejects", "1", "--quiet"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return source, out


def test_the_command_line_takes_large_inputs_and_keeps_to_our_own_limits(awkward):
    _, expected = awkward
    assert {path: reject["reason"] for path, reject in rejects(expected).items()} == {
        **dict.fromkeys(["too-much-text.png", "too-many-pixels.png", "far-too-many-pixels.png"], "too large"),
        **dict.fromkeys(["cut.gif", "cut.png", "cut.heic"], "truncated or damaged"),
    }
    assert stored(expected)["huge.jpg"]["caption"] == CAPTION


@pytest.mark.parametrize("manner", ["strict", "lax"])
def test_a_program_keeps_its_settings_and_gets_the_command_lines_dataset(awkward, manner):
    source, expected = awkward
    folder = source.with_name(manner)  # A dataset records the way to its source, so both must lie equally deep.
    command = [sys.executable, Path(__file__).with_name("host.py"), manner, source, folder]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout.splitlines()[-1]) == []
    assert "Warning" not in result.stderr
    assert tree(folder / "out") == tree(expected)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_the_command_line_tunes_its_own_allocator(photos, out):
    script = """
import sys
sys.addaudithook(lambda event, given: event == "ctypes.dlsym" and print(given[1]))
from shardwriter.cli import run
run()
"""
    result = subprocess.run([sys.executable, "-c", script, "build", photos, out], capture_output=True, text=True)
    assert "mallopt" in result.stdout.split()
