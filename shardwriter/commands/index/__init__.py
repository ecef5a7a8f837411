"""`shardwriter index`: makes other people's shards loadable where they lie, or rebuilds our own lost indexes.

`foreign` indexes a folder of other people's shards, and has `scan` read each one. `repair` serves our own datasets.
"""

from shardwriter.commands.index.foreign import index_folder

__all__ = ["index_folder"]
