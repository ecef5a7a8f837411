"""The names by which a batch offers what a sample stores."""

from collections.abc import Iterable, Sequence

from shardwriter.format.sample import IMAGE_MEMBERS, JSON_CAPTIONS

CONDITIONING = ("original_size", "crop_top_left", "target_size")
BATCH_FIELDS = (
    "key", "padding", "image", "caption", "captions", "label", "label_name", "source", "metadata", *CONDITIONING,
)  # fmt: skip


def field_of(member: str) -> str:
    """`depth.npy` is `depth`."""
    return "image" if member in IMAGE_MEMBERS else member.rpartition(".")[0] or member


def fields_of(members: Sequence[str], labelled: bool, named: bool, metadata: Iterable[str] | None) -> list[str]:
    stored = [field_of(member) for member in members if member not in ("txt", "cls", "json", JSON_CAPTIONS)]
    fields = [*stored, "caption", "captions", *["label"] * labelled, *["label_name"] * (labelled and named)]
    fields += "source", *CONDITIONING
    if metadata is not None:
        fields += ["metadata", *(key for key in metadata if key not in fields and key not in BATCH_FIELDS)]
    return list(dict.fromkeys(fields))
