"""Reads datasets for training: `Loader` for batches, `Dataset` for random access, and transforms.

To write a transform of your own, start from `Transform`, whose docstring has an example. Its methods get a `Schema`,
a `Batch`, `Draws` and `Choices`. A `Field` describes one field, and a `Placement` one resize and crop.
"""

from shardwriter.format.fields import Field
from shardwriter.imaging.geometry import Placement
from shardwriter.loaders.dataset import Dataset
from shardwriter.loaders.decode.batch import Batch
from shardwriter.loaders.decode.schema import Schema
from shardwriter.loaders.decode.transform import Choices, Transform
from shardwriter.loaders.loader import Loader
from shardwriter.loaders.rng import Draws
from shardwriter.loaders.transforms.captions import Affix, DropCaption, RandomCaption, ShuffleTags
from shardwriter.loaders.transforms.crop import CenterCrop, RandomCrop, Resize
from shardwriter.loaders.transforms.features import Normalize, SampleLatent
from shardwriter.loaders.transforms.flip import RandomFlip
from shardwriter.loaders.transforms.pixels import CannyHint, ToFloat
from shardwriter.loaders.transforms.rename import Rename
from shardwriter.loaders.transforms.super_resolution import SuperResolution
from shardwriter.loaders.transforms.tokenize import Tokenize

__all__ = [
    "Affix",
    "Batch",
    "CannyHint",
    "CenterCrop",
    "Choices",
    "Dataset",
    "Draws",
    "DropCaption",
    "Field",
    "Loader",
    "Normalize",
    "Placement",
    "RandomCaption",
    "RandomCrop",
    "RandomFlip",
    "Rename",
    "Resize",
    "SampleLatent",
    "Schema",
    "ShuffleTags",
    "SuperResolution",
    "ToFloat",
    "Tokenize",
    "Transform",
]
