"""One of the four ranks of the manual's tensor-parallel job. A commit lands after rank 0 has made its loaders."""

import json
import os
import re
import sys
from pathlib import Path

import torch.distributed as distributed
from helpers import build, photo_folder

from shardwriter.loaders import Loader, RandomFlip

page = (Path(__file__).parent.parent / "docs/distributed.md").read_text()
example = re.search(r"### Tensor parallelism\n\n```py\n(.*?)```", page, re.DOTALL)[1]
makes_mesh, _, makes_loader = example.replace('"cuda"', '"cpu"').rpartition("\n\n")

os.chdir(sys.argv[1])
exec(makes_mesh, names := {})
rank = distributed.get_rank()


def make_loaders():
    exec(makes_loader, names)
    one_data_rank = Loader("out/", 4, rank=0, world_size=1, align_ranks=True, transforms=[RandomFlip()])
    return names["loader"], one_data_rank


if rank == 0:
    loaders = make_loaders()
    build(photo_folder("more", 3, start=50), "out", append=True)
distributed.barrier()
if rank != 0:
    loaders = make_loaders()

results = [
    {"version": loader.version, "batches": [[batch["key"], batch["image"][..., 0].sum().item()] for batch in loader]}
    for loader in loaders
]
Path(f"rank{rank}.json").write_text(json.dumps(results))
distributed.barrier()
distributed.destroy_process_group()
