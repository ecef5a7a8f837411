"""Reads the index rows and the bytes of planned samples, from a local disk or a remote store.

`reader` is the way in. For each chunk of the plan:

1. `locate` finds where its members lie, with the rows that `index_cache` holds. `shard_rows` makes those from the
   indexes of a shard and of its columns. `removed` finds substitutes for samples that a later version has removed.
2. `fetch` gets their bytes. Local files stay open through `descriptors`. Remote ranges come from the `disk_cache` or
   from the `downloader`, which a `throttle` holds to what the connection carries.
3. `reader` checks the bytes and hands them on a step at a time. `on_damage` decides what becomes of a bad sample.

`outages` has all these reads wait for a store that is away. For a `Dataset`, `keys` finds a sample by its key,
and an `outline` reads single rows of an index.
"""
