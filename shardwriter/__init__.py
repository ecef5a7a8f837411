"""Stream images into WebDataset shards, and load them for training.

Each command is a function of the same name here:

    manifest = shardwriter.build("photos/", "out/", size=256)
    assert shardwriter.verify("out/")

`shardwriter.loaders` reads a dataset back. `shardwriter.sources` and `shardwriter.encoders` have what a source or an
encoder of your own needs.
"""

import importlib
from typing import TYPE_CHECKING

from shardwriter.errors import BuildError, DamagedError, DatasetError, OptionError, ShardwriterError, StorageError

__all__ = [
    "Addition",
    "BuildError",
    "Change",
    "Changes",
    "Cleanup",
    "DamagedError",
    "DatasetError",
    "DryRun",
    "Manifest",
    "OptionError",
    "Removal",
    "ShardwriterError",
    "StorageError",
    "Verification",
    "add",
    "build",
    "clean",
    "export",
    "index",
    "info",
    "ls",
    "preview",
    "remove",
    "verify",
    "webdataset",
]
__version__ = "0.1.0"

# Each name is imported on first use, so that the loaders and `shardwriter --help` do not pay for the build's code.
# Type checkers see only the first branch. If they saw `__getattr__`, they would let any misspelt name pass.
if TYPE_CHECKING:
    from shardwriter.api.add import add
    from shardwriter.api.build import build
    from shardwriter.api.clean import clean
    from shardwriter.api.commands import Verification, export, index, info, ls, preview, verify
    from shardwriter.api.remove import remove
    from shardwriter.building.adding.result import Addition
    from shardwriter.building.planning.dry_run import DryRun
    from shardwriter.building.removing.remove import Removal
    from shardwriter.commands.clean import Cleanup
    from shardwriter.format.manifest import Change, Changes, Manifest
    from shardwriter.webdataset_pipeline import webdataset
else:
    _NAMES_BY_MODULE = {
        "shardwriter.api.add": ("add",),
        "shardwriter.api.build": ("build",),
        "shardwriter.api.commands": ("Verification", "export", "index", "info", "ls", "preview", "verify"),
        "shardwriter.building.adding.result": ("Addition",),
        "shardwriter.building.planning.dry_run": ("DryRun",),
        "shardwriter.format.manifest": ("Change", "Changes", "Manifest"),
        "shardwriter.api.clean": ("clean",),
        "shardwriter.commands.clean": ("Cleanup",),
        "shardwriter.api.remove": ("remove",),
        "shardwriter.building.removing.remove": ("Removal",),
        "shardwriter.webdataset_pipeline": ("webdataset",),
    }

    def __getattr__(name):
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(importlib.import_module(module), name)
        raise AttributeError(f"module 'shardwriter' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
