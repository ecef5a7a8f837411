"""Every option of a build, declared once for the command line, the config file and Python.

Each stage has a small class with the options that it reads, and `BuildOptions` inherits them all. So a function that
asks for `VaeOptions` takes those of a whole build, and also ones made alone:

    VaeOptions(vae="stabilityai/sd-vae-ft-mse", flip=True, device="cuda")

To add an option, declare it in the class of the stage that reads it, and run `python tools/generate`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from shardwriter import values
from shardwriter.declarations import Declaration, Options, choice, option, switch
from shardwriter.declarations import flag_of as flag_of  # Whoever names an option in a message imports it from here.
from shardwriter.errors import OptionError

# The headings of --help. A dataset stores the options of every group but RUN.
GEOMETRY = "geometry"
IMAGES = "stored images"
INPUTS = "choosing inputs"
CAPTIONS = "captions and metadata"
CLASSES = "classes"
ENCODERS = "encoders"
SHARDS = "shards"
RUN = "this run"
GROUPS = GEOMETRY, IMAGES, INPUTS, CAPTIONS, CLASSES, ENCODERS, SHARDS, RUN

LABEL_WORDS = ("auto", "folders", "subfolders", "none")  # Any other value of --labels is a file.

# Each of these is a module in sources/kinds/. Of several kinds in one folder the earliest wins, so tar stands before
# parquet: img2dataset puts a Parquet file beside each of its tars.
FILE_KINDS = ("lmdb", "cifar", "mnist", "tar", "parquet", "zip")
_SOURCE_TYPES = "|".join(["auto", "folder", "kohya", "imagenet", "webdataset", "shardwriter", *FILE_KINDS])

# Of each of these groups, at most one may be given.
_ALTERNATIVES = (("size", "buckets", "resolutions"), ("shard_size", "shard_samples"))

# The order of a manifest's settings is part of its bytes. An option that is not named here ends its group.
_STORED_ORDER = """
    size fit buckets resolutions bucket_step bucket_min bucket_max no_upscale filter background
    image_format quality conditioning mask drop
    source_type split include exclude positions where limit image_column name_encoding
    captions rows file_column caption_column caption_per caption_encoding png_key skip_uncaptioned
    labels label_column class_names classes keep_labels class_captions
    clip clip_crops vae vae_family vae_scale vae_shift flip latent_std text_encoder text_length precision
    shard_size shard_samples seed
""".split()

# `settings_to_store` has these only where they are set. A dataset that does not use them keeps its manifest and
# its fingerprints, so no update encodes it again.
_STORED_IF_SET = """
    resolutions reference optional_references reference_size
    caption_prefix caption_variants keep_tags repeats regularisation
