"""What a build prints when it ends, and `info` at any time after.

Most of it comes from the manifest, whose notes and reasons are stored as they were first worded. This module decides
which are worth showing, and makes them agree with their counts.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from shardwriter.errors import NotFoundError, StorageError
from shardwriter.format.fields import Field, Kind, stored_fields
from shardwriter.format.manifest import Change, Cleaned, Manifest
from shardwriter.format.names import HISTORY_FOLDER, REJECTS
from shardwriter.format.rejects import parse_rejects
from shardwriter.format.resolutions import note_of
from shardwriter.format.versions import list_versions
from shardwriter.messages import counted, human_bytes, printable
from shardwriter.storage import Store

_SHOWN_OF_AN_ENCODER = ("preset", "precision", "shift", "scale")
_EXAMPLES_FROM_BYTES = 1 << 16  # Examples of rejects come from the start of their file, which may be huge.

_WITHOUT_LABEL = "images without a label"
_WITHOUT_CAPTION = ("images without a caption", "samples without a caption")
# A note is a phrase in the plural, whose noun is among its first three words: "broken colour profiles ignored".
_NOUN_OF_A_NOTE = re.compile(
    r"(?:\S+ ){0,2}?(archives|captions|classes|entries|files|folders|images|inputs|masks|members|names|occurrences"
    r"|profiles|references|rows|samples|shards|sidecars|tables|tars)\b"
)
_IRREGULAR_SINGULARS = {"classes": "class", "entries": "entry"}
_SINGULAR_PHRASES = {
    " that are ": " that is ",
    " that lack their ": " that lacks its ",
    " that match ": " that matches ",
    " that name ": " that names ",
    " has theirs": " has its key",
    " taken for shards,": " taken for a shard,",
    " would make classes": " would make a class",
}


def summarise(store: Store, manifest: Manifest, indexes: Store | None = None, with_versions: bool = False) -> str:
    """`indexes` is where the manifest is, if that is not beside the shards."""
    indexes = indexes or store
    lines = [
        *_contents(store, manifest),
        *_version(indexes, manifest),
        *(_versions(indexes, manifest) if with_versions else ()),
        *_rejects(indexes, manifest),
        *_notes(manifest),
        *_resolutions(manifest),
        *_buckets(manifest),
        *_how_to_load(store, indexes, manifest),
    ]
    return "\n".join(map(printable, lines))


def _contents(store: Store, manifest: Manifest) -> Iterator[str]:
    samples, shards = counted(manifest.samples, "sample"), counted(manifest.shards, "shard")
    yield f"{store}: {samples} in {shards}, {human_bytes(manifest.bytes)}"
    changes = manifest.changes
    if changes is not None:
        yield f"Changes:  {changes.added:,} added, {changes.changed:,} changed, {changes.removed:,} removed"
    yield "Sources:  " + ", ".join(f"{name} ({kind})" for name, kind in manifest.sources.items())
    yield "Shards:   " + store.describe(manifest.pattern)
    yield "Fields:   " + ", ".join(manifest.fields)
    if manifest.class_names:
        yield f"Classes:  {len(manifest.class_names):,}"
    for name, identity in manifest.encoders.items():
        yield f"Encoder:  {name} from {_model_of(identity)}"


def _model_of(identity: Mapping[str, Any]) -> str:
    model = str(identity.get("model", "a custom encoder"))
    # Some VAEs have a shift and a scale for each channel, which are too many to show.
    details = [
        f"{key} {value}" for key, value in identity.items() if key in _SHOWN_OF_AN_ENCODER and type(value) is not list
    ]
    return f"{model} ({', '.join(details)})" if details else model


def _version(indexes: Store, manifest: Manifest) -> Iterator[str]:
    """A dataset that was never changed needs no word about versions."""
    if manifest.dataset_version == 1:
        return
    line = f"Version:  {manifest.dataset_version}"
    if size := _history_bytes(indexes):
        line += f", with {human_bytes(size)} of replaced shards in {HISTORY_FOLDER} until `shardwriter clean`"
    yield line


def _history_bytes(indexes: Store) -> int:
    try:
        return sum(file.size for file in indexes.below(HISTORY_FOLDER.rstrip("/")).walk())
    except StorageError:  # Readers need no right to list a folder, and a web server may offer no listing.
        return 0


def _versions(indexes: Store, newest: Manifest) -> Iterator[str]:
    if newest.dataset_version == 1:
        return
    for version in list_versions(indexes, newest):
        cleaned = " (cleaned)" if isinstance(version, Cleaned) else ""
        yield _row(version.dataset_version, _in_words(version.change) + cleaned)


def _in_words(change: Change) -> str:
    counts = {"added": change.added, "changed": change.changed, "removed": change.removed}
    parts = [f"{counted(count, 'sample')} {verb}" for verb, count in counts.items() if count]
    for verb, fields in (("added", change.fields_added), ("dropped", change.fields_dropped)):
        if fields:
            parts.append(f"{', '.join(fields)} {verb}")
    command = change.command or "written by an earlier release"
    return f"{command}: {'; '.join(parts)}" if parts else command


def _rejects(indexes: Store, manifest: Manifest) -> Iterator[str]:
    if not manifest.rejects:
        yield "Rejects:  0"
        return
    yield f"Rejects:  {sum(manifest.rejects.values()):,}, listed in {indexes.describe(REJECTS)}"
    examples = _first_reject_by_reason(indexes)
    for reason, count in manifest.rejects.items():
        yield _row(count, f"{reason}, such as {examples[reason]}" if reason in examples else reason)


def _first_reject_by_reason(indexes: Store) -> dict[str, str]:
    try:
        rejects = parse_rejects(indexes.read_range(REJECTS, 0, _EXAMPLES_FROM_BYTES))
    except (NotFoundError, ValueError):
        return {}
    examples: dict[str, str] = {}
    for reject in rejects:
        examples.setdefault(reject.reason, f"{reject.path}: {reject.detail}")
    return examples


def _notes(manifest: Manifest) -> Iterator[str]:
    notes = shown_notes(manifest)
    if notes:
        yield "Notes:"
    for note, count in notes.items():
        yield _row(count, note)


def shown_notes(manifest: Manifest) -> dict[str, int]:
    """The notes that are worth showing, each worded to agree with its count."""
    return {
        in_singular(note) if count == 1 else note: count
        for note, count in manifest.notes.items()
        if _is_worth_showing(note, manifest)
    }


def _is_worth_showing(note: str, manifest: Manifest) -> bool:
    """That some samples lack a label or a caption may be a slip. That all do is just the kind of dataset."""
    if note == _WITHOUT_LABEL:
        return "label" in manifest.fields
    if note in _WITHOUT_CAPTION:
        # With an encoder of captions, the user clearly expected some.
        return _has_captions(manifest) or any(field.encodes_caption for field in stored_fields(manifest).values())
    return note not in map(note_of, manifest.resolutions)  # These have a heading of their own.


def _has_captions(manifest: Manifest) -> bool:
    return all(manifest.notes.get(note, 0) < manifest.samples for note in _WITHOUT_CAPTION)


def in_singular(note: str) -> str:
    """Turns "images enlarged" into "image enlarged". A user's own note changes only if it has one of our nouns."""
    found = _NOUN_OF_A_NOTE.match(note)
    if not found:
        return note
    plural = found[1]
    rest = note[found.end(1) :]
    for phrase, singular in _SINGULAR_PHRASES.items():
        rest = rest.replace(phrase, singular)
    return note[: found.start(1)] + _IRREGULAR_SINGULARS.get(plural, plural.removesuffix("s")) + rest


