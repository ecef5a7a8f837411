"""What a change and a reader cost on a large dataset of tiny samples, where the cost of the images hides nothing."""

import os
import random
import shutil
import subprocess
import sys
from itertools import chain
from pathlib import Path

import data
from harness import Bench, Contender
from PIL import Image

import shardwriter
from shardwriter.format import tar
from shardwriter.format.names import sample_key

SOURCE_SAMPLES = 1_000_000
SHARD_SAMPLES = 200


def growth_table(bench: Bench) -> None:
    """Each job once, at each size of --samples.

    Up to a million samples come from one tar and one caption table. A larger dataset is built by appending that tar
    again under other source names, so every sample has a key, a row and bytes of its own. There, the same build again
    is the last of those appends, and the update reads the one source whose caption has changed.

    A million samples take 6 GB of disk and a few minutes to build. The dataset is kept for later runs, and the jobs
    change a copy that is made of hard links.
    """
    for samples in map(bench.scaled, bench.samples):
        per_source = min(samples, SOURCE_SAMPLES)
        names = [f"part{number}" for number in range(samples // per_source)]
        folder = bench.once(f"growth-table-{samples}", lambda folder: _make(folder, names, per_source))  # noqa: B023
        dataset = folder / "changed"
        shutil.rmtree(dataset, ignore_errors=True)
        shutil.copytree(folder / "dataset", dataset, copy_function=os.link)

        total = len(names) * per_source
        print(f"\n{total:,} tiny samples from a tar and a caption table, in shards of {SHARD_SAMPLES}")
        print(f"{'':52}{'CPU s':>8}{'peak MB':>9}{'bytes a sample':>16}")
        _changes(bench, folder, dataset, names, total)
        _readers(bench, dataset, sample_key(names[-1], _file_name(per_source // 2)), total)
        shutil.rmtree(dataset)


def _changes(bench: Bench, folder: Path, dataset: Path, names: list[str], total: int) -> None:
    def job(title: str, *arguments, counts_bytes: bool = False) -> None:
        before = _files_in(dataset)
        result = bench.run(Contender(title, "building:command_line", {"arguments": arguments}))
        written = sum(size for file, size in _files_in(dataset).items() if file not in before)
        _show(title, result, f"{written / total:.1f} written" if counts_bytes else "")

    job("The same build again", *_build_command(folder, dataset, names))
    job("Append 10 samples", "build", folder / "ten.tar", dataset, "--append", "--captions", folder / "ten.csv")
    edited = ["--update", "--append", "--source-name", names[0], "--captions", folder / "edited.csv"]
    job("Update one caption", "build", folder / "images.tar", dataset, *edited)
    job("... with add --table", "add", dataset, "--table", folder / "caption.csv", "--on", "key", "--replace-captions")
    scores = ["--table", folder / "scores.csv", "--on", "key"]
    job("Add a score to every sample from a table", "add", dataset, *scores, counts_bytes=True)
    job("Remove 10 samples", "remove", dataset, _ten_to_remove(folder, dataset))


def _ten_to_remove(folder: Path, dataset: Path) -> Path:
    """A list of their keys. All other samples have one image, so this appends a shard of different ones first."""
    different = folder / "different"
    different.mkdir(exist_ok=True)
    for number in range(SHARD_SAMPLES):
        Image.frombytes("RGB", (8, 8), random.Random(number).randbytes(8 * 8 * 3)).save(different / _file_name(number))
    shardwriter.build(different, dataset, append=True, captions="none", quiet=True)
    _write_table(folder / "takedown.csv", "key", (sample_key("different", _file_name(number)) for number in range(10)))
    return folder / "takedown.csv"


def _readers(bench: Bench, dataset: Path, key: str, total: int) -> None:
    def run(call: str, **arguments) -> dict:
        return bench.run(Contender(call, f"growth:{call}", {"dataset": dataset, **arguments}))

    print("  After their imports, with the memory that each adds:")
    for selection in ({"where": "score > 0.5"}, {"where": "width >= 8"}, {"split": "train", "val_share": 0.1}):
        result = run("start", **selection)
        name, value = next(iter(selection.items()))
        _show(f'A rank starts with {name}="{value}"', result, f"{result['bytes'] / total:.1f} read")
    _show("First lookup by key", run("lookup", key=key))
    rate = run("shuffled_reads", shard_samples=SHARD_SAMPLES)["rate"]
    print(f"  Shuffled Dataset reads: {rate:,.0f} a second", flush=True)


def _show(title: str, result: dict, per_sample: str = "") -> None:
    print(f"  {title:50}{result['cpu_s']:8.2f}{result['peak_mb']:9,.0f}{per_sample:>16}", flush=True)


def _files_in(folder: Path) -> dict[int, int]:
    """Sizes by inode, so that a file which has only moved does not count as written."""
    statuses = (path.stat() for path in folder.rglob("*") if path.is_file())
    return {status.st_ino: status.st_size for status in statuses}


def _make(folder: Path, names: list[str], per_source: int) -> None:
    _write_tar(folder / "images.tar", per_source)
    _write_tar(folder / "ten.tar", 10)
    _write_table(folder / "images.csv", "file_name,caption", _caption_rows(per_source))
    _write_table(folder / "ten.csv", "file_name,caption", _caption_rows(10))
    edited = chain([f"{_file_name(0)},a better caption"], _caption_rows(per_source, first=1))
    _write_table(folder / "edited.csv", "file_name,caption", edited)
    _write_table(folder / "caption.csv", "key,caption", [f"{sample_key(names[0], _file_name(1))},a better caption"])
    scores = (
        f"{sample_key(name, _file_name(n))},{n * 7919 % 100_000 / 100_000}" for name in names for n in range(per_source)
    )
    _write_table(folder / "scores.csv", "key,score", scores)
    for count in range(1, len(names) + 1):
        command = _build_command(folder, folder / "dataset", names[:count])
        subprocess.run([sys.executable, "-m", "shardwriter", *map(str, command)], check=True, stdout=subprocess.DEVNULL)


def _build_command(folder: Path, dataset: Path, names: list[str]) -> list:
    """The one that gives the dataset the last of these sources."""
    how = ["--append"] if len(names) > 1 else ["--shard-samples", SHARD_SAMPLES]
    source = [folder / "images.tar", dataset, "--captions", folder / "images.csv", "--source-name", names[-1]]
    return ["build", *source, *how, "--quiet"]


def _file_name(number: int) -> str:
    return f"{number:08d}.jpg"


def _write_tar(path: Path, count: int) -> None:
    image = data.tiny_jpeg()
    padded = image + tar.padding(len(image))
    with open(path, "wb") as file:
        file.writelines(tar.header(_file_name(number), len(image)) + padded for number in range(count))
        file.write(tar.END)


def _caption_rows(count: int, first: int = 0):
    return (f"{_file_name(number)},a photo of thing number {number}" for number in range(first, count))


def _write_table(path: Path, header: str, rows) -> None:
    with open(path, "w") as file:
        file.writelines(f"{line}\n" for line in chain([header], rows))