""".split()


@dataclass(frozen=True, kw_only=True)
class AccessOptions(Options):
    """How remote files are reached."""

    storage_options: Mapping[str, Any] | None = option(
        RUN, "JSON", values.mapping, "pass these settings, such as credentials or an endpoint, to fsspec"
    )
    source_storage_options: Mapping[str, Any] | None = option(
        RUN, "JSON", values.mapping, "reach the sources with these settings instead of --storage-options"
    )

    @property
    def source_access(self) -> Mapping[str, Any] | None:
        """The settings for fsspec that sources, tables and lists are opened with."""
        return self.storage_options if self.source_storage_options is None else self.source_storage_options


@dataclass(frozen=True, kw_only=True)
class SourceOptions(AccessOptions):
    """How a source is read: which of its parts, and where it has its captions, labels and second images."""

    source_type: str = choice(INPUTS, _SOURCE_TYPES, "read the source as this, whatever it looks like")
    split: str | None = option(
        INPUTS, "NAME", values.text, "take this split of a source that has splits", shown_default="train"
    )
    where: str | None = option(
        INPUTS,
        "FILTER",
        values.text,
        "take only the samples that match, such as 'score > 5', from a dataset that shardwriter built or indexed",
    )
    image_column: str | None = option(
        INPUTS, "NAME", values.text, "take the image from this column of Parquet rows or member of WebDataset samples"
    )
    name_encoding: str | None = option(
        INPUTS, "NAME", values.encoding, "read the file names in a zip or tar in this encoding if they are not UTF-8"
    )

    captions: Sequence[str] | None = option(
        CAPTIONS,
        "FILE|FOLDER|none",
        values.paths,
        "take captions and metadata from a CSV, TSV, JSON, JSON Lines or Parquet table, or a folder of caption files",
        keeps_none=True,
    )
    rows: str | None = option(
        CAPTIONS,
        "PATH",
        values.text,
        "find the rows of a JSON table under this key or JMESPath",
        needs="captions labels",
    )
    file_column: str | None = option(
        CAPTIONS,
        "COLUMN",
        values.text,
        "match a table's rows to images by this column; a column is a name, a number from 1, or a JMESPath",
    )
    caption_column: str | None = option(
        CAPTIONS,
        "COLUMN|none",
        values.text,
        "take captions from this column",
        shown_default="caption, text, prompt and the like",
        keeps_none=True,
    )
    caption_per: str = choice(
        CAPTIONS,
        "auto|line|file",
        "make a caption of each line of a text file, or of the whole file; auto takes lines unless it has paragraphs",
    )
    caption_encoding: str = option(
        CAPTIONS, "NAME", values.encoding, "read text that has no byte order mark in this encoding", default="utf-8"
    )

    labels: str = option(
        CLASSES,
        "|".join(LABEL_WORDS) + "|FILE",
        values.path,
        "take each image's class from its folder, or from a file with lines of 'image class'",
        default="auto",
    )
    label_column: str | None = option(
        CLASSES,
        "COLUMN|none",
        values.text,
        "take labels from this column",
        shown_default="label, class and the like",
        keeps_none=True,
    )

    conditioning: str | None = option(
        IMAGES, "FOLDER|*_NAME.png|COLUMN", values.path, "store a conditioning image from here with each image"
    )
    mask: str | None = option(
        IMAGES, "FOLDER|*_NAME.png|COLUMN|alpha", values.path, "store a mask from here with each image"
    )
    reference: Sequence[str] | None = option(
        IMAGES, "FOLDER|COLUMN", values.paths, "store each image's references from here, for an edit model"
    )
    optional_references: bool = switch(IMAGES, "keep an image for which --reference finds nothing, without one")


@dataclass(frozen=True, kw_only=True)
class FilterOptions(Options):
    """Which of the listed inputs are taken."""

    include: Sequence[str] | None = option(
        INPUTS, "GLOB|FILE", values.paths, "take only the paths that match, or those that a file lists"
    )
    exclude: Sequence[str] | None = option(
        INPUTS, "GLOB|FILE", values.paths, "leave out the paths that match, or those that a file lists"
    )
    positions: str | None = option(
        INPUTS, "0-99,250|FILE", values.path, "take only the inputs at these positions, counted in sorted order"
    )
    limit: int | None = option(INPUTS, "N", values.whole(1), "take only the first N inputs, by name")


@dataclass(frozen=True, kw_only=True)
class ClassOptions(Options):
    """How classes are named, chosen and numbered."""

    class_names: str | None = option(
        CLASSES,
        "FILE|DATASET",
        values.path,
        "name and number the classes as a file with lines of 'id name' does, or as another dataset does",
    )
    classes: str | None = option(
        CLASSES, "30-32,281|NAME,...", values.text, "take only these classes; a range leaves out its end"
    )
    keep_labels: bool = switch(CLASSES, "number classes by their place among all, not among those taken")
    class_captions: bool = switch(CLASSES, "caption an image that has no caption with its class's name")


@dataclass(frozen=True, kw_only=True)
class SizeOptions(Options):
    """The size that each image gets. These are the keywords with which a loader can fit images too."""

    size: tuple[int, int] | None = option(GEOMETRY, "N|WxH", values.size, "give every image this size")
    buckets: tuple[int, int] | None = option(
        GEOMETRY, "N|WxH", values.area, "sort the images into aspect-ratio buckets of about this area"
    )
    resolutions: Sequence[int] | None = option(
        GEOMETRY,
        "N,N,...",
        values.resolutions,
        "sort each image into buckets at every one of these areas, such as 512,768,1024",
    )
    bucket_step: int = option(
        GEOMETRY,
        "N",
        values.whole(1),
        "make the sides of buckets multiples of this",
        default=64,
        needs="buckets resolutions",
    )


@dataclass(frozen=True, kw_only=True)
class GeometryOptions(SizeOptions):
    """The size that each image gets, and how it gets there."""

    fit: str = choice(GEOMETRY, "crop|wide|pad|stretch|short-side", "fit an image to --size in this way", needs="size")
    bucket_min: int | None = option(
        GEOMETRY,
        "N",
        values.whole(1),
        "make no side of a bucket shorter than this",
        shown_default="half of --buckets",
        needs="buckets resolutions",
    )
    bucket_max: int | None = option(
        GEOMETRY,
        "N",
        values.whole(1),
        "make no side of a bucket longer than this",
        shown_default="twice --buckets",
        needs="buckets resolutions",
    )
    no_upscale: bool = switch(GEOMETRY, "never enlarge an image", needs="size buckets resolutions")
    filter: str = choice(
        GEOMETRY, "lanczos|box|area|bicubic", "resize with this filter", needs="size buckets resolutions"
    )
    background: tuple[int, int, int] = option(
        GEOMETRY,
        "COLOUR",
        values.colour,
        "fill transparent parts and padding with this colour",
        default=(255, 255, 255),
        shown_default="white",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        width, height = self.size or (0, 0)
        if self.fit == "short-side" and width != height:
            raise OptionError(f"--fit short-side takes one number as --size, not {width}x{height}")
        if self.fit == "wide" and width < height:
            raise OptionError(f"--fit wide needs a --size at least as wide as it is high, not {width}x{height}")


@dataclass(frozen=True, kw_only=True)
class SampleOptions(Options):
    """What is stored of each input."""

    image_format: str = choice(
        IMAGES, "auto|jpg|png|webp|none", "store images in this format; auto is png for a lossless source, else jpg"
    )
    quality: int = option(IMAGES, "N", values.whole(1, 100), "store jpg and webp at this quality", default=95)
    drop: Sequence[str] | None = option(
        IMAGES, "FIELD", values.texts, "leave out this member, stored feature or metadata key"
    )
    png_key: str = option(
        CAPTIONS, "KEY", values.text, "caption a PNG that has no caption with this text chunk of it", default="tags"
    )
    reference_size: int | None = option(
        IMAGES,
        "N",
        values.whole(1),
        "give a reference of another aspect than its image's about N×N pixels",
        shown_default="the image's area",
    )
    skip_uncaptioned: bool = switch(CAPTIONS, "leave out images without a caption")


@dataclass(frozen=True, kw_only=True)
class FineTuningOptions(Options):
    """What teaching a model one subject or style needs: a trigger word, shuffled tags, repeats and regularisation."""

    caption_prefix: str | None = option(
        CAPTIONS, "TEXT", values.words, "start every caption with this text, such as a trigger word"
    )
    caption_variants: int | None = option(
        CAPTIONS, "N", values.whole(1, 1000), "store each caption in N orders of its tags, which commas separate"
    )
    keep_tags: int = option(
        CAPTIONS,
        "K",
        values.whole(0),
        "leave the first K tags after the prefix in their places",
        default=0,
        needs="caption_variants",
    )
    repeats: Sequence[str] | None = option(
        INPUTS, "GLOB=N", values.repeats, "deliver the images that match N times in each epoch"
    )
    regularisation: str | None = option(
        IMAGES, "FOLDER", values.path, "add these regularisation images, repeated until they match the training images"
    )


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    """Where and how any of the models runs."""

    precision: str = choice(
        ENCODERS, "auto|fp32|bf16|fp16", "run the models at this precision; auto is 16 bits where the hardware has them"
    )
    device: str = option(
        RUN, "DEVICE", values.text, "run the models on this device: cpu, cuda, cuda:1 or mps", default="auto"
    )
    batch_size: int | None = option(
        RUN, "N", values.whole(1), "give a model this many inputs at a time", shown_default="what suits the device"
    )


@dataclass(frozen=True, kw_only=True)
class ClipOptions(ModelOptions):
    """CLIP features of images and captions."""

    clip: str | None = option(
        ENCODERS, "MODEL", values.path, "store the features of this CLIP model: ViT-B-32:openai, a hub id or a folder"
    )
    clip_crops: int = option(
        ENCODERS, "N", values.whole(0), "average the image feature over N random crops", default=0, needs="clip"
    )


@dataclass(frozen=True, kw_only=True)
class VaeOptions(ModelOptions):
    """Latents of images."""

    vae: str | None = option(
        ENCODERS, "MODEL", values.path, "store the latents of this VAE: a hub id, a pipeline, a folder or a file"
    )
    vae_family: str | None = option(
        ENCODERS,
        "FAMILY|MODEL",
        values.path,
        "read a VAE that is a single file as one of a family (sd, sdxl, sd3, flux, flux2, qwen-image or wan), "
        "or with this model's config",
        needs="vae",
    )
    vae_scale: float | None = option(
        ENCODERS, "X", values.positive, "scale latents by this instead of the model's own factor", needs="vae"
    )
    vae_shift: float | None = option(
        ENCODERS, "X", values.number, "shift latents by this instead of the model's own shift", needs="vae"
    )
    flip: bool = switch(ENCODERS, "also store the latent of the mirrored image", needs="vae")
    latent_std: bool = switch(ENCODERS, "also store the standard deviation of the VAE's posterior", needs="vae")


@dataclass(frozen=True, kw_only=True)
class TextEncoderOptions(ModelOptions):
    """Hidden states of captions."""

    text_encoder: str | None = option(
        ENCODERS,
        "MODEL",
        values.path,
        "store what this diffusers pipeline makes of each caption, or the hidden states of a lone CLIP or T5",
    )
    text_length: int | None = option(
        ENCODERS, "N", values.whole(2), "cut or pad each caption to N tokens", needs="text_encoder"
    )


@dataclass(frozen=True, kw_only=True)
class EngineOptions(Options):
    """Where the pipeline runs, and the encoders that only the caller has."""

    workers: int | None = option(
        RUN, "N", values.whole(1), "decode images on N threads", shown_default="two more than the cores"
    )
    ray: str | None = option(
        RUN, "ADDRESS", values.address, "run on Ray: on this machine's GPUs, or on the cluster at this address"
    )
    quiet: bool = switch(RUN, "show no progress")
    encoders: Sequence[Any] = option(
        RUN, "", values.encoders, "also store the fields of these encoders of your own", default=()
    )


@dataclass(frozen=True, kw_only=True)
class RefreshOptions(ModelOptions, EngineOptions):
    """All that it takes to run a dataset's models again, since the dataset knows which they are."""


