"""What moves through a build: a Job becomes either a Draft of a sample or a Reject."""

from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from shardwriter.errors import Rejected
from shardwriter.format.names import sample_key
from shardwriter.format.rejects import Reject
from shardwriter.format.sample import Sample
from shardwriter.sources import Content, Record

if TYPE_CHECKING:
    from shardwriter.building.stored.reuse import Twin


@dataclass(slots=True)
class Job:
    key: str
    source: str
    record: Record
    label: int
    class_caption: str  # for an image without a caption of its own
    stamp: int
    loaded: Content | Rejected | None = None
    twin: "Twin | None" = None

    def set_apart(self) -> None:
        """A new key, for a sample of one of our datasets whose own key is taken by another."""
        self.key = sample_key(self.source, self.key)

    def preload(self) -> "Job":
        if self.loaded is None:
            try:
                self.loaded = self.record.load()
            except Rejected as rejected:
                self.loaded = rejected
        return self

    def identify(self) -> tuple[bytes, bytes]:
        """The key and the image's digest. The content stays loaded."""
        loaded = self.preload().loaded
        return self.key.encode(), loaded.image_digest() if isinstance(loaded, Content) else b""

    def take_content(self) -> Content:
        loaded, self.loaded = self.preload().loaded, None
        if not isinstance(loaded, Content):
            assert loaded
            raise loaded
        return loaded

    def reject(self, rejected: Rejected) -> Reject:
        return Reject(self.source, self.record.path, rejected.reason, rejected.detail, self.key)


class Origin(NamedTuple):
    """What the ledger keeps of a sample's input."""

    source: int  # the checksum of the source's name
    stamp: int
    digest: bytes  # of the source image


@dataclass(slots=True)
class Draft:
    sample: Sample
    origin: Origin
    notes: Counter[str]
    source: str = ""
    path: str = ""
    unencoded: dict[str, Any] = field(default_factory=dict)  # what each encoder has still to run on


Outcome = Draft | Reject
