"""What `fuzz.py` runs: for each parser, a function that feeds it bytes, and valid inputs to start from."""

import atexit
import bz2
import gzip
import io
import json
import lzma
import shutil
import struct
import tarfile
import tempfile
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, PngImagePlugin

import shardwriter
from shardwriter.errors import ShardwriterError
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.foreign import Reading
from shardwriter.format.npy import from_npy, to_npy
from shardwriter.format.tar_reader import TarReader
from shardwriter.format.where import Filter
from shardwriter.imaging import codec, jpeg, png, primaries
from shardwriter.imaging.exif import without_metadata
from shardwriter.imaging.geometry import Geometry, Placement
from shardwriter.imaging.picture import Picture
from shardwriter.options import BuildOptions
from shardwriter.sources.kinds.shard_samples import ShardSample, ShardSamples
from shardwriter.sources.tables.read import read_labels, read_table

MOST_PIXELS = 1 << 18  # A larger image may rightly take long, so only its header is read.

warnings.simplefilter("ignore")  # Pillow, numpy and Python's parser warn of most inputs


class Target(NamedTuple):
    parse: Callable[[bytes], None]
    seeds: Callable[[], Iterator[bytes]]

    def run(self, data: bytes) -> None:
        with suppress(ShardwriterError):
            self.parse(data)


def parse_image(data: bytes) -> None:
    with suppress(ShardwriterError):
        Picture(without_metadata(data, "member"))
    picture = Picture(data)
    if picture.size[0] * picture.size[1] > MOST_PIXELS:
        return
    for image_format in ("jpg", "png"):
        if bare := picture.untouched(image_format):
            check_passed_through(data, bare)
    picture.text("parameters")
    small = Geometry((4, 4), "stretch")
    assert picture.render(small.place(picture.size), small).shape[:2] == (4, 4)
    picture.alpha()
    if jpeg.is_plain(data):  # as the loader reads other people's shards
        codec.decode_into(data, np.empty((*picture.size[::-1], 3), np.uint8))


def check_passed_through(original: bytes, bare: bytes) -> None:
    """A file that is stored without recompressing must load, show the same, and have no metadata left."""
    try:
        picture = Picture(original)
        loaded = np.empty((*picture.size[::-1], 3), np.uint8)
        codec.decode_into(bare, loaded)
        assert np.array_equal(loaded, codec.as_rgb(picture.render(Placement.whole(picture.size), Geometry())))
    except ShardwriterError as error:
        raise AssertionError("it was passed through, and does not decode") from error
    assert not Image.open(io.BytesIO(bare)).info.keys() & {"exif", "xmp", "icc_profile", "comment", "photoshop"}


def parse_png(data: bytes) -> None:
    """A changed chunk has a wrong checksum, which would end most runs early."""
    with suppress(ShardwriterError):
        parse_image(data)
    mended, at = bytearray(data), len(png.SIGNATURE)
    while (end := at + 8 + int.from_bytes(data[at : at + 4])) + 4 <= len(data):
        struct.pack_into(">I", mended, end, zlib.crc32(data[at + 4 : end]))
        at = end + 4
    if mended != data:
        parse_image(bytes(mended))


def saved(mode: str, image_format: str, **settings: Any) -> bytes:
    pixels = np.random.default_rng(0).integers(0, 256, (9, 17, 3), np.uint8)
    Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), image_format, **settings)
    return file.getvalue()


def exif() -> Image.Exif:
    tags = Image.Exif()
    tags[0x0112] = 6
    tags[0x8769] = {0xA001: 0xFFFF, 0xA005: {1: "R03"}}
    return tags


