"""Writes a dataset in another tool's layout. Every name is made here, so no stored name can steer a write."""

import zipfile
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from itertools import islice
from typing import IO, Protocol

from shardwriter.commands.export_kohya import Kohya
from shardwriter.commands.export_stylegan import StyleGan
from shardwriter.commands.samples import Opened, every_row
from shardwriter.errors import BuildError, OptionError
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.index import Index
from shardwriter.pacing import paced_map
from shardwriter.parallel import threads, usable_cores
from shardwriter.progress import Progress
from shardwriter.storage import Store
from shardwriter.storage.litter import is_litter
from shardwriter.storage.store import LEASE

Files = dict[str, bytes]
TASK_BYTES = 1 << 19


class Layout(Protocol):
    members: tuple[str, ...]  # those that it reads

    def files_of(self, number: int, sample: Opened) -> Files:
        """Runs on any thread."""

    def last_file(self) -> tuple[str, Iterable[bytes]]:
        """The file that describes the others, in parts."""


LAYOUTS: dict[str, Callable[[StoredDataset], Layout]] = {"stylegan": StyleGan, "kohya": Kohya}


def export(dataset: StoredDataset, dest: Store, to: str) -> None:
    if "image" not in dataset.manifest.fields:
        raise OptionError(f"{dataset.shards} holds no images, which {to} needs")
    dataset = dataset.for_scanning()
    layout, as_zip = LAYOUTS[to](dataset), dest.root.lower().endswith(".zip")
    if as_zip and to != "stylegan":
        raise OptionError(f"{to} reads a folder, not a zip")
    if dest.stat("") or any(file.name != LEASE for file in dest.walk(is_litter)):
        raise BuildError(f"{dest} exists and is not empty: choose a new name, or delete it if a stopped export left it")

    def make(task: list[tuple[int, tuple[Index, int]]]) -> list[Files]:
        made = [layout.files_of(number, Opened.read(dataset, *place, layout.members)) for number, place in task]
        for files in () if as_zip else made:
            for name, data in files.items():
                dest.write_in_place(name, data)
        return made

    workers, rows = 64 if dest.remote else usable_cores(), enumerate(every_row(dataset))
    per_task = 1 if dest.remote else max(1, min(32, TASK_BYTES * dataset.manifest.samples // dataset.manifest.bytes))

    def all_made() -> Generator[Files]:
        with closing(Progress(dataset.manifest.samples, quiet=False)) as progress, threads(workers) as pool:
            for files in paced_map(make, iter(lambda: list(islice(rows, per_task)), []), pool, 2 * workers):
                progress.advance()
                yield files

    with closing(all_made()) as made:
        if as_zip:
            dest.parent.write_with(dest.name, lambda file: _write_zip(file, made, layout))
        else:
            _write_folder(dest, made, layout)


def _write_folder(dest: Store, made: Generator[Files], layout: Layout) -> None:
    try:
        for _ in made:
            pass
        name, parts = layout.last_file()
        dest.write_with(name, lambda file: file.writelines(parts))
    except BaseException:  # it was empty, and must be so again for the next try
        made.close()
        for file in list(dest.walk(is_litter)):
            dest.delete(file.name)
        raise


def _write_zip(file: IO[bytes], made: Iterable[Files], layout: Layout) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for files in made:
            for name, data in files.items():
                archive.writestr(zipfile.ZipInfo(name), data)
        name, parts = layout.last_file()
        with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as last:
            last.writelines(parts)
