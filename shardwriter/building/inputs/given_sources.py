"""The sources of one command, each with its own options and with the record that the dataset will keep of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shardwriter.building.inputs.stamps import stamp_of_command
from shardwriter.building.stored.source_records import REGULARISATION_SOURCE, SourceRecord
from shardwriter.options import BuildOptions
from shardwriter.sources import Source


@dataclass(frozen=True)
class GivenSource:
    source: Source
    options: BuildOptions  # the command's, with this source's own values for those of PER_SOURCE
    stored: dict[str, Any]  # the stored values that the flags went on top of
    earlier: SourceRecord | None  # None if it is new to the dataset
    record: SourceRecord
    stamp: str | None  # of its archives and tables, from before they were read

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def is_regularisation(self) -> bool:
        return self.name == REGULARISATION_SOURCE


@dataclass(frozen=True)
class GivenSources:
    given: Sequence[GivenSource]
    old_records: Sequence[SourceRecord]  # those of the published dataset, oldest first
    keeps_others: bool  # whether the sources that are not given stay in the dataset, as they do in an append
    inherited: frozenset[str]  # the options that some source has without a flag

    @property
    def names(self) -> list[str]:
        return [one.name for one in self.given]

    @property
    def sources(self) -> list[Source]:
        return [one.source for one in self.given]

    def records(self) -> list[SourceRecord]:
        """Those of the dataset that this command makes, oldest first, and that of --regularisation last."""
        given = {one.name: one.record for one in self.given}
        kept = {record.name: record for record in self.old_records if self.keeps_others or record.name in given}
        return sorted((kept | given).values(), key=lambda record: record.name == REGULARISATION_SOURCE)

    def stamp(self) -> str | None:
        """To be asked once the sources have been read, since that may show that they depend on other files."""
        return stamp_of_command([one.stamp if one.source.lies_in_archives else None for one in self.given])

    def not_given(self) -> list[SourceRecord]:
        names = set(self.names)
        return [record for record in self.old_records if record.name not in names]

    def dropped(self) -> list[SourceRecord]:
        """The records that the dataset would lose."""
        return [] if self.keeps_others else self.not_given()

    def rename_advice(self) -> str | None:
        """A new source that comes as another goes may be that one, renamed."""
        new = [one.name for one in self.given if not one.earlier and not one.is_regularisation]
        dropped = [record for record in self.dropped() if record.name != REGULARISATION_SOURCE]
        if not new or not dropped:
            return None
        old = dropped[0].name
        return f"if {new[0]} is {old} under a new name, give it alone with --update --append --source-name {old}"
