"""Our datasets, as docs/format.md describes them, and other tools' samples. Nothing here builds or loads one.

A dataset is read from the top down. `manifest.py` names the shard table of `table.py`, which has a row for each shard.
A shard has an index, in `index.py`, with a row for each sample, and that row says where in the tar each member lies.
`dataset.py` opens all of this. `shard_writer.py` writes a shard with its index.

`foreign.py`, `captions.py`, `cells.py`, `columns.py` and `json_values.py` make captions, labels and metadata of what
other people wrote. `where.py` evaluates filters on an index.
"""
