"""A folder of images at any depth, local or remote, with captions in files beside them."""

import os
import unicodedata
from collections.abc import Sequence
from functools import partial

from shardwriter.errors import AccessError, Rejected
from shardwriter.imaging.formats import MAX_FILE_BYTES, is_image_name
from shardwriter.options import BuildOptions
from shardwriter.sources.captions import SIDECAR_EXTENSIONS, decode_text, split_captions
from shardwriter.sources.source import Content, Record, Source
from shardwriter.storage import File, Store
from shardwriter.storage.litter import is_hidden


class FolderSource(Source):
    kind = "folder"

    def __init__(self, name: str, store: Store, options: BuildOptions, destination: Store) -> None:
        super().__init__(name)
        self.remote = store.remote
        self._store, self._options = store, options
        self._destination = os.path.relpath(destination.root, store.root)  # it may lie inside the source

    def records(self) -> Sequence[Record]:
        images: list[File] = []
        sidecars: dict[str, list[File]] = {}
        for file in self._store.walk(lambda name: is_hidden(name) or name == self._destination):
            stem, extension = os.path.splitext(file.name)
            if is_image_name(file.name):
                images.append(file)
            elif extension[1:].lower() in SIDECAR_EXTENSIONS:
                sidecars.setdefault(_composed(stem), []).append(file)
            else:
                self.notes["other files skipped"] += 1

        records, claimed = [], set()
        for image in sorted(images, key=lambda file: _composed(file.name)):
            # a.jpg.txt comes before a.txt, so that a.jpg and a.png can differ.
            path = _composed(image.name)
            stem = path if path in sidecars else os.path.splitext(path)[0]
            claimed.add(stem)
            beside = sorted(sidecars.get(stem, ()), key=lambda file: not file.name.lower().endswith(".txt"))
            stamp = " ".join(file.stamp for file in (image, *beside))
            records.append(Record(path, stamp, partial(self._load, image, beside), image.size))
        self.notes["caption files without an image"] += sum(len(sidecars[s]) for s in sidecars.keys() - claimed)
        return records

    def _load(self, image: File, sidecars: Sequence[File]) -> Content:
        captions: list[str] = []
        for file in sidecars:
            text = decode_text(self._read(file), file.name, self._options.caption_encoding)
            captions += [new for new in split_captions(text, self._options.caption_per) if new not in captions]
        return Content(self._read(image), captions)

    def _read(self, file: File) -> bytes:
        # Any other failure stops the build, which then resumes. As a reject, an unplugged disk or
        # an expired token would silently cost the rest of the data.
        if not file.stamp:
            raise Rejected("unreadable", f"{file.name} is a broken link")
        if file.size > MAX_FILE_BYTES:
            raise Rejected("too large", f"{file.name} has {file.size:,} bytes; the limit is {MAX_FILE_BYTES:,}")
        try:
            return self._store.read(file.name)
        except AccessError:
            if self.remote:
                raise
            raise Rejected("unreadable", f"no permission to read {file.name}") from None


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)
