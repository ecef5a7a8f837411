"""Tells from its content what a path holds. A new kind of source is one file here and one branch below."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from shardwriter.errors import OptionError
from shardwriter.format.captions import SIDECAR_EXTENSIONS
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.tar_reader import READ_ERRORS, decompressed
from shardwriter.imaging.formats import is_image_name
from shardwriter.options import SourceOptions
from shardwriter.sources.files import FilesSource
from shardwriter.sources.kinds import cifar, lmdb, mnist, webdataset
from shardwriter.sources.kinds.own import OwnSource, is_ours, refuse_datasets_inside
from shardwriter.sources.kinds.parquet import ArrowSource
from shardwriter.sources.kinds.shard_samples import is_main_picture, is_picture
from shardwriter.sources.source import Source
from shardwriter.sources.tables.find import is_own_table
from shardwriter.sources.trees.folder import FolderTree
from shardwriter.sources.trees.tar import TAR_SUFFIX, TarTree
from shardwriter.sources.trees.tree import HIDDEN_IMAGES, Tree, clean_path, is_hidden_image, stem_of
from shardwriter.sources.trees.zip import ZipTree
from shardwriter.storage import File, Store
from shardwriter.storage.hidden import is_hidden

# Shards outweigh the odd preview image beside them, and a folder of photos outweighs its one backup.
_OUTWEIGHS, _ODD_IMAGES = 10, 5
_TREE_TYPES = ("folder", "kohya", "imagenet")
_FILE_TYPES = ("zip", "tar", "lmdb", "mnist", "parquet", "webdataset")
_ARROW_MAGICS = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")


def from_folder(store: Store, options: SourceOptions, destination: Store) -> Source:
    name, wanted = store.name, options.source_type
    if wanted == "shardwriter" or (wanted == "auto" and is_ours(store)):
        return OwnSource(name, StoredDataset.at(store), options)
    inside = os.path.relpath(destination.root, store.root)  # the destination may lie in the source
    hidden: set[str] = set()

    def skipped(path: str) -> bool:
        if not is_hidden(path):
            return path == inside
        if is_hidden_image(path):
            hidden.add(path)
        return True

    tree = FolderTree(store, store.walk(skipped))
    tree.notes[HIDDEN_IMAGES] = len(hidden)
    images, image_bytes, others = 0, 0, []
    for file in range(len(tree)):
        path = tree.stored_name(file)
        if is_image_name(path):
            images, image_bytes = images + 1, image_bytes + tree.sizes[file]
        elif not path.endswith(SIDECAR_EXTENSIONS) and _kind_by_name(path):
            others.append(tree.file(file))
    kinds: dict[str | None, list[File]] = {}
    for other in others:
        kinds.setdefault(_kind_by_name(other.name), []).append(other)
    if not cifar.is_cifar(one.name for one in kinds.get("cifar", ())):
        kinds.pop("cifar", None)
    for kind in ("lmdb", "cifar", "mnist", "tar", "parquet", "zip"):  # img2dataset puts Parquet beside its tars
        files = kinds.get(kind, [])
        asked = wanted == kind or (wanted, kind) == ("webdataset", "tar")
        outweighs = wanted in ("auto", "imagenet") and sum(file.size for file in files) > _OUTWEIGHS * image_bytes
        if files and (asked or (outweighs and images <= (0 if kind == "zip" else _ODD_IMAGES))):
            if kind == "tar" and wanted == "auto":
                listed = (tree.stored_name(file) for file in range(len(tree)))
                refuse_datasets_inside(store, listed, "pass each as a source of its own")
            source = from_files(store, files, options, kind)
            source.notes["loose images skipped, which --source-type folder would take instead"] = images
            rest = len(tree) - images - len(files)
            source.notes["other files skipped"] += rest - _count_companions(tree, source)
            return source
    if wanted not in ("auto", *_TREE_TYPES):
        raise OptionError(f"{store} holds nothing of --source-type {wanted}")
    return _files_source(name, tree, options)


def from_files(store: Store, files: Sequence[File], options: SourceOptions, kind: str) -> Source:
    """Files of one kind in the folder `store`."""
    source = _from_files(store, files, options, kind)
    if kind != "image":
        source.archives = store, files
    return source


def _from_files(store: Store, files: Sequence[File], options: SourceOptions, kind: str) -> Source:
    files, name = sorted(files), store.name
    stem = archive_stem(files[0].name)
    if kind in ("zip", "lmdb") and len(files) > 1:
        raise OptionError(f"{store} holds {len(files)} {kind} files: pass each as a source of its own")
    if kind == "image":
        return FilesSource(name, FolderTree(store, _with_their_captions(store, files)), options)
    if kind == "lmdb":
        return lmdb.LmdbSource(name if stem == "data" else stem.removesuffix("/data"), store, files[0])
    if kind == "mnist":
        return mnist.MnistSource(name, store, files, options)
    if kind == "parquet":
        return ArrowSource(name, store, files, options)
    if kind == "tar" and _is_webdataset(store, files, options):
        return webdataset.WebDatasetSource(name, store, files, options)
    if kind == "tar" and _is_lone_shard(files, options):
        options = replace(options, caption_per="file")
    tree: Tree
    if kind == "zip":
        tree = ZipTree(store, files[0], options.name_encoding)
    elif kind == "tar":
        tree = TarTree(store, files, options.name_encoding)
    else:
        tree = FolderTree(store, files)
    name = stem if len(files) == 1 else name
    batches = [file for file in range(len(tree)) if cifar.role_of(tree.path(file))]
    if options.source_type == "cifar" or (options.source_type == "auto" and cifar.is_cifar(map(tree.path, batches))):
        reads = ((tree.path(file), read) for file, read in tree.stream(batches.__contains__))
        return cifar.CifarSource(name, reads, " ".join(str(tree.stamps[file]) for file in batches), options)
    return _files_source(name, tree, options)


def archive_stem(name: str) -> str:
    return re.sub(r"\.(zip|parquet|arrow|mdb|lmdb)$", "", TAR_SUFFIX.sub("", name), flags=re.IGNORECASE)


def fits(kind: str | None, source_type: str) -> bool:
    """Whether files of a kind can be read as this --source-type."""
    if source_type in _TREE_TYPES:
        return kind in ("image", "zip", "tar")
    return source_type == "auto" or kind == source_type.replace("webdataset", "tar")


def folder_holds(store: Store, source_type: str) -> bool:
    if source_type == "auto":
        return True
    if is_ours(store):
        return source_type == "shardwriter"
    return source_type in _TREE_TYPES or any(
        fits(_kind_by_name(one.name), source_type) for one in store.walk(is_hidden)
    )


def _files_source(name: str, tree: Tree, options: SourceOptions) -> FilesSource:
    source = FilesSource(name, tree, options)
    source.notes.update(tree.notes)
    return source


def _count_companions(tree: Tree, source: Source) -> int:
    """The files of a folder that go with the source that was found in it."""
    patterns = {
        lmdb.LmdbSource: r"lock\.mdb$",
        mnist.MnistSource: r"labels[-.]idx1-ubyte(\.gz)?$",
        FilesSource: r"^metadata\.(csv|jsonl|parquet)$",
    }
    pattern = patterns.get(type(source))
    return sum(1 for file in range(len(tree)) if re.search(pattern, tree.path(file))) if pattern else 0


def kind_of_file(store: Store, file: File, options: SourceOptions, stored_types: Sequence[str]) -> str:
    """`stored_types` are those of a dataset's sources, for a file that does not show what it is."""
    if options.source_type in _FILE_TYPES:
        return options.source_type.replace("webdataset", "tar")
    try:
        with store.open(file.name, buffer=4096) as stored:
            head = decompressed(stored).read(512)
    except READ_ERRORS as error:
        raise OptionError(f"{store.describe(file.name)} is cut short or damaged: {error}") from error
    tests: dict[str, Callable[[], bool]] = {
        "tar": lambda: head[257:262] == b"ustar",
        "zip": lambda: head.startswith((b"PK\3\4", b"PK\5\6")),
        "parquet": lambda: head.startswith(_ARROW_MAGICS),
        "lmdb": lambda: head[16:20] == lmdb.MAGIC,
        "mnist": lambda: head.startswith(mnist.MAGIC),
        "image": lambda: is_image_name(file.name),
    }
    if kind := next((kind for kind, test in tests.items() if test()), None) or (TAR_SUFFIX.search(file.name) and "tar"):
        return kind
    if stored_type := next((one for one in stored_types if one in _FILE_TYPES), None):
        return stored_type.replace("webdataset", "tar")
    hint = "to use it for captions, pass the images' folder and --captions with this file"
    if not file.name.lower().endswith((".csv", ".tsv", ".json", ".jsonl", ".txt")):
        hint = "sources are folders, zips, tars (plain, gzip, bzip2 or xz), Parquet, LMDB, CIFAR and MNIST"
    raise OptionError(f"cannot tell what {store.describe(file.name)} is: {hint}")


