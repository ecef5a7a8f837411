"""Stream images into WebDataset shards. `shardwriter.loaders` reads them back for training."""

from typing import TYPE_CHECKING, Any

from shardwriter.errors import ShardwriterError

if TYPE_CHECKING:
    from shardwriter.building.build import build

__all__ = ["ShardwriterError", "build"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the loaders and `shardwriter --help` do not pay for it.
    if name == "build":
        from shardwriter.building.build import build

        return build
    raise AttributeError(f"module 'shardwriter' has no attribute {name!r}")
