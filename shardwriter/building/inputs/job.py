"""An input on its way to becoming a sample."""

from typing import NamedTuple

from shardwriter.building.stored.samples import StoredSample
from shardwriter.errors import Rejected
from shardwriter.format.names import sample_key
from shardwriter.sources import Content, Record


class Job(NamedTuple):
    """A source's record, with what the build has settled about it. A step that adds something makes a new job."""

    key: str
    source: str
    record: Record
    label: int
    class_caption: str  # for an image without a caption of its own
    stamp: int  # changes when the record does, or its label, or the way in which its source is read
    loaded: Content | Rejected | None = None  # None until it has been read
    reusable: StoredSample | None = None  # a sample of the same image, whose fields may serve again
    succeeds_removed: bool = False  # whether it has a new key because a removed sample had its position

    def content(self) -> Content:
        """Reads the input, unless that was done ahead. Raises Rejected for a bad one."""
        if self.loaded is None:
            return self.record.load()
        if isinstance(self.loaded, Rejected):
            raise self.loaded
        return self.loaded

    def preloaded(self) -> "Job":
        if self.loaded is not None:
            return self
        try:
            return self._replace(loaded=self.record.load())
        except Rejected as rejected:
            return self._replace(loaded=rejected)

    def image_digest(self) -> bytes:
        """Empty for an input that cannot be read."""
        loaded = self.preloaded().loaded
        return loaded.image_digest() if isinstance(loaded, Content) else b""

    def with_new_key(self) -> "Job":
        """For a sample whose own key is taken by another image, or was by a removed one. The stamp stays."""
        return self._replace(key=sample_key(self.source, self.key))

    def as_duplicate(self) -> "Job":
        """For an input whose key an earlier one has. It will be rejected, and has no key of its own."""
        rejected = Rejected("duplicate id", f"an earlier input is also called {self.record.path!r}")
        return self._replace(key="", loaded=rejected)
