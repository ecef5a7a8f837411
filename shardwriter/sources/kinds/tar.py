"""Tars. They are either WebDataset shards or plain tars, which are read like the folders that they hold."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from shardwriter.errors import OptionError
from shardwriter.format.captions import SIDECAR_EXTENSIONS
from shardwriter.options import SourceOptions
from shardwriter.sources.files import FilesSource
from shardwriter.sources.kinds import FileKind, cifar, source_name
from shardwriter.sources.kinds.index_beside import check_plain_tars, index_of_all
from shardwriter.sources.kinds.shard_samples import is_main_picture, is_picture
from shardwriter.sources.kinds.webdataset import WebDatasetSource, sniff
from shardwriter.sources.source import Source
from shardwriter.sources.tables.find import names_of_tables_beside
from shardwriter.sources.trees.tar import TAR_SUFFIX, TarTree
from shardwriter.storage import File, Store

_MAGIC, _MAGIC_OFFSET = b"ustar", 257
_NAMED_BY_SYNSET = re.compile(r"n\d{8}\.tar$")
_NAMED_LIKE_A_SHARD = re.compile(r"(?:^|/)\d$|(?<!\d)0\d+$")  # such as 0 or shard-000001, but not train2017


def _open(store: Store, files: Sequence[File], options: SourceOptions) -> Source:
    if _are_shards(store, files, options):
        return WebDatasetSource(store.name, store, files, options)
    if _is_one_shard_of_many(files) and options.source_type == "auto" and options.caption_per == "auto":
        # It is to give the captions that it gives beside the other shards, where a member is one caption.
        options = replace(options, caption_per="file")
    name = source_name(store, files)
    check_plain_tars(name, store, files)
    tree = TarTree(store, files, options.name_encoding)
    if cifar.is_in(tree, options):
        return cifar.CifarSource(name, tree, options)
    return FilesSource(name, tree, options)


def _are_shards(store: Store, files: Sequence[File], options: SourceOptions) -> bool:
    if options.source_type != "auto":
        return options.source_type == "webdataset"
    if options.where and index_of_all(store, files):
        return True  # The filter is for the samples that the index lists.
    if _NAMED_BY_SYNSET.search(files[0].name):
        return False  # ImageNet has a tar for each class.
    samples = sniff(store, files)
    if options.image_column:
        return True  # A plain tar has no columns.

    with_image = [suffixes for suffixes in samples.values() if _has_image(suffixes)]
    with_more_than_captions = [suffixes for suffixes in with_image if len(suffixes - set(SIDECAR_EXTENSIONS)) > 1]
    if len(with_more_than_captions) > len(samples) / 2:
        return True
    # One tar of images and captions reads the same either way, and as a plain tar it may have any order and any names.
    if len(files) == 1 or not _pass_for_shards(files, samples, with_image):
        return False
    _refuse_table_beside(store)
    return True


def _pass_for_shards(files: Sequence[File], samples: Mapping[str, set[str]], with_image: Sequence[set[str]]) -> bool:
    """For several tars that hold only images and captions."""
    with_captions = [suffixes for suffixes in with_image if len(suffixes) > 1]
    if len(with_captions) > len(samples) / 2:
        return True

    # Of tars with images alone, numbered ones without folders are shards. Others are folders, which may be classes.
    are_numbered = all(re.search(r"\d$", TAR_SUFFIX.sub("", file.name)) for file in files)
    have_folders = any("/" in key for key in samples)
    return are_numbered and len(with_image) == len(samples) and not have_folders


def _refuse_table_beside(store: Store) -> None:
    """Only plain tars take a table. Their samples have other keys, so a table that appears must not switch to them."""
    for table in names_of_tables_beside(store):
        raise OptionError(
            f"the tars in {store} pass for WebDataset shards, which would leave the {table} beside them unread: pass "
            "--source-type tar to apply it, or --source-type webdataset to do without it"
        )


def _has_image(suffixes: set[str]) -> bool:
    """`a.1.jpg` and `a.2.jpg` are two photos with dots in their names, unless they share an `a.json` or the like."""
    pictures = [suffix for suffix in suffixes if is_picture(suffix)]
    if len(pictures) == 1 or any(map(is_main_picture, pictures)):
        return True
    return bool(pictures) and any("." not in suffix for suffix in suffixes)


def _is_one_shard_of_many(files: Sequence[File]) -> bool:
    return len(files) == 1 and bool(_NAMED_LIKE_A_SHARD.search(TAR_SUFFIX.sub("", files[0].name)))


KIND = FileKind(
    name="tar",
    title="tar (plain, gzip, bzip2 or xz)",
    has_name=lambda path: bool(TAR_SUFFIX.search(path)),
    has_head=lambda head: head.startswith(_MAGIC, _MAGIC_OFFSET),
    open=_open,
    aliases=("webdataset",),
    is_tree=True,
)
