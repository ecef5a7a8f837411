"""MNIST's idx files, and those of its look-alikes. 28 pixels are padded to 32, as StyleGAN does."""

import math
import re
import struct
from collections.abc import Sequence

import numpy as np

from shardwriter.errors import BuildError
from shardwriter.format.tar_reader import READ_ERRORS, decompressed
from shardwriter.imaging.formats import MAX_FILE_BYTES
from shardwriter.messages import counted
from shardwriter.options import SourceOptions
from shardwriter.sources.kinds import FileKind
from shardwriter.sources.source import Content, LazyRecords, Record, Source
from shardwriter.sources.splits import choose_split
from shardwriter.storage import File, Store

# An idx file starts with this number plus its count of dimensions, and then has the size of each, all in 32 bits.
_UINT8_ARRAY = 0x800
_IMAGES_NAME = re.compile(r"images([-.])idx3(?=-ubyte(\.gz)?$)")
_LABELS_NAME = re.compile(r"labels[-.]idx1-ubyte(\.gz)?$")


class MnistSource(Source):
    kind = "MNIST"
    may_bring_keys = False

    def __init__(self, name: str, store: Store, files: Sequence[File], options: SourceOptions) -> None:
        super().__init__(name)
        # torchvision keeps each file both compressed and not. One of the two is enough.
        by_split = {_split_of(file.name): file for file in sorted(files)}
        self.split = choose_split(by_split, options.split, name)
        self.notes[f"files outside the split {self.split}"] = len(by_split) - 1
        self._store = store
        self._file = by_split[self.split]

    def also_reads(self, path: str) -> bool:
        return bool(_LABELS_NAME.search(path))

    def records(self) -> Sequence[Record]:
        images = self._read_array(self._file.name, dimensions=3)
        if images.shape[1:] == (28, 28):
            images = np.pad(images, ((0, 0), (2, 2), (2, 2)))
        labels = self._read_labels(len(images))

        def record(at: int) -> Record:
            content = Content(images[at, :, :, None])
            path = f"{self.split}/{at:06d}"
            return Record.holding(path, self._file.stamp, content, images[at].size, labels[at]).at_position()

        return LazyRecords(len(images), record)

    def _read_labels(self, count: int) -> Sequence[int | None]:
        """From the file that is named like that of the images, if there is one."""
        stem = _IMAGES_NAME.sub(r"labels\1idx1", self._file.name).removesuffix(".gz")
        for name in (stem, f"{stem}.gz"):
            if name != self._file.name and self._store.stat(name):
                labels: list[int] = self._read_array(name, dimensions=1).tolist()
                if len(labels) != count:
                    raise BuildError(
                        f"{self._file.name} has {counted(count, 'image')}, "
                        f"and {stem} has {counted(len(labels), 'label')}"
                    )
                return labels
        return [None] * count

    def _read_array(self, name: str, dimensions: int) -> np.ndarray:
        header = struct.Struct(f">{1 + dimensions}I")
        try:
            with self._store.open(name) as stored:
                file = decompressed(stored)
                magic, *shape = header.unpack(file.read(header.size))
                size = math.prod(shape)
                if magic != _UINT8_ARRAY + dimensions or size > MAX_FILE_BYTES:
                    raise ValueError(f"its header gives the type {magic:#x} and the shape {shape}")
                # Asking for one byte more makes `reshape` fail for a file that is too long, too.
                return np.frombuffer(file.read(size + 1), np.uint8).reshape(shape)
        except READ_ERRORS as error:
            raise BuildError(f"{self._store.describe(name)} is cut short or is not an idx file: {error}") from error


def _split_of(path: str) -> str:
    """`train` of train-images-idx3-ubyte. MNIST calls its test split t10k."""
    return re.sub("[-_.]?images.*", "", path.rpartition("/")[2]).replace("t10k", "test")


KIND = FileKind(
    name="mnist",
    title="MNIST",
    has_name=lambda path: bool(_IMAGES_NAME.search(path)),
    has_head=lambda head: head.startswith(struct.pack(">I", _UINT8_ARRAY + 3)),
    open=lambda store, files, options: MnistSource(store.name, store, files, options),
)
