"""The function of each command. `build` and `add` have their keywords in files of their own, and their bodies here.

These docstrings are also the help of the command line, and part of docs/reference.md.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from shardwriter import values
from shardwriter.values import StorageOptions

if TYPE_CHECKING:
    from shardwriter.building.adding.result import Addition
    from shardwriter.building.planning.dry_run import DryRun
    from shardwriter.commands.selected import Selected
    from shardwriter.encoders import Encoder
    from shardwriter.format.dataset import StoredDataset
    from shardwriter.format.manifest import Manifest
    from shardwriter.format.opened_version import OpenedVersion
    from shardwriter.sources.source import SourceLike
    from shardwriter.storage import Location, Store

EXPORT_LAYOUTS = ("parquet", "images", "stylegan", "kohya")
PREVIEW_SAMPLES = 240
LS_FIELDS = ("key", "source", "caption")


@dataclass(frozen=True)
class Verification:
    """What `verify` found. It is true if the newest version has no fault.

    Attributes:
        samples: How many samples the dataset has.
        faults: Each damaged, missing or stray file, in words.
        faults_in_history: The same for the files that only older versions need. `clean` deletes those versions.
    """

    samples: int
    faults: list[str]
    faults_in_history: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return not self.faults


def run_build(source: SourceLike, dest: Location | None, options: Mapping[str, Any]) -> Manifest | DryRun:
    """The body of `build`."""
    from shardwriter.building.build import build
    from shardwriter.config import with_config

    options = with_config(options)
    if dest is not None:
        return build(source, dest, options)
    return build(None, values.checked("source", source, values.path), options)


def run_add(dataset: Location, given: Mapping[str, Any]) -> Addition:
    """The body of `add`."""
    from shardwriter.building.adding.add import add
    from shardwriter.options import AddOptions

    defaults = AddOptions()
    options = AddOptions.parse({name: value for name, value in given.items() if value is not getattr(defaults, name)})
    return add(*open_folders(dataset, options.index, options.storage_options), options)


def info(
    dataset: Location, *, index: Location | None = None, storage_options: StorageOptions | None = None
) -> Manifest:
    """Describe a dataset.

    Args:
        dataset: The dataset's folder, as a path or an fsspec URL.
        index: The folder that holds the index, if that is kept apart from read-only shards.
        storage_options: Settings for fsspec, such as credentials or an endpoint.

    Returns:
        The dataset's manifest, which has its counts, fields, buckets and settings.
    """
    from shardwriter.format.manifest import find_manifest

    _, manifest = find_manifest(*open_folders(dataset, index, storage_options))
    return manifest


def verify(
    dataset: Location,
    *,
    index: Location | None = None,
    storage_options: StorageOptions | None = None,
    on_fault: Callable[[str], object] | None = None,
) -> Verification:
    """Check that every byte of a dataset is as it was written.

    Args:
        dataset: The dataset's folder, as a path or an fsspec URL.
        index: The folder that holds the index, if that is kept apart from read-only shards.
        storage_options: Settings for fsspec, such as credentials or an endpoint.
        on_fault: A function that is called with each fault as soon as it is found, also with those of older versions.

    Returns:
        The faults. The result is true if the newest version has none, so `assert shardwriter.verify(path)` works.

    Raises:
        DatasetError: If the manifest or the shard table is missing or damaged, so that nothing can be checked.
    """
    from shardwriter.commands.verify import verify as find_faults

    opened = _open_dataset(dataset, index, storage_options)
    result = Verification(opened.manifest.samples, faults=[])
    for fault in find_faults(opened):
        (result.faults_in_history if fault.in_history else result.faults).append(fault.words)
        if on_fault:
            on_fault(fault.words)
    return result


def preview(
    dataset: Location,
    page: Location,
    *,
    samples: int = PREVIEW_SAMPLES,
    latents: bool | Location = False,
    overwrite: bool = False,
    version: int | None = None,
    index: Location | None = None,
    storage_options: StorageOptions | None = None,
) -> None:
    """Write one HTML page that shows a dataset.

    Args:
        dataset: The dataset's folder, as a path or an fsspec URL.
        page: The file to write, whose name ends in .html.
        samples: How many samples to show.
        latents: Also decode a few latents. Name the dataset's VAE here if that was a local model.
        overwrite: Replace a file that is not an earlier preview.
        version: Read this version instead of the newest. Samples that were removed since then stay out.
        index: The folder that holds the index, if that is kept apart from read-only shards.
        storage_options: Settings for fsspec, such as credentials or an endpoint.
    """
    from shardwriter.commands.preview import preview as write_page

    samples = values.checked("--samples", samples, values.whole(0))
    vae = None
    if latents is True:
        vae = ""  # An empty name stands for the VAE that the manifest names.
    elif latents:
        vae = values.checked("--latents", latents, values.path)
    opened = _open_version(dataset, version, index, storage_options)
    write_page(opened, _open(page, storage_options), samples, vae, overwrite)


def index(
    dataset: Location,
    *,
    update: bool = False,
    split: str | None = None,
    image_column: str | None = None,
    caption_column: str | None = None,
    caption_per: Literal["auto", "line", "file"] | None = None,
    caption_encoding: str | None = None,
    label_column: str | None = None,
    workers: int | None = None,
    encoders: Sequence[Encoder] = (),
    index: Location | None = None,
    storage_options: StorageOptions | None = None,
) -> Manifest:
    """Make other people's tars loadable, or rebuild lost indexes.

    Args:
        dataset: A folder of uncompressed WebDataset shards, a glob or brace range of them, or one of our datasets.
        update: Follow shards that have changed, or options that differ from those that the index keeps.
        split: Index this split of shards that have splits, instead of train.
        image_column: Take the image from this member of each sample.
        caption_column: Take captions from this member or JSON key, or "none" for no captions.
        caption_per: Make a caption of each line of a text member, or of the whole member.
        caption_encoding: Read text that has no byte order mark in this encoding, instead of UTF-8.
        label_column: Take labels from this member or JSON key, or "none" for no labels.
        workers: How many shards to read at a time, instead of one for each core.
        encoders: The encoders of your own whose fields you have added, which an update needs for new samples.
        index: The folder to write the index to, instead of .shardwriter/ beside the shards.
        storage_options: Settings for fsspec, such as credentials or an endpoint.

    Returns:
        The manifest of the indexed shards.
    """
    from shardwriter.commands.index import index_folder

    if workers is not None:
        workers = values.checked("--workers", workers, values.whole(1))
    reading = {
        "split": split,
        "image_column": image_column,
        "caption_column": caption_column,
        "caption_per": caption_per,
        "caption_encoding": caption_encoding,
        "label_column": label_column,
    }
    given = {name: value for name, value in reading.items() if value is not None}
    shards, indexes = open_folders(dataset, index, storage_options)
    return index_folder(shards, indexes, update, workers, encoders, **given)


def export(
    dataset: Location,
    dest: Location,
    *,
    to: Literal["parquet", "images", "stylegan", "kohya"],
    where: str | None = None,
    fields: Sequence[str] | None = None,
    version: int | None = None,
    index: Location | None = None,
    storage_options: StorageOptions | None = None,
) -> str:
    """Write a dataset in another tool's layout.

    Args:
        dataset: The dataset's folder, as a path or an fsspec URL.
        dest: A new or empty folder, or the name of a .parquet file or, for stylegan, of a .zip.
        to: The layout to write: a Parquet file, images with captions, or that of StyleGAN or of kohya's sd-scripts.
        where: Write only the samples that pass this filter, such as "score > 5".
        fields: Write only these fields beside the key or the image. This goes with parquet and images.
        version: Read this version instead of the newest. Samples that were removed since then stay out.
        index: The folder that holds the index, if that is kept apart from read-only shards.
        storage_options: Settings for fsspec, such as credentials or an endpoint.

    Returns:
        A summary to show, which counts whatever the layout has no place for.
    """
    from shardwriter.commands.export import export as write_layout

    layout = values.checked("--to", to, values.one_of(*EXPORT_LAYOUTS))
    names = None if fields is None else values.checked("--fields", fields, values.field_names)
    opened = _open_version(dataset, version, index, storage_options)
    return write_layout(opened, _open(dest, storage_options), layout, where, names)


def ls(
    dataset: Location,
    *,
    where: str | None = None,
    fields: Sequence[str] = LS_FIELDS,
    version: int | None = None,
    index: Location | None = None,
    storage_options: StorageOptions | None = None,
) -> Iterator[dict[str, Any]]:
    """List a dataset's samples.

    Args:
        dataset: The dataset's folder, as a path or an fsspec URL.
        where: List only the samples that pass this filter, such as "'cat' in caption".
        fields: What to show of each sample, instead of its key, source and caption.
        version: Read this version instead of the newest. Samples that were removed since then stay out.
        index: The folder that holds the index, if that is kept apart from read-only shards.
        storage_options: Settings for fsspec, such as credentials or an endpoint.

    Returns:
        A dict for each sample, in stored order, with None for a missing value. They are read as they are taken.
    """
    from shardwriter.commands.ls import list_samples

    names = values.checked("--fields", fields, values.field_names)
    return list_samples(select(dataset, where, version, index, storage_options), names)


def select(
    dataset: Location,
    where: str | None = None,
    version: int | None = None,
    index: Location | None = None,
    storage_options: StorageOptions | None = None,
) -> Selected:
    """The samples that `ls` lists, for the command line to count."""
    from shardwriter.commands.selected import Selected

    return Selected(_open_version(dataset, version, index, storage_options), where)


def open_folders(
    dataset: Location, index: Location | None, storage_options: StorageOptions | None
) -> tuple[Store, Store | None]:
    """The folder of the shards, and that of the index if it was given."""
    return _open(dataset, storage_options), None if index is None else _open(index, storage_options)


def _open_dataset(dataset: Location, index: Location | None, storage_options: StorageOptions | None) -> StoredDataset:
    from shardwriter.format.dataset import StoredDataset

    return StoredDataset.at(*open_folders(dataset, index, storage_options))


def _open_version(
    dataset: Location, version: int | None, index: Location | None, storage_options: StorageOptions | None
) -> OpenedVersion:
    from shardwriter.format.opened_version import at_version

    number = None if version is None else values.checked("--version", version, values.whole(1))
    return at_version(_open_dataset(dataset, index, storage_options), number)


def _open(location: Location, storage_options: StorageOptions | None) -> Store:
    from shardwriter.storage import open_store

    return open_store(location, values.checked("--storage-options", storage_options or {}, values.mapping))
