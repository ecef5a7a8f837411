"""Masks, conditioning images and captions that lie in a folder of their own, or go by a pattern."""

import os
from collections.abc import Callable, Iterator

import numpy as np

from shardwriter.errors import OptionError
from shardwriter.format.captions import SIDECAR_EXTENSIONS
from shardwriter.imaging.formats import is_image_name
from shardwriter.options import SourceOptions, flag_of
from shardwriter.sources.files.sidecars import ByName, pair
from shardwriter.sources.tables.match import split_named_in, split_word
from shardwriter.sources.trees.folder import FolderTree, path_in
from shardwriter.sources.trees.tree import Tree, clean_path, stem_of
from shardwriter.storage import Store, open_store, redact
from shardwriter.storage.hidden import is_hidden

ONETRAINER_SUFFIXES = {"mask": "-masklabel", "conditioning": "-condlabel"}
WHAT = {"mask": "masks", "conditioning": "conditioning images", "captions": "caption files"}


class CompanionFolder:
    """It is empty if `location` holds no such files, as when it names a table or a column of one."""

    def __init__(self, option: str, location: str, source: Tree, options: SourceOptions) -> None:
        self.option, self.location, self._source = option, location, source
        self._shown = f"{flag_of(option)} {redact(location)}"
        self.tree = source  # or its own, if it lies elsewhere
        self.inside = ""  # its path in that tree
        self.is_source = False  # whether it is the folder that the images themselves lie in
        self.kinds: dict[str, ByName] = {}  # by extension for captions
        folder, _, pattern = location.rpartition("/")
        if option == "captions" or pattern.count("*") != 1:
            folder, pattern = location, ""
        if folder:
            self._locate(folder, open_store(folder, options.source_access))
        else:
            self.is_source = True
        if option == "captions":
            self._list_captions()
        else:
            self._list_images(pattern)
        self.found = np.empty((0, 0), np.int32)  # for each image, its file of each kind, or -1

    def __bool__(self) -> bool:
        return bool(self.kinds)

    @property
    def files(self) -> np.ndarray:
        return np.unique(np.concatenate([kind.files for kind in self.kinds.values()]))

    def pair_with(self, images: np.ndarray) -> None:
        kinds = list(self.kinds.values())
        self.found = np.full((len(images), len(kinds)), -1, np.int32)
        for form in self._forms(images):
            found = pair(self._source, images, kinds, form)
            # A file stays with the image whose path it fits best.
            free = (self.found < 0).all(axis=1, keepdims=True) & ~np.isin(found, self.found)
            self.found[free] = found[free]
            if (self.found >= 0).any(axis=1).all():
                break

    def has_file_for(self, image: int) -> bool:
        return bool(self.found[image].max() >= 0)

    def refuse_doubtful_pairs(self, images: np.ndarray, taken: np.ndarray, split: str | None) -> None:
        """A file must not fit an image of another split too, unless the folder's name says which split it is for."""
        own_split = split_named_in(self.location.rstrip("/"))
        is_for_this_split = not split or (own_split and split_word(own_split) == split_word(split))
        for kind, found in zip(self.kinds.values(), self.found.T):
            rivals = taken if is_for_this_split else np.flatnonzero(np.isin(found, found[taken]))
            namesakes = {} if self.option == "captions" else kind.namesakes()
            shared = np.bincount(found[rivals] + 1) > 1
            shared[0] = False  # the images that have none
            doubtful = shared[found[rivals] + 1] | np.isin(found[rivals], list(namesakes))
            first_owner: dict[int, str] = {}
            for at in rivals[doubtful]:
                file, image = int(found[at]), self._source.path(images[at])
                path, earlier = self.tree.path(file), first_owner.setdefault(file, image)
                if stem_of(earlier) != stem_of(image):
                    raise OptionError(
                        f"{path} of {self._shown} could go with {earlier} or {image}: "
                        "give it the same subfolders as the images"
                    )
                if file in namesakes and path.rpartition("/")[2] != image.rpartition("/")[2]:
                    raise OptionError(
                        f"{image} could go with {path} or {self.tree.path(namesakes[file])} of {self._shown}: "
                        "remove one"
                    )

    def _locate(self, location: str, store: Store) -> None:
        source = self._source
        paths = range(len(source))
        inside = clean_path(location) + "/"
        if (within := path_in(source, store)) is not None:
            inside = within + "/" if within else ""
        elif not any(source.path(file).startswith(inside) for file in paths):
            self.tree = FolderTree(store, store.walk(is_hidden))
            return
        self.inside = inside
        self.is_source = all(path.startswith(inside) for path in map(source.path, paths) if is_image_name(path))
        if within and not any(source.path(file).startswith(inside) for file in paths):
            # The source is some of a folder's files, as a glob gives them.
            self.tree, self.inside = FolderTree(store, store.walk(is_hidden)), ""

    def _paths(self) -> Iterator[tuple[int, str]]:
        for file in range(len(self.tree)):
            if (path := self.tree.path(file)).startswith(self.inside):
                yield file, path.removeprefix(self.inside)

    def _list_captions(self) -> None:
        if self.is_source:  # they are sidecars, which are read anyway
            return
        kinds = {extension: ByName() for extension in (*SIDECAR_EXTENSIONS, "json")}
        for file, path in self._paths():
            stem, _, extension = path.rpartition(".")
            if stem and extension.lower() in kinds:
                kinds[extension.lower()].add(stem, file, extension.islower())
        self.kinds = {extension: kind for extension, kind in kinds.items() if kind}

    def _list_images(self, pattern: str) -> None:
        suffix = ONETRAINER_SUFFIXES[self.option]
        wanted = pattern or (f"*{suffix}" if self.is_source else "")
        names = self._by_pattern(wanted) if wanted else self._by_name(suffix)
        if not names and self.is_source and isinstance(self.tree, FolderTree):
            # The source may be some of a folder's files, as a glob gives them.
            self.tree = FolderTree(self.tree.store, self.tree.store.walk(is_hidden))
            names = self._by_pattern(wanted)
        if names:
            self.kinds = {"image": names}
        elif pattern:
            raise OptionError(f"{self._shown} matches no image")
        elif self.is_source:
            raise OptionError(
                f"{self._shown} is the folder of the images themselves: say how the {WHAT[self.option]} are named, "
                f"as in {flag_of(self.option)} '*_{self.option}.png', where * is the image's name without its extension"
            )

    def _by_name(self, suffix: str) -> ByName:
        names = ByName()
        for file, path in self._paths():
            if is_image_name(path):
                names.add(path, file)
                names.add(stem_of(path).removesuffix(suffix), file)
        return names

    def _by_pattern(self, pattern: str) -> ByName:
        names = ByName()
        before, after = clean_path(pattern).split("*")
        for file, path in self._paths():
            folder, slash, name = (path if is_image_name(after) else stem_of(path)).rpartition("/")
            if is_image_name(path) and name.startswith(before) and name.lower().endswith(after.lower()):
                names.add(folder + slash + name[len(before) : len(name) - len(after)], file)
        return names

    def _forms(self, images: np.ndarray) -> Iterator[Callable[[str], str]]:
        """What an image's path may be in this folder, best first."""
        if self.is_source:
            yield lambda path: path.removeprefix(self.inside)
            return
        yield str
        if self.inside:  # set/images/a.jpg goes with set/masks/images/a.png and with set/masks/a.png
            parent = self.inside[: self.inside.rfind("/", 0, -1) + 1]
            if parent:
                yield lambda path: path.removeprefix(parent)
                yield lambda path: path.removeprefix(parent).partition("/")[2] if path.startswith(parent) else ""
            yield lambda path: path.partition("/")[2]
        # The images are sorted, so the first and the last tell the folder that all lie in.
        ends = [self._source.path(images[at]).split("/")[:-1] for at in (0, -1)]
        shared = os.path.commonprefix(ends)
        for depth in range(1, len(shared) + 1):
            yield lambda path, depth=depth: path.split("/", depth)[-1]  # type: ignore[misc]
