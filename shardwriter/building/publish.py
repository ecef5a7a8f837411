"""Turns committed shards into a dataset: the last checks, and then the files that describe it.

Until the version is committed, readers see the earlier dataset or none. So whatever is refused here changes nothing for
them, and the shards that were written serve the next run.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from shardwriter.building.adding.with_build import with_columns
from shardwriter.building.context import Context
from shardwriter.building.inputs.caption_edits import edits_to_record
from shardwriter.building.inputs.gather import Inputs
from shardwriter.building.inputs.key_clashes import NEW_KEY_NOTE
from shardwriter.building.inputs.removed import REMOVED, with_removals_kept
from shardwriter.building.inputs.unread import totals_of
from shardwriter.building.pipeline.prepare import REPEATS, SKIPPED, WITH_METADATA, WITHOUT_LABEL
from shardwriter.building.pipeline.write import Committed
from shardwriter.building.planning.plan import Findings
from shardwriter.building.planning.refusals import UPDATE_FIRST, check_result
from shardwriter.building.settings import local_paths
from shardwriter.building.settings.request import Request
from shardwriter.building.stored.ledger import Ledger
from shardwriter.building.stored.samples import StoredSamples
from shardwriter.building.stored.source_records import NO_FINGERPRINT, InputsLedger
from shardwriter.building.stored.totals import ShardSum, Totals
from shardwriter.encoders import empty_caption
from shardwriter.errors import BuildError
from shardwriter.format import names
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.fields import fields_of
from shardwriter.format.manifest import Change, Changes, Manifest
from shardwriter.format.publishing import dataset_files
from shardwriter.format.references import REFERENCES
from shardwriter.format.rejects import Reject, rejects_file
from shardwriter.format.resolutions import ordinary
from shardwriter.format.sample import string_code
from shardwriter.format.table import ShardTable
from shardwriter.format.versions import commit, is_same_dataset
from shardwriter.options import settings_to_store


def rejects_of_other_sources(context: Context) -> list[Reject]:
    """Those that an append must carry over."""
    request = context.request
    others = {record.name for record in context.inputs.sources.not_given()}
    if not request.options.append or not others:
        return []
    rejects = context.destination.rejects()
    if rejects is None:
        raise BuildError(
            f"{request.store.describe(names.REJECTS)} is missing or was edited: {UPDATE_FIRST}, which writes it again"
        )
    return [reject for reject in rejects if reject.source in others]


def publish(
    context: Context, findings: Findings, committed: Sequence[Committed], earlier_rejects: Sequence[Reject]
) -> Manifest:
    """`committed` are the shards of this run. The caller holds the lock."""
    request, inputs, stored = context.request, context.inputs, context.stored
    diff = findings.diff
    written = [shard.ledger for shard in committed if shard.ledger.entry]
    standing = [stored.ledgers[number] for number in diff.standing_shards]
    ledgers = sorted(standing + written, key=lambda ledger: ledger.number)
    rejects = [reject for shard in committed for reject in shard.rejects]
    shards = stored.unread.plus(ledgers)
    samples = shards.samples

    for source in inputs.sources.sources:
        source.check_unchanged()
    _check_counts(stored, findings, committed, samples)
    _check_share_of_rejects(request, rejects, samples - diff.left_alone)
    check_result(context, findings, written)

    table = shards.table(inputs.geometry.bucketed, empty_caption(context.encoders))
    codes_by_shard = {number: stored.codes_by_shard[number] for number in diff.standing_shards}
    codes_by_shard |= {shard.ledger.number: shard.sources for shard in committed if shard.ledger.entry}
    totals = totals_of(request, inputs, stored.recipe, table, shards, codes_by_shard)
    inputs_ledger = _inputs_ledger(request, inputs, findings, totals)
    manifest, files = _describe(context, findings, shards, table, written, [*rejects, *earlier_rejects], inputs_ledger)
    manifest, files = with_columns(context, manifest, files)
    reread = inputs.sources.names if request.rereads else []
    changes = _changes(stored, diff.standing_shards, written, reread) if request.old else Changes(added=samples)
    manifest = _commit(context, manifest, files, inputs_ledger, Change(_command(request), *changes))
    context.destination.end_change(manifest, [shard.ledger for shard in committed])
    return manifest.with_changes(changes) if request.old else manifest


def _commit(
    context: Context, manifest: Manifest, files: Mapping[str, bytes], inputs_ledger: InputsLedger, change: Change
) -> Manifest:
    """The inputs ledger has times and paths, which no manifest may depend on. So it is not named by its content."""
    store, old = context.destination.store, context.destination.dataset
    name = names.inputs_name(manifest.checksum)
    if old and is_same_dataset(old.manifest, manifest):
        name = old.manifest.inputs_ledger or name
    return commit(old or store, replace(manifest, inputs=name), {**files, name: inputs_ledger.to_bytes()}, change)


def _command(request: Request) -> str:
    if not request.old:
        return "build"
    return "update" if request.options.update else "append"


def _check_counts(stored: StoredSamples, findings: Findings, committed: Sequence[Committed], samples: int) -> None:
    """Every record of every source is a sample, a reject, or left out for a reason that the summary gives."""
    diff = findings.diff
    made: Counter[int] = Counter()  # by the code of the source's name
    for shard in committed:
        made.update(shard.sources)
    made.subtract(stored.rows["source"][diff.rows_to_copy].tolist())
    rejects = Counter(reject.source for shard in committed for reject in shard.rejects)

    expected = diff.kept
    for name, counts in findings.report.sources.items():
        expected += made[string_code(name)]
        own = diff.kept_inputs.get(name, 0) + made[string_code(name)]
        if counts.records != own + rejects[name] + counts.left_out:
            raise _miscount(
                f"{name} listed {counts.records:,} inputs, but gave {own:,} samples and {rejects[name]:,} rejects, "
                f"with {counts.left_out:,} left out"
            )
    if samples != expected:
        raise _miscount(f"the shards hold {samples:,} samples instead of {expected:,}")


def _miscount(what: str) -> BuildError:
    return BuildError(f"{what}, so nothing was published; this is a fault in shardwriter or in a custom source")


def _check_share_of_rejects(request: Request, rejects: Sequence[Reject], samples: int) -> None:
    """`samples` are those of the given sources."""
    most = request.options.max_rejects
    faults = [reject for reject in rejects if reject.reason not in (SKIPPED, REMOVED)]
    if samples and len(faults) <= most * (samples + len(faults)):
        return
    if not request.old:
        request.store.write(names.REJECTS, rejects_file(rejects))
    if not rejects:
        raise BuildError("the source gave no samples")

    told = faults or rejects
    reasons = Counter(reject.reason for reject in told).most_common()
    commonest, _ = reasons[0]
    example = min(reject for reject in told if reject.reason == commonest)
    counts = ", ".join(f"{count:,} {reason}" for reason, count in reasons)
    limit = f", more than --max-rejects {most:g} allows" if samples else ""
    where = "" if request.old else f"; all are in {request.store.describe(names.REJECTS)}"
    raise BuildError(
        f"{len(told):,} of {len(told) + samples:,} inputs were rejected{limit} ({counts}), "
        f"such as {example.path!r}: {example.detail}{where}"
    )


def _inputs_ledger(request: Request, inputs: Inputs, findings: Findings, totals: Totals) -> InputsLedger:
    sources = dict(request.old_inputs.sources) if request.options.append else {}
    for source in inputs.sources.sources:
        counts = findings.report.sources[source.name]
        notes = Counter(source.notes)
        notes.update(counts.notes)
        notes[NEW_KEY_NOTE] += findings.diff.new_keys.get(source.name, 0)
        fingerprint = NO_FINGERPRINT if source.name in findings.diff.partial_sources else counts.fingerprint
        sources[source.name] = {"fingerprint": fingerprint, "notes": _without_zeros(notes)}
        if counts.files:
            sources[source.name]["files"] = counts.files.to_json()
    models = local_paths.model_stamps(request.options)
    return InputsLedger(sources, models, request.paths, inputs.sources.records(), inputs.sources.stamp(), totals)


def _describe(
    context: Context,
    findings: Findings,
    shards: ShardSum,
    table: ShardTable,
    written: Sequence[Ledger],
    rejects: Sequence[Reject],
    inputs_ledger: InputsLedger,
) -> tuple[Manifest, dict[str, bytes]]:
    """The manifest, and the files that readers need."""
    inputs, encoders = context.inputs, context.encoders
    bucketed, layout, report, samples = inputs.geometry.bucketed, shards.layout, findings.report, shards.samples
    assert layout
    resolutions = inputs.geometry.resolutions
    notes = Counter(shards.notes)
    for source in inputs_ledger.sources.values():
        notes.update(source["notes"])
    metadata = layout.metadata if notes.pop(WITH_METADATA, 0) else None
    manifest, files = dataset_files(
        table,
        rejects,
        pattern=names.brace_pattern(sorted(shards.numbers)),
        mean_aspect_error=round(shards.aspect_error / samples, 6) if bucketed else None,
        fields=fields_of(
            ordinary(layout.members, resolutions), notes[WITHOUT_LABEL] < samples, bool(report.class_ids), metadata
        ),
        members=layout.members,
        metadata=layout.metadata,
        class_ids=list(report.class_ids),
        class_names=list(report.class_names),
        sources=inputs.source_kinds,
        notes=_without_zeros(notes),
        settings=settings_to_store(inputs.settings),
        encoders={one.name: {**one.identity, "fields": list(one.fields), "reads": one.reads} for one in encoders},
        next_shard=context.destination.next_shard_after(written),
        repeats=notes[REPEATS] > 0,
        needs=[REFERENCES] if inputs.has_references else [],
        resolutions=resolutions,
        caption_edits=edits_to_record(context.request, inputs.sources.given),
    )
    new = StoredDataset(context.request.store, context.request.store, manifest, table)
    manifest, removals_files = with_removals_kept(new, context.request.old, inputs.removals)
    return manifest, files | removals_files


def _without_zeros(notes: Counter[str]) -> dict[str, int]:
    return {note: count for note, count in sorted(notes.items()) if count > 0}


def _changes(
    stored: StoredSamples, standing: Sequence[int], written: Sequence[Ledger], reread: Sequence[str]
) -> Changes:
    """How a dataset of these shards differs from the published one. All samples of the `reread` sources are new."""
    stands = stored.is_in(standing)
    may_differ = ~(stands & stored.in_published_shard)[stored.has_published_key]
    before = stored.published_rows[may_differ]
    after = np.concatenate([stored.rows[stands & ~stored.in_published_shard], *(ledger.rows for ledger in written)])
    _, in_before, in_after = np.intersect1d(before["key"], after["key"], assume_unique=True, return_indices=True)
    is_outdated = ~stored.published_is_current | stored.is_from(reread)[stored.has_published_key]
    is_changed = (before["stamp"][in_before] != after["stamp"][in_after]) | is_outdated[may_differ][in_before]
    common = len(in_before)
    return Changes(added=len(after) - common, changed=int(is_changed.sum()), removed=len(before) - common)