def _with_their_captions(store: Store, images: Sequence[File]) -> list[File]:
    names = {name for image in images for name in (clean_path(image.name), stem_of(clean_path(image.name)))}
    folders = {name.rsplit("/", up)[0] for name in names for up in range(1, name.count("/") + 1)}

    def unrelated(name: str) -> bool:
        path = clean_path(name)
        sidecar = path.rpartition(".")[2].lower() in (*SIDECAR_EXTENSIONS, "json") and stem_of(path) in names
        return not (sidecar or path in folders or is_own_table(path))

    return [*images, *store.walk(unrelated)]


def _kind_by_name(path: str) -> str | None:
    if TAR_SUFFIX.search(path):
        return "tar"
    if path.endswith((".parquet", ".arrow")) and not is_own_table(path) and "cache-" not in path:
        return "parquet"
    if path.endswith("data.mdb"):
        return "lmdb"
    if path.lower().endswith(".zip"):
        return "zip"
    return "mnist" if mnist.IMAGES_NAME.search(path) else "cifar" if cifar.role_of(path) else None


def _is_webdataset(store: Store, files: Sequence[File], options: SourceOptions) -> bool:
    """One tar of images and captions reads the same either way, and is taken as a plain tar, which
    copes with any order and any names. Tars named by synset are ImageNet's."""
    if options.source_type != "auto":
        return options.source_type == "webdataset"
    if re.search(r"n\d{8}\.tar$", files[0].name):
        return False
    samples = webdataset.sniff(store, files)
    with_image = [suffixes for suffixes in samples.values() if _has_image(suffixes)]
    if options.image_column:  # a plain tar has no columns
        return True
    if len(files) == 1:
        return 2 * sum(len(suffixes - set(SIDECAR_EXTENSIONS)) > 1 for suffixes in with_image) > len(samples)
    if 2 * sum(len(suffixes) > 1 for suffixes in with_image) > len(samples):
        return True
    # Images alone: numbered tars without folders are shards, and others are folders, which may be classes.
    numbered = all(re.search(r"\d$", TAR_SUFFIX.sub("", file.name)) for file in files)
    return numbered and len(with_image) == len(samples) and not any("/" in key for key in samples)


def _is_lone_shard(files: Sequence[File], options: SourceOptions) -> bool:
    """One of a series, such as 0.tar or shard-000001.tar, gives the captions that it gives beside the others."""
    numbered = re.search(r"(?:^|/)\d$|(?<!\d)0\d+$", TAR_SUFFIX.sub("", files[0].name))
    return len(files) == 1 and bool(numbered) and options.source_type == options.caption_per == "auto"


def _has_image(suffixes: set[str]) -> bool:
    """`a.1.jpg` and `a.2.jpg` are two photos with dots in their names, unless they share an `a.json` or the like."""
    pictures = list(filter(is_picture, suffixes))
    shared = any("." not in suffix for suffix in suffixes)
    return len(pictures) == 1 or any(map(is_main_picture, pictures)) or (bool(pictures) and shared)
