"""The stage of `shardwriter.webdataset` that turns the tars' samples into those that the dataset holds now.

`add` stores its fields beside the tars, and `remove` only hides a sample of other people's shards. So each sample that
the webdataset library has read is looked up in its shard's index. What the columns hold for that row is then put where
a reader of tars expects it: an array in a member of its own, a value in the JSON, and a caption in `txt`.
"""

import gzip
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from shardwriter.errors import DatasetError, NotFoundError, ShardwriterError
from shardwriter.format.checksum import checksum
from shardwriter.format.columns import CAPTIONS
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.foreign import CAPTION_MEMBERS, gunzipped, parse_record
from shardwriter.format.names import indexed_key
from shardwriter.format.removals import image_member
from shardwriter.format.sample import caption_count
from shardwriter.format.stored_samples import Row, StoredShard, read_members
from shardwriter.storage import Store

Handler = Callable[[Exception], bool]
"""It raises the error, or says whether to go on."""

Sample = dict[str, Any]  # the members by their suffixes, with "__key__" and "__url__"


def differs_from_tars(dataset: StoredDataset) -> bool:
    return bool(dataset.columns) or _hides_samples(dataset)


def _hides_samples(dataset: StoredDataset) -> bool:
    return dataset.manifest.foreign and dataset.manifest.removed is not None


class ApplyColumns:
    def __init__(
        self,
        dataset: StoredDataset,
        shard_at: Mapping[str, int],
        handler: Handler,
        select_files: Callable[[str], bool] | None,
    ) -> None:
        """`shard_at` gives a shard's number by its URL. `select_files` chooses among the added members too."""
        self._dataset = dataset
        self._shard_at = shard_at
        self._handler = handler
        self._select_files = select_files

    def __call__(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        for url, of_shard in groupby(samples, itemgetter("__url__")):
            try:
                yield from self._of_shard(self._shard_at[url], of_shard)
            except ShardwriterError as error:
                if not self._handler(self._dataset.explain(error) if isinstance(error, NotFoundError) else error):
                    return

    def _of_shard(self, number: int, samples: Iterable[Sample]) -> Iterator[Sample]:
        dataset = self._dataset
        shard, parts = StoredShard.read(dataset, number), dataset.indexes.for_scanning()
        positions = {key: position for position, key in enumerate(shard.index.keys())}
        # Other people's shards may use a key twice, and the index lists the first. A second sample is told by its
        # content, since a resampled shard may follow itself.
        first_contents: dict[str, list[int]] = {}
        for sample in samples:
            key, is_first = sample["__key__"], True
            if dataset.manifest.foreign:
                key = indexed_key(shard.index.shard, key.removeprefix("./"))
                content = _checksums(sample)
                is_first = first_contents.setdefault(key, content) == content
            if is_first and key in positions:
                yield self._with_columns(sample, Row(shard, positions[key]), parts)
            elif not _hides_samples(dataset):
                yield sample

    def _with_columns(self, sample: Sample, row: Row, parts: Store) -> Sample:
        manifest = self._dataset.manifest
        if manifest.foreign and manifest.columns and self._select_files is None:
            self._check_image(sample, row)

        arrays = [member for member in row.shard.part_indexes if row.is_in_part(member) and self._wants(sample, member)]
        sample.update(read_members(parts, parts, row, arrays).members)

        values = row.added_values()
        captions = values.pop(CAPTIONS, None)
        if captions is not None:
            self._replace_caption(sample, captions[0] if captions else "")
        if (values or captions is not None) and (_name_of(sample, "json") or self._wants(sample, "json")):
            stored = sample.get(_name_of(sample, "json") or "json", b"")
            record = parse_record(gunzipped(stored, "its json member"), "its json member")
            changed = self._their_record if manifest.foreign else _our_record
            _put(sample, "json", json.dumps(changed(record, captions, values)).encode())
        return sample

    def _wants(self, sample: Sample, member: str) -> bool:
        return self._select_files is None or self._select_files(f"{sample['__key__']}.{member}")

    def _check_image(self, sample: Sample, row: Row) -> None:
        """The owner of a shard may have given this key to another picture."""
        index, image = row.shard.index, image_member(row.shard.index)
        if image is None or not row.has(image):
            return
        if int(index.checksums(image)[row.position]) not in _checksums(sample):
            shards = self._dataset.shards
            raise DatasetError(
                f"{shards.describe(index.shard)} has changed since it was indexed, so what `add` gave its samples may "
                f"not hold: run `shardwriter index {shards} --update` first"
            )

    @property
    def _caption_column(self) -> str:
        """The member or JSON key in which the index has found the captions, if that was named."""
        return self._dataset.manifest.settings.get("reading", {}).get("caption_column") or "caption"

    def _replace_caption(self, sample: Sample, caption: str) -> None:
        """In `txt`, and in any other text member that holds the old one."""
        named = self._caption_column.removesuffix(".txt") + ".txt"
        for member in (*CAPTION_MEMBERS, named):
            if _name_of(sample, member) or (member == "txt" and self._wants(sample, member)):
                _put(sample, member, caption.encode())

    def _their_record(
        self, record: dict[str, Any], captions: Sequence[str] | None, values: Mapping[str, Any]
    ) -> dict[str, Any]:
        if captions is not None:
            for key in record.keys() & {"caption", self._caption_column}:  # img2dataset repeats the caption there.
                record[key] = captions[0] if captions else ""
            record["captions"] = captions
        return {**record, **values}


def _our_record(record: dict[str, Any], captions: Sequence[str] | None, values: Mapping[str, Any]) -> dict[str, Any]:
    if captions is not None:
        record |= {"captions": captions or [""], "caption_count": caption_count(captions)}
    if values:
        record["metadata"] = {**record.get("metadata", {}), **values}
        more = json.loads(record["more_metadata"] or "{}")
        kept = {key: value for key, value in more.items() if key not in values}
        record["more_metadata"] = json.dumps(kept) if kept else ""
    return record


def _checksums(sample: Sample) -> list[int]:
    return [checksum(data) for data in sample.values() if isinstance(data, bytes)]


def _name_of(sample: Sample, member: str) -> str | None:
    """Other people's shards may hold a member compressed."""
    return next((name for name in (member, f"{member}.gz") if name in sample), None)


def _put(sample: Sample, member: str, data: bytes) -> None:
    name = _name_of(sample, member) or member
    sample[name] = gzip.compress(data, mtime=0) if name.endswith(".gz") else data
