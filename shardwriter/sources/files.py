"""Image files in a folder, a zip or a tar, with captions and labels from what lies around them."""

import re
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from shardwriter.errors import OptionError, Rejected
from shardwriter.format.captions import SIDECAR_EXTENSIONS, read_sidecar
from shardwriter.format.sample import COMPANIONS, string_code
from shardwriter.imaging.formats import is_image, is_image_name
from shardwriter.options import BuildOptions, flag_of
from shardwriter.sources import folders
from shardwriter.sources.companions import CompanionFolder
from shardwriter.sources.sidecars import ByName, stem_of
from shardwriter.sources.source import Content, LazyRecords, Record, Source, in_order
from shardwriter.sources.tables.join import Joined, TableUse, is_own_table
from shardwriter.sources.trees.folder import FolderTree
from shardwriter.sources.trees.tree import Read, Tree

_ARCHIVES = ("zip", "tar", "tgz", "gz", "7z", "rar")
_SYNSET = re.compile(r"n\d{8}(?=$|_)")
_LEFT_OUT_OF_IMAGENET = "n06596364_9591.JPEG"  # as latent-diffusion does


class FilesSource(Source):
    def __init__(self, name: str, tree: Tree, options: BuildOptions) -> None:
        super().__init__(name)
        self.kind, self.remote, self.paths_may_repeat = tree.kind, tree.remote, tree.sequential
        self._tree, self._options, self._own_name = tree, options, name
        self.table_uses: dict[str, TableUse] = {}
        self.root = tree.store.root if isinstance(tree, FolderTree) else ""
        named = {name: getattr(options, name) for name in COMPANIONS if getattr(options, name) not in (None, "alpha")}
        self._companions = {name: CompanionFolder(location, tree, options) for name, location in named.items()}

    def records(self) -> Sequence[Record] | Iterator[Record]:
        tree, options = self._tree, self._options
        images, sidecars, tables = self._sort_files()
        if not len(images):
            return []
        self._joined = Joined(tree, images, tables, self._own_name, options, self.notes)
        self.metadata_types, self.table_uses = self._joined.types, self._joined.uses

        # a.jpg.txt comes before a.txt, so that a.jpg and a.png can differ.
        names, stems = (_codes(tree, images, form) for form in (str, stem_of))
        own = [some.find(names) for some in sidecars]
        self._sidecars = np.where(np.max(own, axis=0) >= 0, own, [some.find(stems) for some in sidecars]).T
        claimed = np.zeros(len(tree), bool)
        claimed[self._sidecars[self._sidecars >= 0]] = True
        self.notes["caption files without an image"] += sum(map(len, sidecars)) - int(claimed.sum())
        del names, stems, own, sidecars, claimed

        self._images = images
        taken = self._choose(images)
        if tree.sequential:
            self.total = len(taken)
            return self._stream(taken)
        return LazyRecords(len(taken), lambda at: self._record(int(taken[at])))

    def _sort_files(self) -> tuple[np.ndarray, list[ByName], list[int]]:
        """The images in the order of their paths, the sidecars of each extension, and the tables."""
        tree, options = self._tree, self._options
        found, tables, longest = array("q"), [], 1
        sidecars = {extension: ByName() for extension in SIDECAR_EXTENSIONS}
        apart = tuple(folder.inside for folder in self._companions.values() if folder and folder.inside)
        for file in range(len(tree)):
            path = tree.path(file)
            stem = stem_of(path)
            if apart and path.startswith(apart):
                continue
            if is_image_name(path) or (stem == path and not tree.sequential and _is_image(tree.reader(file))):
                found.append(file)
                longest = max(longest, len(_sortable(path)))
            elif (extension := path[len(stem) + 1 :].lower()) in sidecars:
                sidecars[extension].add(stem, file)
            elif is_own_table(path) and "none" not in (options.captions or ()):
                tables.append(file)
            else:
                self.notes["archives skipped" if extension in _ARCHIVES else "other files skipped"] += 1
        paths = np.fromiter((_sortable(tree.path(file)) for file in found), f"S{longest}", len(found))
        return np.array(found, np.int32)[np.argsort(paths, kind="stable")], list(sidecars.values()), tables

    def _choose(self, images: np.ndarray) -> np.ndarray:
        """Settle the split and what each folder means, and give the positions of the images to take."""
        tree, options, joined = self._tree, self._options, self._joined
        for name, companions in self._companions.items():
            if not companions and (value := getattr(options, name)) not in joined.companion_columns:
                raise OptionError(f"{flag_of(name)} {value} is neither a folder of images nor a column of a table")
        listed = (
            [at for at in range(len(images)) if int(images[at]) not in joined.companion_files]
            if joined.companion_files
            else range(len(images))
        )
        parts, split = folders.in_split(
            {tree.path(images[at]).rpartition("/")[0] for at in listed}, options.split, self.name
        )
        if options.source_type == "kohya":
            self._folders = folders.kohya_folders(parts, self._own_name)
        elif options.labels in ("auto", "folders") and not (joined.has_labels and options.labels == "auto"):
            self._folders = folders.class_folders(parts, insist=options.labels == "folders")
        else:
            self._folders = dict.fromkeys(parts, folders.Folder())

        taken, synsets, plain = array("i"), set(), options.source_type == "kohya" or options.labels != "auto"
        for at in listed:
            folder, _, name = tree.path(images[at]).rpartition("/")
            if folder not in self._folders:
                self.notes[f"images outside the split {split}"] += 1
            elif name == _LEFT_OUT_OF_IMAGENET:
                self.notes[f"images left out: {name}"] += 1
            elif not self._folders[folder].repeats:
                self.notes["images left out by 0 repeats"] += 1
            else:
                taken.append(at)
                if not plain:
                    synsets.add(_synset(self._folders[folder].label or name))
        self._by_synset = bool(synsets) and None not in synsets and not joined.has_labels
        ids = synsets if self._by_synset else {one.label for one in self._folders.values()} | joined.class_ids
        self.classes = {name: name for name in in_order(filter(None, ids))}
        self._describe(split, [some[-1] for some in parts.values() if some])
        return np.frombuffer(taken, np.int32)

    def _describe(self, split: str | None, last_parts: list[str]) -> None:
        by_synset = bool(self.classes) and all(map(_synset, self.classes))
        self.captions_are_classes = self._options.source_type == "imagenet" or by_synset
        if self._options.source_type == "kohya":
            self.kind += " with kohya's repeats"
        elif self.captions_are_classes:
            self.kind = f"ImageNet {self.kind}"
        elif any(folder.label for folder in self._folders.values()):
            self.kind += " of class folders"
        self.kind += "".join(f" with {name}" for name in self._joined.names[:1])
        self.split = split
        if (
            self._options.source_type != "kohya"
            and last_parts
            and all(re.match(r"[1-9]\d{0,2}_", one) for one in last_parts)
        ):
            self.notes["folders named like kohya's, whose repeats need --source-type kohya"] = len(last_parts)

    def _stream(self, taken: np.ndarray) -> Iterator[Record]:
        places = np.full(len(self._tree), -1, np.int32)
        places[self._images[taken]] = taken
        for file, read in self._tree.stream(lambda file: places[file] >= 0):
            yield self._record(int(places[file]), read)

    def _record(self, at: int, read: Read | None = None) -> Record:
        tree, file = self._tree, int(self._images[at])
        path = tree.path(file)
        folder_name, _, name = path.rpartition("/")
        folder, row = self._folders[folder_name], self._joined.row(at)
        sidecars = [(tree, one) for one in self._sidecars[at].tolist() if one >= 0]
        companions = {name: (tree, one) for name, one in row.companions.items()}
        for companion, beside in self._companions.items():
            if found := beside.find(path):
                companions[companion] = found
        stamps = [some.stamps[one] for some, one in [(tree, file), *sidecars, *companions.values()]]
        load = partial(
            _load,
            read or tree.reader(file),
            [(tree.path(one), tree.reader(one)) for _, one in sidecars],
            {f"{name}.bin": some.reader(one) for name, (some, one) in companions.items()},
            row.captions,
            folder.caption,
            row.metadata,
            (self._options.caption_encoding, self._options.caption_per),
        )
        label = _synset(folder.label or name) if self._by_synset else folder.label if row.label is None else row.label
        return Record(path, f"{stamps} {row.stamp} {folder.caption}", load, tree.sizes[file], label, folder.repeats)


def _load(
    image: Read,
    sidecars: Sequence[tuple[str, Read]],
    members: Mapping[str, Read],
    listed: Sequence[str],
    fallback: str,
    metadata: Mapping[str, Any],
    reading: tuple[str, str],
) -> Content:
    captions = [*listed, *(caption for name, read in sidecars for caption in read_sidecar(read(), name, *reading))]
    captions = list(dict.fromkeys(captions)) or [fallback] * bool(fallback)
    return Content(image(), captions, {name: read() for name, read in members.items()}, metadata)


def _codes(tree: Tree, files: np.ndarray, form: Callable[[str], str]) -> np.ndarray:
    return np.fromiter((string_code(form(tree.path(file))) for file in files), np.uint64, len(files))


def _sortable(path: str) -> bytes:
    return path.encode(errors="surrogatepass")


def _synset(name: str) -> str | None:
    match = _SYNSET.match(name)
    return match and match[0]


def _is_image(read: Read) -> bool:
    try:
        return is_image(read())
    except Rejected:
        return False
