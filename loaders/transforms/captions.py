"""Transforms that pick, drop or edit captions. Cached text features always follow the caption, or are refused."""

from dataclasses import dataclass
from itertools import compress

import numpy as np

from shardwriter.errors import OptionError
from shardwriter.format.array_storage import is_finite
from shardwriter.format.caption_edits import caption_of, tags_of
from shardwriter.loaders.decode.batch import Batch
from shardwriter.loaders.decode.padding import replace_rows
from shardwriter.loaders.decode.schema import Schema
from shardwriter.loaders.decode.transform import Choices, Transform, check_probability
from shardwriter.loaders.rng import Draws


@dataclass(frozen=True)
class RandomCaption(Transform):
    """Draws one of a sample's captions in each epoch, with its cached text features. Without it, the first is used."""

    def check(self, schema: Schema) -> None:
        schema.picks_caption = True

    def choose(self, choices: Choices, draws: Draws) -> None:
        choices.caption[:] = draws.below(choices.caption_counts)


@dataclass(frozen=True)
class DropCaption(Transform):
    """Empties captions, for classifier-free guidance. Cached text features become those of the empty prompt.

    Args:
        p: The probability that a sample's caption is dropped.
    """

    p: float = 0.1

    def __post_init__(self) -> None:
        check_probability(self, self.p)

    def check(self, schema: Schema) -> None:
        unknown = schema.names_where(lambda field: field.encodes_caption and not field.per_caption)
        schema.refuse(unknown, self, "since no encoder of ours made it and the empty prompt's is not known")
        per_caption = schema.names_where(lambda field: field.per_caption and not field.sees_references)
        unusable = [
            name for name in per_caption if not is_finite(schema.empty_caption[name], schema.present[name].bfloat16)
        ]
        schema.refuse(unusable, self, "since its encoder gave NaN or infinity for the empty prompt")
        schema.refuse_tokens(self)

    def apply(self, batch: Batch, draws: Draws) -> None:
        dropped = draws.uniform() < self.p
        if "caption" in batch.fields:
            captions = zip(batch.fields["caption"], dropped.tolist())
            batch.fields["caption"] = ["" if is_dropped else caption for caption, is_dropped in captions]
        # The empty caption is stored like a sample's, with a row for its one caption.
        empty = {name: value[0, ...] for name, value in batch.empty_caption.items() if name in batch.fields}
        new_rows = {name: [row] * int(dropped.sum()) for name, row in empty.items()}
        for name in batch.own_empty_caption.keys() & batch.fields.keys():
            new_rows[name] = list(compress(batch.own_empty_caption[name], dropped))
        replace_rows(batch, dropped, new_rows)


@dataclass(frozen=True)
class ShuffleTags(Transform):
    """Shuffles and thins out the tags of a caption, which commas separate.

    It refuses cached text features. For those, build with `--caption-variants` and use `RandomCaption`.

    Args:
        keep: How many tags at the start stay as they are.
        drop: The probability that each of the other tags is left out.
        shuffle: Whether the other tags are put in a random order.
    """

    keep: int = 0
    drop: float = 0.0
    shuffle: bool = True

    def __post_init__(self) -> None:
        check_probability(self, self.drop)
        if not isinstance(self.keep, int) or self.keep < 0:
            raise OptionError(f"ShuffleTags keeps a whole number of tags, not {self.keep!r}")

    def check(self, schema: Schema) -> None:
        schema.will_edit_caption(self, "build with --caption-variants N --keep-tags K and use RandomCaption instead")

    def apply(self, batch: Batch, draws: Draws) -> None:
        batch.fields["caption"] = list(map(self._edited, batch.fields["caption"], draws.generators()))

    def _edited(self, caption: str, rng: np.random.Generator) -> str:
        tags = tags_of(caption)
        fixed, free = tags[: self.keep], tags[self.keep :]
        if self.shuffle:
            rng.shuffle(free)
        remaining = [tag for tag, draw in zip(free, rng.random(len(free))) if draw >= self.drop]
        return caption_of(fixed + remaining)


@dataclass(frozen=True)
class Affix(Transform):
    """Puts text before and after the caption. Put it before `DropCaption`.

    It refuses cached text features. For those, build with `--caption-prefix`.

    Args:
        prefix: What goes before the caption. No space is added.
        suffix: What goes after it.
    """

    prefix: str = ""
    suffix: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.prefix, str) or not isinstance(self.suffix, str):
            raise OptionError(f"Affix takes text, not {self.prefix!r} and {self.suffix!r}")

    def check(self, schema: Schema) -> None:
        schema.will_edit_caption(self, "build with --caption-prefix TEXT instead" if self.prefix else "")

    def apply(self, batch: Batch, draws: Draws) -> None:
        batch.fields["caption"] = [self.prefix + caption + self.suffix for caption in batch.fields["caption"]]
