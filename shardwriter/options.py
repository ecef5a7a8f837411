"""Every build option, declared once for the command line, the config file and Python."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from shardwriter import values
from shardwriter.errors import OptionError, did_you_mean
from shardwriter.values import text, texts, whole

GEOMETRY = "geometry"
IMAGES = "stored images"
INPUTS = "choosing inputs"
CAPTIONS = "captions and metadata"
CLASSES = "classes"
ENCODERS = "encoders"
SHARDS = "shards"
RUN = "this run"
GROUPS = GEOMETRY, IMAGES, INPUTS, CAPTIONS, CLASSES, ENCODERS, SHARDS, RUN

LABEL_WORDS = ("auto", "folders", "subfolders", "none")  # any other value of --labels is a file

_SOURCE_TYPES = "auto|folder|zip|tar|kohya|imagenet|webdataset|shardwriter|parquet|lmdb|cifar|mnist"
_NONE_IS_A_VALUE = ("captions", "caption_column", "label_column")
_ALTERNATIVES = (("size", "buckets"), ("shard_size", "shard_samples"))

_NOT_DROPPED = {
    "image": "--image-format none",
    "label": "--labels none",
    **dict.fromkeys(("caption", "txt", "cls", "json"), ""),
    "conditioning": "--conditioning none",
    "mask": "--mask none",
}


def option(group: str, metavar: str, parse: values.Parser, help: str, default: Any = None, needs: str = "") -> Any:
    """`needs` names options of which one must be set for this one to mean anything."""
    return field(
        default=default, metadata={"group": group, "metavar": metavar, "parse": parse, "help": help, "needs": needs}
    )


def choice(group: str, choices: str, help: str, needs: str = "") -> Any:
    """The first choice is the default."""
    return option(group, choices, values.one_of(*choices.split("|")), help, choices.split("|")[0], needs)


def switch(group: str, help: str, needs: str = "") -> Any:
    return option(group, "", values.flag, help, False, needs)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class BuildOptions:
    """`build` takes these as keywords. All but those of the group RUN are stored with the dataset."""

    size: tuple[int, int] | None = option(GEOMETRY, "N|WxH", values.size, "give every image this size")
    fit: str = choice(GEOMETRY, "crop|wide|pad|stretch|short-side", "how an image is fitted to --size", "size")
    buckets: tuple[int, int] | None = option(GEOMETRY, "N|WxH", values.area, "sort into aspect buckets of this area")
    bucket_step: int = option(GEOMETRY, "N", whole(1), "bucket sides are multiples of this", 64, "buckets")
    bucket_min: int | None = option(GEOMETRY, "N", whole(1), "shortest side (default: half)", needs="buckets")
    bucket_max: int | None = option(GEOMETRY, "N", whole(1), "longest side (default: twice)", needs="buckets")
    no_upscale: bool = switch(GEOMETRY, "never enlarge an image", "size buckets")
    filter: str = choice(GEOMETRY, "lanczos|box|area|bicubic", "resampling filter", "size buckets")
    background: tuple[int, int, int] = option(
        GEOMETRY, "COLOUR", values.colour, "behind transparency and padding (default: white)", (255, 255, 255)
    )

    image_format: str = choice(IMAGES, "auto|jpg|png|webp|none", "auto is png for a lossless source, else jpg")
    quality: int = option(IMAGES, "N", whole(1, 100), "for jpg and webp", 95)
    conditioning: str | None = option(IMAGES, "FOLDER|*_NAME.png|COLUMN", text, "store a conditioning image with each")
    mask: str | None = option(IMAGES, "FOLDER|*_NAME.png|COLUMN|alpha", text, "store a mask with each")
    drop: Sequence[str] | None = option(
        IMAGES, "FIELD", texts, "leave out a member, a stored feature or a metadata key"
    )

    source_type: str = choice(INPUTS, _SOURCE_TYPES, "overrule what the source is taken for")
    split: str | None = option(INPUTS, "NAME", text, "of a source that has splits (default: train)")
    include: Sequence[str] | None = option(INPUTS, "GLOB|FILE", texts, "take only these paths, or those a file lists")
    exclude: Sequence[str] | None = option(INPUTS, "GLOB|FILE", texts, "leave out these paths, or those a file lists")
    positions: str | None = option(INPUTS, "0-99,250|FILE", text, "take only the inputs at these sorted positions")
    where: str | None = option(INPUTS, "FILTER", text, "of one of our datasets, such as 'score > 5'")
    limit: int | None = option(INPUTS, "N", whole(1), "take only the first N inputs, by name")
    image_column: str | None = option(INPUTS, "NAME", text, "of Parquet rows or WebDataset samples")
    name_encoding: str | None = option(INPUTS, "NAME", values.encoding, "of names in a zip or tar that are not UTF-8")

    captions: Sequence[str] | None = option(
        CAPTIONS, "FILE|FOLDER|none", texts, "a CSV, TSV, JSON, JSON Lines or Parquet table, or a folder of sidecars"
    )
    rows: str | None = option(
        CAPTIONS, "PATH", text, "where a JSON table has its rows: a key, or JMESPath", needs="captions labels"
    )
    file_column: str | None = option(
        CAPTIONS, "COLUMN", text, "the one that names the image; a column is a name, a number from 1, or JMESPath"
    )
    caption_column: str | None = option(CAPTIONS, "COLUMN|none", text, "(default: caption, text, prompt and the like)")
    caption_per: str = choice(
        CAPTIONS, "auto|line|file", "what makes one caption in a text file; auto is line, or file if it has paragraphs"
    )
    caption_encoding: str = option(CAPTIONS, "NAME", values.encoding, "of text without a byte order mark", "utf-8")
    png_key: str = option(CAPTIONS, "KEY", text, "the PNG text chunk that captions an image without another", "tags")
    skip_uncaptioned: bool = switch(CAPTIONS, "leave out images without a caption")

    labels: str = option(CLASSES, "|".join(LABEL_WORDS) + "|FILE", text, "a file has lines of 'image class'", "auto")
    label_column: str | None = option(CLASSES, "COLUMN|none", text, "(default: label, class and the like)")
    class_names: str | None = option(CLASSES, "FILE|DATASET", text, "lines of 'id name', or a dataset's numbering")
    classes: str | None = option(CLASSES, "30-32,281|NAME,...", text, "take only these; a range leaves out its end")
    keep_labels: bool = switch(CLASSES, "number classes by their place among all, not among those taken")
    class_captions: bool = switch(CLASSES, "caption an image that has no caption with its class's name")

    clip: str | None = option(ENCODERS, "MODEL", text, "store CLIP features: ViT-B-32:openai, a hub id or a folder")
    clip_crops: int = option(ENCODERS, "N", whole(0), "average the image feature over N random crops", 0, "clip")
    vae: str | None = option(ENCODERS, "MODEL", text, "store latents: a hub id, a pipeline, a folder or a file")
    vae_family: str | None = option(ENCODERS, "sd|sdxl|sd3|flux|MODEL", text, "what a single file is", needs="vae")
    vae_scale: float | None = option(ENCODERS, "X", values.positive, "instead of the model's own", needs="vae")
    vae_shift: float | None = option(ENCODERS, "X", values.number, "instead of the model's own", needs="vae")
    flip: bool = switch(ENCODERS, "also store the latent of the mirrored image", "vae")
    latent_std: bool = switch(ENCODERS, "also store the posterior's standard deviation", "vae")
    text_encoder: str | None = option(
        ENCODERS, "MODEL", text, "store hidden states: a CLIP or T5 model, or an SD, SDXL or Flux pipeline"
    )
    text_length: int | None = option(ENCODERS, "N", whole(2), "tokens per caption", needs="text_encoder")
    precision: str = choice(ENCODERS, "auto|fp32|bf16|fp16", "auto is 16 bits where the hardware has them")

    shard_size: int = option(SHARDS, "BYTES", values.byte_count, "roughly (default: 256MB)", 256_000_000)
    shard_samples: int | None = option(SHARDS, "N", whole(1), "inputs per shard, instead of a size")
    seed: int = option(SHARDS, "N", whole(0, 2**63), "decides the order of the samples", 0)

    update: bool = switch(RUN, "make a dataset match its source, encoding only what changed")
    append: bool = switch(RUN, "add a source to a dataset and leave the rest alone")
    prune: bool = switch(RUN, "let --update remove samples", "update")
    dry_run: bool = switch(RUN, "say what would be done and about how large the result would be")
    config: str | None = option(RUN, "FILE", text, "a TOML file of these options, which flags override")
    source_name: str | None = option(RUN, "NAME", text, "part of every key (default: the source's own name)")
    max_rejects: float = option(RUN, "SHARE", values.share, "fail if more of the inputs are rejected", 0.5)
    device: str = option(RUN, "DEVICE", text, "for encoders: cpu, cuda, cuda:1 or mps", "auto")
    batch_size: int | None = option(RUN, "N", whole(1), "for encoders (default: by device)")
    workers: int | None = option(RUN, "N", whole(1), "threads that decode (default: two more than the cores)")
    ray: str | None = option(RUN, "ADDRESS", values.address, "run on Ray: on this machine's GPUs, or on a cluster")
    storage_options: Mapping[str, Any] | None = option(RUN, "JSON", values.mapping, "passed to fsspec")
    source_storage_options: Mapping[str, Any] | None = option(RUN, "JSON", values.mapping, "for the sources instead")
    quiet: bool = switch(RUN, "show no progress")
    encoders: Sequence[Any] = option(RUN, "", values.encoders, "your own, from Python only", ())

    @classmethod
    def parse(cls, given: Mapping[str, Any], stored: Mapping[str, Any] | None = None) -> "BuildOptions":
        """`given` on top of the settings that a dataset has `stored`. None or "none" restores a default."""
        declared = {item.name: item for item in fields(cls)}
        parsed = {}
        stored = dict(stored or {})
        if stored.get("buckets"):
            stored["buckets"] = tuple(stored["buckets"])  # JSON has made it a list
        for name, value in layered(stored, given).items():
            if name not in declared:
                raise OptionError(f"build has no option {name!r}{did_you_mean(name, declared)}")
            try:
                unset = value == "none" and declared[name].default is None and name not in _NONE_IS_A_VALUE
                if value is not None and not unset:
                    parsed[name] = declared[name].metadata["parse"](value)
            except ValueError as error:
                shown = "" if name.endswith("storage_options") else f", not {value!r}"  # these hold secrets
                raise OptionError(f"{flag_of(name)} takes {error}{shown}") from None

        for name, item in declared.items():
            needs = item.metadata["needs"].split()
            if needs and parsed.get(name, item.default) != item.default and not any(map(parsed.get, needs)):
                if name in given:
                    raise OptionError(f"{flag_of(name)} needs {' or '.join(map(flag_of, needs))}")
                del parsed[name]
        return cls(**parsed)

    def __post_init__(self) -> None:
        for name, way in _NOT_DROPPED.items():
            if name in (self.drop or ()) and getattr(self, name, True):
                raise OptionError(f"--drop cannot leave out the {name}" + f": pass {way}" * bool(way))
        width, height = self.size or (0, 0)
        if self.fit == "short-side" and width != height:
            raise OptionError(f"--fit short-side takes one number as --size, not {width}x{height}")
        if self.fit == "wide" and width < height:
            raise OptionError(f"--fit wide needs a --size at least as wide as it is high, not {width}x{height}")

    @property
    def source_access(self) -> Mapping[str, Any] | None:
        return self.storage_options if self.source_storage_options is None else self.source_storage_options

    def settings(self, *groups: str) -> dict[str, Any]:
        """The stored options, or those of some groups, as they read back from JSON."""
        wanted = groups or [group for group in GROUPS if group != RUN]
        chosen = {item.name: getattr(self, item.name) for item in fields(self) if item.metadata["group"] in wanted}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in chosen.items()}


def layered(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """Choosing one of two alternatives above also sets aside the other below."""
    kept = dict(below)
    for pair in _ALTERNATIVES:
        chosen = [name for name in pair if above.get(name) not in (None, "none")]
        if len(chosen) == 2:
            raise OptionError(f"pass {flag_of(pair[0])} or {flag_of(pair[1])}, not both")
        if chosen:
            dependent = [
                item.name for item in fields(BuildOptions) if item.metadata["needs"] in set(pair) - set(chosen)
            ]
            kept = {name: value for name, value in kept.items() if name not in (*pair, *dependent)}
    return {**kept, **above}
