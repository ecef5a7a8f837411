"""Settles the layout of a dataset from its first inputs."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from shardwriter.building.pipeline.companions import stored_members
from shardwriter.building.pipeline.items import Job
from shardwriter.building.stored.recipe import Layout, kept_metadata
from shardwriter.encoders import Encoder
from shardwriter.errors import OptionError, did_you_mean
from shardwriter.format.fields import BATCH_FIELDS, field_of
from shardwriter.format.sample import COMPANIONS, IMAGE_MEMBERS, add_types, even_keys
from shardwriter.imaging import formats
from shardwriter.options import BuildOptions, flag_of
from shardwriter.parallel import drained, map_on_threads
from shardwriter.sources import Content

PROBE_INPUTS = 64
PROBE_BYTES = 64 << 20


def probe(
    jobs: Iterator[Job],
    options: BuildOptions,
    options_of: Mapping[str, BuildOptions],
    encoders: Sequence[Encoder],
    declared: Mapping[str, str],
    workers: int,
) -> tuple[Layout, Iterator[Job]]:
    """The layout that the first inputs call for, and the jobs again, with those inputs still loaded.

    `declared` are the types of the metadata that the sources know of ahead.
    """
    first: list[Job] = []
    contents: list[Content] = []
    member_sets: Counter[frozenset[str]] = Counter()
    for job in map_on_threads(Job.preload, _first(jobs, first), workers):
        if isinstance(job.loaded, Content):
            contents.append(job.loaded)
            member_sets[frozenset(stored_members(job.loaded.members, options_of[job.source]).values())] += 1

    image_format = options.image_format
    if image_format == "auto":
        votes = Counter(filter(None, map(_format_for, contents)))
        image_format = max(votes, key=lambda name: (votes[name], name == "jpg"), default="jpg")
    encoded = [f"{name}.npy" for encoder in encoders for name in encoder.fields]
    own = sorted(max(member_sets, key=member_sets.__getitem__, default=frozenset()) - set(encoded))
    own = sorted({*own, *(f"{name}.png" for name in COMPANIONS if getattr(options, name))})
    _check_names(own, encoded)
    metadata = dict(declared)
    kept = [kept_metadata(content, options) for content in contents]
    for some in kept:
        add_types(metadata, some)
    even = even_keys(kept)
    if contents:
        _check_columns(first, contents, options)
    image_member = None if image_format == "none" else image_format
    layout = Layout(image_member, own, encoded, dict(sorted(metadata.items())), even, options.shard_samples)
    return layout, drained(first, jobs)


def _check_columns(jobs: Sequence[Job], contents: Sequence[Content], options: BuildOptions) -> None:
    """An option that names something which none of the first inputs has is a slip."""
    has = {"caption_column": any(one.captions for one in contents), "label_column": any(job.label >= 0 for job in jobs)}
    for name, found in has.items():
        if not found and getattr(options, name) not in (None, "none") and not (options.captions or options.update):
            offered = sorted({name for one in contents for name in (*one.members, *one.metadata)})
            raise OptionError(
                f"{flag_of(name)} {getattr(options, name)} gives nothing for the first {len(contents)} inputs"
                + (f"; they have {', '.join(offered[:30])}" if offered else "")
            )
    known = {name for one in contents for member in one.members for name in (member, field_of(member))}
    known |= {"metadata", *(key for one in contents for key in one.metadata)}
    for name in () if options.update or options.clip or any(one.finished for one in contents) else options.drop or ():
        if name not in known:
            raise OptionError(f"--drop {name}: the inputs have no such field{did_you_mean(name, known)}")


def _format_for(content: Content) -> str | None:
    if content.finished and isinstance(content.image, bytes):
        return formats.member_suffix(content.image) or "none"
    lossless = isinstance(content.image, np.ndarray) or formats.is_lossless(content.image)
    return None if lossless is None else "png" if lossless else "jpg"


def _first(jobs: Iterator[Job], taken: list[Job]) -> Iterator[Job]:
    size = 0
    for job in jobs:
        taken.append(job)
        yield job
        size += job.record.size
        if len(taken) == PROBE_INPUTS or size >= PROBE_BYTES:
            return


def _check_names(own: Sequence[str], encoded: Sequence[str]) -> None:
    taken = {*BATCH_FIELDS, *IMAGE_MEMBERS, "txt", "cls", "json"}
    for member in [*encoded, *own]:
        if not re.fullmatch(r"[\w-][\w.-]{0,69}", member, re.ASCII):
            raise OptionError(f"{member!r} cannot name a member: use up to 70 letters, digits, _ and -")
        if field_of(member).lower() in taken:
            raise OptionError(
                f"the field {field_of(member)!r} clashes with another: rename it, or pass --drop {member}"
            )
        taken.add(field_of(member).lower())
