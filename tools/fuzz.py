"""Fuzzes the parsers that this project wrote. It needs the extra `fuzz`.

    python tools/fuzz.py jpeg 600       run one target for that many seconds
    python tools/fuzz.py jpeg FILE      run it on one input, such as a finding

A finding is any exception but the project's own errors, a broken promise that a target asserts, an input
that takes 20 seconds, or the use of 2 GB. The run stops at the first, and saves it as TARGET-crash-*,
TARGET-timeout-* or TARGET-oom-* in the current folder. Once it is mended, keep the input as a test.
"""

import argparse
import os
import resource
import sys
import tempfile
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # each of its threads would take address space
os.environ["OPENCV_LOG_LEVEL"] = "SILENT"

import atheris

with atheris.instrument_imports(include=["shardwriter", "tarfile"]):
    from fuzz_targets import TARGETS

MEMORY_MB = 2048
LONGEST_INPUT = 16 << 10
SECONDS_PER_INPUT = 20


def limit_allocations() -> None:
    """libFuzzer sees only memory that was touched. Under this limit, a large buffer is a MemoryError at once."""
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    limit = pages * resource.getpagesize() + (MEMORY_MB << 20)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("run", metavar="SECONDS|FILE")
    arguments = parser.parse_args()
    target = TARGETS[arguments.target]
    if not arguments.run.isdecimal():
        target.run(Path(arguments.run).read_bytes())
        return

    # libFuzzer ends the process itself, so the folder stays. It holds the inputs that reached new code.
    corpus = Path(tempfile.mkdtemp(prefix=f"fuzz-{arguments.target}-"))
    for number, seed in enumerate(target.seeds()):
        target.run(seed)  # whatever is imported late is there before the limit is set
        (corpus / f"seed-{number}").write_bytes(seed)
    if sys.platform == "linux":
        limit_allocations()
    flags = {
        "max_total_time": arguments.run,
        "timeout": SECONDS_PER_INPUT,
        "rss_limit_mb": MEMORY_MB,
        "max_len": LONGEST_INPUT,
        "artifact_prefix": f"{arguments.target}-",
        "print_final_stats": 1,
    }
    atheris.Setup([sys.argv[0], *(f"-{name}={value}" for name, value in flags.items()), str(corpus)], target.run)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