@dataclass(frozen=True, kw_only=True)
class EncoderOptions(ClipOptions, VaeOptions, TextEncoderOptions, RefreshOptions):
    """Which encoders run, and how."""


@dataclass(frozen=True, kw_only=True)
class TableOptions(AccessOptions):
    """Which table `add` joins to a dataset, and what it takes from that."""

    table: str | None = option(
        CAPTIONS,
        "FILE",
        values.path,
        "add the columns of this CSV, TSV, JSON, JSON Lines or Parquet table, or folder of Parquet files",
        needs="on",
    )
    on: str | None = option(
        CAPTIONS,
        "FIELD",
        values.text,
        "match the table's rows to samples by key, source or this metadata key; FIELD=COLUMN also names the column",
        needs="table",
    )
    fields: Sequence[str] | None = option(
        CAPTIONS, "A,B", values.field_names, "take only these of the table's columns", needs="table"
    )
    replace_captions: bool = switch(
        CAPTIONS, "put the table's captions in the place of a sample's own, instead of after them", needs="table"
    )
    caption_column: str | None = option(
        CAPTIONS,
        "COLUMN|none",
        values.text,
        "take captions from this column of the table",
        shown_default="caption, text, prompt and the like",
        needs="table",
        keeps_none=True,
    )
    caption_encoding: str = option(
        CAPTIONS,
        "NAME",
        values.encoding,
        "read a table that has no byte order mark in this encoding",
        default="utf-8",
        needs="table",
    )


