"""One rank of test_distributed.py."""

import json
import sys
from itertools import islice
from pathlib import Path

import torch.distributed as distributed

from shardwriter.loaders import Loader

folder, results = Path(sys.argv[1]), []
distributed.init_process_group("gloo")
for job in json.loads((folder / "jobs.json").read_text()):
    stop, state = job.pop("stop", None), Path(job.pop("state", folder / "unused"))
    loader = Loader(batch_size=4, **job)
    if state.name == "state.json" and state.exists():
        loader.load_state_dict(json.loads(state.read_text()))
    results.append([])
    for batch in islice(loader, stop):
        distributed.all_reduce(batch["image"].float().mean())
        results[-1].append([key for key, padding in zip(batch["key"], batch["padding"]) if not padding])
    distributed.barrier()
    if distributed.get_rank() == 1:
        state.write_text(json.dumps(loader.state_dict()))
(folder / f"rank{distributed.get_rank()}.json").write_text(json.dumps(results))
distributed.destroy_process_group()
