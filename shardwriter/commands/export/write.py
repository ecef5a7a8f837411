"""Writes a dataset in another tool's layout. Every name is made here, so no stored name can steer a write."""

import zipfile
from collections import Counter
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from itertools import islice
from typing import IO

from shardwriter.commands.export.kohya import Kohya
from shardwriter.commands.export.layout import Converted, Files, Layout
from shardwriter.commands.export.stylegan import StyleGan
from shardwriter.commands.samples import Opened, every_row
from shardwriter.errors import BuildError, OptionError, Rejected
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.fields import field_of
from shardwriter.format.foreign import DESCRIBING_MEMBERS
from shardwriter.format.index import Index, member_columns
from shardwriter.messages import printable
from shardwriter.pacing import paced_map
from shardwriter.parallel import threads, usable_cores
from shardwriter.progress import Progress
from shardwriter.storage import Store
from shardwriter.storage.hidden import is_system_file
from shardwriter.storage.store import LEASE

TASK_BYTES = 1 << 19
_NAMED_FAILURES = 5


class _Tally:
    def __init__(self) -> None:
        self.written = 0
        self.left_out: Counter[str] = Counter()
        self.failures: list[str] = []

    def add(self, converted: Converted) -> None:
        if converted.files:
            self.written += 1
            self.left_out.update(converted.left_out)
        else:
            self.left_out["the whole sample, which is unusable"] += 1
            if len(self.failures) < _NAMED_FAILURES:
                self.failures += converted.left_out


def export(dataset: StoredDataset, dest: Store, to: str) -> str:
    """Returns a summary, which counts whatever the layout has no place for."""
    if "image" not in dataset.manifest.fields:
        raise OptionError(f"{dataset.shards} holds no images, which {to} needs")
    dataset, as_zip = dataset.for_scanning(), dest.root.lower().endswith(".zip")
    if as_zip and to != "stylegan":
        raise OptionError(f"{to} reads a folder, not a zip")
    if dest.stat("") or any(file.name != LEASE for file in dest.walk(is_system_file)):
        raise BuildError(f"{dest} exists and is not empty: choose a new name, or delete it if a stopped export left it")
    layout: Layout = StyleGan(dataset) if to == "stylegan" else Kohya(dataset, dest)
    tally = _Tally()

    def make(task: list[tuple[int, tuple[Index, int]]]) -> list[Converted]:
        made = [_convert(dataset, layout, number, index, row) for number, (index, row) in task]
        if not as_zip:
            for converted in made:
                for name, data in converted.files.items():
                    dest.write_in_place(name, data)
        return made

    with closing(_all_made(dataset, make, dest.remote, tally)) as made:
        if as_zip:
            dest.parent.write_with(dest.name, lambda file: _write_zip(file, made, layout))
        else:
            _write_folder(dest, made, layout)
    return _summary(dest, to, layout, tally)


def _convert(dataset: StoredDataset, layout: Layout, number: int, index: Index, row: int) -> Converted:
    try:
        converted = layout.convert(number, Opened.read(dataset, index, row, layout.members))
    except Rejected as rejected:  # only in other people's shards, whose images no build has decoded
        return Converted({}, [f"{index.rows['key'][row].decode()}: {rejected}"])
    for member in index.members:
        unread = member not in layout.members and member not in DESCRIBING_MEMBERS and member != "cls"
        if unread and index.rows[member_columns(member)[1]][row]:
            converted.left_out.append(field_of(member))
    return converted


def _all_made(
    dataset: StoredDataset,
    make: Callable[[list[tuple[int, tuple[Index, int]]]], list[Converted]],
    remote: bool,
    tally: _Tally,
) -> Generator[Files]:
    manifest, rows = dataset.manifest, enumerate(every_row(dataset))
    workers = 64 if remote else usable_cores()
    per_task = 1 if remote else max(1, min(32, TASK_BYTES * manifest.samples // manifest.bytes))
    tasks = iter(lambda: list(islice(rows, per_task)), [])
    with closing(Progress(manifest.samples, quiet=False)) as progress, threads(workers) as pool:
        for converted in paced_map(make, tasks, pool, 2 * workers):
            progress.advance()
            tally.add(converted)
            yield converted.files
    if not tally.written:
        raise BuildError(f"no sample of {dataset.shards} is usable, such as {tally.failures[0]}")


def _write_folder(dest: Store, made: Generator[Files], layout: Layout) -> None:
    try:
        for _ in made:
            pass
        for name, parts in layout.last_files():
            _write_parts(dest, name, parts)
    except BaseException:  # it was empty, and must be so again for the next try
        made.close()
        for file in list(dest.walk(is_system_file)):
            dest.delete(file.name)
        raise


def _write_parts(dest: Store, name: str, parts: Iterable[bytes]) -> None:
    dest.write_with(name, lambda file: file.writelines(parts))


def _write_zip(file: IO[bytes], made: Iterable[Files], layout: Layout) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for files in made:
            for name, data in files.items():
                archive.writestr(zipfile.ZipInfo(name), data)
        for name, parts in layout.last_files():
            with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as last:
                last.writelines(parts)


def _summary(dest: Store, to: str, layout: Layout, tally: _Tally) -> str:
    left_out = tally.left_out + layout.left_out()
    left_out["key and source, since the files are numbered"] = tally.written
    lines = [f"Wrote {tally.written:,} samples to {dest}", f"Left out of the {to} layout, in this many samples:"]
    lines += [f"{count:>9,}  {what}" for what, count in sorted(left_out.items())]
    lines += [f"Could not use {failure}" for failure in tally.failures]
    return "\n".join(printable(line) for line in [*lines, *layout.advice()])
