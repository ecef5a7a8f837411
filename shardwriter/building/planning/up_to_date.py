"""Whether a finished dataset already is what a command asks for.

The inputs ledger answers that with a fingerprint for each source, so a rerun loads no model and reads no shard's
ledger. A stream has a fingerprint only once it has been read, and so needs the plan's one pass first.
"""

from shardwriter.building.context import Context
from shardwriter.building.inputs.gather import Inputs
from shardwriter.building.inputs.given_sources import GivenSource
from shardwriter.building.inputs.selection import ListingReport
from shardwriter.building.planning.plan import PlannedWork
from shardwriter.building.settings import local_paths
from shardwriter.building.settings.request import Request
from shardwriter.building.stored.revision import PRESENT
from shardwriter.building.stored.source_records import PER_SOURCE
from shardwriter.errors import BuildError


def is_up_to_date(request: Request, inputs: Inputs) -> bool:
    old, options = request.old, request.options
    if not old or request.old_settings != inputs.settings or request.rereads:
        return False
    # An update tries rejects again, and mends what is damaged.
    if options.update and (old.rejects or request.destination.has_damaged_files()):
        return False
    if not request.only_checks:
        # A source, a list or a table that has moved must be found in its new place next time.
        if request.paths != request.old_inputs.paths:
            return False
        if not all(_is_remembered(given, request) for given in inputs.sources.given):
            return False
    if not _has_same_inputs(request, inputs, inputs.listing.report()):
        return False
    return local_paths.model_stamps(options) == request.old_inputs.models


def _is_remembered(given: GivenSource, request: Request) -> bool:
    """Whether the next command would find and read this source as the present one does, with nothing written."""
    old, new = given.earlier, given.record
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
