"""From the `source` of a command to its inputs: open the sources, settle the classes, and list the records."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardwriter.building.inputs.caption_edits import Edits, edits_to_apply
from shardwriter.building.inputs.classes import Classes
from shardwriter.building.inputs.filters import Filters
from shardwriter.building.inputs.given_sources import GivenSource, GivenSources
from shardwriter.building.inputs.inherited_fields import with_stored_sizes
from shardwriter.building.inputs.input_files import unchanged_files
from shardwriter.building.inputs.listing import Listing, Records, list_inputs
from shardwriter.building.inputs.opening import FoundSources, SourceOpener
from shardwriter.building.inputs.regularisation import refuse_second_set
from shardwriter.building.inputs.removed import removals_for
from shardwriter.building.inputs.selection import Selector, no_images_in
from shardwriter.building.inputs.source_tables import with_tables_checked
from shardwriter.building.settings.carry_over import unsetting_flag
from shardwriter.building.settings.request import Request
from shardwriter.building.stored.source_records import PER_SOURCE, SourceRecord
from shardwriter.errors import BuildError, OptionError, ShardwriterError
from shardwriter.format.needs import has_references
from shardwriter.format.references import REFERENCES
from shardwriter.format.removals import Removals
from shardwriter.format.sample import REGULARISATION, is_kept
from shardwriter.imaging.geometry import Geometry
from shardwriter.options import CLASSES, flag_of
from shardwriter.sources.file_by_file import FileByFileSource
from shardwriter.sources.source import SourceLike
from shardwriter.sources.user_records import checked_records

_log = logging.getLogger(__name__)

# How errors speak of an option without naming its flag.
_WORDS_FOR = {
    "split": "no split|--split",
    "include": "left out by a list|--include",
    "source_type": "found no images|kohya|--source-type",
}


@dataclass(frozen=True)
class Inputs:
    """The sources and their listing, with those of the dataset's settings that depend on them."""

    sources: GivenSources
    listing: Listing
    settings: Mapping[str, Any]  # for the manifest
    geometry: Geometry
    metadata_types: Mapping[str, str]  # the JSON type of each key that the sources know of ahead
    source_kinds: dict[str, str]  # what each of the dataset's sources was taken for, by name
    removals: Removals  # those of the destination and of the sources
    caption_edits: Edits
    has_references: bool

    @property
    def remote(self) -> bool:
        """Whether reading an input may wait on a network."""
        return any(source.remote for source in self.sources.sources)


def find_inputs(request: Request, source: SourceLike | None) -> FoundSources:
    """A `source` of None stands for those that the dataset remembers."""
    opener = SourceOpener(request)
    try:
        return opener.find(source)
    except (OptionError, BuildError) as error:
        raise _with_advice(error, request, opener.so_far()) from None


def gather_inputs(request: Request, found: FoundSources) -> Inputs:
    options = request.options
    opener = SourceOpener(request)
    try:
        sources = opener.open(found)
        caption_edits = edits_to_apply(sources.given)
        settings = manifest_settings(request, sources.records()[0])
        removals = removals_for(request.store, request.old, sources.sources)
        listing = _list(request, sources, settings, removals)
        sources = with_tables_checked(sources, request)
    except (OptionError, BuildError) as error:
        raise _with_advice(error, request, opener.so_far()) from None

    geometry = with_stored_sizes(request.geometry, sources.sources)
    if options.append and request.old and request.old.resolutions != geometry.resolutions:
        raise OptionError(
            f"{request.store} was built without --resolutions, so it takes only sources with the resolutions that it "
            f"has ({','.join(map(str, request.old.resolutions)) or 'none'}): build a new dataset from both, with "
            "--resolutions, --buckets or --size"
        )
    if options.vae and not geometry.bucketed:
        raise OptionError("--vae needs --size or --buckets, so that images batch (and not --fit short-side)")
    source_kinds = dict(request.old.sources) if request.old and options.append else {}
    source_kinds |= {one.name: one.description for one in sources.sources}
    metadata_types = _metadata_types(sources, options.drop or ())
    with_references = _has_references(request, sources, geometry)
    return Inputs(
        sources, listing, settings, geometry, metadata_types, source_kinds, removals, caption_edits, with_references
    )


def _has_references(request: Request, sources: GivenSources, geometry: Geometry) -> bool:
    options = request.options
    found = any(source.has_references for source in sources.sources) and REFERENCES not in (options.drop or ())
    if options.append and request.old and sources.not_given():  # The samples that stay settle it.
        stored = has_references(request.old) or bool(request.old_settings["reference"])
        if found and not stored:
            raise BuildError(
                f"the samples of {request.store} have no references: run --update with all of its sources and this "
                "one, without --append, and with --reference and --optional-references"
            )
        found = stored
    if options.reference_size and "reference_size" in request.flags and not found:
        raise OptionError("--reference-size needs --reference")
    if found and options.reference_size and geometry.buckets and options.reference_size < geometry.buckets.step:
        raise OptionError(f"--reference-size {options.reference_size} is smaller than --bucket-step: lower the step")
    return found


def manifest_settings(request: Request, oldest: SourceRecord) -> dict[str, Any]:
    """Of the options that each source has for itself, a manifest shows those of the oldest source."""
    if request.options.update or request.options.append:
        return {**request.settings, **oldest.settings}
    return dict(request.settings)


