"""Runs contenders in turn, each in a process of its own, and prints medians, ratios and peak memory."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import threading
import time
import venv
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).parent
CORES = sorted(os.sched_getaffinity(0))

# img2dataset pins an old webdataset, so it stands alone. The loaders see our environment, for its torch.
PEERS = {
    "img2dataset": ["img2dataset==1.47.0"],
    "loaders": ["litdata", "spdl", "webshart", "nvidia-dali-cuda130"],
}
QUIET = {"NO_ALBUMENTATIONS_UPDATE": "1", "LITDATA_DISABLE_VERSION_CHECK": "1", "AWS_EC2_METADATA_DISABLED": "true"}


@dataclass
class Contender:
    name: str
    call: str  # "module:function" among the contenders
    arguments: dict = field(default_factory=dict)  # "{run}" in any of them differs from run to run
    env: str | None = None  # one of PEERS, or ours
    cores: int | None = None  # the most that it may use
    cold: Path | None = None  # a folder that is dropped from the page cache first


@dataclass
class Bench:
    work: Path
    photos: list[Path]
    repeats: int
    quick: bool
    samples: list[int]  # the sizes of the datasets of growth-table

    def scaled(self, count: int) -> int:
        return max(2, count // 10) if self.quick else count

    @property
    def scratch(self) -> Path:
        """Emptied before every run."""
        return self.work / "scratch"

    def race(self, title: str, contenders: list[Contender], items: int | None = None) -> dict[str, float]:
        """The first contender is ours. With `items`, the whole process is timed; otherwise each times itself."""
        runs: dict[str, list[dict]] = {one.name: [] for one in contenders}
        for one in contenders:
            warm(one.arguments)
        for _ in range(self.repeats):
            for one in contenders:
                result = self.run(one)
                runs[one.name].append(result | ({"rate": items / result["seconds"]} if items else {}))
        rates = {name: statistics.median(run["rate"] for run in some) for name, some in runs.items()}
        print(f"\n{title}\n{'':48}{'samples/s':>11}{'ours ÷ this':>13}{'peak MB':>9}")
        for name, some in runs.items():
            rate, first = rates[name], [run["first"] for run in some if "first" in run]
            row = f"  {name:46}{rate:>11,.{0 if rate >= 100 else 2}f}{rates[contenders[0].name] / rate:>12.2f}×"
            row += f"{max(run['peak_mb'] for run in some):>9,.0f}"
            if first:
                row += f"   first batch {statistics.median(first):.2f} s"
            if "bytes" in some[0]:
                row += f"   {some[0]['bytes'] / 1000:,.1f} kB a sample"
            if "busy" in some[0]:
                row += f"   GPU {statistics.median(run['busy'] for run in some):.0%} busy"
            print(row, flush=True)
        return rates

    def seconds(self, title: str, pairs: dict[str, tuple[Contender, Contender | None]]) -> None:
        """Whole processes: ours, and the obvious script where there is one."""
        print(f"\n{title}\n{'':50}{'seconds':>8}{'peak MB':>9}{'script':>8}{'ratio':>8}")
        for name, pair in pairs.items():
            if not pair[0].cold:
                warm(pair[0].arguments)
            runs = [[self.run(one) for one in pair if one] for _ in range(self.repeats)]
            ours, *theirs = (statistics.median(run["seconds"] for run in some) for some in zip(*runs))
            row = f"  {name:48}{ours:8.2f}{max(some[0]['peak_mb'] for some in runs):9,.0f}"
            print(row + "".join(f"{one:8.2f}{one / ours:7.2f}×  {pair[1].name}" for one in theirs), flush=True)

    def report(self, title: str, call: str, **arguments) -> None:
        lines = self.run(Contender(title, call, arguments))["lines"]
        print(f"\n{title}", *lines, sep="\n  ", flush=True)

    def run(self, contender: Contender) -> dict:
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir(parents=True)
        arguments = json.dumps(contender.arguments, default=str).replace("{run}", str(time.time_ns()))
        command = [self._python(contender.env), HERE / "contend.py", contender.call, arguments]
        if contender.cores:
            command[:0] = "taskset", "--cpu-list", ",".join(map(str, CORES[: contender.cores]))
        if contender.cold:
            _evict(contender.cold)
        with open(self.work / "last.log", "w+") as log:
            started = time.perf_counter()
            process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | QUIET, cwd=self.scratch)
            (watchdog := threading.Timer(900, process.kill)).start()  # wait's own timeout polls, in steps of 50 ms
            try:
                status = process.wait()
            finally:
                watchdog.cancel()
            seconds = time.perf_counter() - started
            log.seek(0)
            output = log.read()
        if status:
            sys.exit(f"{contender.name} failed:\n{output[-3000:]}")
        return {"seconds": seconds} | json.loads(output.rpartition("RESULT ")[2].splitlines()[0])

    def once(self, name: str, make) -> Path:
        """A folder that `make` fills on the first run, and later runs reuse."""
        folder = self.work / f"{name}{'-quick' * self.quick}"
        done = folder.with_name(folder.name + ".done")
        if not done.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            make(folder)
            done.touch()
        return folder

    def _python(self, env: str | None) -> Path:
        if env is None:
            return Path(sys.executable)
        folder = self.work / f"env-{env}"
        if not (folder / "installed").exists():
            print(f"Installing {', '.join(PEERS[env])}", flush=True)
            venv.create(folder, with_pip=True, symlinks=True)
            if env == "loaders":
                site = next(folder.glob("lib/*/site-packages"))
                (site / "ours.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
            subprocess.run([folder / "bin/pip", "install", "--quiet", *PEERS[env]], check=True, capture_output=True)
            (folder / "installed").touch()
        return folder / "bin/python"


def warm(arguments: dict) -> None:
    """Or whoever runs first would pay for reading the input from disk."""
    given = [one for value in arguments.values() for one in (value if isinstance(value, list | tuple) else [value])]
    for path in (one for one in given if isinstance(one, Path)):
        for file in filter(Path.is_file, [path, *path.rglob("*")]):
            file.read_bytes()


def _evict(folder: Path) -> None:
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
