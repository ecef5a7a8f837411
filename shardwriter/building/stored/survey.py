"""Which files a destination's folder holds, at little cost for each published shard.

Nearly all files of a large dataset are the tars, indexes, catalogs and ledgers of its published shards. These are
ticked off against the shard table, and of the four only the tar has its size looked up.
"""

from typing import NamedTuple

import numpy as np

from shardwriter.format import names
from shardwriter.format.table import ShardTable
from shardwriter.storage import Store
from shardwriter.storage.hidden import is_system_file


class Survey(NamedTuple):
    # For each line of the shard table:
    has_tar: np.ndarray  # of the right size
    has_index: np.ndarray
    has_ledger: np.ndarray

    others: dict[str, int]  # the size of every file that is no published shard's, by name


def survey(store: Store, table: ShardTable | None) -> Survey:
    """`table` is that of the published dataset, if there is one."""
    tars = table.names() if table else []
    line_of = {tar.removesuffix(".tar"): line for line, tar in enumerate(tars)}
    has_index, has_ledger = bytearray(len(tars)), bytearray(len(tars))

    def tick_off(name: str) -> bool:
        """Whether the name tells all that is needed. The walk then skips the file, and so does not look it up."""
        stem, _, extension = name.rpartition(".")
        if extension == "catalog" and stem in line_of:
            return True
        if extension == "index" and stem in line_of:
            has_index[line_of[stem]] = True
            return True
        if extension == "ledger" and stem.startswith(names.LEDGER_FOLDER):
            line = line_of.get(stem.removeprefix(names.LEDGER_FOLDER))
            if line is not None:
                has_ledger[line] = True
                return True
        return is_system_file(name)

    others = {file.name: file.size for file in store.walk(tick_off)}
    sizes = np.array([others.pop(tar, -1) for tar in tars], np.int64)
    has_tar = sizes == table.shards["size"] if table else np.empty(0, bool)
    return Survey(has_tar, np.frombuffer(has_index, bool), np.frombuffer(has_ledger, bool), others)
