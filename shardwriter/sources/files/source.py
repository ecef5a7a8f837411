"""Image files in a folder, a zip or a tar, with captions and labels from what lies around them."""

import os
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from shardwriter.errors import OptionError
from shardwriter.format.captions import check_caption_size, read_sidecar
from shardwriter.format.foreign import Reading
from shardwriter.format.sample import COMPANIONS
from shardwriter.imaging.formats import is_image_name
from shardwriter.options import SourceOptions, flag_of
from shardwriter.sources.files import folders, json_sidecars
from shardwriter.sources.files.companions import ONETRAINER_SUFFIXES, WHAT, CompanionFolder
from shardwriter.sources.files.labels import FileLabels, synset_of
from shardwriter.sources.files.sidecars import ByName, Sidecar, Sidecars, name_codes, pair
from shardwriter.sources.files.sorting import SortedFiles, sort_files
from shardwriter.sources.source import Content, LazyRecords, Record, Source, in_order
from shardwriter.sources.tables.find import FoundTable, named_tables, own_table, tables_beside
from shardwriter.sources.tables.join import Joined, TableUse
from shardwriter.sources.trees.file_count import FileCount
from shardwriter.sources.trees.folder import FolderTree
from shardwriter.sources.trees.tree import Read, Tree, stem_of
from shardwriter.storage import open_store, redact

_DESCRIBING = ("captions", "labels", *COMPANIONS)  # the options that name a table or a folder
_LEFT_OUT_OF_IMAGENET = "n06596364_9591.JPEG"  # as latent-diffusion does


