"""What mypy makes of a user's script that sees the package as installed."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

IMPORTS = """\
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, assert_type

import numpy as np

import shardwriter
from shardwriter.encoders import Encoder
from shardwriter.loaders import Dataset, Loader, RandomCrop, RandomFlip
from shardwriter.sources import Content, Record, Rejected, Source, open_source
"""

GOOD = """
class Scans(Source):
    def records(self) -> list[Record]:
        return [Record("a", "1", lambda: Content(b"", ["a scan"])), Record.rejected("b", Rejected("bad", "why"))]


class MeanColour(Encoder):
    name = "colour"
    fields = ["colour"]
    reads = "pixels"
    identity = {"version": 1}

    def encode(self, prepared: Sequence[np.ndarray]) -> list[dict[str, np.ndarray]]:
        return [{"colour": pixels.mean(axis=(0, 1))} for pixels in prepared]


def samples() -> Iterator[dict[str, Any]]:
    yield {"image": b""}


def either(dry_run: bool) -> None:
    assert_type(shardwriter.build("in", "out", dry_run=dry_run), shardwriter.Manifest | shardwriter.DryRun)


assert_type(shardwriter.build("in", "out", size=256, fit="pad", background="black"), shardwriter.Manifest)
assert_type(shardwriter.build("in", "out", dry_run=True), shardwriter.DryRun)
shardwriter.build(Path("in"), Path("out"), size=(256, 128), captions=Path("a.csv"), exclude=["a", Path("b")])
shardwriter.build(["a", Path("b")], "out", buckets="256x128", shard_size="1GB", max_rejects="10%", ray=True)
shardwriter.build(samples(), "out", storage_options={"anon": True}, encoders=[MeanColour()])
shardwriter.build(Scans("scans"), "out", vae=Path("vae"), vae_scale=1, precision="bf16")
assert_type(shardwriter.build("out", update=True, vae=None).changes, shardwriter.Changes | None)

assert_type(shardwriter.info(Path("out")).samples, int)
assert_type(shardwriter.verify("out", on_fault=print).faults, list[str])
assert_type(shardwriter.index("shards", caption_per="line", index=Path("index")), shardwriter.Manifest)
shardwriter.export("out", Path("gan.zip"), to="stylegan")
shardwriter.preview("out", "out.html", samples=8, latents=True)
for record in open_source("in.zip", captions=Path("a.csv"), split="val").records():
    assert_type(record.load(), Content)

for batch in Loader(Path("out"), 8, fields=["image"], transforms=[RandomCrop(32), RandomFlip()], split="train"):
    print(batch["image"].shape)
print(Dataset({"a": 0.7, "b": 0.3}, size="256x128", where="aspect < 2")[0]["image"])
"""

# Each line, and a word of what mypy must say about it.
BAD = {
    'shardwriter.build("in", "out", sise=256)': "sise",
    'shardwriter.build("in", "out", size=2.5)': "float",
    'shardwriter.build("in", "out", size=256, fit="zoom")': "str",
    'shardwriter.build(3, "out")': "int",
    'shardwriter.build("in", "out", dry_run=True).samples': '"DryRun" has no attribute',
    'shardwriter.biuld("in", "out")': "biuld",
    'shardwriter.info("out", storage_option={})': "storage_option",
    "shardwriter.verify(3)": "int",
    'shardwriter.index("shards", caption_colum="txt")': "caption_colum",
    'shardwriter.index("shards", workers="many")': "workers",
    'shardwriter.export("out", "dest", to="lmdb")': "lmdb",
    'shardwriter.preview("out", "out.html", sample=8)': "sample",
    'open_source("in", caption="a.csv")': "caption",
    'Loader("out", 8, shufle=False)': "shufle",
    'Loader("out", batch_size="8")': "batch_size",
    'Loader("out", split="test")': "split",
    'Dataset("out", field=["image"])': "field",
    'Dataset("out", seed="0")': "seed",
}


@pytest.fixture(scope="module")
def complaints(tmp_path_factory):
    """mypy's errors by script and line number. It runs once, since reading torch's types takes a while."""
    # mypy cannot follow an editable install's mapping of loaders/ and encoders/, so it gets them as a wheel has them.
    site, folder = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("user")
    shutil.copytree(ROOT / "shardwriter", site / "shardwriter")
    for name in ("loaders", "encoders"):
        shutil.copytree(ROOT / name, site / "shardwriter" / name)
    (folder / "good.py").write_text(IMPORTS + GOOD)
    (folder / "bad.py").write_text(IMPORTS + "\n".join(BAD))
    command = [sys.executable, "-m", "mypy", "--strict", "--cache-dir", os.devnull, "good.py", "bad.py"]
    result = subprocess.run(
        command, cwd=folder, env=os.environ | {"PYTHONPATH": str(site)}, capture_output=True, text=True
    )
    assert "(checked 2 source files)" in result.stdout, result.stdout + result.stderr
    found = {}
    for script, line, message in re.findall(r"^(.+?):(\d+): error: (.*)", result.stdout, re.MULTILINE):
        found.setdefault((script, int(line)), []).append(message)
    return found


def test_a_good_script_passes_under_strict(complaints):
    assert {place: messages for place, messages in complaints.items() if place[0] != "bad.py"} == {}


@pytest.mark.parametrize("line", BAD)
def test_a_misspelt_name_or_a_wrong_type_fails(complaints, line):
    number = IMPORTS.count("\n") + 1 + list(BAD).index(line)
    assert BAD[line] in " ".join(complaints.get(("bad.py", number), []))
