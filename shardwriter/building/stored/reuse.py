"""References to samples that the destination holds. They are small, so they can go to another machine."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shardwriter.building.pipeline.items import Draft, Origin
from shardwriter.errors import DamagedError
from shardwriter.format.checksum import checksum
from shardwriter.format.index import Index, member_columns
from shardwriter.format.sample import Sample
from shardwriter.storage import Store


@dataclass(frozen=True, slots=True)
class Twin:
    """A sample made from the same image as a job, whose fields may serve again."""

    store: Store
    index: Index  # with that sample's row alone
    recipe: Mapping[str, str]

    def read(self, members: Sequence[str] | None = None) -> Sample:
        return self.index.read_sample(self.store, 0, members)

    def holds(self, member: str, data: bytes) -> bool:
        _, _, column = member_columns(member)
        return int(self.index.rows[column][0]) == checksum(data)


@dataclass(frozen=True, slots=True)
class Copy:
    """A sample that moves to a new shard as it is."""

    twin: Twin
    origin: Origin
    notes: Counter[str]

    def draft(self) -> Draft:
        try:
            return Draft(self.twin.read(), self.origin, self.notes)
        except DamagedError as error:
            remedy = "delete that shard, and --update with all of the dataset's sources makes it again"
            raise DamagedError(f"{error}; {remedy}") from None
