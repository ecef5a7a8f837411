"""Settles the layout of a dataset from its first inputs: the image format, the members and the metadata's columns."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from shardwriter.building.inputs.job import Job
from shardwriter.building.pipeline.companions import FITTED_MEMBERS, OwnMembers
from shardwriter.building.pipeline.prepare import kept_metadata
from shardwriter.building.stored.ledger import Layout
from shardwriter.encoders import Encoder
from shardwriter.encoders.spatial import spatial_encoders
from shardwriter.errors import OptionError, did_you_mean
from shardwriter.format.fields import RESERVED_NAMES, field_of
from shardwriter.format.references import REFERENCES_MEMBER
from shardwriter.format.resolutions import ordinary, repeated
from shardwriter.format.sample import COMPANIONS, IMAGE_MEMBERS, NO_LABEL, add_types, even_keys
from shardwriter.imaging import formats
from shardwriter.messages import counted
from shardwriter.options import BuildOptions, SourceOptions, flag_of
from shardwriter.parallel import map_on_threads
from shardwriter.sources import Content

PROBE_INPUTS = 64
PROBE_BYTES = 64 << 20
_NAMED_IN_ERROR = 30


def load_first(jobs: Iterator[Job], readers: int) -> list[Job]:
    """Takes the first few from `jobs`, and reads them."""
    return list(map_on_threads(Job.preloaded, _first(jobs), readers))


def _first(jobs: Iterator[Job]) -> Iterator[Job]:
    size = 0
    for count, job in enumerate(jobs, 1):
        yield job
        size += job.record.size
        if count == PROBE_INPUTS or size >= PROBE_BYTES:
            return


def layout_for(
    first: Sequence[Job],
    options: BuildOptions,
    own_members: Mapping[str, OwnMembers],
    encoders: Sequence[Encoder],
    metadata_types: Mapping[str, str],
    resolutions: Sequence[int],
    has_references: bool,
) -> Layout:
    """`own_members` are by source, and `metadata_types` are those that the sources know of ahead."""
    contents: list[Content] = []
    member_sets: Counter[frozenset[str]] = Counter()
    for job in first:
        if isinstance(job.loaded, Content):
            contents.append(job.loaded)
            member_sets[frozenset(own_members[job.source].stored_names(job.loaded.members).values())] += 1

    encoded = [f"{name}.npy" for encoder in encoders for name in encoder.fields]
    commonest = max(member_sets, key=member_sets.__getitem__, default=frozenset())
    asked_for = {f"{name}.png" for name in COMPANIONS if getattr(options, name)}
    own = sorted(asked_for | commonest.difference(encoded))
    if has_references and REFERENCES_MEMBER in own:
        raise OptionError(
            f"the name {REFERENCES_MEMBER} is taken: rename that member, or pass --drop {REFERENCES_MEMBER}"
        )
    image_format = _commonest_format(contents) if options.image_format == "auto" else options.image_format
    if has_references and image_format != "none":
        own.append(REFERENCES_MEMBER)
    check_member_names([*encoded, *own], "rename it, or pass --drop {member}")

    metadata = [kept_metadata(content, options.drop) for content in contents]
    types = dict(metadata_types)
    for some in metadata:
        add_types(types, some)

    # An option that names what none of the first inputs has is a slip. An update may have too few to tell.
    if contents and not options.update:
        if not options.captions:
            _check_columns(first, contents, options)
        if not options.clip and not any(content.finished or content.added is not None for content in contents):
            _check_dropped(options.drop or (), contents)

    image_member = None if image_format == "none" else image_format
    fitted = (*FITTED_MEMBERS, REFERENCES_MEMBER) if has_references else FITTED_MEMBERS
    spatial = [member for member in own if member in fitted]
    spatial += [image_member] if image_member else []
    spatial += [f"{name}.npy" for encoder in spatial_encoders(encoders) for name in encoder.fields]
    if clashing := set(own).difference(ordinary(own, resolutions)):
        raise OptionError(
            f"the member {min(clashing)} would pass for one of a resolution: rename it, or pass --drop {min(clashing)}"
        )
    return Layout(
        image_member=image_member,
        own_members=own,
        encoded_members=encoded,
        metadata=dict(sorted(types.items())),
        even_keys=even_keys(metadata),
        inputs_per_shard=options.shard_samples,
        repeated_members=repeated(spatial, resolutions),
    )


def _commonest_format(contents: Sequence[Content]) -> str:
    votes = Counter(filter(None, map(_format_for, contents)))
    return max(votes, key=lambda name: (votes[name], name == "jpg"), default="jpg")


def _format_for(content: Content) -> str | None:
    """None for a file that is no image."""
    if content.finished and isinstance(content.image, bytes):
        return formats.member_suffix(content.image) or "none"
    lossless = isinstance(content.image, np.ndarray) or formats.is_lossless(content.image)
    if lossless is None:
        return None
    return "png" if lossless else "jpg"


def check_member_names(members: Sequence[str], remedy: str) -> None:
    """`remedy` is for a name that is taken, and may have "{member}" in it."""
    taken = {*RESERVED_NAMES, *IMAGE_MEMBERS, "txt", "cls", "json"}
    for member in members:
        if not re.fullmatch(r"[\w-][\w.-]{0,69}", member, re.ASCII):
            raise OptionError(f"{member!r} cannot name a member: use up to 70 letters, digits, _ and -")
        if field_of(member).lower() in taken:
            raise OptionError(f"the field {field_of(member)!r} clashes with another: {remedy.format(member=member)}")
        taken.add(field_of(member).lower())


def _check_columns(jobs: Sequence[Job], contents: Sequence[Content], options: SourceOptions) -> None:
    gave_something = {
        "caption_column": any(content.captions for content in contents),
        "label_column": any(job.label > NO_LABEL for job in jobs),
    }
    for name, found in gave_something.items():
        column = getattr(options, name)
        if found or column in (None, "none"):
            continue
        message = f"{flag_of(name)} {column} gives nothing for the first {counted(len(contents), 'input')}"
        if offered := sorted({name for content in contents for name in (*content.members, *content.metadata)}):
            message += f"; they have {', '.join(offered[:_NAMED_IN_ERROR])}"
        raise OptionError(message)


def _check_dropped(dropped: Sequence[str], contents: Sequence[Content]) -> None:
    known = {"metadata"}
    for content in contents:
        known.update(content.members, map(field_of, content.members), content.metadata)
    for name in dropped:
        if name not in known:
            raise OptionError(f"--drop {name}: the inputs have no such field{did_you_mean(name, known)}")
