"""What the inputs ledger keeps of a source that is read file by file: a few counts for each file, and nothing for each
sample. The names and the order of the fields are part of the stored format.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class FileCounts(NamedTuple):
    """What reading one file to its end has shown."""

    stamp: str  # the file's own
    read: int  # This and the next three are those of a `Tally`.
    taken: int
    fingerprint: int
    left_out: Mapping[str, int]
    notes: Mapping[str, int]  # the source's
    jobs: int
    job_stamps: int  # their sum
    numeric_label: Sequence[int]  # one label that is a number and the class that it gave, or empty if there is none


@dataclass(frozen=True)
class SourceFiles:
    """The counts hold only while both marks stay the same."""

    options_mark: str = ""
    reading_mark: str = ""
    counts: Mapping[str, FileCounts] = field(default_factory=dict)  # by the file's name, in the order of reading

    @classmethod
    def parse(cls, content: Mapping[str, Any] | None) -> "SourceFiles":
        if not content:
            return cls()
        counts = {name: FileCounts(*values) for name, *values in content["counts"]}
        return cls(content["options_mark"], content["reading_mark"], counts)

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "counts": [[name, *counts] for name, counts in self.counts.items()]}
