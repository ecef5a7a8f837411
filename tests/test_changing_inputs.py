"""An input that changes, or a disk that fails, while a build reads it."""

import errno
import io
import os

import pyarrow
import pyarrow.parquet
import pytest
from helpers import Counting, build, column, jpeg, tarred, write, zipped

from shardwriter.errors import ChangedError, StorageError
from shardwriter.format.tar_reader import TarReader
from shardwriter.options import BuildOptions
from shardwriter.sources.kinds.iterable import IterableSource

COUNT = 400


def contents(first):
    images = [jpeg(first + n, (128, 128)) for n in range(4)]
    return {f"{n:03d}.jpg": images[n % 4].ljust(8192, b"\0") for n in range(COUNT)}


def as_shard(images):
    return tarred([pair for name, data in images.items() for pair in ((name, data), (name[:3] + ".json", "{}"))])


def as_parquet(images):
    pyarrow.parquet.write_table(pyarrow.table({"image": list(images.values())}), file := io.BytesIO(), row_group_size=8)
    return file.getvalue()


PACKERS = {
    "a.tar": tarred,
    "a.zip": zipped,
    "a.tgz": lambda c: tarred(c, "gz"),
    "0.tar": as_shard,
    "a.parquet": as_parquet,
}


class Interfering(Counting):
    """Does something once, in the middle of a build."""

    def __init__(self, after, action):
        super().__init__()
        self._after, self._action = after, action

    def encode(self, prepared):
        if self._action and self.seen + len(prepared) >= self._after:
            self._action()
            self._action = None
        return super().encode(prepared)


@pytest.mark.parametrize("name", PACKERS)
@pytest.mark.parametrize("after", [1, COUNT])
def test_an_archive_that_is_replaced_stops_the_build_and_a_rerun_takes_the_new_one(tmp_path, out, name, after):
    folder = write(tmp_path / "in", {name: PACKERS[name](contents(0)), "new": PACKERS[name](contents(100))})
    swap = Interfering(after, lambda: os.replace(folder / "new", folder / name))
    with pytest.raises(ChangedError, match=f"{name} has changed.*run the command again"):
        build(folder / name, out, encoders=[swap], shard_samples=50)
    assert not (out / "manifest.json").exists()
    build(folder / name, out, encoders=[swap], shard_samples=50)
    build(folder / name, tmp_path / "fresh", encoders=[swap], shard_samples=50)
    assert column(out, "raw") == column(tmp_path / "fresh", "raw")


def test_a_failing_disk_is_not_taken_for_a_damaged_tar():
    class Failing(io.BytesIO):
        def readinto(self, buffer):
            if self.tell() > 20_000:
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return super().readinto(buffer)

    with pytest.raises(StorageError, match="Input/output error"):
        list(TarReader(io.BufferedReader(Failing(tarred(contents(0)))), "a.tar"))


def test_an_iterables_file_that_is_rewritten_before_it_is_read(tmp_path):
    path = write(tmp_path, {"a.jpg": jpeg(0)}) / "a.jpg"
    (record,) = IterableSource("samples", [{"image": path}], BuildOptions()).records()
    os.utime(path, (1, 1))
    with pytest.raises(ChangedError, match=r"a\.jpg has changed"):
        record.load()
