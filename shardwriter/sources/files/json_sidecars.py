"""`a.json` or `a.jpg.json` beside `a.jpg`, which means what it would in a WebDataset shard."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shardwriter.errors import Rejected
from shardwriter.format import foreign
from shardwriter.format.json_values import MAX_RECORD_BYTES
from shardwriter.parallel import map_on_threads
from shardwriter.sources.files.sidecars import Sidecar, Sidecars

_PROBED = 64  # how many sidecars are asked whether there are labels
_REMOTE_READS = 32
# In shards and tables these are data that somebody chose to publish. Beside a photo, a program has put them there.
_COORDINATES = ("latitude", "longitude", "lat", "lon", "lng")


def describe(sidecar: Sidecar, reading: foreign.Reading, captions: list[str]) -> foreign.Description:
    """`captions` are the image's others. The JSON's join them only if --caption-column asks for them."""
    try:
        if sidecar.size > MAX_RECORD_BYTES:
            raise Rejected("too large", f"{sidecar.path} has more than {MAX_RECORD_BYTES:,} bytes")
        record = foreign.parse_record(sidecar.read(), sidecar.path, reading.caption_encoding)
    except Rejected as rejected:
        raise Rejected(rejected.reason, f"{rejected.detail}; --captions none ignores JSON beside images") from None
    record = _without_coordinates(record)
    if reading.caption_column in (None, "none"):
        described = foreign.describe_record(record, reading, captions)
        return described._replace(captions=captions or described.captions)
    described = foreign.describe_record(record, reading)
    return described._replace(captions=[*described.captions, *captions])


def read_labels(count: int, sidecars: Sidecars, reading: foreign.Reading) -> list[int | str | None]:
    """The label of each of `count` images, or nothing if they have none.

    Classes are numbered before any image is built, so this reads every sidecar ahead. Unless a column is named, a few
    are asked first whether that is worth it. A label that they do not reveal stays in the metadata.
    """
    reading = replace(reading, caption_column="none")

    def label_at(at: int) -> int | str | None:
        sidecar = next((one for one in sidecars.of(at) if one.is_json), None)
        return _label_in(sidecar, reading) if sidecar else None

    def labels_at(positions: Sequence[int]) -> list[int | str | None]:
        if sidecars.remote:
            return list(map_on_threads(label_at, positions, _REMOTE_READS))
        return list(map(label_at, positions))

    if reading.label_column is None:
        spread_out = range(0, count, max(1, count // _PROBED))
        if all(label is None for label in labels_at(spread_out)):
            return []
    return labels_at(range(count))


def _label_in(sidecar: Sidecar, reading: foreign.Reading) -> int | str | None:
    try:
        described = describe(sidecar, reading, [])
        if reading.label_column is None:
            # Shards take a class's name for a label only if an option asks for it. Here any usual key will do.
            key = foreign.usual_label_key(described.record)
            if key:
                return foreign.describe_record(described.record, replace(reading, label_column=key)).label
        return described.label
    except Rejected:
        return None  # Its image is rejected when it is loaded.


def _without_coordinates(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_coordinates(one) for key, one in value.items() if key.lower() not in _COORDINATES}
    if isinstance(value, list):
        return [_without_coordinates(one) for one in value]
    return value