class FilesSource(Source):
    def __init__(self, name: str, tree: Tree, options: SourceOptions) -> None:
        super().__init__(name)
        self.kind, self.remote, self.paths_may_repeat = tree.kind, tree.remote, tree.sequential
        self._tree, self._options, self._own_name = tree, options, name
        self.table_uses: dict[str, TableUse] = {}
        self.ignores_label_column = False
        self.other_sources: Sequence[str] = ()  # the names of the build's other sources
        self.claimed: dict[str, np.ndarray] = {}  # the rows or files that its images use, by table or folder
        self.label_numbers: set[int] = set()  # the labels that are numbers, in any split
        self.root = tree.store.root if isinstance(tree, FolderTree) else ""
        self._companion_folders: list[CompanionFolder] = []
        self._sidecars = Sidecars()

    def records(self) -> Sequence[Record] | Iterator[Record]:
        tree, options = self._tree, self._options
        count = FileCount(tree, self.notes)
        named = list(named_tables(tree, self._open_folders(), options))
        files = sort_files(tree, named, self._companion_folders, options, count)
        self._images = files.images
        if not len(files.images):
            return []
        self._joined_tables = {table.location for table in named}
        self._join_tables(files.tables, named)
        if self._joined.has_tables:
            self._refuse_garbled("miss their table", self._images_without(lambda at: bool(self._joined.row(at).stamp)))
        self._taken = taken = self._choose(files, count)
        self.claimed = {table: np.flatnonzero(use.matched) for table, use in self.table_uses.items()}
        self._pair_sidecars(files.sidecars, count)
        self._pair_folders(taken, count)
        count.check(self._own_name)

        self._labels = FileLabels(tree, files, self._sidecars, options, self.notes)
        labels = self._labels.settle(taken, self._parts, self._folders, self._joined)
        self.ignores_label_column = options.labels == "auto" and not self._labels.has_label_column
        self.label_numbers = {label for label in labels if isinstance(label, int)}
        self.classes = {name: name for name in in_order(label for label in labels if isinstance(label, str))}
        self._refuse_garbled("become classes", self._labels.by_folder.values())
        self._refuse_garbled("become captions", (folder.caption for folder in self._folders.values()))
        self._describe()

        if tree.sequential:
            self.total = len(taken)
            return self._stream(taken)
        return LazyRecords(len(taken), lambda at: self._record(int(taken[at])))

    def file_paths(self) -> Iterator[str]:
        """Those of all its files. Unlike `records`, this reads none of them."""
        return map(self._tree.path, range(len(self._tree)))

    def other_paths(self) -> Iterator[str]:
        others = np.setdiff1d(np.arange(len(self._tree)), self._images[self._taken])
        return filter(is_image_name, map(self._tree.path, others.data))

    def options_in_use(self) -> list[str]:
        """Those whose tables, folders or column give something to one of its images."""
        used = [option for option in _DESCRIBING if self._takes_from(option)]
        if self._options.label_column not in (None, "none") and not self.ignores_label_column:
            used.append("label_column")
        return used

    def described_by(self, option: str) -> Iterator[str]:
        """The paths of the images that may have something from the option's tables or folders."""
        used = self._takes_from(option)
        only_tables = all(location in self._joined_tables for location in used)
        for at in self._taken.data if used else ():
            if not only_tables or self._joined.row(at).stamp:
                yield self._tree.path(self._images[at])

    def _takes_from(self, option: str) -> list[str]:
        if option not in _DESCRIBING:
            return []
        value = getattr(self._options, option)
        locations = list(value or ()) if option == "captions" else [value]
        matched = {location for location, use in self.table_uses.items() if use.matched.any()}
        return [one for one in locations if one in matched or len(self.claimed.get(one, ()))]

    def _refuse_garbled(self, outcome: str, names: Iterable[str | None]) -> None:
        """An archive's names in an unknown code page do for telling images apart, and for nothing more."""
        if self._tree.has_garbled_names and (name := next((one for one in names if one and not one.isascii()), None)):
            raise OptionError(
                f"{self._own_name} has names that are not UTF-8, such as {name!r}, which would {outcome}: pass "
                "--name-encoding with the code page of the machine that packed it, such as cp932, gbk, cp866 or cp850"
            )

    def _images_without(self, has: Callable[[int], bool]) -> Iterator[str]:
        return (self._tree.path(file) for at, file in enumerate(self._images) if not has(at))

    def _open_folders(self) -> list[str]:
        """List the folders of masks, conditioning images and captions. What remains of --captions are tables."""
        tree, options, tables = self._tree, self._options, []
        for option in COMPANIONS:
            location = getattr(options, option)
            if location not in (None, "alpha") and (folder := CompanionFolder(option, location, tree, options)):
                self._companion_folders.append(folder)
        for location in options.captions or ():
            if location == "none":
                continue
            store = open_store(location, options.source_access)
            if store.stat(""):
                tables.append(location)
            elif folder := CompanionFolder("captions", location, tree, options):
                self._companion_folders.append(folder)
            elif folder.is_source:
                continue  # its sidecars are read anyway
            elif not store.remote and os.path.isdir(store.root):
                raise OptionError(
                    f"--captions {location} is a folder without .txt, .caption or .json files: "
                    "for a table, pass the file itself"
                )
            else:  # a path in the source, or a file that is missing
                tables.append(location)
        return tables

    def _join_tables(self, own: Sequence[int], named: Sequence[FoundTable]) -> None:
        tree, options = self._tree, self._options
        tables = [own_table(tree, file) for file in own]
        if self.archives and not own and not options.captions:
            tables += tables_beside(self.archives[0])
        self._joined = Joined(tree, self._images, self._own_name, options, self.notes)
        self._joined.other_sources = self.other_sources
        self._joined.join([*tables, *named])
        self.metadata_types, self.table_uses = self._joined.types, self._joined.uses

        served = {"alpha", None}
        served.update(getattr(options, option) for option in self._joined.companion_options)
        served.update(folder.location for folder in self._companion_folders)
        for option in COMPANIONS:
            if (value := getattr(options, option)) not in served:
                raise OptionError(
                    f"{flag_of(option)} {redact(value)} is neither a folder of images nor a column of a table"
                )

    def _choose(self, files: SortedFiles, count: FileCount) -> np.ndarray:
        """Settle the split and the repeats, and give the positions of the images to take."""
        tree, options, images = self._tree, self._options, self._images
        listed = np.flatnonzero(~self._set_aside_companions(files.like_companions, count))
        parts = folders.parts_of({tree.path(images[at]).rpartition("/")[0] for at in listed.data})
        archives = tree.archive_folders
        insists = options.labels in ("folders", "subfolders") or options.source_type == "kohya"
        if not insists and options.split not in archives:
            numbered, parts = parts, folders.without_shard_numbers(parts, archives)
            if parts is not numbered and options.labels == "auto":
                self.notes["numbered tars taken for shards, which --labels folders would make classes"] = len(archives)
        self._parts, self.split = folders.in_split(parts, options.split, self.name)
        self._folders = dict.fromkeys(self._parts, folders.Folder())
        if options.source_type == "kohya":
            self._folders = folders.kohya_folders(self._parts, self._own_name)

        taken, in_split = array("i"), np.zeros(len(images), bool)
        left_out: dict[str, array[int]] = defaultdict(lambda: array("q"))
        for at in listed.data:
            file = images[at]
            folder, _, name = tree.path(file).rpartition("/")
            if folder not in self._folders:
                left_out[f"images outside the split {self.split}"].append(file)
                continue
            in_split[at] = True
            if name == _LEFT_OUT_OF_IMAGENET:
                left_out[f"images left out: {name}"].append(file)
            elif not self._folders[folder].repeats:
                left_out["images left out by 0 repeats"].append(file)
            else:
                taken.append(at)
        for note, some in left_out.items():
            count.skip(some, note)
        count.images(images[taken])
        self._joined.settle(in_split, self.split, count)
        return np.frombuffer(taken, np.int32)

    def _set_aside_companions(self, like_companions: Sequence[int], count: FileCount) -> np.ndarray:
        """For each image, whether it belongs to another, whether or not an option asks for it."""
        tree, images = self._tree, self._images
        aside = np.zeros(len(images), bool)
        aside[self._joined.companions()] = True
        count.companions(images[aside])
        for column, named in self._joined.named_by_other_columns().items():
            aside[named] = True
            count.skip(images[named], f"images skipped that --mask or --conditioning {column} would store")
        for option, suffix in ONETRAINER_SUFFIXES.items() if like_companions else ():
            named = [file for file in like_companions if stem_of(tree.path(file)).endswith(suffix)]
            skipped = np.isin(images, named) & ~aside
            count.skip(images[skipped], f"{WHAT[option]} skipped that {flag_of(option)} '*{suffix}' would store")
            aside |= skipped

        # face_mask.jpg may well be a photo, so it stays one.
        maybe_masks = images[np.isin(images, like_companions) & ~aside]
        if len(maybe_masks):
            owners = name_codes(tree, maybe_masks, lambda path: stem_of(path).removesuffix("_mask"))
            note = "images named like another's mask, which --mask '*_mask' would pair with it"
            self.notes[note] += int(np.isin(owners, name_codes(tree, images, stem_of)).sum())
        return aside

    def _pair_sidecars(self, sidecars: Mapping[str, ByName], count: FileCount) -> None:
        tree, images = self._tree, self._images
        found = pair(tree, images, list(sidecars.values()))
        self._sidecars.add(tree, list(sidecars), found)
        count.companions(found.ravel())
        for extension, kind in sidecars.items():
            if not len(unused := count.unsettled(kind.files)):
                continue
            names = np.concatenate([name_codes(tree, images, form) for form in (str, stem_of)])
            has_image = np.isin(name_codes(tree, unused, stem_of), names)
            count.skip(unused[has_image], "sidecars passed over for another of the same image")
            note = "other files skipped" if extension == "json" else "caption files without an image"
            count.skip(unused[~has_image], note)

    def _pair_folders(self, taken: np.ndarray, count: FileCount) -> None:
        for folder in self._companion_folders:
            folder.pair_with(self._images)
            if folder.tree is not self._tree:
                self._refuse_garbled(f"miss their {WHAT[folder.option]}", self._images_without(folder.has_file_for))
            if len(taken):
                folder.refuse_doubtful_pairs(self._images, taken, self.split)
            if folder.tree is self._tree:
                count.companions(folder.found.ravel())
        for folder in self._companion_folders:
            note = f"{WHAT[folder.option]} without an image"
            if folder.tree is self._tree:
                count.skip(count.unsettled(folder.files), note)
            else:  # they may be for another source
                self.claimed[folder.location] = np.setdiff1d(folder.found[taken], [-1])
                self.notes[f"{note} in {self.name}"] += len(np.setdiff1d(folder.files, folder.found))
            if folder.option == "captions":
                self._sidecars.add(folder.tree, list(folder.kinds), folder.found)
                self.table_uses[folder.location] = TableUse(
                    np.array([(folder.found[taken] >= 0).any()]),
                    f"--captions {redact(folder.location)} matches no image: it has "
                    f"{folder.tree.path(folder.files[0])!r}, and {self.name} has {self._tree.path(self._images[0])!r}. "
                    "A caption file has its image's path, with another extension; for a table, pass the file itself",
                )
        self._companion_folders = [one for one in self._companion_folders if one.option != "captions"]

    def _describe(self) -> None:
        kohya = self._options.source_type == "kohya"
        by_synset = bool(self.classes) and all(map(synset_of, self.classes))
        self.captions_are_classes = self._options.source_type == "imagenet" or by_synset
        if kohya:
            self.kind += " with kohya's repeats"
        elif self.captions_are_classes:
            self.kind = f"ImageNet {self.kind}"
        elif any(self._labels.by_folder.values()):
            self.kind += " of class folders"
        self.kind += "".join(f" with {name}" for name in self._joined.names[:1])
        last_parts = [some[-1] for some in self._parts.values() if some]
        if not kohya and last_parts and all(re.match(r"[1-9]\d{0,2}_", one) for one in last_parts):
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
        sidecars = self._sidecars.of(at)
        stamps = [tree.stamps[file], *(sidecar.stamp for sidecar in sidecars)]
        companions = {option: (tree, one) for option, one in row.companions.items()}
        for beside in self._companion_folders:
            if (found := int(beside.found[at, 0])) >= 0:
                companions[beside.option] = beside.tree, found
        members = {}
        for option, (holder, companion) in companions.items():
            stamps.append(holder.stamps[companion])
            members[f"{option}.bin"] = holder.reader(companion)

        load = partial(
            _load,
            read or tree.reader(file),
            sidecars,
            members,
            row.captions,
            folder.caption,
            row.metadata,
            self._labels.reading,
        )
        label = self._labels.of(at, folder_name, name) if row.label is None else row.label
        return Record(path, f"{stamps} {row.stamp} {folder.caption}", load, tree.sizes[file], label, folder.repeats)


def _load(
    image: Read,
    sidecars: Sequence[Sidecar],
    members: Mapping[str, Read],
    listed: Sequence[str],
    fallback: str,
    metadata: Mapping[str, Any],
    reading: Reading,
) -> Content:
    captions, original_size = list(listed), None
    for sidecar in sidecars:
        if not sidecar.is_json:
            check_caption_size(sidecar.path, sidecar.size)
            captions += read_sidecar(sidecar.read(), sidecar.path, reading.caption_encoding, reading.caption_per)
    for sidecar in sidecars:
        if sidecar.is_json:
            described = json_sidecars.describe(sidecar, reading, captions)
            captions, metadata = [*listed, *described.captions], {**described.metadata, **metadata}
            original_size = original_size or described.original_size
    if not captions and fallback:
        captions = [fallback]
    companions = {name: read() for name, read in members.items()}
    return Content(image(), list(dict.fromkeys(captions)), companions, metadata, original_size)
