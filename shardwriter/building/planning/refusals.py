"""The ways in which a build declines to go on, each with its cause and its remedy."""

import json
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from shardwriter.building.pipeline.items import Job
from shardwriter.building.stored.revision import PRESENT
from shardwriter.building.stored.source_records import PER_SOURCE
from shardwriter.encoders import MODEL_OPTIONS, Encoder
from shardwriter.errors import BuildError, ShardwriterError
from shardwriter.format.names import REJECTS, sample_key
from shardwriter.format.rejects import Reject
from shardwriter.format.sample import COMPANIONS
from shardwriter.options import BuildOptions, flag_of
from shardwriter.storage import Store

if TYPE_CHECKING:
    from shardwriter.building.planning.diff import Comparison
    from shardwriter.building.settings.request import Request
    from shardwriter.building.stored.samples import Holdings

UPDATE_FIRST = "first run --update with all of its sources, and without --append"
_COMPARED_IMAGES = 16
# How errors speak of an option without naming its flag.
_WORDS_FOR = {
    "split": "no split|--split",
    "include": "left out by a list|--include",
    "source_type": "found no images|kohya|--source-type",
}


def same_settings(request: "Request", wanted: Mapping[str, Any]) -> None:
    stored = request.old_settings
    differing = [name for name, value in wanted.items() if stored[name] != value]
    if not differing:
        return
    told = "; ".join(f"{flag_of(one)} was {_show(stored[one])} and is now {_show(wanted[one])}" for one in differing)
    if request.options.append:
        remedy = "append with the stored ones, which need no flag, and then change them with --update and every source"
    else:
        # An update keeps the stored value of a flag that is left out, and adds to the stored --exclude.
        unset = [_unsetting(name) for name in differing if name not in request.given or name == "exclude"]
        remedy = f"pass {' '.join(['--update', *unset])} to change them, or build into a new folder"
    raise BuildError(f"{request.store} was built with other settings ({told}): {remedy}")


def with_inherited(error: ShardwriterError, request: "Request", inherited: Collection[str]) -> ShardwriterError:
    """An error about an option that the user did not pass says where it came from."""
    if "--update --append" in str(error):  # that is advice for a stored option already
        names = request.given_sources.possible_rename()
        return type(error)(f"{error}; {_if_renamed(*names)}") if names and "--source-name" not in str(error) else error
    for name in inherited:
        if re.search(_WORDS_FOR.get(name, rf"{flag_of(name)}(?![\w-])"), str(error)):
            remedy = f"{_unsetting(name)} goes without it"
            if name in PER_SOURCE and len(request.given_sources.all) > 1:
                remedy = "give a source its own with --update --append, one at a time"
            elif name in PER_SOURCE:
                remedy += ", or pass this source's own"
            return type(error)(f"{error} ({flag_of(name)} is a stored setting of {request.store}: {remedy})")
    return error


def borrowed_for_namesakes(request: "Request", holdings: "Holdings") -> None:
    """cats/1.jpg and dogs/1.jpg are different images, and a row or a file for `1.jpg` describes one of them."""

    def is_held(source: str, path: str) -> bool:
        return holdings.find(sample_key(source, path)) is not None

    for option, name, other, path in request.given_sources.borrowed_for_namesakes(is_held):
        without = "" if option in COMPANIONS else f", or {_unsetting(option)}"  # every sample must have those
        raise BuildError(
            f"{name} and {other} both have a {path}, and the stored {flag_of(option)} of {request.store} may be for "
            f"{other} alone: pass {flag_of(option)} with what describes {name}{without}"
        )


def held_under_another_name(request: "Request", holdings: "Holdings") -> None:
    """Only their images show which source is which, where names and places do not."""
    given = request.given_sources
    if request.options.source_name:
        return

    def count_held(name: str, jobs: Sequence[Job]) -> int:
        found = [(job, holdings.find(sample_key(name, job.record.path))) for job in jobs]
        return sum(at is not None and holdings.rows["digest"][at] == job.identify()[1] for job, at in found)

    for one in given.all:
        name, others = one.source.name, given.might_be(one)
        if not others:
            continue
        jobs = request.listing.some_jobs(name, _COMPARED_IMAGES)
        for other in others:
            if (held := count_held(other, jobs)) > len(jobs) // 4 and held > count_held(name, jobs):
                raise BuildError(
                    f"{request.store} has the images of {one.source.root or name} as its source {other}: give that "
                    f"alone with --update --append --source-name {other}, which is remembered, or add it as a new "
                    "source with --append and another --source-name"
                )


