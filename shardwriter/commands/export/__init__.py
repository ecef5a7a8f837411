"""`shardwriter export`: writes a dataset in another tool's layout.

`write` reads the samples and writes the files. It asks a `layout.Layout` which files each sample becomes:
`images`, `kohya` and `stylegan` are the layouts. `parquet` writes one file for all samples instead.
"""

from shardwriter.commands.export.write import export

__all__ = ["export"]
