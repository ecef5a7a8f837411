"""Brings a dataset's columns in line with a change, before that is committed. This is why no column goes stale.

Parts of untouched shards stay as they are. Values from tables follow their samples into rewritten shards, and so do
an encoder's rows whose input is the same. The models run for the rest, and are loaded only if there is any.
"""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardwriter.building.adding.asked import Asked
from shardwriter.building.adding.carry import with_values_carried
from shardwriter.building.adding.encoders import (
    added_encoders,
    after_resizing,
    at_resolutions_of,
    encoders_to_keep,
    every_kept_encoder,
    maker_of,
)
from shardwriter.building.adding.models import Found, check_loaded, models_for, own_encoder, remember_models
from shardwriter.building.adding.pipeline import PartPipeline, ShardTask, Written
from shardwriter.building.adding.plan import EncoderPlan, plan_parts
from shardwriter.building.adding.sink import Parts
from shardwriter.building.engines import engine_for
from shardwriter.building.engines.local import Engine
from shardwriter.encoders import Encoder, empty_caption
from shardwriter.errors import BuildError
from shardwriter.format.columns import with_column, without_column
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.followers import write_all
from shardwriter.format.manifest import Manifest
from shardwriter.format.publishing import with_table
from shardwriter.format.rejects import Reject
from shardwriter.messages import counted
from shardwriter.options import RefreshOptions
from shardwriter.progress import Progress

_NAMED_REJECTS = 10  # of each encoder, in a warning

_log = logging.getLogger(__name__)


class Refreshed(NamedTuple):
    dataset: StoredDataset
    rejects: list[Reject]  # the samples that could not be encoded, each with the encoder's name as its source
    notes: Counter[str]


def refresh(old: StoredDataset, new: StoredDataset, options: RefreshOptions) -> StoredDataset:
    """`new` with sound columns, whose files are written. The caller holds the lock, and commits its manifest.

    Args:
        old: The newest version that is committed.
        new: The next one, in memory. Its shards and indexes are written, and it has the columns as `old` has them,
            apart from those that the caller has written or dropped.
        options: How to run the models, and the user's own encoders.

    Raises:
        BuildError: If a model is needed and cannot be found, or is no longer the same.
    """
    return refreshed(old, new, options).dataset


def files_still_needed(files: Mapping[str, bytes], before: Manifest, after: Manifest) -> dict[str, bytes]:
    """A caller's files to commit, without its shard table if the refresh has written another."""
    return {name: data for name, data in files.items() if name != before.table or name == after.table}


def require_text_encoders(dataset: StoredDataset, options: RefreshOptions) -> None:
    """Before captions are replaced. Raises BuildError unless all of the user's encoders of captions are at hand."""
    for encoder in every_kept_encoder(dataset).values():
        if not encoder.options and encoder.reads == "captions":
            own_encoder(dataset, encoder, options)


def refreshed(
    old: StoredDataset,
    new: StoredDataset,
    options: RefreshOptions,
    asked: Asked | None = None,
    at_hand: Found | None = None,
) -> Refreshed:
    """The encoders that are `asked` for get columns too, and `at_hand` says where the caller has found models."""
    if not old.columns and not new.columns and not asked:
        return Refreshed(new, [], Counter())
    new = with_values_carried(old, new)
    to_keep = [one for name, one in encoders_to_keep(new).items() if not asked or name not in asked.names]
    to_keep = [after_resizing(old, new, encoder) for encoder in to_keep]
    plans = [plan_parts(old, new, encoder) for encoder in at_resolutions_of(new, to_keep)]
    needed = [plan.encoder for plan in plans if plan.needs_model]
    models = [*([asked.models] if asked else []), *models_for(new, needed, options, at_hand or {})]

    with closing(engine_for(on_ray=bool(options.ray and models))) as engine:
        if models:
            _log.info("Loading the models")
        loaded = {encoder.name: encoder for encoder in engine.start(options, models)}
        for encoder in needed:
            check_loaded(new, encoder, loaded[encoder.name])
        if asked:
            wanted = asked.encoders(new, loaded, engine)
            remember_models(new.indexes, asked.models.options, wanted)
            plans += [plan_parts(old, new, encoder) for encoder in wanted]
        written = _write_parts(new, plans, loaded, engine, options)

    rejects = sorted((one for shard in written for one in shard.rejects), key=lambda one: (one.source, one.key))
    _report(new, rejects)
    manifest = new.manifest
    for plan in plans:
        manifest = _with_columns(new, manifest, plan, written)
    if set(manifest.fields) == set(old.manifest.fields):  # Their order alone is no reason for a new version.
        manifest = replace(manifest, fields=old.manifest.fields)
    dataset = _with_empty_caption(old, replace(new, manifest=manifest), empty_caption(loaded.values()))
    return Refreshed(dataset, rejects, sum((shard.notes for shard in written), Counter()))