def same_encoders(request: "Request", encoders: Sequence[Encoder]) -> None:
    store, old, options = request.store, request.old, request.options
    assert old
    now = {encoder.name: encoder.identity for encoder in encoders}
    dropped = list(options.drop or ())
    unset = any(request.old_settings[name] != request.settings[name] for name in (*MODEL_OPTIONS, "flip", "drop"))
    for name in sorted(old.encoders.keys() - now.keys()):
        # No option stands for a user's own encoder, so only --drop shows that it was not forgotten.
        is_dropped = name in dropped or set(old.encoders[name]["fields"]) <= set(dropped)
        meant = is_dropped if request.had_own_encoder(name) else unset
        if not (request.may_change and meant):
            drop = " ".join(f"--drop {field}" for field in [*dropped, name])
            remedy = f"{UPDATE_FIRST}, with {drop}" if options.append else f"pass --update {drop}"
            raise BuildError(
                f"{store} has {name} from an encoder that this build lacks: pass that encoder again, or {remedy}"
            )
    for name, identity in () if request.may_change else now.items():
        then = old.encoders.get(name, {})
        if differing := [key for key, value in json.loads(json.dumps(identity)).items() if then.get(key) != value]:
            remedy = UPDATE_FIRST if options.append else "pass --update to encode again, or build into a new folder"
            raise BuildError(
                f"the model for {name} differs in {' and '.join(differing)} from the one that {store} "
                f"was built with: {remedy}"
            )


def changed_source(request: "Request", comparison: "Comparison") -> BuildError:
    store = request.store
    if lost := request.destination.lost_files():
        return BuildError(f"{store.describe(lost[0])} is missing or cut short: pass --update to make it again")
    counts = {"new": comparison.new[False], "changed": comparison.changed, "removed": comparison.missing()}
    changes = ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    cause = "has changed" if request.revision == PRESENT else "has changed, or is read in another way,"
    remedy = f"pass {'--update --prune' if counts['removed'] else '--update'} to bring it in line"
    if others := request.sources_not_given():
        remedy = f"pass --update --append to keep the samples of {', '.join(others)}, or --update --prune to drop them"
        if names := request.given_sources.possible_rename():
            remedy = f"{_if_renamed(*names)}. If not, {remedy}"
    return BuildError(
        f"the source {cause} since {store} was built ({changes or 'its name, rejects or classes'}): {remedy}"
    )


def append_only_adds(request: "Request", comparison: "Comparison") -> None:
    options, old = request.options, request.old
    keeps_samples = options.append and (not options.update or request.sources_not_given())
    if old and keeps_samples and "label" in old.fields and not old.class_ids and request.listing.classes.names:
        raise BuildError(
            f"the labels of {request.store} are bare numbers, which would become those of the classes that this adds: "
            "run --update with all of its sources and this one, and without --append; or pass --labels none"
        )
    if options.append and not options.update and comparison.changed:
        rename = "pass another --source-name" if options.source_name else "pass --source-name"
        if len(request.sources) > 1:
            rename = "append one source at a time with --source-name"
        raise BuildError(
            f"{request.store} already has {comparison.changed:,} other samples under the same source and file names: "
            f"{rename} to add these beside them, or --update as well to replace them"
        )


def lost_rejects(store: Store) -> BuildError:
    return BuildError(f"{store.describe(REJECTS)} is missing or was edited: {UPDATE_FIRST}, which writes it again")


def too_many_rejects(
    store: Store, rejects: Sequence[Reject], samples: int, options: BuildOptions, listed: bool
) -> BuildError:
    if not rejects:
        return BuildError("the source gave no samples")
    reasons = Counter(reject.reason for reject in rejects).most_common()
    example = min(reject for reject in rejects if reject.reason == reasons[0][0])
    counted = ", ".join(f"{count:,} {reason}" for reason, count in reasons)
    limit = f", more than --max-rejects {options.max_rejects:g} allows" if samples else ""
    where = f"; all are in {store.describe(REJECTS)}" if listed else ""
    return BuildError(
        f"{len(rejects):,} of {len(rejects) + samples:,} inputs were rejected{limit} ({counted}), "
        f"such as {example.path!r}: {example.detail}{where}"
    )


def _if_renamed(new: str, old: str) -> str:
    return f"if {new} is {old} under a new name, give it alone with --update --append --source-name {old}"


def _unsetting(name: str) -> str:
    """The flag that restores an option's default."""
    flag, default = flag_of(name), getattr(BuildOptions, name)
    if default is False:
        return flag.replace("--no-", "--") if flag.startswith("--no-") else flag.replace("--", "--no-")
    if name == "background":
        return f"{flag} white"
    return f"{flag} {'none' if default is None else default}"


def _show(value: Any) -> str:
    if isinstance(value, list):
        separator = "x" if len(value) == 2 and isinstance(value[0], int) else ","
        return separator.join(map(str, value))
    if value is None or value is False:
        return "not set"
    return "set" if value is True else str(value)