def _resolutions(manifest: Manifest) -> Iterator[str]:
    if manifest.resolutions:
        yield "Resolutions:"
    for resolution in manifest.resolutions:
        yield _row(manifest.notes.get(note_of(resolution), 0), str(resolution))


def _buckets(manifest: Manifest) -> Iterator[str]:
    if manifest.mean_aspect_error is None:
        yield "Buckets:"
    else:
        which = "at each sample's largest resolution, " if manifest.resolutions else ""
        yield f"Buckets:  {which}mean aspect error {manifest.mean_aspect_error:.4f}"
    for name, count in manifest.buckets.items():
        yield _row(count, "any size" if name == "any" else name)


def _row(count: int, text: str) -> str:
    return f"{count:>9,}  {text}"


def _how_to_load(store: Store, indexes: Store, manifest: Manifest) -> Iterator[str]:
    fields = _fields_to_train_on(manifest)
    arguments = [_literal(store.url), "batch_size=8", f"fields={_literal([field.name for field in fields])}"]
    if "any" in manifest.buckets and any(field.is_picture for field in fields):
        arguments.append("size=256")  # A batch's images must have one size.
    if not f"{indexes.root}/".startswith(f"{store.root.rstrip('/')}/"):
        arguments.append(f"index={_literal(indexes.url)}")
    yield "Load it:"
    yield "  from shardwriter.loaders import Loader"
    yield f"  loader = Loader({', '.join(arguments)})"


def _fields_to_train_on(manifest: Manifest) -> list[Field]:
    """The pictures, whatever the encoders have cached, and the captions and labels if there are any."""
    stored = stored_fields(manifest)
    cached = [field for field in stored.values() if field.kind is Kind.ARRAY and not field.on_request]
    pictures = [field for field in stored.values() if field.is_picture]
    if manifest.foreign and "image" in stored:  # Some of other people's samples may lack any other member.
        pictures, cached = [stored["image"]], []
    elif "latent" in stored:  # It was cached so that training need not decode the image.
        pictures = [field for field in pictures if field.name != "image"]
    if "any" in manifest.buckets and any(field.spatial for field in cached):  # It could not follow a crop to one size.
        pictures = []
    if "any" not in manifest.buckets and not any(field.per_reference for field in cached):
        pictures += [field for field in stored.values() if field.has_reference_pictures]
    fields = pictures + cached
    if _has_captions(manifest):
        fields.append(stored["caption"])
    if "label" in stored:
        fields.append(stored["label"])
    return fields or [stored[manifest.fields[0]]]


def _literal(value: str | list[str]) -> str:
    """As Python source, in double quotes."""
    return json.dumps(value, ensure_ascii=False)
