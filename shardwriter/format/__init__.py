"""Our datasets, as docs/format.md describes them, and other tools' samples. Nothing here builds or loads one.

A dataset is read from the top down. `manifest.py` names the shard table of `table.py`, which has a row for each shard.
A shard has an index, in `index.py`, with a row for each sample, and that row says where in the tar each member lies.
`dataset.py` opens all of this. `shard_writer.py` writes a shard with its index.

Fields that were added later lie beside the shards, in the columns of `columns.py` and their parts in `parts.py`.
`stored_samples.py` reads whole samples with those applied. `values.py` reads one name for all of a shard's samples,
and the filters of `where.py` test such values.

`foreign.py`, `captions.py`, `cells.py`, `headers.py` and `json_values.py` make captions, labels and metadata of what
other people wrote.
"""
