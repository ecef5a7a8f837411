"""From checked bytes to a batch: decode each field, run the transforms, hand over tensors."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwriter.errors import OptionError
from shardwriter.format.fields import CONDITIONING, field_of
from shardwriter.format.foreign import DESCRIBING_MEMBERS, Indexed, gunzipped
from shardwriter.format.manifest import Manifest
from shardwriter.format.sample import user_metadata
from shardwriter.imaging.geometry import Geometry
from shardwriter.loaders.decode import columns
from shardwriter.loaders.decode.batch import Batch
from shardwriter.loaders.decode.buffers import Buffers
from shardwriter.loaders.decode.schema import Schema
from shardwriter.loaders.plan.rng import Draws
from shardwriter.loaders.transforms.transform import Choices, Transform

_FROM_INDEX = ("label", "label_name", *CONDITIONING)


class Raw(NamedTuple):
    """All that a batch is made from. It can be sent to another process."""

    rows: np.ndarray
    members: Mapping[str, list[bytes]]  # by field
    datasets: np.ndarray
    choices: Choices
    seeds: np.ndarray
    padding: np.ndarray


class Assembler:
    def __init__(
        self,
        schema: Schema,
        transforms: Sequence[Transform],
        geometry: Geometry | None,
        manifests: Sequence[Manifest],
    ) -> None:
        self.transforms, self._geometry = transforms, geometry
        self.buffers = Buffers()
        self._loaded, self._helpers = schema.loaded, schema.helpers
        self._picture_names = schema.picture_names
        self._pictures = [name for name in schema.loaded if name in schema.picture_names]
        self._suffixes = {
            field: member.rpartition(".")[2]
            for field, member in schema.members[0].items()
            if member not in ("txt", "cls", "json")  # a field of such a name is metadata
        }
        self._empty_caption, self._picks_caption = schema.empty_caption, schema.picks_caption
        self._promised = set(schema.asked) - set(schema.stored)
        self._class_names = [manifest.class_names for manifest in manifests]
        self._indexed = [Indexed(manifest) if manifest.foreign else None for manifest in manifests]
        self._any_foreign = any(self._indexed)
        self._describing = [one for one in DESCRIBING_MEMBERS if any(one in some.members for some in manifests)]
        self._gzipped = {field_of(member) for one in self._indexed if one for member in one.gzipped}
        self.flipped_fields, self._spatial = schema.flipped_fields, schema.latents
        self.reads = list(dict.fromkeys(member for name in self._loaded for member in self._members_for(name)))
        self._reads_metadata = any(
            name not in ("caption", "captions", "source") and "json" in self._members_for(name) for name in self._loaded
        )

    def _members_for(self, name: str) -> list[str]:
        if name in _FROM_INDEX:
            return []
        if name in ("caption", "captions") and self._any_foreign:
            return self._describing
        if name == "caption" and not self._picks_caption:
            return ["txt"]
        if name in ("caption", "captions"):
            return ["json"]
        return [name] if name in self._suffixes and name != "source" else ["json"]

    def __call__(self, raw: Raw) -> dict[str, Any]:
        keys = [key.decode() for key in raw.rows["key"].tolist()]
        fields = {"key": keys, "padding": raw.padding}
        batch = Batch(
            fields,
            raw.rows,
            self._loaded,
            self._picture_names,
            self._helpers,
            self._spatial,
            self._empty_caption,
            self.buffers,
        )
        if self._gzipped:
            raw = self._unpacked(raw)
        described = self._described(raw, keys)
        pictures = self._pictures
        if pictures or self._geometry:
            foreign = [self._indexed[which] is not None for which in raw.datasets.tolist()]
            columns.load_pictures(
                batch, {name: raw.members[name] for name in pictures}, raw.rows, foreign, self._geometry
            )
        for name in self._loaded:
            if name not in pictures and name not in CONDITIONING:
                batch.fields[name] = self._column(batch, name, raw, described)
        for number, transform in enumerate(self.transforms):
            transform.apply(batch, Draws(raw.seeds).fork(number))
        for name in self._promised - batch.fields.keys():
            raise OptionError(f"the dataset has no field {name!r}, and no transform has added it")
        return batch.finish()

    def _column(self, batch: Batch, name: str, raw: Raw, described: list[dict[str, Any]]) -> Any:
        if name == "label":
            return raw.rows["label"].copy()
        if name == "label_name":
            names = (self._class_names[which] for which in raw.datasets.tolist())
            return [some[at] if 0 <= at < len(some) else "" for some, at in zip(names, raw.rows["label"].tolist())]
        if name == "caption" and not self._picks_caption and not self._any_foreign:
            return list(map(bytes.decode, raw.members["txt"]))
        if name == "caption":
            return [one["captions"][at] for one, at in zip(described, raw.choices.caption.tolist())]
        if name in ("captions", "source"):
            return [one[name] for one in described]
        if name in self._empty_caption:
            return columns.caption_rows(name, raw.members[name], raw.choices)
        if name in self._suffixes:
            return columns.members(batch, name, raw.members[name], self._suffixes[name])
        metadata = [user_metadata(one) for one in described]
        return metadata if name == "metadata" else [one.get(name) for one in metadata]

    def _unpacked(self, raw: Raw) -> Raw:
        members = dict(raw.members)
        for field in self._gzipped & members.keys():
            members[field] = [gunzipped(data, field) for data in members[field]]
        return raw._replace(members=members)

    def _described(self, raw: Raw, keys: list[str]) -> list[dict[str, Any]]:
        """Each sample's json member. Someone else's sample is given the shape of ours."""
        if not self._any_foreign:
            return list(json.loads(b"[%b]" % b",".join(raw.members["json"]))) if "json" in raw.members else []
        described = []
        read = [member for member in DESCRIBING_MEMBERS if member in raw.members]
        for at, which in enumerate(raw.datasets.tolist()):
            members = {member: raw.members[member][at] for member in read}
            if indexed := self._indexed[which]:
                described.append(self._described_foreign(indexed, members, keys[at]))
            else:
                described.append(json.loads(members.get("json", b"{}")))
        return described

    def _described_foreign(self, indexed: Indexed, members: Mapping[str, bytes], key: str) -> dict[str, Any]:
        """Only what is asked for, since parsing the JSON costs more than the rest."""
        described: dict[str, Any] = {"source": key}
        if self._picks_caption or "captions" in self._loaded:
            described["captions"] = indexed.captions(members) or [""]
        elif "caption" in self._loaded:
            described["captions"] = [indexed.first_caption(members)]
        if self._reads_metadata:
            described["metadata"] = indexed.record(members)
        return described
