"""What a sample of other people's WebDataset shards means: its captions, label, metadata and original size.

`build`, `index`, the loader and the commands all ask here, so they agree. Members go by their usual
suffixes. `sources/kinds/shard_samples.py` gives those suffixes to members that have other ones.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import lru_cache
from io import BytesIO
from typing import Any, NamedTuple

from isal import igzip

from shardwriter.errors import Rejected
from shardwriter.format import cells, headers
from shardwriter.format.captions import decode_text, split_captions
from shardwriter.format.json_values import key_of, lookup, parse_json
from shardwriter.format.manifest import Manifest
from shardwriter.format.sample import JSON_CAPTIONS, user_metadata
from shardwriter.format.tar_reader import READ_ERRORS
from shardwriter.imaging.formats import MAX_FILE_BYTES

CAPTION_MEMBERS = ("txt", "text", "caption")
LABEL_MEMBERS = ("cls", "cls2", "class")
DESCRIBING_MEMBERS = (*CAPTION_MEMBERS, JSON_CAPTIONS, "json")  # all that the captions and the metadata come from

# Downloaders write the site's name under "category", and a post's text under "description".
_CAPTION_KEYS = tuple(name for name in headers.CAPTION if name != "description")
_LABEL_KEYS = tuple(name for name in headers.LABEL if name != "category")
_IMG2DATASET_KEYS = ("key", "status", "error_message", "width", "height", "original_width", "original_height")


@dataclass(frozen=True)
class Reading:
    """The options that say how foreign samples are read. An index keeps them in its manifest."""

    image_column: str | None = None
    caption_column: str | None = None
    label_column: str | None = None
    caption_per: str = "auto"
    caption_encoding: str = "utf-8"

    @classmethod
    def of(cls, options: Any) -> "Reading":
        return cls(**{option.name: getattr(options, option.name) for option in fields(cls)})


class Description(NamedTuple):
    captions: list[str]
    label: int | str | None
    record: dict[str, Any]  # the whole JSON, which indexed shards deliver as their metadata
    metadata: dict[str, Any]  # what a build stores of it
    original_size: tuple[int, int] | None


def describe(members: Mapping[str, bytes], reading: Reading) -> Description:
    """From the members that are text. An empty one counts as missing. Raises Rejected."""
    record = parse_record(members.get("json", b""), "its json member")
    described = describe_record(record, reading, _member_captions(members, reading))
    if label := members.get("cls"):
        return described._replace(label=_label(decode_text(label, "its label", "utf-8")))
    return described


def describe_record(record: dict[str, Any], reading: Reading, captions: list[str] | None = None) -> Description:
    """From the JSON beside an image. `captions` are those of its text files, which come before the JSON's."""
    metadata = kept_metadata(record)
    if _is_ours(record) and reading.caption_column is None:
        captions = cells.captions(record["captions"])
    elif captions:
        if metadata.get("caption") in captions:
            del metadata["caption"]
    elif reading.caption_column is None:
        captions, key = _usual_captions(record)
        if key == "caption":
            del metadata[key]
    elif reading.caption_column != "none":
        captions = cells.captions(lookup(record, reading.caption_column))
        metadata.pop(key_of(record, reading.caption_column) or "", None)
    return Description(captions or [], _record_label(record, reading), record, metadata, original_size(record))


def parse_record(data: bytes, name: str, encoding: str | None = None) -> dict[str, Any]:
    """In a shard, JSON is UTF-8 whatever the captions are."""
    if not data:
        return {}
    try:
        text = decode_text(data, name, encoding) if encoding else data.decode("utf-8-sig")
        parsed = parse_json(text)
    except ValueError as error:
        raise Rejected("bad record", f"{name} is not JSON: {error}") from error
    return parsed if isinstance(parsed, dict) else {"json": parsed}


def kept_metadata(record: Mapping[str, Any]) -> dict[str, Any]:
    """Without what may say where the photo was taken, and without img2dataset's bookkeeping."""
    if _is_ours(record):
        with suppress(TypeError, ValueError):
            return user_metadata(record)
    dropped = _IMG2DATASET_KEYS if "status" in record and "key" in record else ()
    return {key: without_place(value) for key, value in record.items() if key not in dropped and not is_place(key)}


def json_without_places(text: bytes) -> bytes:
    """JSON that is kept as text. It is written anew only if it says where the photo was taken."""
    try:
        value = parse_json(text.decode("utf-8-sig"))
    except ValueError:
        return text
    kept = without_place(value)
    return text if kept == value else json.dumps(kept).encode()


def without_place(value: Any) -> Any:
    if isinstance(value, dict):
        return kept_metadata(value)
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [without_place(one) for one in value]
    return value


@lru_cache(maxsize=1024)
def is_place(key: object) -> bool:
    """EXIF, and the keys under which exiftool and Google Photos write where a photo was taken."""
    return bool(re.match(r"(?:[\w-]+:)?(?:gps|geodata)|exif", str(key), re.IGNORECASE))


