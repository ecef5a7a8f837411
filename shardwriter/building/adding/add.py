"""The outline of `add`: drop, join and encode under the lock, and commit all of it as one version."""

from typing import Any

from shardwriter.building.adding.asked import asked_of
from shardwriter.building.adding.drop import without_fields
from shardwriter.building.adding.encoders import added_encoders
from shardwriter.building.adding.pipeline import Trial
from shardwriter.building.adding.plan import plan_parts
from shardwriter.building.adding.refresh import refreshed, require_text_encoders
from shardwriter.building.adding.result import Addition
from shardwriter.building.engines.local import LocalEngine
from shardwriter.building.inputs.inherited_fields import can_stand_for
from shardwriter.building.joining.join import matched_table
from shardwriter.encoders import ENCODERS_OF, Models
from shardwriter.encoders.text.families import FAMILIES
from shardwriter.errors import OptionError
from shardwriter.format import versions
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.manifest import Change
from shardwriter.options import AddOptions
from shardwriter.storage import Store


def add(shards: Store, indexes: Store | None, options: AddOptions) -> Addition:
    """What `shardwriter.add` does."""
    if Models(options, None).is_empty and not options.drop and not options.table:
        raise OptionError("add needs something to do: pass --clip, --vae, --text-encoder, --table or --drop")
    if options.dry_run:
        return _dry_run(StoredDataset.at(shards, indexes), indexes, options)
    with versions.changing(shards, indexes) as old:
        new = _with_table(_without_dropped(old, options), options)
        asked = asked_of(new, options)
        new, rejects, notes = refreshed(old, new, options, asked)

        added = {name: list(column.fields) for name, column in new.columns.items() if _has_other_parts(old, new, name)}
        replaced, dropped = _replaced(old, new), _dropped(old, new)
        made = list(dict.fromkeys([*(field for fields in added.values() for field in fields), *replaced]))
        change = Change("add", fields_added=made, fields_dropped=dropped)
        return Addition(
            dataset=shards.url,
            index=indexes.url if indexes else None,
            manifest=versions.commit(old, new.manifest, {}, change),
            added=added,
            bytes={name: sum(part.size for part in new.parts(name).values()) for name in added},
            replaced=replaced,
            dropped=dropped,
            rejects=rejects,
            notes=dict(sorted(notes.items())),
        )


def _without_dropped(dataset: StoredDataset, options: AddOptions) -> StoredDataset:
    """--drop also leaves out a field that one of the encoders would bring, as it does in a build."""
    brought = [name for option, names in ENCODERS_OF.items() if getattr(options, option) for name in names]
    if options.text_encoder:
        brought += [field for family in FAMILIES.values() for field in family.fields]
    brought += [name for encoder in options.encoders for name in (encoder.name, *encoder.fields)]
    return without_fields(dataset, options.drop or (), brought)


def _with_table(dataset: StoredDataset, options: AddOptions) -> StoredDataset:
    if not options.table:
        return dataset
    with matched_table(dataset, options) as table:
        if table.has_captions:
            require_text_encoders(dataset, options)
        return table.join()


def _has_other_parts(old: StoredDataset, new: StoredDataset, name: str) -> bool:
    return name not in old.columns or old.columns[name].part_table != new.columns[name].part_table


def _replaced(old: StoredDataset, new: StoredDataset) -> list[str]:
    """The fields that both have, from different models."""
    before, after = _identities(old), _identities(new)
    return [field for field in after if field in before and not can_stand_for(before[field], after[field])]


def _identities(dataset: StoredDataset) -> dict[str, dict[str, Any]]:
    """That of each encoder's field, be it in the shards or in a column."""
    identities = {field: identity for identity in dataset.manifest.encoders.values() for field in identity["fields"]}
    return identities | {field: one.identity for one in added_encoders(dataset).values() for field in one.types}


def _dropped(old: StoredDataset, new: StoredDataset) -> list[str]:
    """With the values whose column is gone, although the shards have a field of that name."""
    gone = [field for field in old.manifest.fields if field not in new.manifest.fields]
    return list(dict.fromkeys([*gone, *(field for field in old.added_fields if field not in new.added_fields)]))


def _dry_run(old: StoredDataset, indexes: Store | None, options: AddOptions) -> Addition:
    """The sizes are estimated from samples that are drawn from the whole dataset."""
    new = _without_dropped(old, options)
    asked = asked_of(new, options)
    added, sizes, replaced = {}, {}, []
    if options.table:
        with matched_table(new, options) as table:
            sizes = table.measure()
        added = {field: [field] for field in sizes}
    if asked:
        engine, before = LocalEngine(), _identities(old)
        loaded = {encoder.name: encoder for encoder in engine.start(options, [asked.models])}
        for encoder in asked.encoders(new, loaded, engine):
            if not plan_parts(old, new, encoder).needs_model:
                continue
            added[encoder.name] = list(encoder.types)
            trial = Trial(new, {encoder.name: encoder}, [loaded[encoder.name]], options.workers)
            sizes[encoder.name] = trial.estimate(encoder)
            replaced += [
                one for one in encoder.types if one in before and not can_stand_for(before[one], encoder.identity)
            ]
    index = indexes.url if indexes else None
    return Addition(
        old.shards.url, index, old.manifest, added, sizes, replaced, _dropped(old, new), [], {}, dry_run=True
    )