def _write_parts(
    new: StoredDataset,
    plans: Sequence[EncoderPlan],
    loaded: Mapping[str, Encoder],
    engine: Engine,
    options: RefreshOptions,
) -> list[Written]:
    lenders: dict[int, dict[str, list[Parts]]] = {}
    for plan in plans:
        for shard, some in plan.to_make.items():
            lenders.setdefault(shard, {})[plan.encoder.name] = some
    tasks = [ShardTask(shard, lenders[shard]) for shard in sorted(lenders)]
    added = {plan.encoder.name: plan.encoder for plan in plans}
    running = {plan.encoder.name for plan in plans if plan.needs_model}
    models = [encoder for name, encoder in loaded.items() if name in running]
    # A copy has none of the part tables that were read, which Ray would send to every worker.
    pipeline = PartPipeline(replace(new), added, models, options.workers)
    quiet = options.quiet or not running
    with closing(Progress(sum(map(pipeline.samples_in, tasks)), quiet, unit="sample")) as progress:
        return engine.run_each(pipeline, tasks, progress.advance)


def _report(new: StoredDataset, rejects: Sequence[Reject]) -> None:
    for name, count in Counter(reject.source for reject in rejects).items():
        own = [reject for reject in rejects if reject.source == name][:_NAMED_REJECTS]
        told = "; ".join(f"{reject.key} ({reject.reason}: {reject.detail})" for reject in own)
        if count == new.manifest.samples:
            raise BuildError(f"{name} could encode no sample, so nothing was changed: {told}")
        more = f"; and {count - len(own):,} more" if count > len(own) else ""
        _log.warning(f"{counted(count, 'sample has', 'samples have')} no {name}: {told}{more}")


def _with_columns(new: StoredDataset, manifest: Manifest, plan: EncoderPlan, written: Sequence[Written]) -> Manifest:
    """With this encoder's columns in the place of those that it had. Their part tables are written."""
    name = plan.encoder.name
    by_shard = {**plan.kept, **{one.shard: one.parts[name] for one in written if name in one.parts}}
    columns = {column.name: column for column in plan.encoder.columns()} if by_shard else {}
    for earlier in new.columns.values():
        if maker_of(earlier) == name and earlier.name not in columns:
            manifest = without_column(manifest, earlier.name)
    for column in columns.values():
        parts = {new.table.index_checksum(shard): parts[column.name] for shard, parts in by_shard.items()}
        manifest, files = with_column(manifest, column, parts)
        if column.name not in new.columns or new.columns[column.name].part_table not in files:
            write_all(new.indexes, files)
    return manifest


def _with_empty_caption(old: StoredDataset, new: StoredDataset, encoded: Mapping[str, np.ndarray]) -> StoredDataset:
    """The shard table has each text field's value for the empty caption. `encoded` is from the loaded models."""
    before = added_encoders(old)
    values = dict(new.table.empty_caption)
    for name, encoder in added_encoders(new).items():
        if encoder.reads == "captions" and not encoder.is_in_shards and name in before:
            values |= {field: value for field, value in old.table.empty_caption.items() if field in encoder.types}
    for name, identity in new.manifest.encoders.items():
        # The same model may round otherwise on this machine, which is no reason for a new version.
        if identity != old.manifest.encoders.get(name):
            values |= {field: encoded[field] for field in identity["fields"] if field in encoded}
    fields = {field for identity in new.manifest.encoders.values() for field in identity["fields"]}
    values = {field: value for field, value in values.items() if field in fields}
    present = new.table.empty_caption
    if values.keys() == present.keys() and all(values[field] is present[field] for field in values):
        return new
    table = replace(new.table, empty_caption=dict(sorted(values.items())))
    manifest, files = with_table(new.manifest, table)
    write_all(new.indexes, files)
    return replace(new, manifest=manifest, table=table)
