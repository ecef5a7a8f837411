"""What an encoder is, and the checks that hold one to it."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from shardwriter.errors import BuildError, OptionError
from shardwriter.format.array_storage import Padding, is_bfloat16, is_finite, padding_of, stack_padded, to_bfloat16_bits
from shardwriter.format.references import sees_references
from shardwriter.messages import counted

Fields = Mapping[str, Any]  # one sample's arrays by the name of their field, or for `add` also numbers and text
Value = bool | int | float | str


class _DroppedCaption(str):
    """An empty text that can be told from a sample's own."""


# What an encoder is given for the row that caption dropout takes. Some pipelines feed their denoiser something else
# for no prompt than for an empty one.
DROPPED_CAPTION: str = _DroppedCaption()

# A note for the summary. Unlike the others it is counted while encoding, since only the pipeline tokenizes a caption.
TRUNCATED = "captions truncated by the text encoder"


class CaptionsAndReferences(NamedTuple):
    """One sample, for an encoder of captions that has `"sees_references": True` in its identity.

    Attributes:
        captions: The sample's captions, and last the empty one, which caption dropout takes. Each gets a row.
        references: The sample's references as the VAE sees them, each uint8 of height × width × 3.
    """

    captions: list[str]
    references: list[np.ndarray]


class Encoder(Protocol):
    """Computes arrays from each sample's pixels or captions, which a build stores as fields.

    Subclass this, or give any object the same attributes and methods:

        class MeanColour(Encoder):
            name = "colour"
            fields = ["colour"]
            reads = "pixels"
            identity = {"version": 1}

            def encode(self, prepared):
                return [{"colour": pixels.mean(axis=(0, 1))} for pixels in prepared]

        shardwriter.build("photos/", "out/", size=256, encoders=[MeanColour()])

    With `shardwriter.add`, a field may also be one number or one text for each sample, which filters can then test.

    An encoder may also have `spatial`: a list of the fields that are laid out like the image, or True for all of them.
    The loader then refuses to crop or flip the image away from them.

    Two keys of the identity say how fields are stored. `"dtypes": {"states": "bfloat16"}` stores the floats that it
    gives as bfloat16. With `"padded": {"states": {"axis": 0, "length": 512}}` it may leave out the zeros at the end of
    that axis, and give a list with an array for each caption. The loader puts the zeros back.

    An encoder of captions whose identity has `"sees_references": True` gets a `CaptionsAndReferences` for each sample.

    Attributes:
        name: What the manifest and the summary call the encoder.
        fields: The names of the arrays that it gives. Each is stored as the member `FIELD.npy`.
        reads: `"pixels"` for the resized image, as uint8 of height × width × 1 or 3, or `"captions"` for the list of
            the sample's captions.
        identity: A dict that JSON can hold and that changes whenever the outputs would. An update encodes again when
            it changes. The key `"model"` is only a name, and may change freely.
        chunk_size: How many samples `encode` should get at a time. It may get fewer.
    """

    name: str
    fields: Sequence[str] | Any  # Without Any, mypy would refuse a plain list in a class that is no subclass.
    reads: str
    identity: dict[str, Any]
    chunk_size: int = 32

    def prepare(self, item: Any, notes: Counter[str], /) -> Any:
        """Turn one sample's pixels or captions into what `encode` needs. By default they stay as they are.

        This runs on many threads at once. Whatever it counts in `notes` shows in the build's summary.
        """
        return item

    @abstractmethod
    def encode(self, prepared: Sequence[Any], /) -> Sequence[Fields]:
        """Give a dict of numpy arrays for each sample, in order. Arrays from captions have a row for each caption."""


class QueueingEncoder(Encoder, ABC):
    """A built-in encoder, whose `encode` comes in two halves so that a GPU can work while the build goes on."""

    queues: bool  # whether `start` returns before the work is done

    @abstractmethod
    def start(self, prepared: Sequence[Any], /) -> Callable[[], Sequence[Fields]]:
        """Begin to encode, and give a function that waits for the results."""

    def encode(self, prepared: Sequence[Any], /) -> Sequence[Fields]:
        return self.start(prepared)()


def checked_fields(
    encoder: Encoder, results: Any, caption_counts: Sequence[int], takes_values: bool = False
) -> list[dict[str, Any]]:
    """The declared fields among what `encode` gave for samples with so many captions each.

    They are arrays. With `takes_values` they may also be numbers and text, which come back as Python's own.
    """
    if not hasattr(results, "__len__") or isinstance(results, Mapping):
        raise BuildError(f"the encoder {encoder.name} must give a list with a dict for each input")
    if len(results) != len(caption_counts):
        raise BuildError(
            f"the encoder {encoder.name} gave {counted(len(results), 'result')} "
            f"for {counted(len(caption_counts), 'input')}"
        )
    if sees_references(encoder.identity):
        caption_counts = [count + 1 for count in caption_counts]  # The last row is the empty caption's.
    check = _checked_array_or_value if takes_values else _checked_array
    return [
        {name: check(encoder, fields, name, count) for name in encoder.fields}
        for fields, count in zip(results, caption_counts)
    ]


