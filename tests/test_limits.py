"""Small files that claim to be huge get a quick refusal, within 2 GB of address space."""

import bz2
import gzip
import resource
import struct
import subprocess
import sys
import tarfile
import zipfile
import zlib

import pytest
from helpers import jpeg, rejects, tarred, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a limit on address space")
MEGABYTE = bytes(1_000_000)
SOUND = {f"{n}.jpg": jpeg(n) for n in range(5)}


def limited(*arguments):
    result = subprocess.run(
        [sys.executable, "-m", "shardwriter", *map(str, arguments)],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30)),
        env={"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "2"},
        capture_output=True,
        text=True,
    )
    assert "Traceback" not in result.stderr, result.stderr
    return result


def zip_with(path, members):
    """`members` are (name, method, packed bytes, stated size). zipfile would work the last two out itself."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in SOUND.items():
            archive.writestr(name, data)
        for name, method, packed, size in members:
            archive.writestr(name, packed)
            archive.filelist[-1].compress_type, archive.filelist[-1].file_size = method, size
    return path


def header(name, size, kind=tarfile.REGTYPE):
    info = tarfile.TarInfo(name)
    info.size, info.type = size, kind
    return info.tobuf(tarfile.GNU_FORMAT)


def gzipped_zeros(megabytes):
    return gzip.compress(MEGABYTE) * megabytes


def test_a_zip_member_that_understates_its_size(tmp_path, out):
    packed = bz2.compress(MEGABYTE * 40)
    source = zip_with(tmp_path / "a.zip", [("bomb.jpg", zipfile.ZIP_BZIP2, packed, 1000)])
    assert limited("build", source, out, "--workers", 4).returncode == 0
    assert "size or CRC" in rejects(out)["bomb.jpg"]["detail"]


def test_zip_members_that_pack_a_thousandfold(tmp_path, out):
    packer = zlib.compressobj(wbits=-15)
    packed = (packer.compress(MEGABYTE) + packer.flush(zlib.Z_FULL_FLUSH)) * 960 + packer.flush()
    source = zip_with(
        tmp_path / "a.zip", [(f"big{n}.jpg", zipfile.ZIP_DEFLATED, packed, 960_000_000) for n in range(4)]
    )
    assert limited("build", source, out, "--workers", 4).returncode == 0
    assert [one["reason"] for one in rejects(out).values()] == ["too large"] * 4


@pytest.mark.parametrize("kind", [tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME])
def test_a_tar_header_of_gigabytes(tmp_path, out, kind):
    source = write(tmp_path, {"a.tar": header("x", 3 << 30, kind) + bytes(4096)}) / "a.tar"
    for command in (["build", source, out], ["index", source]):
        assert "a header has 3,221,225,472 bytes" in limited(*command).stderr


@pytest.mark.parametrize("source_type", ["tar", "webdataset"])
def test_a_caption_member_of_900_megabytes(tmp_path, out, source_type):
    size = 896_000_000  # a whole number of blocks
    start = tarred(SOUND).rstrip(b"\0")
    start += bytes(-len(start) % 512) + header("4.txt", size)
    data = gzip.compress(start) + gzipped_zeros(size // len(MEGABYTE)) + gzip.compress(bytes(1024))
    source = write(tmp_path, {"a.tgz": data}) / "a.tgz"
    assert "4 samples" in limited("build", source, out, "--source-type", source_type, "--workers", 4).stdout
    assert [one["reason"] for one in rejects(out).values()] == ["too large"]


def test_members_that_unpack_or_nest_without_end(tmp_path, out):
    members = {"a.jpg": jpeg(0), "a.json": "[" * 100_000, "b.jpg": jpeg(1), "b.txt.gz": gzipped_zeros(900)}
    source = write(tmp_path / "in", {"0.tar": tarred(SOUND | members)})
    for command in (["build", source, out, "--source-type", "webdataset", "--workers", 4], ["index", source]):
        shown = limited(*command).stdout
        assert ("5 samples" in shown, "nested more than 100" in shown, "unpacks to more than" in shown) == (True,) * 3


def test_a_negative_size_in_a_tar_does_not_loop(tmp_path, out):
    looping = bytearray(header("a.jpg", 0))
    looping[124:136] = struct.pack(">iq", -1, -512)
    looping[148:156] = b"%06o\0 " % (sum(looping[:148]) + 256 + sum(looping[156:]))
    assert "damaged" in limited("build", write(tmp_path, {"a.tar": bytes(looping) * 4}) / "a.tar", out).stderr
