"""Puts back the padding that an encoder left out, and gives bfloat16 fields their type.

Such a field comes here as a list of rows that differ in length, which are views of the bytes that were read. Each is
copied once, into the batch's array, with zeros after it. That array is as long as the encoder declared. Where it
declared no length, or with `text_padding="longest"`, it is as long as the batch's longest row.

numpy has no bfloat16, so rows of that type are moved as uint16 bits, and a batch holds them as a torch tensor.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from shardwriter.format.array_storage import Padding, copy_padded, from_bfloat16_bits, unpadded_length
from shardwriter.loaders.decode.batch import Batch, Column
from shardwriter.loaders.decode.schema import Schema

Rows = Sequence[np.ndarray]


def set_padded(batch: Batch, rows_by_field: Mapping[str, Rows]) -> None:
    """Makes a field of the batch from each list of rows."""
    lengths = _lengths(batch, rows_by_field)
    for name, rows in rows_by_field.items():
        axis = _padding(batch, name).axis
        shapes = [(*row.shape[:axis], lengths[name], *row.shape[axis + 1 :]) for row in rows]
        column = batch.allocate(shapes, rows[0].dtype.type)
        for row, into in zip(rows, column):
            copy_padded(row, into, axis)
        batch.fields[name] = with_type(batch, name, column)


def _padding(batch: Batch, name: str) -> Padding:
    padding = batch.describe(name).padding
    assert padding
    return padding


def _lengths(batch: Batch, rows_by_field: Mapping[str, Rows]) -> dict[str, int]:
    """A row is stored as long as its sample's longest caption, so its own length shows only in its zeros.

    An encoder's fields that are stored equally long, such as hidden states and their mask, stay so.
    """
    lengths = {}
    groups: dict[object, list[str]] = {}
    for name, rows in rows_by_field.items():
        axis, length = _padding(batch, name)
        if length is None:
            stored = max(row.shape[axis] for row in rows)
            lengths[name] = max(unpadded_length(row, axis) for row in rows)
            groups.setdefault((batch.describe(name).encoder, stored), []).append(name)
        else:
            lengths[name] = length
    for names in groups.values():
        lengths |= dict.fromkeys(names, max(lengths[name] for name in names))
    return lengths


def replace_rows(batch: Batch, replaced: np.ndarray, new_rows: Mapping[str, Rows]) -> None:
    """Gives the samples for which `replaced` is true other values, which are as they are stored.

    `new_rows` has, for each field, a row for each of those samples.
    """
    positions = np.flatnonzero(replaced).tolist()
    if not positions:
        return
    to_pad = {}
    for name, rows in new_rows.items():
        padding = batch.describe(name).padding
        column = _as_stored(batch.fields[name])
        if batch.describe(name).bfloat16 and column[0].dtype.kind == "f":  # A transform has changed the type.
            rows = list(map(from_bfloat16_bits, rows))
        if padding and padding.length is not None:
            for at, row in zip(positions, rows):
                copy_padded(row, column[at], padding.axis)
        elif not padding and isinstance(column, np.ndarray) and all(row.shape == column.shape[1:] for row in rows):
            for at, row in zip(positions, rows):
                column[at] = row
        else:  # The field's length varies with the caption.
            column = list(column)
            for at, row in zip(positions, rows):
                column[at] = row.copy()
            if padding:
                to_pad[name] = column
            else:
                batch.fields[name] = with_type(batch, name, column)
    set_padded(batch, to_pad)


def pad_alike(samples: Sequence[dict[str, Any]], schema: Schema) -> None:
    """Pads finished samples to the longest of them where no length is fixed, so that torch can collate them."""
    for name, field in schema.present.items():
        name = schema.new_names.get(name, name)
        if field.padding is None or field.padding.length is not None:
            continue
        axis, rows = field.padding.axis, [sample.get(name) for sample in samples]
        # A function may have dropped the field, or made something else of it.
        tensors = [row for row in rows if isinstance(row, torch.Tensor) and row.ndim > axis]
        if len(tensors) == len(samples):
            padded = pad_sequence([row.swapaxes(0, axis) for row in tensors], batch_first=True)
            for sample, row in zip(samples, padded):
                sample[name] = row.swapaxes(0, axis)


def padded_bytes(schema: Schema) -> int:
    """What the text fields of one sample take once they have their fixed length. An index tells only what is stored."""
    total = 0
    for name, field in schema.present.items():
        if field.padding and field.padding.length and name in schema.empty_caption:
            row = schema.empty_caption[name][0]
            other_sides = [side for axis, side in enumerate(row.shape) if axis != field.padding.axis]
            total += field.padding.length * math.prod(other_sides) * row.itemsize
    return total


def with_type(batch: Batch, name: str, column: Column) -> Column:
    """The column as a batch holds it, without a copy."""
    if not batch.describe(name).bfloat16:
        return column
    if isinstance(column, list):
        return [with_type(batch, name, row) for row in column]
    if column.dtype != np.uint16:
        return column
    return cast(Column, torch.from_numpy(column.view(np.int16)).view(torch.bfloat16))


def _as_stored(column: Any) -> Any:
    """Undoes `with_type`."""
    if isinstance(column, list):
        return list(map(_as_stored, column))
    if isinstance(column, torch.Tensor) and column.dtype == torch.bfloat16:
        return column.view(torch.int16).numpy().view(np.uint16)
    return column
