"""The process in which one contender runs: `contend.py MODULE:FUNCTION JSON`."""

import gc
import importlib
import json
import os
import resource
import sys
import time
from pathlib import Path


def epochs(loader, size_of, seconds: float = 2.0) -> dict:
    """Samples per second over whole epochs, after one that starts workers and warms caches."""
    for _ in loader:
        pass
    samples, started = 0, time.perf_counter()
    while time.perf_counter() - started < seconds:
        samples += sum(map(size_of, loader))
    return {"rate": samples / (time.perf_counter() - started)}


def cold_epoch(make_loader, size_of) -> dict:
    """One epoch, from making the loader on."""
    gc.collect()  # which importing torch makes due, and which takes a tenth of a second
    started = time.perf_counter()
    batches = iter(make_loader())
    samples = size_of(next(batches))
    first = time.perf_counter() - started
    samples += sum(map(size_of, batches))
    return {"rate": samples / (time.perf_counter() - started), "first": first, "samples": samples}


def peak_mb() -> float:
    """Of the largest process. Linux's own figure for this one starts at its parent's, so it is read anew."""
    status = Path("/proc/self/status").read_text()
    own = int(status.partition("VmHWM:")[2].split()[0])
    return max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) / 1000


if __name__ == "__main__":
    module, function = sys.argv[1].split(":")
    result = getattr(importlib.import_module(f"contenders.{module}"), function)(**json.loads(sys.argv[2]))
    print("RESULT", json.dumps({"peak_mb": peak_mb(), "cpu_s": sum(os.times()[:4]), **(result or {})}), flush=True)
