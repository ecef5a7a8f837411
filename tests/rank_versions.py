"""One of the two ranks of test_loading_versions.py. The barriers put a commit between the ranks' starts."""

import json
import sys
from pathlib import Path

import torch.distributed as distributed
from helpers import build, photo_folder

from shardwriter.errors import OptionError
from shardwriter.loaders import Dataset, Loader

folder = Path(sys.argv[1])
data = folder / "out"
distributed.init_process_group("gloo")
rank = distributed.get_rank()


def around_a_commit(first_rank, source, make):
    """One rank makes its loaders and then commits a version. The other makes them afterwards."""
    if rank == first_rank:
        made = make()
        build(photo_folder(folder / source, 3), data, append=True)
    distributed.barrier()
    if rank != first_rank:
        made = make()
    distributed.barrier()
    return made


loader, dataset = around_a_commit(0, "a", lambda: (Loader(data, 2), Dataset(data)))
results = {"loader": loader.version, "dataset": dataset.version}
results["keys"] = [key for batch in loader for key, padding in zip(batch["key"], batch["padding"]) if not padding]

if rank == 0:
    results["alone"] = Loader(data, 2, world_size=1).version
    Loader(data, 3)
else:
    Loader(data, 2, split="train")
results["again"] = Loader(data, 2).version
distributed.barrier()
results["other way round"] = around_a_commit(1, "b", lambda: Loader(data, 2)).version

# Rank 0 has made this loader once before, so the ranks take different ones for the same.
out_of_step = Loader(data, 3)
results["error"] = ""
try:
    list(out_of_step)
except OptionError as error:
    results["error"] = str(error)

(folder / f"rank{rank}.json").write_text(json.dumps(results))
distributed.destroy_process_group()
