"""Runs contenders in turn, each in a process of its own, and prints medians, ratios and peak memory."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import time
import venv
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).parent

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
    arguments: dict = field(default_factory=dict)
    env: str | None = None  # one of PEERS, or ours


@dataclass
class Bench:
    work: Path
    photos: list[Path]
    repeats: int
    quick: bool

    def scaled(self, count: int) -> int:
        return max(2, count // 10) if self.quick else count

    @property
    def scratch(self) -> Path:
        """Emptied before every run."""
        return self.work / "scratch"

    def race(self, title: str, contenders: list[Contender], items: int | None = None) -> dict[str, float]:
        """The first contender is ours. With `items`, the whole process is timed; otherwise each times itself."""
        runs: dict[str, list[dict]] = {one.name: [] for one in contenders}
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
            print(row + (f"   first batch {statistics.median(first):.2f} s" if first else ""), flush=True)
        return rates

    def report(self, title: str, call: str, **arguments) -> None:
        lines = self.run(Contender(title, call, arguments))["lines"]
        print(f"\n{title}", *lines, sep="\n  ", flush=True)

    def run(self, contender: Contender) -> dict:
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir(parents=True)
        arguments = json.dumps(contender.arguments, default=str)
        command = [self._python(contender.env), HERE / "contend.py", contender.call, arguments]
        with open(self.work / "last.log", "w+") as log:
            started = time.perf_counter()
            status = subprocess.run(
                command, stdout=log, stderr=log, env=os.environ | QUIET, cwd=self.scratch, timeout=900
            ).returncode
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
