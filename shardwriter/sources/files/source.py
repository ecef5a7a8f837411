"""The source for a tree of image files. The package's docstring has the steps in which it is listed.

A tree may hold millions of files, so the listing is arrays of numbers and no objects. Two kinds of number occur: `file`
is a file's number in its tree, and `at` is an image's position among the images, in the order of their paths.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from shardwriter.errors import OptionError, Rejected
from shardwriter.format.captions import check_caption_size, read_sidecar
from shardwriter.format.foreign import Reading
from shardwriter.format.sample import COMPANIONS, REGULARISATION
from shardwriter.imaging.formats import is_image_name
from shardwriter.options import SourceOptions, flag_of
from shardwriter.sources.files import json_sidecars
from shardwriter.sources.files.choose import Chooser
from shardwriter.sources.files.companions import PLURALS, CompanionFolder
from shardwriter.sources.files.labels import FileLabels, synset_of
from shardwriter.sources.files.references import ReferenceFolder, with_reference_files
from shardwriter.sources.files.sidecars import NO_FILE, ByName, Sidecar, Sidecars, name_codes, pair
from shardwriter.sources.files.sorting import sort_files
from shardwriter.sources.references import none_found
from shardwriter.sources.source import Content, LazyRecords, Record, Source, in_order, load_flagged
from shardwriter.sources.tables.find import FoundTable, named_tables, own_table, tables_beside
from shardwriter.sources.tables.image_rows import RowContent
from shardwriter.sources.tables.join import Joined, TableUse
from shardwriter.sources.trees.file_count import FileCount
from shardwriter.sources.trees.folder import FolderTree
from shardwriter.sources.trees.tree import Read, Tree, stem_of
from shardwriter.storage import open_store, redact

_NAME_A_TABLE_OR_FOLDER = ("captions", "labels", *COMPANIONS, "reference")
_LIKE_KOHYAS_FOLDER = re.compile(r"[1-9]\d{0,2}_")


class FilesSource(Source):
    follows = frozenset(["captions", "labels", "file_column", "rows", "caption_per", "reference"])
    may_bring_keys = False
    lies_in_archives = True

    def __init__(self, name: str, tree: Tree, options: SourceOptions) -> None:
        super().__init__(name)
        self.kind = tree.kind
        self.remote = tree.remote
        self.paths_may_repeat = tree.sequential
        self.root = tree.store.root if isinstance(tree, FolderTree) else ""
        self.has_references = bool(options.reference)
        self.notes.update(tree.notes)
        self.other_sources: Sequence[str] = ()  # the names of the build's other sources, which a table may name

        # The listing finds these out, for the checks that need all the sources of a build.
        self.table_uses: dict[str, TableUse] = {}  # by the location that an option gives
        self.claimed: dict[str, np.ndarray] = {}  # the rows or files that its images use, by table or folder
        self.ignores_label_column = False
        self.label_numbers: set[int] = set()  # the labels that are numbers, in any split

        self._tree = tree
        self._options = options
        self._own_name = name  # A build may give the source another `name`.
        self._is_listed = False
        self._has_regularisation = False
        self._images: np.ndarray = np.empty(0, np.int32)  # the file of each image
        self._taken: np.ndarray = np.empty(0, np.int32)  # the positions of the images that become records
        self._companion_folders: list[CompanionFolder] = []
        self._reference_folders: dict[str, ReferenceFolder] = {}  # by location
        self._sidecars = Sidecars()

    def records(self) -> Sequence[Record] | Iterator[Record]:
        if not self._is_listed:
            self._list()
            self._is_listed = True
        taken = self._taken
        if self._tree.sequential and len(self._images):
            self.total = len(taken)
            return self._stream()
        return LazyRecords(len(taken), lambda position: self._record(taken.item(position)))

    def also_reads(self, path: str) -> bool:
        return path in ("metadata.csv", "metadata.jsonl", "metadata.parquet")

    def file_paths(self) -> Iterator[str]:
        """Those of all its files. Unlike `records`, this reads none of them."""
        return map(self._tree.path, range(len(self._tree)))

    def other_paths(self) -> Iterator[str]:
        others = np.setdiff1d(np.arange(len(self._tree)), self._images[self._taken])
        return filter(is_image_name, map(self._tree.path, others.data))

    def check_companions(self, build: SourceOptions) -> None:
        """For a source that was opened alone. A build that knows of no masks would store them without resizing them."""
        for option in COMPANIONS:
            if getattr(self._options, option) and not getattr(build, option):
                raise OptionError(f"{self.name} was opened with {option}=: pass its path and its options to `build`")

    def options_in_use(self) -> list[str]:
        """The options whose tables, folders or column give something to one of its images."""
        used = [option for option in _NAME_A_TABLE_OR_FOLDER if self._locations_in_use(option)]
        if self._options.label_column not in (None, "none") and not self.ignores_label_column:
            used.append("label_column")
        return used

    def described_by(self, option: str) -> Iterator[str]:
        """The paths of the images that may have something from the option's tables or folders."""
        locations = self._locations_in_use(option)
        if not locations:
            return
        has_a_folder = any(location not in self._table_locations for location in locations)
        for at in self._taken.data:
            if has_a_folder or self._has_row(at):
                yield self._tree.path(self._images[at])

    def _locations_in_use(self, option: str) -> list[str]:
        if option not in _NAME_A_TABLE_OR_FOLDER:
            return []
        value = getattr(self._options, option)
        locations = list(value or ()) if option in ("captions", "reference") else [value]
        matched = {location for location, use in self.table_uses.items() if use.matched.any()}
        return [one for one in locations if one in matched or len(self.claimed.get(one, ()))]

    def _list(self, reference_columns: Collection[str] = ()) -> None:
        tree, options = self._tree, self._options
        notes_before = self.notes.copy()
        count = FileCount(tree, self.notes)
        self._open_image_folders()
        self._open_reference_folders(reference_columns)
        caption_tables = self._open_caption_folders()
        named = list(named_tables(tree, caption_tables, options))
        files = sort_files(tree, named, self._folders, options, count)
        self._images = files.images
        if not len(files.images):
            return

        self._join_tables(files.tables, named)
        if self._reference_folders.keys() & self._joined.references.cells.keys():
            # The column `control` may name files in the folder control/. Then the table says which is whose.
            self.notes, self._companion_folders = notes_before, []
            self._list(self._joined.references.cells.keys())
            return
        self._choice = Chooser(tree, files, self._joined, options, count, self.notes).choose(self.name, self._own_name)
        self._taken, self.split = self._choice.taken, self._choice.split
        self.claimed = {table: np.flatnonzero(use.matched).astype(np.int32) for table, use in self.table_uses.items()}
        self._pair_sidecars(files.sidecars, count)
        self._pair_folders(count)
        count.check(self._own_name)

        self._labels = FileLabels(tree, files, self._sidecars, options, self.notes)
        labels = self._labels.settle(self._choice, self._joined)
        self.ignores_label_column = options.labels == "auto" and not self._labels.has_label_column
        self.label_numbers = {label for label in labels if isinstance(label, int)}
        self.classes = {name: name for name in in_order(label for label in labels if isinstance(label, str))}
        self._refuse_garbled("become classes", self._labels.by_folder.values())
        self._refuse_garbled("become captions", (folder.caption for folder in self._choice.folders.values()))
        self._find_regularisation()
        self._describe()

    def _open_image_folders(self) -> None:
        """Lists what --mask and --conditioning name. Where that is no folder of images, it must be a table's column."""
        for option in COMPANIONS:
            location = getattr(self._options, option)
            if location in (None, "alpha"):
                continue
            folder = CompanionFolder(option, location, self._tree, self._options)
            if folder.has_files:
                self._companion_folders.append(folder)

    def _open_reference_folders(self, columns: Collection[str]) -> None:
        locations = [one for one in self._options.reference or () if one not in columns]
        folders = [ReferenceFolder(location, self._tree, self._options) for location in locations]
        self._reference_folders = {folder.location: folder for folder in folders if folder.has_files}

    @property
    def _folders(self) -> list[CompanionFolder]:
        return [*self._companion_folders, *self._reference_folders.values()]

    def _open_caption_folders(self) -> list[str]:
        """Lists the folders among --captions, and returns the rest, which are tables."""
        tables = []
        for location in self._options.captions or ():
            if location == "none":
                continue
            store = open_store(location, self._options.source_access)
            if store.stat(""):
                tables.append(location)
                continue
            folder = CompanionFolder("captions", location, self._tree, self._options)
            if folder.has_files:
                self._companion_folders.append(folder)
            elif folder.is_source:
                continue  # Its files are sidecars, which are read anyway.
            elif not store.remote and os.path.isdir(store.root):
                raise OptionError(
                    f"--captions {location} is a folder without .txt, .caption or .json files: "
                    "for a table, pass the file itself"
                )
            else:
                tables.append(location)  # It is a path inside the source's archive, or a file that is missing.
        return tables

    def _join_tables(self, own: Sequence[int], named: Sequence[FoundTable]) -> None:
        """`own` are the tree's files that are tables by their names, and `named` the tables that options name."""
        tree, options = self._tree, self._options
        tables = [own_table(tree, file) for file in own]
        if self.archives and not own and not options.captions:
            archive_folder, _ = self.archives
            tables += tables_beside(archive_folder)
        self._table_locations = {table.location for table in named}
        self._joined = Joined(tree, self._images, self._own_name, options, self.notes)
        self._joined.other_sources = self.other_sources
        self._joined.join([*tables, *named])
        self.metadata_types, self.table_uses = self._joined.types, self._joined.uses

        columns = {getattr(options, option) for option in self._joined.companion_options}
        folders = {folder.location for folder in self._companion_folders}
        for option in COMPANIONS:
            value = getattr(options, option)
            if value not in (None, "alpha", *columns, *folders):
                raise _names_nothing(option, value)
        for value in options.reference or ():
            if value not in (*self._reference_folders, *self._joined.references.cells):
                raise _names_nothing("reference", value)
        if self._joined.has_tables:
            self._refuse_garbled("miss their table", self._images_without(self._has_row))

    def _has_row(self, at: int) -> bool:
        return bool(self._joined.row(at).stamp)

    def _pair_sidecars(self, sidecars: Mapping[str, ByName], count: FileCount) -> None:
        tree, images = self._tree, self._images
        found = pair(tree, images, list(sidecars.values()))
        self._sidecars.add(tree, list(sidecars), found)
        count.companions(found.ravel())
        for extension, of_extension in sidecars.items():
            unused = count.unsettled(of_extension.files)
            if not len(unused):
                continue
            image_names = np.concatenate([name_codes(tree, images), name_codes(tree, images, stem_of)])
            has_image = np.isin(name_codes(tree, unused, stem_of), image_names)
            count.skip(unused[has_image], "sidecars passed over for another of the same image")
            note = "other files skipped" if extension == "json" else "caption files without an image"
            count.skip(unused[~has_image], note)

    def _pair_folders(self, count: FileCount) -> None:
        for folder in self._folders:
            folder.pair_with(self._images)
            if not folder.is_inside:
                self._refuse_garbled(f"miss their {PLURALS[folder.option]}", self._images_without(folder.has_file_for))
            if len(self._taken):
                folder.refuse_doubtful_pairs(self._images, self._taken, self.split)
            if folder.is_inside:
                count.companions(folder.found.ravel())

        # What is left over is counted only now, since two options may name the same folder.
        for folder in self._folders:
            note = f"{PLURALS[folder.option]} without an image"
            if folder.is_inside:
                unused = count.unsettled(folder.files)
                count.skip(unused, note + folder.example_of(unused))
            else:  # They may be for another source.
                self.claimed[folder.location] = np.setdiff1d(folder.found[self._taken], [NO_FILE])
                unused = np.setdiff1d(folder.files, folder.found)
                self.notes[f"{note} in {self.name}{folder.example_of(unused)}"] += len(unused)
            if folder.option == "captions":
                self._use_as_sidecars(folder)
        self._companion_folders = [one for one in self._companion_folders if one.option != "captions"]

    def _use_as_sidecars(self, folder: CompanionFolder) -> None:
        """A folder of captions is also checked as a table is: some source must have a use for it."""
        self._sidecars.add(folder.tree, list(folder.by_extension), folder.found)
        is_used = (folder.found[self._taken] != NO_FILE).any()
        complaint = (
            f"--captions {redact(folder.location)} matches no image: it has "
            f"{folder.tree.path(folder.files[0])!r}, and {self.name} has {self._tree.path(self._images[0])!r}. "
            "A caption file has its image's path, with another extension; for a table, pass the file itself"
        )
        self.table_uses[folder.location] = TableUse(np.array([is_used]), complaint)

    def _refuse_garbled(self, outcome: str, names: Iterable[str | None]) -> None:
        """An archive's names in an unknown code page do for telling images apart, and for nothing more."""
        if not self._tree.has_garbled_names:
            return
        for name in names:
            if name and not name.isascii():
                raise OptionError(
                    f"{self._own_name} has names that are not UTF-8, such as {name!r}, which would {outcome}: pass "
                    "--name-encoding with the code page of the machine that packed it, such as cp932, gbk, cp866 or "
                    "cp850"
                )

    def _images_without(self, has: Callable[[int], bool]) -> Iterator[str]:
        return (self._tree.path(file) for at, file in enumerate(self._images) if not has(at))

    def _find_regularisation(self) -> None:
        if count := sum(folder.is_regularisation for folder in self._choice.folders.values()):
            self._has_regularisation = True
            self.metadata_types = {**self.metadata_types, REGULARISATION: "boolean"}
            self.notes["folders in reg/ taken for regularisation images, with the repeats in their names"] = count

    def _describe(self) -> None:
        """Says in `kind` what the tree was taken for."""
        is_kohya = self._options.source_type == "kohya"
        has_synsets = bool(self.classes) and all(map(synset_of, self.classes))
        self.captions_are_classes = self._options.source_type == "imagenet" or has_synsets
        if is_kohya:
            self.kind += " with kohya's repeats"
        elif self.captions_are_classes:
            self.kind = f"ImageNet {self.kind}"
        elif any(self._labels.by_folder.values()):
            self.kind += " of class folders"
        if self._joined.names:
            self.kind += f" with {self._joined.names[0]}"

        folder_names = [parts[-1] for parts in self._choice.parts.values() if parts]
        if not is_kohya and folder_names and all(map(_LIKE_KOHYAS_FOLDER.match, folder_names)):
            self.notes["folders named like kohya's, whose repeats need --source-type kohya"] = len(folder_names)

    def _stream(self) -> Iterator[Record]:
        """The records in the tree's own order, for a tree that can only be read from start to end."""
        positions = np.full(len(self._tree), -1, np.int32)  # by file, and -1 for one that is not taken
        positions[self._images[self._taken]] = self._taken
        for file, read in self._tree.stream(lambda file: positions[file] >= 0):
            yield self._record(int(positions[file]), read)

    def _record(self, at: int, read: Read | None = None) -> Record:
        tree, file = self._tree, self._images.item(at)
        path = tree.path(file)
        folder_path, _, name = path.rpartition("/")
        folder = self._choice.folders[folder_path]
        row = self._joined.row(at)
        sidecars = self._sidecars.of(at)
        stamps = [tree.stamps[file]]
        for sidecar in sidecars:
            stamps.append(sidecar.stamp)

        companions = {}
        for option, companion in row.companions.items():
            companions[option] = tree, companion
        for companion_folder in self._companion_folders:
            companion = int(companion_folder.found[at, 0])
            if companion != NO_FILE:
                companions[companion_folder.option] = companion_folder.tree, companion
        members = {}
        for option, (its_tree, companion) in companions.items():
            stamps.append(its_tree.stamps[companion])
            members[f"{option}.bin"] = its_tree.reader(companion)

        read = read or tree.reader(file)
        load = partial(_load, read, sidecars, members, row.text, folder.caption, self._labels.reading)
        if self._has_regularisation:
            load = partial(load_flagged, load, folder.is_regularisation)
            stamps.append("flagged")
        label = self._labels.of(at, folder_path, name) if row.label is None else row.label
        record = Record(path, f"{stamps} {row.stamp} {folder.caption}", load, tree.sizes[file], label, folder.repeats)
        if not self.has_references:
            return record
        try:
            return with_reference_files(record, self._reference_files(at))
        except Rejected as rejected:
            return Record.rejected(path, rejected)

    def _reference_files(self, at: int) -> list[tuple[Tree, int]]:
        """Raises Rejected if the image lacks one."""
        found = []
        for given in self._options.reference or ():
            if folder := self._reference_folders.get(given):
                tree, files = folder.tree, folder.files_of(at) or None
            else:
                named = self._joined.references.of(given, at)
                tree, files = self._tree, None if named is None else self._images[named].tolist()
            if files is None and not self._options.optional_references:
                raise none_found(given)
            found += [(tree, file) for file in files or ()]
        return found


def _names_nothing(option: str, value: str) -> OptionError:
    return OptionError(f"{flag_of(option)} {redact(value)} is neither a folder of images nor a column of a table")


def _load(
    read_image: Read,
    sidecars: Sequence[Sidecar],
    members: Mapping[str, Read],
    row: str,
    folder_caption: str,
    reading: Reading,
) -> Content:
    table_captions, _, metadata, _ = RowContent.parse(row)
    captions = list(table_captions)
    for sidecar in sidecars:
        if not sidecar.is_json:
            check_caption_size(sidecar.path, sidecar.size)
            captions += read_sidecar(sidecar.read(), sidecar.path, reading.caption_encoding, reading.caption_per)

    # JSON comes second, since its captions count only for an image without others, or where an option asks for them.
    original_size = None
    for sidecar in sidecars:
        if sidecar.is_json:
            described = json_sidecars.describe(sidecar, reading, captions)
            captions = [*table_captions, *described.captions]
            metadata = {**described.metadata, **metadata}
            original_size = original_size or described.original_size

    if not captions and folder_caption:
        captions = [folder_caption]
    companions = {name: read() for name, read in members.items()}
    return Content(read_image(), list(dict.fromkeys(captions)), companions, metadata, original_size)
