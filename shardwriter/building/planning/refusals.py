"""The checks that stand between a command and a change to the dataset. Each error gives the cause and the remedy."""

import json
from collections.abc import Sequence

from shardwriter.building.context import Context
from shardwriter.building.inputs.gather import Inputs
from shardwriter.building.inputs.key_clashes import refuse_differing_copies
from shardwriter.building.inputs.source_matching import refuse_known_under_another_name
from shardwriter.building.inputs.source_tables import refuse_borrowed_for_other_images
from shardwriter.building.planning.plan import BuildPlan, Findings
from shardwriter.building.planning.removals import foreseen_removals, refuse_removals, removals
from shardwriter.building.settings.local_paths import own_encoder_name
from shardwriter.building.settings.request import Request
from shardwriter.building.stored.ledger import Ledger
from shardwriter.encoders import MODEL_OPTIONS, Encoder
from shardwriter.errors import BuildError
from shardwriter.format.references import REFERENCE_LATENTS
from shardwriter.messages import counted

UPDATE_FIRST = "first run --update with all of its sources, and without --append"


def check_encoders(request: Request, encoders: Sequence[Encoder]) -> None:
    """A dataset loses an encoder, or gets another model for one, only in an update that asks for that."""
    if not request.destination.dataset:
        return
    stored = request.destination.dataset.without_columns().manifest.encoders
    for name in sorted(stored.keys() - {encoder.name for encoder in encoders}):
        _check_dropping(request, name, stored[name]["fields"])
    if request.may_change_settings:
        return
    for encoder in encoders:
        identity = json.loads(json.dumps(encoder.identity))  # as a manifest gives it back
        differing = [key for key, value in identity.items() if stored.get(encoder.name, {}).get(key) != value]
        if differing:
            remedy = "pass --update to encode again, or build into a new folder"
            raise BuildError(
                f"the model for {encoder.name} differs in {' and '.join(differing)} from the one that {request.store} "
                f"was built with: {UPDATE_FIRST if request.options.append else remedy}"
            )


def _check_dropping(request: Request, name: str, fields: Sequence[str]) -> None:
    dropped = list(request.options.drop or ())
    if own_encoder_name(name) in request.old_inputs.models:
        # No option stands for a user's own encoder, so only --drop shows that it was not forgotten.
        is_meant = name in dropped or set(fields) <= set(dropped)
    else:
        is_meant = any(request.old_settings[one] != request.settings[one] for one in (*MODEL_OPTIONS, "flip", "drop"))
    is_meant |= name in REFERENCE_LATENTS and "reference" in request.flags
    if is_meant and request.may_change_settings:
        return
    drop = " ".join(f"--drop {field}" for field in [*dropped, name])
    remedy = f"{UPDATE_FIRST}, with {drop}" if request.options.append else f"pass --update {drop}"
    raise BuildError(
        f"{request.store} has {name} from an encoder that this build lacks: pass that encoder again, or {remedy}"
    )


def check_merge(request: Request, inputs: Inputs) -> None:
    """No image comes twice, from two of our datasets that hold different copies of it."""
    if not request.only_checks:
        refuse_differing_copies(inputs.sources.given)


def check_sources(context: Context) -> None:
    """No source is taken for another, or read with another's table."""
    request, inputs = context.request, context.inputs
    if not request.old or request.only_checks:
        return
    if request.options.append:
        refuse_borrowed_for_other_images(request, inputs.sources, context.stored)
    refuse_known_under_another_name(request, inputs.sources, inputs.listing, context.stored)


def check_plan(context: Context, plan: BuildPlan) -> None:
    """Before any work, what `check_result` would refuse after it. With streams, nothing can be told yet."""
    options = context.request.options
    if not plan.findings or not context.request.old:
        return
    _check_append(context.request, context.inputs, plan.findings)
    # Foreseeing reads every changed input on this machine, which on Ray is only worth it if some input is gone.
    if not options.prune and (plan.findings.diff.missing or not options.ray):
        refuse_removals(context, foreseen_removals(context, plan), after_work=False)


def check_result(context: Context, findings: Findings, written: Sequence[Ledger]) -> None:
    """A published sample is replaced only with --update, and removed only with --prune."""
    if not context.request.old:
        return
    _check_append(context.request, context.inputs, findings)
    if not context.request.options.prune:
        made = [sample for ledger in written for sample in ledger.rows[["key", "digest"]].tolist()]
        refuse_removals(context, removals(context.stored, findings.diff, made), after_work=True)


def _check_append(request: Request, inputs: Inputs, findings: Findings) -> None:
    options, old = request.options, request.old
    if not options.append or not old:
        return
    keeps_samples = not options.update or inputs.sources.not_given()
    has_bare_numbers = "label" in old.fields and not old.class_ids
    if keeps_samples and has_bare_numbers and findings.report.class_ids:
        raise BuildError(
            f"the labels of {request.store} are bare numbers, which would become those of the classes that this adds: "
            "run --update with all of its sources and this one, and without --append; or pass --labels none"
        )
    if findings.diff.changed and not options.update:
        rename = "pass another --source-name" if options.source_name else "pass --source-name"
        if len(inputs.sources.given) > 1:
            rename = "append one source at a time with --source-name"
        raise BuildError(
            f"{request.store} already has {counted(findings.diff.changed, 'other sample')} under the same source "
            f"and file names: {rename} to add these beside them, or --update as well to replace them"
        )
