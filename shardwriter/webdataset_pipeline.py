"""`shardwriter.webdataset`: a dataset as a pipeline of the webdataset library, for code that is written for that.

The pipeline is the library's own `WebDataset`, made from the list of live shards. The stage that opens a shard is
ours. The library's takes a path for a URL, and reaches a bucket through a shell command that knows nothing of
`storage_options`. Ours travels with the pipeline into a DataLoader's workers, so nothing has to be registered. The
check for an empty pipeline is ours too, since the library's refuses a DataLoader with more workers than shards.
Where `add` or `remove` has changed the samples, the stage in `webdataset_columns.py` follows.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, TypedDict, Unpack

import webdataset as wds
from webdataset.tariterators import group_by_keys, tar_file_expander

from shardwriter.errors import DamagedError, DatasetError, NotFoundError, OptionError
from shardwriter.format.array_storage import from_bfloat16_bits
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.fields import array_member, stored_fields
from shardwriter.format.npy import from_npy, to_npy
from shardwriter.storage import LocalStore, Location
from shardwriter.webdataset_columns import ApplyColumns, Handler, differs_from_tars

ShardSplitter = Callable[[Iterator[dict[str, str]]], Iterable[dict[str, str]]]

_READ_BYTES = 8 << 20  # at a time, which on a remote store is one request
_CACHED_PREFIX = "shardwriter-"


class WebDatasetKeywords(TypedDict, total=False):
    """The keywords of `webdataset.WebDataset`. Its older releases lack `seed`, `workersplitter` and `empty_check`."""

    shardshuffle: int | None
    detshuffle: bool
    seed: int | None
    resampled: bool
    nodesplitter: ShardSplitter | None
    workersplitter: ShardSplitter | None
    handler: Handler
    select_files: Callable[[str], bool] | None
    rename_files: Callable[[str], str] | None
    empty_check: bool
    cache_dir: str | os.PathLike[str] | None
    cache_size: int


def webdataset(
    dataset: Location,
    *,
    index: Location | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **keywords: Unpack[WebDatasetKeywords],
) -> wds.WebDataset:
    """Read a dataset with the webdataset library, as in `webdataset("out/").shuffle(1000).decode("pil")`.

    A sample has a key for each member, such as "jpg", "txt" and "latent.npy". What `add` has stored is applied: arrays
    are members, values are in "json", and "txt" is the new caption. Samples that `remove` has hidden do not come. What
    `Loader` adds is left out: buckets, repeats, checksums, resuming, and the same number of steps on every rank.
    A bfloat16 field comes as float32, and padding that was not stored is not put back.

    Args:
        dataset: The dataset's folder, as a path or an fsspec URL. It may also hold shards that `index` has indexed.
        index: The folder that holds the index, if that is kept apart from read-only shards.
        storage_options: Settings for fsspec, such as credentials or an endpoint.
        **keywords: Passed on to `webdataset.WebDataset`, such as `shardshuffle`, `resampled`, `handler` and
            `cache_dir`. Three defaults differ from the library's. `shardshuffle` is False. `nodesplitter` is
            `split_by_node`, so that each rank takes shards of its own. And without `empty_check`, a DataLoader's worker
            may get no samples, while a whole rank that gets none raises `DatasetError`.

    Returns:
        A `webdataset.WebDataset` over the shards that the dataset has now.
    """
    stored = StoredDataset.open(dataset, storage_options, index)
    if differs_from_tars(stored) and keywords.get("rename_files"):
        raise OptionError(
            f"`add` or `remove` has changed samples of {stored.shards}, which are known by their names: "
            "use the pipeline's .rename() in place of rename_files="
        )
    in_bfloat16 = [name for name, field in stored_fields(stored.manifest).items() if field.bfloat16]
    if in_bfloat16 and keywords.get("rename_files"):
        raise OptionError(
            f"the bfloat16 {in_bfloat16[0]} of {stored.shards} is known by its name: "
            "use the pipeline's .rename() in place of rename_files="
        )
    shards = _ShardOpener(stored, keywords.get("handler", wds.reraise_exception), _cache_from(keywords))
    defaults: WebDatasetKeywords = {"shardshuffle": False, "nodesplitter": wds.split_by_node}
    pipeline = wds.WebDataset(shards.urls, **defaults | keywords)
    _replace_opener(pipeline.pipeline, shards, keywords)
    if differs_from_tars(stored):
        pipeline.pipeline.append(ApplyColumns(stored, shards.shard_at, shards.handler, keywords.get("select_files")))
    if in_bfloat16:
        pipeline.pipeline.append(partial(_as_float32, in_bfloat16))
    if "empty_check" not in keywords:
        _replace_empty_check(pipeline.pipeline)
    return pipeline


def _as_float32(fields: Sequence[str], samples: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """The library would decode the bits of these bfloat16 fields as integers."""
    endings = tuple(f".{array_member(name)}" for name in fields)  # A member may have a prefix, such as a resolution.
    for sample in samples:
        for member, data in sample.items():
            if f".{member}".endswith(endings) and data:
                sample[member] = to_npy(from_bfloat16_bits(from_npy(data)))
        yield sample


def _replace_empty_check(stages: list[Any]) -> None:
    # Older releases have no such stage.
    stages[:] = [stage for stage in stages if getattr(stage, "__name__", "") != "check_empty"]
    stages.append(_refuse_empty_rank)


def _refuse_empty_rank(samples: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """A rank without samples would leave the others waiting for it. Its first worker gets a shard if any does."""
    is_empty = True
    for sample in samples:
        is_empty = False
        yield sample
    rank, ranks, worker, _ = wds.utils.pytorch_worker_info()
    if is_empty and worker == 0:
        raise DatasetError(
            f"rank {rank} of {ranks} got no samples: if the dataset has fewer shards than there are ranks, pass "
            "resampled=True, or use shardwriter's Loader. empty_check=False allows an empty rank"
        )


def _replace_opener(stages: list[Any], opener: "_ShardOpener", keywords: WebDatasetKeywords) -> None:
    for position, stage in enumerate(stages):
        if type(stage).__name__ in ("StreamingOpen", "FileCache"):  # By name, since older releases have neither.
            stages[position] = opener
            return
    # In those releases, the last stage opens the shards, reads their members and groups them into samples.
    read_members = wds.pipelinefilter(tar_file_expander)(
        handler=opener.handler, select_files=keywords.get("select_files"), rename_files=keywords.get("rename_files")
    )
    stages[-1:] = [opener, read_members, wds.pipelinefilter(group_by_keys)(handler=opener.handler)]


class _ShardCache:
    """Whole shards on a local disk, named by their checksums.

    The library's cache goes by the file's name, and every dataset has a shard-000000.tar."""

    def __init__(self, folder: str | os.PathLike[str], most_bytes: int | None) -> None:
        self._folder = LocalStore(os.fspath(folder))
        self._most_bytes = most_bytes

    def open(self, checksum: int, download: Callable[[], IO[bytes]]) -> IO[bytes]:
        name = f"{_CACHED_PREFIX}{checksum:016x}.tar"
        while True:  # Another worker may make room at any moment, and delete this shard.
            with suppress(NotFoundError):
                return self._folder.open(name, _READ_BYTES)
            self._make_room()
            with download() as shard:
                self._folder.write_with(name, lambda copy: shutil.copyfileobj(shard, copy, _READ_BYTES))

    def _make_room(self) -> None:
        """Delete the oldest shards. As with the library's cache, the next download may then pass the limit."""
        if self._most_bytes is None:
            return
        paths = Path(self._folder.root).glob(f"{_CACHED_PREFIX}*.tar")
        files = [file for path in paths if (file := self._folder.stat(path.name))]
        total = 0
        for file in sorted(files, key=lambda file: file.ctime, reverse=True):
            total += file.size
            if total > self._most_bytes:
                self._folder.delete(file.name)


