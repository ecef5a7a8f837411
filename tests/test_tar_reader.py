"""The reader parses ordinary headers itself, and must see what tarfile sees."""

import io
import random
import tarfile

import pytest

from shardwriter.errors import DamagedError
from shardwriter.format.tar_reader import TarReader

NAMES = ["a.jpg", "b/c.txt", "é.jpg", "n" * 100, "long/" * 30 + "d.jpg", "sp ace.png", "\udcff.jpg"]


def some_tar(chance, format):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=format) as tar:
        for _ in range(30):
            info = tarfile.TarInfo(chance.choice(NAMES))
            info.type = chance.choice([tarfile.REGTYPE] * 6 + [tarfile.DIRTYPE, tarfile.LNKTYPE])
            info.linkname = "a.jpg" if info.islnk() else ""
            info.size = chance.choice([0, 1, 512, 700]) if info.isreg() else 0
            tar.addfile(info, io.BytesIO(chance.randbytes(info.size)))
    return file.getvalue()


def read(data):
    reader = TarReader(io.BufferedReader(io.BytesIO(data)), "a.tar")
    return [(member.name, member.link, reader.read(member)) for member in reader]


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("seed", range(3))
def test_it_gives_the_members_that_tarfile_gives(format, seed):
    data = some_tar(random.Random(seed), format)
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        files = [info for info in tar if not info.isdir()]
        expected = [(one.name, one.linkname, data[one.offset_data : one.offset_data + one.size]) for one in files]
    assert read(data) == expected


def test_a_cut_or_a_changed_header_is_damage_in_any_member():
    data = some_tar(random.Random(0), tarfile.USTAR_FORMAT)
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        starts = [info.offset for info in tar]
    for start in starts[1:]:
        flipped = data[:start] + bytes([data[start] ^ 1]) + data[start + 1 :]
        for damaged in (flipped, data[:start], data[: start - 1], data[: start + 200]):
            with pytest.raises(DamagedError):
                read(damaged)
