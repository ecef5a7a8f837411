"""Checks that the tables and folders which options name, such as that of --captions, fit the sources they serve.

A source may have *borrowed* such an option from an older source, or have it from an earlier command. Nobody has then
looked at the two together, and a table that fits nothing, or fits the wrong images, would pass unnoticed.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from shardwriter.building.inputs.given_sources import GivenSource, GivenSources
from shardwriter.building.settings.carry_over import unsetting_flag
from shardwriter.building.settings.request import Request
from shardwriter.building.stored.samples import StoredSamples
from shardwriter.building.stored.source_records import SourceRecord
from shardwriter.errors import BuildError, OptionError
from shardwriter.format.names import sample_key
from shardwriter.format.sample import COMPANIONS
from shardwriter.options import LABEL_WORDS, RunOptions, flag_of
from shardwriter.sources import check_tables
from shardwriter.sources.files import FilesSource
from shardwriter.sources.kinds.webdataset import WebDatasetSource


def with_tables_checked(sources: GivenSources, request: Request) -> GivenSources:
    """For sources that have been listed. What a flag names must fit one of them, and what has served one must still.

    In the result, each record says which options are in use.
    """
    options = request.options
    label_column = options.label_column if "label_column" in request.flags else None
    may_miss = []
    if options.append:  # A stored table may be for the images that are not given.
        for given in sources.given:
            may_miss += [*(given.stored.get("captions") or ()), given.stored.get("labels")]
    check_tables(sources.sources, label_column, may_miss)
    return replace(sources, given=tuple(_with_options_in_use(given, options) for given in sources.given))


def _with_options_in_use(given: GivenSource, options: RunOptions) -> GivenSource:
    in_use = given.source.options_in_use() if isinstance(given.source, FilesSource | WebDatasetSource) else []
    if given.earlier and given.options.where and "where" in given.earlier.in_use and "where" not in in_use:
        raise OptionError(f"--where needs an index of every shard of {given.name}: {given.source.advice_on('where')}")
    if given.earlier and options.update:
        _refuse_unused(given, [name for name in given.earlier.in_use if name not in in_use])
    elif given.earlier and options.append:  # The samples that it keeps still need what has served them.
        in_use = sorted({*in_use, *given.earlier.in_use})
    borrowed = given.record.borrowed
    if not options.append:  # It was given beside all the others, and has been seen to take none of their rows.
        borrowed = [name for name in borrowed if name not in in_use]
    return replace(given, record=replace(given.record, in_use=in_use, borrowed=borrowed))


def _refuse_unused(given: GivenSource, no_longer_used: list[str]) -> None:
    """Its samples would lose their captions or labels, to a table that is broken or is another source's."""
    for name in ("captions", "labels", "label_column"):
        value = given.record.settings[name]
        shown = ", ".join(value) if isinstance(value, list) else value
        if name in no_longer_used and shown not in (None, *LABEL_WORDS):
            raise OptionError(
                f"{flag_of(name)} {shown} matches no image of {given.name}: correct it, or give {given.name} "
                f"alone, with --update --append and its own {flag_of(name)}, or {unsetting_flag(name)}"
            )


def refuse_borrowed_for_other_images(request: Request, sources: GivenSources, stored: StoredSamples) -> None:
    """cats/1.jpg and dogs/1.jpg are different images, and a row or a file for `1.jpg` describes one of them."""
    for given in sources.given:
        for option, owner, path in _described_by_borrowing(given, sources.not_given()):
            if stored.find(sample_key(owner, path)) is None:
                continue
            remedy = f"pass {flag_of(option)} with what describes {given.name}"
            if option not in COMPANIONS:  # Every sample must have those.
                remedy += f", or {unsetting_flag(option)}"
            raise BuildError(
                f"{given.name} and {owner} both have a {path}, and the stored {flag_of(option)} of {request.store} "
                f"may be for {owner} alone: {remedy}"
            )


def _described_by_borrowing(given: GivenSource, others: list[SourceRecord]) -> Iterator[tuple[str, str, str]]:
    """Each borrowed option, with another source that has the same table or folder, and an image that this describes."""
    for option, owners in lenders_of(given, others):
        assert isinstance(given.source, FilesSource)
        for path in given.source.described_by(option):
            for owner in owners:
                yield option, owner, path


def lenders_of(given: GivenSource, others: list[SourceRecord]) -> Iterator[tuple[str, list[str]]]:
    """Each borrowed option that serves the source, with the other sources that have the same table or folder."""
    if not isinstance(given.source, FilesSource):
        return
    for option in given.record.borrowed:
        owners = [other.name for other in others if _values(other, option) & _values(given.record, option)]
        if owners and option in given.source.options_in_use():
            yield option, owners


def _values(record: SourceRecord, option: str) -> set[Any]:
    value = record.settings[option]
    return set(value) if isinstance(value, list) else {value}
