"""--regularisation: a folder of images of the subject's class, which keep a model from forgetting that class.

The folder is one more source, under a fixed name. It comes last, since its repeats follow from the count of all the
others. Every sample says in its metadata whether it is from there, so filters, exports and copies need no more rules.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import replace

from shardwriter.building.inputs.given_sources import GivenSource
from shardwriter.building.settings import local_paths
from shardwriter.building.settings.request import Request
from shardwriter.building.stored.revision import DEFAULT_SETTINGS
from shardwriter.building.stored.source_records import PER_SOURCE, REGULARISATION_SOURCE, SourceRecord, place_of
from shardwriter.errors import OptionError
from shardwriter.format.sample import COMPANIONS, REGULARISATION
from shardwriter.options import BuildOptions, flag_of
from shardwriter.sources import Source, find_sources
from shardwriter.sources.files import FilesSource
from shardwriter.storage import redact

SURPLUS = "regularisation images left out, since there are more than training images (--repeats makes room)"

# The folder shares these with the training images. Their tables, lists and prefix are not for it.
_SHARED_OPTIONS = ("caption_per", "caption_encoding", "png_key", "caption_variants", "keep_tags", "mask")
_KOHYA_FOLDER = re.compile(r"(^|/)[1-9]\d{0,2}_[^/]+/")


def open_regularisation(request: Request, training: Sequence[GivenSource]) -> GivenSource:
    location = request.options.regularisation
    assert location
    options = _options_beside(training[0].options)
    found, *others = find_sources(location, options, request.store)
    source = found.open(options)
    if others or not isinstance(source, FilesSource) or not source.root:
        raise OptionError(f"--regularisation takes a folder of images, and {redact(location)} is a {source.kind}")
    if any(_KOHYA_FOLDER.search(f"{source.name}/{path}") for path in source.file_paths()):
        options = replace(options, source_type="kohya")
        source = found.open(options)
    _refuse_overlap(source, training)

    public = local_paths.public_settings(options)
    record = SourceRecord(
        name=REGULARISATION_SOURCE,
        own_name=source.name,
        place=place_of(found.store),
        renamed=False,
        settings={option: public[option] for option in PER_SOURCE},
        paths={},
        limit_group=REGULARISATION_SOURCE,
    )
    source.name = record.name
    earlier = next((one for one in request.old_inputs.records if one.name == record.name), None)
    return GivenSource(source, options, {}, earlier, record, None)


def _options_beside(training: BuildOptions) -> BuildOptions:
    for name in COMPANIONS:
        if getattr(training, name) not in (None, "alpha"):
            raise OptionError(
                f"with {flag_of(name)} every sample needs a {name}, and the images of --regularisation have none: "
                "leave out one of the two"
            )
    defaults = {name: DEFAULT_SETTINGS[name] for name in PER_SOURCE if name not in _SHARED_OPTIONS}
    return replace(replace(training, **defaults), labels="none", optional_references=True, source_name=None)


def _refuse_overlap(folder: Source, training: Sequence[GivenSource]) -> None:
    for given in training:
        roots = [os.path.realpath(root) for root in (folder.root, given.source.root) if root]
        if len(roots) == 2 and folder.remote == given.source.remote and os.path.commonpath(roots) in roots:
            raise OptionError(
                f"--regularisation {folder.name} and the source {given.name} have images in common, since one lies in "
                "the other: give two folders that lie apart, as in `build project/img OUT --regularisation project/reg`"
            )


def refuse_second_set(sources: Sequence[GivenSource]) -> None:
    """Once the sources are listed. The balance would take a source's own regularisation images for training images."""
    for given in sources:
        if not given.is_regularisation and given.source.metadata_types.get(REGULARISATION) == "boolean":
            raise OptionError(
                f"{given.name} has regularisation images of its own: leave out --regularisation, or build from the "
                "training images alone"
            )


def balanced(own_repeats: Sequence[int], training: int) -> list[int]:
    """The repeats of each regularisation image, so that they match `training` occurrences. 0 leaves an image out.

    As in sd-scripts, the images come in with their own repeats until there are enough, and then take turns at one more.
    """
    repeats = []
    missing = training
    for own in own_repeats:
        repeats.append(min(own, missing))
        missing -= repeats[-1]
    rounds, rest = divmod(missing, len(repeats) or 1)
    return [count + rounds + (at < rest) for at, count in enumerate(repeats)]
