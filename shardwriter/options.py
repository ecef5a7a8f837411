"""Every build option, declared once for the command line and for Python."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from shardwriter import values
from shardwriter.errors import OptionError, did_you_mean

GEOMETRY, IMAGES, READING, ENCODERS, SHARDS, RUN = GROUPS = (
    "geometry", "stored images", "reading the source", "encoders", "shards", "this run",
)  # fmt: skip


def option(default: Any, parse: values.Parser, group: str, metavar: str, help: str, needs: str = "") -> Any:
    about = {"parse": parse, "group": group, "metavar": metavar, "help": help, "needs": needs}
    return field(default=default, metadata=about)


def choice(choices: str, group: str, help: str, needs: str = "") -> Any:
    """The first choice is the default."""
    return option(choices.split("|")[0], values.one_of(*choices.split("|")), group, choices, help, needs)


def switch(group: str, help: str, needs: str = "") -> Any:
    return option(False, values.flag, group, "", help, needs)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class BuildOptions:
    """`build` takes these as keywords. All but those of the group RUN are stored with the dataset."""

    size: tuple[int, int] | None = option(None, values.size, GEOMETRY, "N|WxH", "give every image this size")
    fit: str = choice("crop|wide|pad|stretch|short-side", GEOMETRY, "how an image is fitted to --size", "size")
    buckets: tuple[int, int] | None = option(
        None, values.size, GEOMETRY, "N|WxH", "sort images into aspect buckets of about this area"
    )
    bucket_step: int = option(64, values.whole(1), GEOMETRY, "N", "bucket sides are multiples of this", "buckets")
    bucket_min: int | None = option(
        None, values.whole(1), GEOMETRY, "N", "shortest bucket side (default: half of --buckets)", "buckets"
    )
    bucket_max: int | None = option(
        None, values.whole(1), GEOMETRY, "N", "longest bucket side (default: twice --buckets)", "buckets"
    )
    no_upscale: bool = switch(GEOMETRY, "never enlarge an image", "size buckets")
    filter: str = choice("lanczos|box|area|bicubic", GEOMETRY, "resampling filter", "size buckets")
    background: tuple[int, int, int] = option(
        (255, 255, 255), values.colour, GEOMETRY, "COLOUR", "behind transparency and padding (default: white)"
    )

    image_format: str = choice(
        "auto|jpg|png|webp|none", IMAGES, "auto is png for a mostly lossless source and jpg otherwise"
    )
    quality: int = option(95, values.whole(1, 100), IMAGES, "N", "for jpg and webp")

    caption_per: str = choice("line|file", READING, "what makes one caption in a .txt or .caption file")
    caption_encoding: str = option(
        "utf-8", values.encoding, READING, "NAME", "of caption files that have no byte order mark"
    )
    limit: int | None = option(None, values.whole(1), READING, "N", "take only the first N inputs, by name")

    clip: str | None = option(
        None, values.text, ENCODERS, "MODEL", "store CLIP features: ViT-B-32:openai, a hub id or a folder"
    )
    vae: str | None = option(
        None, values.text, ENCODERS, "MODEL", "store latents: a hub id or a folder", "size buckets"
    )
    flip: bool = switch(ENCODERS, "also store the latent of the mirrored image", "vae")
    precision: str = choice("auto|fp32|bf16|fp16", ENCODERS, "auto is 16 bits where the hardware has them")

    shard_size: int = option(
        256_000_000, values.byte_count, SHARDS, "BYTES", "approximate size of a shard (default: 256MB)"
    )
    shard_samples: int | None = option(None, values.whole(1), SHARDS, "N", "inputs per shard, instead of a size")
    seed: int = option(0, values.whole(0, 2**63), SHARDS, "N", "decides the order of the samples")

    update: bool = switch(RUN, "make an existing dataset match its source, encoding only what changed")
    append: bool = switch(RUN, "add a source to an existing dataset and leave the rest alone")
    prune: bool = switch(RUN, "let --update remove samples", "update")
    source_name: str | None = option(
        None, values.text, RUN, "NAME", "part of every key (default: the source's own name)"
    )
    max_rejects: float = option(0.5, values.share, RUN, "SHARE", "fail if more of the inputs are rejected")
    device: str = option("auto", values.text, RUN, "DEVICE", "for encoders: cpu, cuda, cuda:1 or mps")
    batch_size: int | None = option(None, values.whole(1), RUN, "N", "for encoders (default: by device)")
    workers: int | None = option(None, values.whole(1), RUN, "N", "threads that decode (default: one per core)")
    storage_options: Mapping[str, Any] | None = option(
        None, values.mapping, RUN, "JSON", "passed to fsspec for the destination and the sources"
    )
    source_storage_options: Mapping[str, Any] | None = option(
        None, values.mapping, RUN, "JSON", "passed to fsspec for the sources instead"
    )
    quiet: bool = switch(RUN, "show no progress")

    @classmethod
    def parse(cls, given: Mapping[str, Any], stored: Mapping[str, Any] | None = None) -> "BuildOptions":
        """`given` on top of the settings that a dataset has `stored`. None restores a default."""
        declared = {item.name: item for item in fields(cls)}
        inherited = dict(stored or {})
        for pair in (("size", "buckets"), ("shard_size", "shard_samples")):
            chosen = [name for name in pair if given.get(name) is not None]
            if len(chosen) == 2:
                raise OptionError(f"pass {flag_of(pair[0])} or {flag_of(pair[1])}, not both")
            if chosen:
                inherited = {name: value for name, value in inherited.items() if name not in pair}

        parsed = {}
        for name, value in {**inherited, **given}.items():
            if name not in declared:
                raise OptionError(f"build has no option {name!r}{did_you_mean(name, declared)}")
            try:
                if value is not None:
                    parsed[name] = declared[name].metadata["parse"](value)
            except ValueError as error:
                shown = "" if name.endswith("storage_options") else f", not {value!r}"  # these hold secrets
                raise OptionError(f"{flag_of(name)} takes {error}{shown}") from None

        for name, item in declared.items():
            needs = item.metadata["needs"].split()
            if needs and parsed.get(name, item.default) != item.default and not any(map(parsed.get, needs)):
                if name in given or name == "vae":
                    raise OptionError(f"{flag_of(name)} needs {' or '.join(map(flag_of, needs))}")
                del parsed[name]
        return cls(**parsed)

    def __post_init__(self) -> None:
        width, height = self.size or (0, 0)
        if self.fit == "short-side" and width != height:
            raise OptionError(f"--fit short-side takes one number as --size, not {width}x{height}")
        if self.fit == "short-side" and self.vae:
            raise OptionError("--vae needs images that batch: use --buckets, or another --fit than short-side")
        if self.fit == "wide" and width < height:
            raise OptionError(f"--fit wide needs a --size at least as wide as it is high, not {width}x{height}")

    def settings(self, *groups: str) -> dict[str, Any]:
        """The stored options, or those of some groups, as they read back from JSON."""
        wanted = groups or [group for group in GROUPS if group != RUN]
        chosen = {item.name: getattr(self, item.name) for item in fields(self) if item.metadata["group"] in wanted}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in chosen.items()}
