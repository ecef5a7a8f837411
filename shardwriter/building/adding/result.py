"""What `add` returns, and the summary that the command prints."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from shardwriter.format.columns import CAPTIONS, columns_of
from shardwriter.format.manifest import Manifest
from shardwriter.format.rejects import Reject
from shardwriter.messages import counted, human_bytes, printable


@dataclass(frozen=True)
class Addition:
    """What `add` did, or in a dry run would do. `print` shows it as the command does.

    Attributes:
        dataset: The dataset's folder.
        index: The folder of its index, if that was given.
        manifest: The version that was committed. If there was nothing to do, or in a dry run, it is the present one.
        added: The fields of each column that is new or has changed, by the column's name.
        bytes: The size of each of those columns. In a dry run it is an estimate.
        replaced: The fields that another model had made before.
        dropped: The fields that were taken away.
        rejects: The samples that could not be encoded, and so have no value. The `source` of each is the encoder.
        notes: Counts of things worth knowing, such as captions that were too long.
        dry_run: Whether nothing was written.
    """

    dataset: str
    index: str | None
    manifest: Manifest
    added: dict[str, list[str]]
    bytes: dict[str, int]
    replaced: list[str]
    dropped: list[str]
    rejects: list[Reject]
    notes: Mapping[str, int]
    dry_run: bool = False

    def __str__(self) -> str:
        if not self.added and not self.replaced and not self.dropped:
            return printable(f"{self.dataset} has all of that already, so nothing was changed")
        return "\n".join(map(printable, self._dry_run_lines() if self.dry_run else self._lines()))

    def _dry_run_lines(self) -> Iterator[str]:
        for name, fields in self.added.items():
            verb = "replace" if set(fields) & set(self.replaced) else "add"
            yield f"It would {verb} {', '.join(fields)}: about {human_bytes(self.bytes[name])}"
        if len(self.added) > 1:
            yield f"That is about {human_bytes(sum(self.bytes.values()))} in all"
        if self.dropped:
            yield f"It would drop {', '.join(self.dropped)}"
        yield "Nothing was written."

    def _lines(self) -> Iterator[str]:
        manifest = self.manifest
        yield f"{self.dataset}: version {manifest.dataset_version}, {counted(manifest.samples, 'sample')}"
        for name, fields in self.added.items():
            yield f"Added:    {', '.join(fields)}{self._origin(name)}, {human_bytes(self.bytes[name])}"
        if self.replaced:
            yield f"Replaced: {', '.join(self.replaced)}; earlier versions keep the other model's"
        if self.dropped:
            yield f"Dropped:  {', '.join(self.dropped)}; `shardwriter clean` frees the space"
        if self.rejects:
            yield f"Rejects:  {counted(len({one.key for one in self.rejects}), 'sample has', 'samples have')} no value"
        for note, count in self.notes.items():
            yield f"Note:     {note}: {count:,}"
        if self.added:
            yield from self._how_to_load()

    def _origin(self, name: str) -> str:
        made_from = columns_of(self.manifest)[name].made_from
        identity = made_from.get("encoder") or made_from.get("identity") or {}
        origin = identity.get("model") or made_from.get("table") or made_from.get("made_by")
        precision = f" (precision {identity['precision']})" if made_from.get("options") else ""
        return f" from {origin}{precision}" if origin else ""

    def _how_to_load(self) -> Iterator[str]:
        fields = ["caption" if field == CAPTIONS else field for some in self.added.values() for field in some]
        # A flipped latent and a deviation are read by the transforms that need them.
        fields = [field for field in fields if not field.startswith("latent_")] or fields
        arguments = [_literal(self.dataset), "batch_size=8", f"fields={_literal(fields)}"]
        columns = columns_of(self.manifest)
        geometries = [columns[name].made_from.get("geometry") for name in self.added]
        geometry: dict[str, Any] = next(filter(None, geometries), {})
        if "resolutions" in geometry:  # A loader takes those from the field, and has no keywords for them.
            geometry = {}
        for keyword, value in geometry.items():
            arguments.append(f"{keyword}={tuple(value) if isinstance(value, list) else value}")
        if self.rejects:
            arguments.append('on_damage="substitute"')  # Otherwise a sample without a value is an error.
        if self.index:
            arguments.append(f"index={_literal(self.index)}")
        yield "Load it:"
        yield "  from shardwriter.loaders import Loader"
        yield f"  loader = Loader({', '.join(arguments)})"
        if self.manifest.foreign:
            yield "Other tools' readers see only the shards, which are as they were."
        else:
            folding = f"`shardwriter build {self.dataset} OUT` folds the columns into new ones"
            yield f"Other tools' readers see only the shards. {folding}."


def _literal(value: str | list[str]) -> str:
    """As Python source, in double quotes."""
    return json.dumps(value, ensure_ascii=False)