def jpeg_seeds() -> Iterator[bytes]:
    for mode in ("RGB", "L", "CMYK"):
        yield saved(mode, "JPEG", optimize=True)
        yield saved(mode, "JPEG", progressive=True, comment="text")
    yield saved("RGB", "JPEG", restart_marker_blocks=1, subsampling=0)
    yield saved("RGB", "JPEG", keep_rgb=True)
    yield saved("RGB", "JPEG", icc_profile=primaries.adobe_rgb())
    yield saved("RGB", "JPEG", xmp=b'<x tiff:Orientation="3"/>')
    yield saved("RGB", "MPO", save_all=True, append_images=[Image.new("RGB", (8, 8))])
    turned, thumbnail = saved("RGB", "JPEG", exif=exif()), b"JFXX\0\x10" + saved("L", "JPEG", optimize=True)
    yield turned[:20] + b"\xff\xe0" + (len(thumbnail) + 2).to_bytes(2) + thumbnail + turned[20:]


def png_seeds() -> Iterator[bytes]:
    for mode in ("RGB", "L", "RGBA", "LA", "P", "1"):
        yield saved(mode, "PNG")
    yield saved("L", "PNG", transparency=7)
    yield saved("RGB", "PNG", exif=exif(), compress_level=0)
    yield saved("RGB", "PNG", icc_profile=primaries.adobe_rgb())
    yield saved("RGB", "PNG", save_all=True, append_images=[Image.new("RGB", (17, 9))])
    for chunks in (
        {b"cICP": bytes([12, 13, 0, 1]), b"tEXt": b"parameters\0a fox"},
        {b"cICP": bytes([1, 8, 0, 0]), b"iTXt": b'XML:com.adobe.xmp\0\0\0\0\0<x tiff:Orientation="6"/>'},
        {b"cHRM": struct.pack(">8I", 31270, 32900, 64000, 33000, 21000, 71000, 15000, 6000), b"gAMA": b"\0\0\xb1\x8f"},
        {b"sRGB": b"\0", b"zTXt": b"parameters\0\0" + zlib.compress(b"a fox")},
    ):
        info = PngImagePlugin.PngInfo()
        for kind, content in chunks.items():
            info.add(kind, content)
        yield saved("RGB", "PNG", pnginfo=info)


def avif_seeds() -> Iterator[bytes]:
    yield saved("RGB", "AVIF")
    yield saved("RGBA", "AVIF", exif=exif())
    yield saved("L", "AVIF").replace(b"nclx\0\1\0\x0d", b"nclx\0\x09\0\x0e")


def parse_npy(data: bytes) -> None:
    array = from_npy(data)
    assert array.nbytes <= len(data)
    with suppress(ValueError):  # numpy's reader also refuses versions that it does not know
        expected = np.load(io.BytesIO(data))
        assert (array.shape, array.dtype.itemsize) == (expected.shape, expected.dtype.itemsize)


def npy_seeds() -> Iterator[bytes]:
    for array in (np.zeros(()), np.ones((2, 3), "f2"), np.array(["é"]), np.zeros(2, "u8,(2,)f4"), np.zeros(0, "M8[s]")):
        yield to_npy(array)
    for version in ((1, 0), (2, 0), (3, 0)):
        np.lib.format.write_array(file := io.BytesIO(), np.arange(6, dtype=">i2").reshape(2, 3).T, version)
        yield file.getvalue()


@cache
def small_dataset() -> StoredDataset:
    image = np.zeros((8, 16, 3), np.uint8)
    items = [{"image": image, "label": "fox", "score": 1.5, "lang": "en", "safe": True}, {"image": image}]
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    shardwriter.build(items, Path(folder, "out"), quiet=True)
    return StoredDataset.open(Path(folder, "out"))


def parse_filter(data: bytes) -> None:
    dataset = small_dataset()
    mask = Filter.parse(data.decode(errors="surrogateescape"), dataset).select(dataset, 0)
    assert (mask.dtype, mask.shape) == (bool, (dataset.manifest.samples,))


def filter_seeds() -> Iterator[bytes]:
    yield b"1 <= score < 2e3 or label == -1"
    yield b"lang == 'en' and not safe"
    yield b"'cat' in caption.lower() or source.startswith(('a/', 'b/'))"
    yield b"label_name in ['fox', None] and width > height"
    yield b"aspect >= 2 and metadata['score'] not in (0.2, True)"
    yield b'key not in {"a", "\\u00e9"} or (short_side is not None and repeats != 0x10)'