def _list(request: Request, sources: GivenSources, settings: Mapping[str, Any], removals: Removals) -> Listing:
    filters = Filters(sources.given)
    stored_classes = _stored_classes(request, sources, settings)
    unchanged = unchanged_files(request, sources.given)
    if stored_classes and not request.options.classes and not request.options.class_names:
        for source in sources.sources:
            if isinstance(source, FileByFileSource) and source.name in unchanged:
                source.files_with_known_classes = unchanged[source.name].counts.keys()

    # A source knows its classes only once it has been asked for its records.
    records = [checked_records(one.source) for one in sources.given]
    for given, some in zip(sources.given, records):
        _refuse_if_empty(given, some)
        if isinstance(given.source, FileByFileSource):
            given.source.check_file_names()
    if "regularisation" in request.flags and request.options.regularisation:
        refuse_second_set(sources.given)
    has_streams = not all(isinstance(some, Sequence) for some in records)
    classes = _classes(request, sources, stored_classes, has_streams)
    if not _keeps_classes(request, classes):
        unchanged = {name: replace(files, counts={}) for name, files in unchanged.items()}
    selector = Selector(sources.given, filters, classes, request.revision, _new_lists(request, sources), removals)
    return list_inputs(request, sources.given, records, selector, unchanged)


def _keeps_classes(request: Request, classes: Classes) -> bool:
    """Whether each of the dataset's classes has the number and the name that it had."""
    stored = list(zip(request.old.class_ids, request.old.class_names)) if request.old else []
    return list(classes.names.items())[: len(stored)] == stored


def _refuse_if_empty(given: GivenSource, records: Records) -> None:
    if isinstance(records, Sequence) and not records:
        raise no_images_in(given.source, {})
    if given.options.split and given.source.split is None:
        raise OptionError(f"{given.name} has no split {given.options.split!r}: it has no splits")


def _stored_classes(request: Request, sources: GivenSources, settings: Mapping[str, Any]) -> dict[str, str]:
    """The dataset's class names by id. They keep their numbers unless an update changes how classes are found."""
    if not request.old:
        return {}
    if request.may_change_settings:
        before_and_after = [(request.old_settings, settings)]
        before_and_after += [(one.earlier.settings, one.record.settings) for one in sources.given if one.earlier]
        for before, after in before_and_after:
            if any(before.get(name) != after.get(name) for name in request.options.settings(CLASSES)):
                return {}
    return dict(zip(request.old.class_ids, request.old.class_names))


def _classes(request: Request, sources: GivenSources, stored: Mapping[str, str], has_streams: bool) -> Classes:
    options = request.options
    labelled = [one.source for one in sources.given if one.options.labels != "none"]
    classes = Classes(labelled, options, options, stored)
    if request.revision == request.old_revision:
        return classes

    # An earlier release found the stored classes, and may have misread them.
    fresh = Classes(labelled, options, options, {})
    are_known_ahead = fresh.names or not has_streams
    gone = stored.keys() - fresh.names.keys()
    if are_known_ahead and gone:
        _log.warning(f"The sources have no class {min(gone)!r}, so the classes are numbered afresh")
        return fresh
    return classes


def _new_lists(request: Request, sources: GivenSources) -> set[str]:
    """The values of --include, --exclude and --repeats that are new in this run, and so must match something.

    A stored list may be for another source, or for files that are gone.
    """
    if request.only_checks:
        return set()
    stored = {value for one in sources.given for value in one.stored.get("exclude", ())}
    new = {value for one in sources.given for value in one.options.exclude or ()} - stored
    include_is_as_before = all(
        one.earlier and one.earlier.settings["include"] == one.record.settings["include"] for one in sources.given
    )
    if "include" in request.flags and not include_is_as_before:
        new.update(request.options.include or ())
    if "repeats" in request.flags:
        earlier = {rule for one in sources.given if one.earlier for rule in one.earlier.settings["repeats"] or ()}
        new.update(set(request.options.repeats or ()) - earlier)
    return new


def _metadata_types(sources: GivenSources, dropped: Sequence[str]) -> dict[str, str]:
    known = {key: kind for source in sources.sources for key, kind in source.metadata_types.items()}
    if sources.given[0].options.regularisation:
        known[REGULARISATION] = "boolean"
    return {key: kind for key, kind in known.items() if is_kept(key, dropped)}


def _with_advice(error: ShardwriterError, request: Request, sources: GivenSources) -> ShardwriterError:
    """An error about an option that the user did not pass says where that came from."""
    message = str(error)
    if "--update --append" in message:  # That is advice for a stored option already.
        rename = sources.rename_advice()
        if rename and "--source-name" not in message:
            return type(error)(f"{message}; {rename}")
        return error
    for name in sorted(request.inherited | sources.inherited):
        if not re.search(_WORDS_FOR.get(name, rf"{flag_of(name)}(?![\w-])"), message):
            continue
        remedy = f"{unsetting_flag(name)} goes without it"
        if name in PER_SOURCE and len(sources.given) > 1:
            remedy = "give a source its own with --update --append, one at a time"
        elif name in PER_SOURCE:
            remedy += ", or pass this source's own"
        return type(error)(f"{message} ({flag_of(name)} is a stored setting of {request.store}: {remedy})")
    return error