def _cache_from(keywords: WebDatasetKeywords) -> _ShardCache | None:
    """The library's rules: its environment variables come first, a size of -1 is no limit, and 0 is no cache."""
    folder = os.environ.get("WDS_CACHE", keywords.get("cache_dir"))
    size = int(os.environ.get("WDS_CACHE_SIZE", keywords.get("cache_size", -1)))
    if folder is None or size == 0:
        return None
    if not os.path.isdir(os.path.expanduser(folder)):
        raise OptionError(f"cache_dir={os.fspath(folder)!r} is not a folder: create it first")
    return _ShardCache(folder, size if size > 0 else None)


class _ShardOpener:
    """The stage that turns each `{"url": ...}` into `{"url": ..., "stream": ...}`."""

    def __init__(self, dataset: StoredDataset, handler: Handler, cache: _ShardCache | None) -> None:
        self._dataset = dataset
        self.handler = handler
        self._cache = cache if dataset.shards.remote else None
        self.urls = [dataset.shards.describe(dataset.table.name(shard)) for shard in range(dataset.manifest.shards)]
        self.shard_at = {url: shard for shard, url in enumerate(self.urls)}

    def __call__(self, shards: Iterable[Mapping[str, str]]) -> Iterator[dict[str, Any]]:
        for shard in shards:
            try:
                stream = self._open(self.shard_at[shard["url"]])
            except Exception as error:
                # A handler raises, or says whether to go on with the next shard.
                if self.handler(error):
                    continue
                return
            with stream:
                yield {"url": shard["url"], "stream": stream}

    def _open(self, shard: int) -> IO[bytes]:
        store, table = self._dataset.shards, self._dataset.table

        def open_stored() -> IO[bytes]:
            name, expected = table.name(shard), int(table.shards["size"][shard])
            stream = store.open(name, _READ_BYTES)
            # A tar that is cut between two members reads as a sound one with fewer samples.
            size = stream.seek(0, os.SEEK_END)
            if size < expected:
                stream.close()
                raise DamagedError(f"{store.describe(name)} is cut short: it has {size:,} of {expected:,} bytes")
            stream.seek(0)
            return stream

        try:
            if self._cache is None:
                return open_stored()
            return self._cache.open(int(table.shards["checksum"][shard]), open_stored)
        except NotFoundError as error:
            raise self._dataset.explain(error) from error
