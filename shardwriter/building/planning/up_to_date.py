"""Whether a finished dataset already is what a command asks for.

The inputs ledger answers that in three steps, of which each costs more than the last:

1. `has_same_stamp` compares the stamps of archives and tables, and lists nothing.
2. `is_up_to_date` compares a fingerprint of each source's listing. It loads no model and reads no shard's ledger.
3. `refuse_changed_inputs` is for streams, which have a fingerprint only after the plan's one pass.
"""

from collections.abc import Mapping
from typing import Any

from shardwriter.building.context import Context
from shardwriter.building.inputs.gather import Inputs, manifest_settings
from shardwriter.building.inputs.opening import FoundSources, SourceOpener
from shardwriter.building.inputs.selection import ListingReport
from shardwriter.building.planning.plan import PlannedWork
from shardwriter.building.settings import local_paths
from shardwriter.building.settings.request import Request
from shardwriter.building.stored.revision import PRESENT
from shardwriter.building.stored.source_records import NO_FINGERPRINT, PER_SOURCE, SourceRecord
from shardwriter.errors import BuildError


def has_same_stamp(request: Request, found: FoundSources) -> bool:
    """Whether the last command that changed the dataset read the same archives and tables, in the same way."""
    stored = request.old_inputs
    unopened = SourceOpener(request).look_at(found) if stored.stamp else None
    if not unopened or unopened.stamp != stored.stamp:
        return False
    given = {new.name: new for _, new in unopened.records}
    if not request.options.append and given.keys() != stored.sources.keys():
        return False
    if any(stored.fingerprints()[name] == NO_FINGERPRINT for name in given):
        return False
    if not all(_is_remembered(old, new, request) for old, new in unopened.records):
        return False
    oldest = given.get(stored.records[0].name, stored.records[0])
    return _asks_for_nothing_new(request, manifest_settings(request, oldest)) and not request.destination.lost_files()


def is_up_to_date(request: Request, inputs: Inputs) -> bool:
    if not _asks_for_nothing_new(request, inputs.settings):
        return False
    are_remembered = all(_is_remembered(one.earlier, one.record, request) for one in inputs.sources.given)
    return (are_remembered or request.only_checks) and _has_same_inputs(request, inputs, inputs.listing.report())


def _asks_for_nothing_new(request: Request, settings: Mapping[str, Any]) -> bool:
    """Whether the command would leave the dataset as it is, provided that its sources have not changed."""
    old, options = request.old, request.options
    if not old or request.old_settings != settings or request.rereads or request.changes_columns:
        return False
    # An update tries rejects again, and mends what is damaged.
    if options.update and (old.rejects or request.destination.has_damaged_files()):
        return False
    # A model or a list that has moved must be found in its new place next time.
    if not request.only_checks and request.paths != request.old_inputs.paths:
        return False
    return local_paths.model_stamps(options) == request.old_inputs.models


def _is_remembered(old: SourceRecord | None, new: SourceRecord, request: Request) -> bool:
    """Whether the next command would find and read this source as the present one does, with nothing written."""
    if not old or old.settings != new.settings or old.paths != new.paths:
        return False
    if request.flags.intersection(PER_SOURCE, old.borrowed):  # The flag makes a borrowed option its own.
        return False
    if not request.options.update:
        return True
    if request.options.source_name and old.place != new.place:
        return False
    return (old.locations or []) == new.locations


def _has_same_inputs(request: Request, inputs: Inputs, report: ListingReport) -> bool:
    assert request.old
    before = request.old_inputs.fingerprints()
    now = dict(before) if request.options.append else {}
    for name in inputs.sources.names:
        if name not in report.sources:
            return False
        now[name] = report.sources[name].fingerprint
    same_classes = list(report.class_names) == request.old.class_names
    return now == before and same_classes and not request.destination.lost_files()


def refuse_changed_inputs(context: Context, work: PlannedWork) -> None:
    """For a command that only checks. It goes through the work, and says what an update would find."""
    request, inputs, stored = context.request, context.inputs, context.stored
    assert request.old
    rejected = {reject.key for reject in request.destination.rejects() or ()}
    new = 0
    for jobs in (work.jobs(), work.retries()):
        new += sum(job.key not in rejected and stored.find(job.key) is None for job in jobs)
    findings = work.finish()
    if _has_same_inputs(request, inputs, findings.report):
        return

    store = request.store
    if lost := request.destination.lost_files():
        raise BuildError(f"{store.describe(lost[0])} is missing or cut short: pass --update to make it again")
    counts = {"new": new, "changed": findings.diff.changed, "removed": findings.diff.missing}
    changes = ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    cause = "has changed" if request.revision == PRESENT else "has changed, or is read in another way,"
    remedy = f"pass {'--update --prune' if counts['removed'] else '--update'} to bring it in line"
    if others := ", ".join(name for name in request.old.sources if name not in inputs.sources.names):
        remedy = f"pass --update --append to keep the samples of {others}, or --update --prune to drop them"
        if rename := inputs.sources.rename_advice():
            remedy = f"{rename}. If not, {remedy}"
    raise BuildError(
        f"the source {cause} since {store} was built ({changes or 'its name, rejects or classes'}): {remedy}"
    )
