"""One rank of the training loops of test_growing.py. The first stops mid-epoch until the dataset has been changed."""

import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as distributed

from shardwriter.loaders import Loader

dataset, folder = sys.argv[1], Path(sys.argv[2])
job = json.loads((folder / "job.json").read_text())


def wait_for(path):
    while not path.exists():
        time.sleep(0.05)


distributed.init_process_group("gloo")
rank = distributed.get_rank()
loader = Loader(dataset, batch_size=4, size=32, **job["loader"])
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

steps = []
for batch in loader:
    optimizer.zero_grad()
    model(batch["image"].float().mean(dim=(2, 3))).mean().backward()
    optimizer.step()
    shown = {name: batch[name] for name in ("key", "caption")}
    shown |= {name: batch[name].tolist() for name in ("padding", "score", "clip_text") if name in batch}
    steps.append([dict(zip(shown, sample)) for sample in zip(*shown.values())])
    if len(steps) == job.get("pause_after"):
        (folder / f"paused{rank}").touch()
        wait_for(folder / "resume")

(folder / f"rank{rank}.json").write_text(json.dumps({"version": loader.version, "length": len(loader), "steps": steps}))
distributed.destroy_process_group()