@dataclass(frozen=True, kw_only=True)
class ShardOptions(Options):
    """How samples are spread over shards."""

    shard_size: int = option(
        SHARDS,
        "BYTES",
        values.byte_count,
        "make shards of about this size",
        default=256_000_000,
        shown_default="256MB",
    )
    shard_samples: int | None = option(SHARDS, "N", values.whole(1), "put N inputs in each shard, whatever its size")
    seed: int = option(SHARDS, "N", values.whole(0, 2**63), "shuffle the samples with this seed", default=0)


@dataclass(frozen=True, kw_only=True)
class RunOptions(Options):
    """What this run does to the dataset."""

    update: bool = switch(RUN, "make a dataset match its source, encoding only what changed")
    append: bool = switch(RUN, "add a source to a dataset and leave the rest alone")
    prune: bool = switch(RUN, "let --update remove samples", needs="update")
    dry_run: bool = switch(RUN, "write nothing, and say what would be done and about how large the result would be")
    config: str | None = option(RUN, "FILE", values.path, "read options from this TOML file; those given beside it win")
    source_name: str | None = option(
        RUN, "NAME", values.text, "give the source this name, which is part of every key", shown_default="its own name"
    )
    max_rejects: float = option(
        RUN, "SHARE", values.share, "fail if more than this share of the inputs is rejected", default=0.5
    )


