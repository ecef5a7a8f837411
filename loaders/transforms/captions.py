"""Transforms that pick, drop or edit captions. Cached text features always follow the caption."""

from dataclasses import dataclass

import numpy as np

from shardwriter.errors import OptionError
from shardwriter.loaders.decode.batch import Batch
from shardwriter.loaders.decode.schema import Schema
from shardwriter.loaders.plan.rng import Draws
from shardwriter.loaders.transforms.transform import Choices, Transform, check_probability


@dataclass(frozen=True)
class RandomCaption(Transform):
    """Draws one of a sample's captions on each access. Without it, the first is delivered."""

    def check(self, schema: Schema) -> None:
        schema.picks_caption = True

    def choose(self, choices: Choices, draws: Draws) -> None:
        choices.caption[:] = draws.below(choices.caption_counts)


@dataclass(frozen=True)
class DropCaption(Transform):
    """Empties the caption with probability `p`. Text features become those of the empty prompt."""

    p: float = 0.1

    def __post_init__(self) -> None:
        check_probability(self, self.p)

    def check(self, schema: Schema) -> None:
        unknown = [name for name in schema.text_features if name not in schema.empty_caption]
        schema.refuse(unknown, self, "since no encoder of ours made it and the empty prompt's is not known")
        unusable = [name for name in schema.text_features if not np.isfinite(schema.empty_caption[name]).all()]
        schema.refuse(unusable, self, "since its encoder gave NaN or infinity for the empty prompt")
        _before_tokens(self, schema)

    def apply(self, batch: Batch, draws: Draws) -> None:
        dropped = draws.uniform() < self.p
        if "caption" in batch.fields:
            batch.fields["caption"] = [
                "" if gone else text for text, gone in zip(batch.fields["caption"], dropped.tolist())
            ]
        for name in batch.empty_caption.keys() & batch.fields.keys():
            column, empty = batch.fields[name], batch.empty_caption[name][0, ...]
            if isinstance(column, np.ndarray) and column.shape[1:] == empty.shape:
                column[dropped] = empty
            elif dropped.any():  # the field's length varies with the caption
                batch.fields[name] = [empty.copy() if gone else row for row, gone in zip(column, dropped.tolist())]


class _Edit(Transform):
    def check(self, schema: Schema) -> None:
        schema.refuse(schema.text_features, self, "which belongs to the caption as it is stored")
        schema.need("caption", self)
        _before_tokens(self, schema)


@dataclass(frozen=True)
class ShuffleTags(_Edit):
    """Splits the caption at commas. After the first `keep`, tags are shuffled, and each is left out
    with probability `drop`."""

    keep: int = 0
    drop: float = 0.0
    shuffle: bool = True

    def __post_init__(self) -> None:
        check_probability(self, self.drop)
        if not isinstance(self.keep, int) or self.keep < 0:
            raise OptionError(f"ShuffleTags keeps a whole number of tags, not {self.keep!r}")

    def apply(self, batch: Batch, draws: Draws) -> None:
        batch.fields["caption"] = list(map(self._edited, batch.fields["caption"], draws.generators()))

    def _edited(self, caption: str, chance: np.random.Generator) -> str:
        tags = [tag.strip() for tag in caption.split(",") if tag.strip()]
        free = tags[self.keep :]
        if self.shuffle:
            chance.shuffle(free)
        return ", ".join(tags[: self.keep] + [tag for tag, u in zip(free, chance.random(len(free))) if u >= self.drop])


@dataclass(frozen=True)
class Affix(_Edit):
    """Puts text before and after the caption, exactly as given."""

    prefix: str = ""
    suffix: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.prefix, str) or not isinstance(self.suffix, str):
            raise OptionError(f"Affix takes text, not {self.prefix!r} and {self.suffix!r}")

    def apply(self, batch: Batch, draws: Draws) -> None:
        batch.fields["caption"] = [self.prefix + caption + self.suffix for caption in batch.fields["caption"]]


def _before_tokens(transform: Transform, schema: Schema) -> None:
    if schema.tokenized:
        raise OptionError(f"{transform} would change the caption but not its tokens: put it before Tokenize")