def why_not_finite(encoder: Encoder, fields: Fields) -> str | None:
    """What is wrong with one sample's checked fields, if any holds NaN or infinity."""
    for name, value in fields.items():
        if not isinstance(value, np.ndarray | float) or is_finite(value, is_bfloat16(encoder.identity, name)):
            continue
        if isinstance(value, np.ndarray) and value.dtype == np.float16 and not np.isnan(value).any():
            return (
                f"its {name} holds a value too large to store: the encoder {encoder.name} gives float16, which ends "
                "at 65,504, and this model needs bfloat16 or float32"
            )
        return f"its {name} holds NaN or a value too large to store"
    return None


def type_of(value: np.ndarray | Value) -> str:
    """As a column names it."""
    if isinstance(value, np.ndarray):
        return "array"
    if isinstance(value, bool):
        return "boolean"
    if isinstance(value, str):
        return "string"
    return "integer" if isinstance(value, int) and -(2**63) <= value < 2**63 else "number"


def _checked_array_or_value(encoder: Encoder, fields: Any, name: str, caption_count: int) -> np.ndarray | Value:
    value = fields.get(name) if isinstance(fields, Mapping) else None
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Value):
        return value
    if not isinstance(value, np.ndarray) and not padding_of(encoder.identity, name):
        raise BuildError(
            f"the encoder {encoder.name} must give a dict with a numpy array, a number or a text under {name!r}"
        )
    return _checked_array(encoder, fields, name, caption_count)


def _checked_array(encoder: Encoder, arrays: Any, name: str, caption_count: int) -> np.ndarray:
    array = arrays.get(name) if isinstance(arrays, Mapping) else None
    padding = padding_of(encoder.identity, name)
    if padding:
        array = _checked_unpadded(encoder, array, name, padding)
    if not isinstance(array, np.ndarray):
        raise BuildError(f"the encoder {encoder.name} must give a dict with a numpy array under {name!r}")
    if array.dtype.kind not in "biufc":
        raise BuildError(f"the encoder {encoder.name} must give numbers under {name!r}, not {array.dtype}")
    if encoder.reads == "captions" and array.shape[:1] != (caption_count,):
        raise BuildError(
            f"the encoder {encoder.name} gave {name!r} the shape {array.shape} for "
            f"{counted(caption_count, 'caption')}: its first axis must have a row for each caption"
        )
    if is_bfloat16(encoder.identity, name) and array.dtype != np.uint16:
        if array.dtype.kind != "f":
            raise BuildError(
                f"the encoder {encoder.name} declares {name!r} as bfloat16, so it must give floats, not {array.dtype}"
            )
        return to_bfloat16_bits(array)
    return array


def _checked_unpadded(encoder: Encoder, given: Any, name: str, padding: Padding) -> Any:
    """The array of a field whose padding is left out. A list with a row for each caption is made into one."""
    is_list = encoder.reads == "captions" and isinstance(given, list | tuple) and len(given) > 0
    if not is_list and not isinstance(given, np.ndarray):
        return given
    rows = given if encoder.reads == "captions" and (is_list or given.ndim) else [given]
    axis, length = padding
    if not all(isinstance(row, np.ndarray) and axis in range(row.ndim) for row in rows):
        raise BuildError(
            f"the encoder {encoder.name} declares {name!r} as padded along the axis {axis!r}, so it must give numpy "
            "arrays that have that axis, counted from 0"
        )
    if len({(row.dtype, row.shape[:axis], row.shape[axis + 1 :]) for row in rows}) > 1:
        raise BuildError(f"the encoder {encoder.name} gave rows of {name!r} that differ in more than their length")
    longest = max((row.shape[axis] for row in rows), default=0)
    if length is not None and not (isinstance(length, int) and longest <= length):
        raise BuildError(
            f"the encoder {encoder.name} gave {name!r} the length {longest}, and declares that it is padded to "
            f"{length!r}: cut it to that, or declare a greater length or None"
        )
    return stack_padded(rows, axis) if is_list else given


def with_spatial_fields(encoder: Encoder) -> Encoder:
    """The encoder, with its `spatial` fields named in its identity. That takes them to the manifest and the loader."""
    spatial: Any = getattr(encoder, "spatial", None)
    if not spatial:
        return encoder
    if spatial is True:
        spatial = list(encoder.fields)
    if not isinstance(spatial, list | tuple | set) or not set(spatial) <= set(encoder.fields):
        raise OptionError(
            f"the encoder {encoder.name} has spatial = {spatial!r}, which must be True or a list of some of its "
            f"fields: {', '.join(encoder.fields)}"
        )
    return _WithIdentity(encoder, {**encoder.identity, "spatial": sorted(spatial)})


class _WithIdentity:
    """Stands for a user's encoder, which is not ours to change."""

    def __init__(self, encoder: Encoder, identity: dict[str, Any]) -> None:
        self.name, self.fields, self.reads = encoder.name, encoder.fields, encoder.reads
        self.chunk_size, self.prepare, self.encode = encoder.chunk_size, encoder.prepare, encoder.encode
        self.identity = identity
