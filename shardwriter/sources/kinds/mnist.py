"""MNIST's idx files, and those of its look-alikes. 28 pixels are padded to 32, as StyleGAN does."""

import math
import re
import struct
from collections.abc import Sequence

import numpy as np

from shardwriter.errors import BuildError
from shardwriter.format.tar_reader import READ_ERRORS, decompressed
from shardwriter.imaging.formats import MAX_FILE_BYTES
from shardwriter.options import SourceOptions
from shardwriter.sources.source import Content, LazyRecords, Record, Source
from shardwriter.sources.splits import choose_split
from shardwriter.storage import File, Store

MAGIC = b"\0\0\x08\x03"
IMAGES_NAME = re.compile(r"images([-.])idx3(?=-ubyte(\.gz)?$)")


class MnistSource(Source):
    kind = "MNIST"

    def __init__(self, name: str, store: Store, files: Sequence[File], options: SourceOptions) -> None:
        super().__init__(name)
        # torchvision keeps each file both compressed and not.
        by_split = {
            re.sub("[-_.]?images.*", "", file.name.rpartition("/")[2]).replace("t10k", "test"): file
            for file in sorted(files)
        }
        self.split = choose_split(by_split, options.split, name)
        self.notes[f"files outside the split {self.split}"] = len(by_split) - 1
        self._store, self._file = store, by_split[self.split]

    def records(self) -> Sequence[Record]:
        images = self._array(self._file.name, 3)
        images = np.pad(images, ((0, 0), (2, 2), (2, 2))) if images.shape[1:] == (28, 28) else images
        stem = IMAGES_NAME.sub(r"labels\1idx1", self._file.name).removesuffix(".gz")
        beside = (self._store.stat(name) for name in (stem, f"{stem}.gz") if name != self._file.name)
        file = next(filter(None, beside), None)
        labels = self._array(file.name, 1).tolist() if file else [None] * len(images)
        if len(labels) != len(images):
            raise BuildError(f"{self._file.name} has {len(images):,} images, and {stem} has {len(labels):,} labels")

        def record(at: int) -> Record:
            content = Content(images[at, :, :, None])
            return Record.holding(f"{self.split}/{at:06d}", self._file.stamp, content, images[at].size, labels[at])

        return LazyRecords(len(images), record)

    def _array(self, name: str, dimensions: int) -> np.ndarray:
        try:
            with self._store.open(name) as stored:
                file = decompressed(stored)
                magic, *shape = struct.unpack(f">{1 + dimensions}I", file.read(4 + 4 * dimensions))
                if magic != 0x800 + dimensions or math.prod(shape) > MAX_FILE_BYTES:
                    raise ValueError(f"its header gives the type {magic:#x} and the shape {shape}")
                return np.frombuffer(file.read(math.prod(shape) + 1), np.uint8).reshape(shape)
        except READ_ERRORS as error:
            raise BuildError(f"{self._store.describe(name)} is cut short or is not an idx file: {error}") from error
