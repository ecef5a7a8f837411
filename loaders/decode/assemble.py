"""From checked bytes to a batch: decode each field, run the transforms, and hand over tensors.

The `Assembler` says which members the reader must fetch, and turns what was fetched into a batch. It keeps nothing
from one batch to the next except spare memory, so any thread or worker process can assemble any batch.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwriter.errors import OptionError
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.fields import SIZE_FIELDS, Field, Origin, field_of
from shardwriter.format.foreign import DESCRIBING_MEMBERS, Indexed, gunzipped
from shardwriter.format.npy import from_npy
from shardwriter.format.resolutions import RESOLUTION
from shardwriter.imaging.geometry import Geometry
from shardwriter.loaders.decode import columns
from shardwriter.loaders.decode.added import Added, AddedFields, overridden, replaced_captions, whole_metadata
from shardwriter.loaders.decode.batch import Batch, Column
from shardwriter.loaders.decode.buffers import Buffers
from shardwriter.loaders.decode.padding import set_padded, with_type
from shardwriter.loaders.decode.references import decode_references
from shardwriter.loaders.decode.schema import Schema
from shardwriter.loaders.decode.transform import Choices, Transform
from shardwriter.loaders.rng import Draws

_Json = dict[str, Any]  # a sample's parsed json member


class Raw(NamedTuple):
    """All that a batch is made from, with an entry for each sample. It can be sent to another process."""

    rows: np.ndarray  # from the indexes
    members: Mapping[str, list[bytes]]  # under the names in `Assembler.reads`
    datasets: np.ndarray  # which dataset of a mix each sample is from
    choices: Choices
    seeds: np.ndarray
    padding: np.ndarray
    added: Added  # under the names in `AddedFields.names`


class Assembler:
    def __init__(
        self,
        schema: Schema,
        transforms: Sequence[Transform],
        geometry: Geometry | None,
        datasets: Sequence[StoredDataset],
        by_sample: bool = False,
    ) -> None:
        """With `by_sample` the batches will be taken apart again, so each sample's references stay together."""
        self._by_sample = by_sample
        manifests = [dataset.manifest for dataset in datasets]
        self.transforms = transforms
        self.flipped_fields = schema.flipped_fields
        self.buffers = Buffers()
        self._geometry = geometry
        self._spec = schema.spec()
        self._missing = schema.missing
        self._class_names = [manifest.class_names for manifest in manifests]

        loaded = self._spec.loaded.values()
        self._pictures = [field.name for field in loaded if field.is_picture]
        self._other_fields = [field for field in loaded if not field.is_picture and field.name not in SIZE_FIELDS]
        self._padded = [field.name for field in loaded if field.padding]
        self.added = AddedFields(datasets, loaded)
        self._reads_metadata = any(_is_user_metadata(field) and self.added.needs_json(field.name) for field in loaded)

        # For each dataset of other people's shards, how its members are read.
        self._indexed = [Indexed(manifest) if manifest.foreign else None for manifest in manifests]
        self._any_foreign = any(self._indexed)
        self._gzipped = {field_of(member) for indexed in self._indexed if indexed for member in indexed.gzipped}
        stored_members = {member for manifest in manifests for member in manifest.members}
        self._foreign_caption_members = [member for member in DESCRIBING_MEMBERS if member in stored_members]

        self._picks_caption = schema.picks_caption
        # Our txt member holds the first caption, and reading that saves parsing the JSON.
        self._caption_from_txt = not self._picks_caption and not self._any_foreign

        # What the reader must fetch. A field with a member of its own goes by the field's name, because that member
        # may have another suffix in each dataset.
        self.reads = list(dict.fromkeys(name for field in loaded for name in self._reads_for(field)))

    def _reads_for(self, field: Field) -> list[str]:
        if field.origin is Origin.INDEX or not self.added.needs_json(field.name):
            return []
        if field.origin is Origin.MEMBER:
            return [field.name]
        if field.origin is Origin.CAPTIONS and self._any_foreign:
            return self._foreign_caption_members
        if field.name == "caption" and self._caption_from_txt:
            return ["txt"]
        return ["json"]

    def __call__(self, raw: Raw) -> dict[str, Any]:
        batch = self._decode(raw)
        for number, transform in enumerate(self.transforms):
            transform.apply(batch, Draws(raw.seeds).fork(number))
        if self._spec.spatial_fields:
            self._check_flips(batch, raw.choices)
        for name in self._missing:
            if name not in batch.fields:
                raise OptionError(f"the dataset has no field {name!r}, and no transform has added it")
        return batch.finish(self._by_sample)

    def _check_flips(self, batch: Batch, choices: Choices) -> None:
        """The mirrored samples must be those whose cached fields were read flipped.

        Only the state after the last transform counts, since a second flip undoes the first.
        """
        name = self._spec.spatial_fields[0]
        if not self.flipped_fields:
            if batch.flipped.any():
                raise OptionError(
                    f"a transform calls batch.mirror, and the cached {name} was not flipped with the image: call "
                    "schema.will_mirror(self) in its check, and mark the same samples in choices.flipped in its choose"
                )
        elif (batch.flipped != choices.flipped).any():
            raise OptionError(
                f"a transform has mirrored other samples than it chose, so the cached {name} would not match: it needs "
                "`choices.flipped[picked] ^= True` in choose, and `batch.mirror(picked)` with the same samples in apply"
            )

    def _decode(self, raw: Raw) -> Batch:
        keys = [key.decode() for key in raw.rows["key"].tolist()]
        batch = Batch({"key": keys, "padding": raw.padding}, raw.rows, self._spec, self.buffers)
        if self._gzipped:
            raw = self._gunzipped(raw)
        parsed = self._parse_json(raw, keys)
        # A geometry changes the size fields, even if no picture is loaded.
        if self._pictures or self._geometry:
            foreign = [self._indexed[dataset] is not None for dataset in raw.datasets.tolist()]
            members = {name: raw.members[name] for name in self._pictures}
            geometry = self._geometry
            if geometry and geometry.resolutions:  # The samples of a batch have the same one.
                geometry = geometry.at(int(raw.rows[RESOLUTION][0]))
            columns.load_pictures(batch, members, raw.rows, foreign, geometry)
        for field in self._other_fields:
            batch.fields[field.name] = self._column(batch, field, raw, parsed)
        if self._padded:
            set_padded(batch, {name: batch.fields[name] for name in self._padded})
        batch.load_size_fields()
        return batch

    def _column(self, batch: Batch, field: Field, raw: Raw, parsed: list[_Json]) -> Column:
        name = field.name
        if field.per_reference:
            return decode_references(field, raw.members[name], raw.rows)
        if field.encoder is not None and field.origin is Origin.MEMBER:
            columns.require_encoded(batch, name, raw.members[name])
        if field.sees_references:
            batch.own_empty_caption[name] = [from_npy(file)[-1, ...] for file in raw.members[name]]
            row_counts = raw.choices.caption_counts + 1
            raw = raw._replace(choices=Choices(raw.choices.flipped, raw.choices.caption, row_counts))
        if field.padding:
            return columns.unpadded_rows(field, raw.members[name], raw.choices)
        if field.per_caption:
            return with_type(batch, name, columns.decode_caption_rows(name, raw.members[name], raw.choices))
        if field.origin is Origin.MEMBER:
            return with_type(batch, name, columns.decode_members(batch, field, raw.members[name]))
        if field.origin is Origin.METADATA:
            return self.added.metadata_key(name, raw.added, parsed)

        # What remains are the fields that every dataset describes its samples with.
        if name == RESOLUTION:
            return raw.rows[RESOLUTION].astype(np.int64)
        if name == "label":
            return raw.rows["label"].copy()
        if name == "label_name":
            return self._label_names(raw)
        if name == "caption":
            return self._chosen_captions(raw, parsed)
        if name == "captions":
            return _all_captions(raw, parsed)
        if name == "metadata":
            return whole_metadata(raw.added, parsed)
        return [sample["source"] for sample in parsed]

    def _chosen_captions(self, raw: Raw, parsed: list[_Json]) -> list[str]:
        if not self._caption_from_txt:
            pairs = zip(_all_captions(raw, parsed), raw.choices.caption.tolist())
            return [captions[chosen] for captions, chosen in pairs]
        own = list(map(bytes.decode, raw.members["txt"]))
        replaced = replaced_captions(raw.added)
        return overridden(own, replaced and [captions and captions[0] for captions in replaced])

    def _label_names(self, raw: Raw) -> list[str]:
        label_names = []
        for dataset, label in zip(raw.datasets.tolist(), raw.rows["label"].tolist()):
            names = self._class_names[dataset]
            label_names.append(names[label] if 0 <= label < len(names) else "")
        return label_names

    def _gunzipped(self, raw: Raw) -> Raw:
        members = dict(raw.members)
        for name in self._gzipped & members.keys():
            members[name] = [gunzipped(data, name) for data in members[name]]
        return raw._replace(members=members)

    def _parse_json(self, raw: Raw, keys: list[str]) -> list[_Json]:
        """Each sample's json member, if any field needs it. Someone else's sample is given the shape of ours."""
        if not self._any_foreign:
            if "json" not in raw.members:
                return []
            # Parsing all samples as one list costs less than a call for each.
            return list(json.loads(b"[%b]" % b",".join(raw.members["json"])))
        parsed = []
        fetched = [member for member in DESCRIBING_MEMBERS if member in raw.members]
        for at, dataset in enumerate(raw.datasets.tolist()):
            members = {member: raw.members[member][at] for member in fetched}
            if indexed := self._indexed[dataset]:
                parsed.append(self._like_our_json(indexed, members, keys[at]))
            else:
                parsed.append(json.loads(members.get("json", b"{}")))
        return parsed

    def _like_our_json(self, indexed: Indexed, members: Mapping[str, bytes], key: str) -> _Json:
        """It has only what is asked for, since parsing someone else's JSON costs more than all the rest."""
        sample: _Json = {"source": key}
        if self._picks_caption or "captions" in self._spec.loaded:
            sample["captions"] = indexed.captions(members) or [""]
        elif "caption" in self._spec.loaded:
            sample["captions"] = [indexed.first_caption(members)]
        if self._reads_metadata:
            sample["metadata"] = indexed.record(members)
        return sample


def _all_captions(raw: Raw, parsed: list[_Json]) -> list[list[str]]:
    return overridden([sample["captions"] for sample in parsed], replaced_captions(raw.added))


def _is_user_metadata(field: Field) -> bool:
    """Whether the field is one key of the user's metadata, or all of it."""
    return field.origin is Origin.METADATA or (field.origin is Origin.JSON_MEMBER and field.name == "metadata")