def parse_table(data: bytes) -> None:
    with suppress(ShardwriterError):
        list(read_table(data, "table", BuildOptions(), named_by_user=False))
    list(read_labels(data, "table", BuildOptions()))


def table_seeds() -> Iterator[bytes]:
    row = {"file_name": "a.jpg", "caption": ["a fox", "red"], "label": 1, "score": 1.5, "box": {"x": [1]}}
    yield b'file_name,caption,label,score\r\na.jpg,"a ""red"", fox",fox,1.5\r\nb.jpg,,cat,\r\n'
    yield "image\ttext\na.jpg\té\n".encode("utf-16")
    yield b"image_name| number| comment\na.jpg| 0| a fox\n"
    yield b"a.jpg 1\nb.jpg n01440764\n"
    yield f"{json.dumps(row)}\n{json.dumps(row)}\n".encode()
    for whole in (
        [row],
        {"a": {"caption": "a fox", "tags": "red, small"}, "b.jpg": "a cat"},
        {"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [{"image_id": 1, "caption": "a fox"}]},
        {"labels": [["a.png", 1], ["b.png", [0.5, 1]]]},
    ):
        yield json.dumps(whole).encode()


def parse_tar(data: bytes) -> None:
    """A changed header has a wrong checksum, which would end most runs early."""
    with suppress(ShardwriterError):
        read_tar(data)
    mended = bytearray(data)
    for at in range(0, len(data) - 511, 512):
        if data.startswith(b"ustar", at + 257):
            mended[at + 148 : at + 156] = b" " * 8
            mended[at + 148 : at + 155] = b"%06o\0" % sum(mended[at : at + 512])
    if mended != data:
        read_tar(bytes(mended))


def read_tar(data: bytes) -> None:
    # A real file allocates what it is asked to read, and a BytesIO only what it has.
    reader = TarReader(io.BufferedReader(io.BytesIO(data)), "a.tar")
    for member in reader:
        if not member.link and member.size <= 1 << 20:  # callers set their own limit
            assert len(reader.read(member)) == member.size

    shard = TarReader(io.BufferedReader(io.BytesIO(data)), "a.tar")
    small = (member for member in shard if member.size <= 1 << 20)
    for sample in ShardSamples(small, lambda member: partial(bytes, shard.read(member)), "a.tar", Reading()):
        if isinstance(sample, ShardSample):
            assert all(caption.strip() for caption in sample.described.captions)


def tar_seeds() -> Iterator[bytes]:
    for tar_format, name in ((tarfile.USTAR_FORMAT, "a"), (tarfile.GNU_FORMAT, "a" * 120), (tarfile.PAX_FORMAT, "é")):
        with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=tar_format) as tar:
            member, link = tarfile.TarInfo(f"{name}.txt"), tarfile.TarInfo("b/c.txt")
            member.size, link.type, link.linkname = 5, tarfile.SYMTYPE, f"../{name}.txt"
            tar.addfile(member, io.BytesIO(b"a fox"))
            tar.addfile(link)
            end = tar.offset + 1024
        yield file.getvalue()[:end]
    for compress in (gzip.compress, bz2.compress, lzma.compress):
        yield compress(file.getvalue())
    members = {"a.jpg": b"", "a.cls": b"3", "a.json": b'{"prompt": "x"}', "v1.5.png": b"", "v1.5.txt": b"an owl"}
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        for name, content in (members | {"b.png": b"", "b.txt.gz": gzip.compress(b"a fox")}).items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    yield file.getvalue()


TARGETS = {
    "jpeg": Target(parse_image, jpeg_seeds),
    "png": Target(parse_png, png_seeds),
    "avif": Target(parse_image, avif_seeds),
    "npy": Target(parse_npy, npy_seeds),
    "filter": Target(parse_filter, filter_seeds),
    "tables": Target(parse_table, table_seeds),
    "tar": Target(parse_tar, tar_seeds),
}
