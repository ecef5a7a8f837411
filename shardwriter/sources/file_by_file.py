"""A stream whose records lie in several files, such as shards, of which a build may read only some.

A file's records depend on nothing but that file, the options and `reading_mark`. So an update need not open a file
that has the same stamp as before. `building/inputs/input_files.py` decides which those are.
"""

import unicodedata
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence

from shardwriter.errors import BuildError
from shardwriter.sources.source import MapFiles, Record, Source
from shardwriter.storage import File


class FileByFileSource(Source):
    """The path of each record starts with the name of its file."""

    paths_may_repeat = False
    paths_may_repeat_in_a_file = True  # as two names do that differ only in whether their accents are composed
    may_bring_keys = False
    lies_in_archives = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.files: Sequence[File] = ()  # in the order in which they are read
        self.notes_by_file: dict[str, Mapping[str, int]] = {}
        # A build sets this before it calls `records`: the files that cannot have a class which the dataset lacks.
        self.files_with_known_classes: Collection[str] = ()
        self.reading_mark = ""  # of what the first file has settled for all of them, once `records` has been called

    @property
    def files_stand_alone(self) -> bool:
        """False once a record has turned out to depend on anything outside its own file."""
        return self.lies_in_archives

    @abstractmethod
    def read_files(self, files: Sequence[File], map_files: MapFiles | None = None) -> Iterator[Iterator[Record]]:
        """The records of each of these `files`, which are in order. Call `records` first.

        With `map_files`, a cluster may list several of them side by side.
        """

    def check_file_names(self) -> None:
        """A key is made from a path with its accents composed, so two files must differ in more than that."""
        names: set[str] = set()
        for file in self.files:
            name = unicodedata.normalize("NFC", file.name)
            if name in names:
                raise BuildError(
                    f"{self.name} has two files called {name!r}, which differ only in how their accents are encoded, "
                    "so their samples would share keys: rename or delete one"
                )
            names.add(name)

    def add_notes(self, file: str, notes: Mapping[str, int]) -> None:
        """Those of a file that is read a second time are not counted again."""
        if file not in self.notes_by_file:
            self.notes_by_file[file] = {note: count for note, count in notes.items() if count}
            self.notes.update(notes)

    def _every_record(self) -> Iterator[Record]:
        for records in self.read_files(self.files):
            yield from records
