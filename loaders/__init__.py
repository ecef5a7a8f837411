"""Reads datasets for training: `Loader` for batches, `Dataset` for random access, and transforms."""

from shardwriter.loaders.dataset import Dataset
from shardwriter.loaders.loader import Loader
from shardwriter.loaders.transforms.captions import Affix, DropCaption, RandomCaption, ShuffleTags
from shardwriter.loaders.transforms.crop import CenterCrop, RandomCrop, Resize
from shardwriter.loaders.transforms.features import Normalize, SampleLatent
from shardwriter.loaders.transforms.flip import RandomFlip
from shardwriter.loaders.transforms.floats import ToFloat
from shardwriter.loaders.transforms.hint import CannyHint
from shardwriter.loaders.transforms.rename import Rename
from shardwriter.loaders.transforms.super_resolution import SuperResolution
from shardwriter.loaders.transforms.tokenize import Tokenize
from shardwriter.loaders.transforms.transform import Transform

__all__ = [
    "Affix",
    "CannyHint",
    "CenterCrop",
    "Dataset",
    "DropCaption",
    "Loader",
    "Normalize",
    "RandomCaption",
    "RandomCrop",
    "RandomFlip",
    "Rename",
    "Resize",
    "SampleLatent",
    "ShuffleTags",
    "SuperResolution",
    "ToFloat",
    "Tokenize",
    "Transform",
]