# A dataclass takes the fields of its last base first, so --help shows those of RunOptions before the others of RUN.
@dataclass(frozen=True, kw_only=True)
class BuildOptions(
    SourceOptions,
    FilterOptions,
    ClassOptions,
    GeometryOptions,
    SampleOptions,
    FineTuningOptions,
    EncoderOptions,
    ShardOptions,
    RunOptions,
):
    """All the options of a build. `build` takes them as keywords."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_drop()
        if self.regularisation and "regularisation" in (self.drop or ()):
            raise OptionError("--drop cannot leave out the regularisation: pass --regularisation none")

    def _check_drop(self) -> None:
        """Some members cannot be dropped, and others have an option of their own for that."""
        for name in self.drop or ():
            if name in ("caption", "txt", "cls", "json"):
                raise OptionError(f"--drop cannot leave out the {name}")
            own_flag = {"image": "--image-format", "label": "--labels"}.get(name)
            if name in ("conditioning", "mask") and getattr(self, name):
                own_flag = flag_of(name)
            if name == "references" and self.reference:
                own_flag = "--reference"
            if own_flag:
                raise OptionError(f"--drop cannot leave out the {name}: pass {own_flag} none")

    @classmethod
    def declarations(cls) -> dict[str, Declaration]:
        """Every option by name, in the order of a manifest's settings and of --help."""
        declared = super().declarations()
        names = [*_STORED_ORDER, *(name for name in declared if name not in _STORED_ORDER)]
        names.sort(key=lambda name: GROUPS.index(declared[name].group))
        return {name: declared[name] for name in names}

    @classmethod
    def parse(cls, given: Mapping[str, Any], stored: Mapping[str, Any] | None = None) -> Self:
        stored = dict(stored or {})
        if stored.get("buckets"):
            stored["buckets"] = tuple(stored["buckets"])  # JSON has made it a list, which a user may not pass.
        return super().parse(given, layered(stored, given))

    def settings(self, *groups: str) -> dict[str, Any]:
        """The stored options, or those of some groups, as they read back from JSON."""
        wanted = groups or [group for group in GROUPS if group != RUN]
        settings = {}
        for name, declaration in self.declarations().items():
            if declaration.group in wanted:
                value = getattr(self, name)
                settings[name] = list(value) if isinstance(value, tuple) else value
        return settings


@dataclass(frozen=True, kw_only=True)
class AddOptions(TableOptions, EncoderOptions, SizeOptions):
    """All the options of `add`, which takes them as keywords."""

    drop: Sequence[str] | None = option(
        ENCODERS, "FIELD", values.texts, "take this added field away, or leave it out of those that a model brings"
    )
    dry_run: bool = switch(RUN, "write nothing, and say what would be added and about how large it would be")
    index: str | None = option(
        RUN, "FOLDER", values.path, "find the index in this folder, if it is kept apart from read-only shards"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        _the_chosen(_ALTERNATIVES[0], vars(self))


def settings_to_store(settings: Mapping[str, Any]) -> dict[str, Any]:
    """For a manifest, a ledger or a fingerprint. Whoever reads them back fills in the defaults."""
    unset = [name for name in _STORED_IF_SET if settings.get(name) == getattr(BuildOptions, name)]
    return {name: value for name, value in settings.items() if name not in unset}


def _the_chosen(group: Sequence[str], given: Mapping[str, Any]) -> str | None:
    chosen = [name for name in group if given.get(name) not in (None, "none")]
    if len(chosen) > 1:
        raise OptionError(f"pass {flag_of(chosen[0])} or {flag_of(chosen[1])}, not both")
    return chosen[0] if chosen else None


def layered(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """The options `above` on top of those `below`, as flags lie on a config file or on stored settings.

    Choosing --size above also sets aside a --buckets below, and the options that only go with it.
    """
    set_aside: set[str] = set()
    for group in _ALTERNATIVES:
        if chosen := _the_chosen(group, above):
            others = set(group) - {chosen}
            set_aside.update(group)
            declarations = BuildOptions.declarations().items()
            set_aside.update(name for name, one in declarations if one.needs and others.issuperset(one.needs))
    kept = {name: value for name, value in below.items() if name not in set_aside}
    return {**kept, **above}
