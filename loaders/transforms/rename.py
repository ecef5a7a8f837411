"""Gives a batch the keys that a training script expects."""

from shardwriter.errors import OptionError, did_you_mean
from shardwriter.loaders.decode.batch import Batch
from shardwriter.loaders.decode.schema import Schema
from shardwriter.loaders.decode.transform import Transform
from shardwriter.loaders.rng import Draws


class Rename(Transform):
    """Renames fields as the batch is handed over, so all other transforms use the old names.

    Args:
        **names: The new name of each field, as in `Rename(image="jpg", caption="txt")`.
    """

    def __init__(self, **names: str) -> None:
        self._names = names

    def check(self, schema: Schema) -> None:
        schema.find_later_keys(self._names)
        known = schema.visible
        for name in self._names:
            if name not in known and not schema.has_function:
                raise OptionError(f"Rename finds no field {name!r}{did_you_mean(name, known)} among {', '.join(known)}")
        renamed = [self._names.get(name, name) for name in known]
        for name in renamed:
            if renamed.count(name) > 1:
                raise OptionError(f"Rename would give two fields the name {name!r}")
        schema.new_names |= self._names

    def apply(self, batch: Batch, draws: Draws) -> None:
        batch.new_names |= self._names