def original_size(record: Mapping[str, Any]) -> tuple[int, int] | None:
    """img2dataset records the size from before it resized. A table with gaps holds it as floats."""
    width, height = record.get("original_width"), record.get("original_height")
    if not isinstance(width, int | float) or not isinstance(height, int | float):
        return None
    if 1 <= width < 2**31 and 1 <= height < 2**31:
        return int(width), int(height)
    return None


def gunzipped(data: bytes, name: str, limit: int = MAX_FILE_BYTES) -> bytes:
    """A `.gz` member's content, as webdataset gives it."""
    if not data.startswith(b"\x1f\x8b"):
        return data
    try:
        with igzip.IGzipFile(fileobj=BytesIO(data)) as file:
            parts, size = [], 0
            while part := file.read(1 << 20):
                parts.append(part)
                size += len(part)
                if size > limit:
                    raise Rejected("too large", f"{name} unpacks to more than {limit:,} bytes")
    except READ_ERRORS as error:
        raise Rejected("truncated or damaged", f"{name} does not unpack: {error}") from error
    return b"".join(parts)


class Indexed:
    """Reads the members of indexed shards as the `index` command did."""

    def __init__(self, manifest: Manifest) -> None:
        stored = manifest.settings.get("reading")
        self._reading = Reading(**stored or {})
        # An index without these settings has counted one caption a sample: its txt, or else the JSON's "caption".
        self._one_caption = stored is None
        self.gzipped: list[str] = manifest.settings.get("gzipped", [])

    def unpacked(self, member: str, data: bytes) -> bytes:
        return gunzipped(data, member) if member in self.gzipped else data

    def captions(self, members: Mapping[str, bytes]) -> list[str]:
        if self._one_caption:
            text = members.get("txt", b"").decode("utf-8-sig").replace("\r\n", "\n").strip()
            caption = text or self.record(members).get("caption")
            return [caption] if caption and isinstance(caption, str) else []
        return describe_record(self.record(members), self._reading, _member_captions(members, self._reading)).captions

    def first_caption(self, members: Mapping[str, bytes]) -> str:
        """This parses the JSON only where there is no text."""
        captions = [] if self._one_caption else _member_captions(members, self._reading)
        captions = captions or self.captions(members)
        return captions[0] if captions else ""

    def record(self, members: Mapping[str, bytes]) -> dict[str, Any]:
        return parse_record(members.get("json", b""), "its json member")


def _member_captions(members: Mapping[str, bytes], reading: Reading) -> list[str]:
    if data := members.get(JSON_CAPTIONS):
        record = parse_record(data, "its caption")
        return cells.captions(record["json"]) if "json" in record else _usual_captions(record)[0]
    captions = []
    suffixes = CAPTION_MEMBERS if reading.caption_column is None else ("txt",)
    for suffix in suffixes:
        if data := members.get(suffix):
            text = decode_text(data, "its caption", reading.caption_encoding)
            # By WebDataset's convention a member is one caption, and alt text often has line breaks.
            if reading.caption_per == "line":
                captions += split_captions(text, "line")
            else:
                captions.append(text.replace("\r\n", "\n"))
    return cells.captions(captions)


def _usual_captions(record: Mapping[str, Any]) -> tuple[list[str], str | None]:
    """The captions under a usual name, and that name. Whatever else has such a name stays metadata."""
    names = [key for key in _keys_among(tuple(record), _CAPTION_KEYS) if _is_text(record[key])]
    key = names[0] if len(names) == 1 else headers.pick(names, headers.CAPTION, None, "--caption-column", "the JSON")
    return ([], None) if key is None else (cells.captions(record[key]), key)


def _is_text(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(one, str) for one in value))


def _record_label(record: Mapping[str, Any], reading: Reading) -> int | str | None:
    if reading.label_column == "none":
        return None
    if reading.label_column is not None:
        return _label(lookup(record, reading.label_column))
    key = usual_label_key(record)
    # Numbering names means reading every sample ahead, which the user has to ask for.
    return None if key is None or isinstance(record[key], str) else _label(record[key])


def usual_label_key(record: Mapping[str, Any]) -> str | None:
    """Several labels to an image, or a score, are metadata."""
    return next((key for key in _keys_among(tuple(record), _LABEL_KEYS) if cells.is_label(record[key])), None)


def _label(value: Any) -> int | str | None:
    if isinstance(value, str):
        if number := re.fullmatch(r"\s*(-?\d{1,18})(?:\.0*)?\s*", value):
            return cells.label(int(number[1]))
        if re.fullmatch(r"\s*\d+(?:[\s,]+\d+)+\s*", value):
            raise Rejected("bad record", f"its label is several numbers, {value!r:.60}: pass --label-column none")
    return cells.label(value)


@lru_cache(maxsize=256)
def _keys_among(keys: tuple[str, ...], usual: tuple[str, ...]) -> list[str]:
    """Best first. Most samples have the same keys, so this is worked out once."""
    found = [key for key in keys if headers.plain(key) in usual]
    return sorted(found, key=lambda key: usual.index(headers.plain(key)))


def _is_ours(record: Mapping[str, Any]) -> bool:
    """One of our own shards, read apart from its dataset."""
    return "more_metadata" in record and "source" in record and isinstance(record.get("captions"), list)
