"""`shardwriter index`: makes other people's shards loadable where they lie, or rebuilds our own lost indexes.

`foreign` runs the command. It has `scan` read each shard, `ledger` keep what was found, and `describe` make the
manifest from all ledgers. One of our own datasets goes to `repair` instead.
"""

from shardwriter.commands.index.foreign import index_folder

__all__ = ["index_folder"]
