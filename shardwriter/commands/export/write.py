"""Reads every sample, has a layout convert it, and writes the files into a folder or a zip.

Layouts make up every file name themselves, so no stored name can steer a write. A failed export leaves nothing behind.
"""

import zipfile
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import IO

from shardwriter.commands.export.images import Images
from shardwriter.commands.export.kohya import Kohya
from shardwriter.commands.export.layout import Converted, Files, Layout
from shardwriter.commands.export.stylegan import StyleGan
from shardwriter.commands.selected import Selected
from shardwriter.errors import BuildError, OptionError, Rejected
from shardwriter.format.columns import columns_of
from shardwriter.format.fields import field_of, stored_fields
from shardwriter.format.foreign import DESCRIBING_MEMBERS
from shardwriter.format.opened_version import OpenedVersion
from shardwriter.format.references import sizes_from
from shardwriter.format.resolutions import ordinary, resolutions_in
from shardwriter.format.stored_samples import Row, SampleReader, StoredSample
from shardwriter.messages import counted, printable
from shardwriter.pacing import paced_map
from shardwriter.parallel import threads, usable_cores
from shardwriter.progress import Progress
from shardwriter.storage import Store
from shardwriter.storage.hidden import is_system_file
from shardwriter.storage.store import LEASE

# A thread takes small samples several at a time, since handing over a task costs as much as converting one.
_TASK_BYTES = 1 << 19
_MOST_TASK_SAMPLES = 32
_REMOTE_THREADS = 64
_NAMED_FAILURES = 5

_Task = list[tuple[int, Row]]  # samples, each with its number in the export


def export(
    version: OpenedVersion, dest: Store, to: str, where: str | None = None, names: Sequence[str] | None = None
) -> str:
    """Returns a summary, which counts whatever the layout has no place for."""
    dataset = version.dataset
    as_zip = dest.root.lower().endswith(".zip")
    if as_zip and to != "stylegan":
        raise OptionError(f"--to {to} does not write a zip: name a folder")
    if names is not None and to not in ("parquet", "images"):
        raise OptionError(f"--fields goes with --to parquet or images; {to} has a fixed layout")
    image = stored_fields(dataset.manifest).get("image")
    if to != "parquet" and (image is None or not image.is_picture):
        raise OptionError(f"{dataset.shards} holds no images, which --to {to} needs")
    if dest.stat("") or any(file.name != LEASE for file in dest.walk(is_system_file)):
        raise BuildError(f"{dest} exists and is not empty: choose a new name, or delete it if a stopped export left it")
    selected = Selected(version, where)
    if not selected.count and where is None:
        raise OptionError(f"every sample of that version of {dataset.shards} has been removed: export the newest")
    if not selected.count:
        raise OptionError(f"--where {where!r} leaves no sample of {dataset.shards}")

    if to == "parquet":
        from shardwriter.commands.export.parquet import export_parquet  # pyarrow is slow to import.

        return export_parquet(selected, dest, names)
    exporter = _Exporter(selected, _layout(to, selected, dest, names), dest, as_zip)
    exporter.run()
    return exporter.summary(to)


def _layout(to: str, selected: Selected, dest: Store, names: Sequence[str] | None) -> Layout:
    if to == "images":
        return Images(selected.dataset, names)
    return StyleGan(selected) if to == "stylegan" else Kohya(selected, dest)


class _Exporter:
    """Threads convert the samples. They write a folder's files too, but only the calling thread writes to a zip."""

    def __init__(self, selected: Selected, layout: Layout, dest: Store, as_zip: bool) -> None:
        self._selected = selected
        self._dataset = selected.dataset
        self._layout = layout
        self._dest = dest
        self._as_zip = as_zip
        self._reader = SampleReader(
            selected.for_reading_samples(), layout.fields, described=True, every_resolution=layout.takes_resolutions
        )
        # A layout itself reports the captions, the label and the metadata that it leaves out.
        self._accounted_for = {*self._reader.members, *DESCRIBING_MEMBERS, "cls"}
        for column in columns_of(self._dataset.manifest).values():  # A field counts once for all its resolutions.
            self._accounted_for.update(column.repeated_members)
        self._reference_members = {
            field.member for field in stored_fields(self._dataset.manifest).values() if field.per_reference
        }
        self._written = 0
        self._left_out: Counter[str] = Counter()
        self._failures: list[str] = []

    def run(self) -> None:
        if self._as_zip:
            self._dest.parent.write_with(self._dest.name, self._write_zip)
        else:
            self._write_folder()

    def summary(self, to: str) -> str:
        left_out = self._left_out + self._layout.left_out()
        if to != "images":  # That layout has a place for them.
            left_out["key and source, since the files are numbered"] = self._written
        lines = [
            f"Wrote {counted(self._written, 'sample')} to {self._dest}",
            *([f"Left out of the {to} layout, in this many samples:"] if left_out else []),
            *(f"{count:>9,}  {what}" for what, count in sorted(left_out.items())),
            *(f"Could not use {failure}" for failure in self._failures),
            *self._layout.advice(),
        ]
        return "\n".join(printable(line) for line in lines)

    def _write_zip(self, file: IO[bytes]) -> None:
        # A bare ZipInfo has a fixed date and no compression, so an export is the same every time and fast to read.
        with zipfile.ZipFile(file, "w") as archive, closing(self._convert_all()) as samples:
            for files in samples:
                for name, data in files.items():
                    archive.writestr(zipfile.ZipInfo(name), data)
            for name, parts in self._layout.last_files():
                with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member:
                    member.writelines(parts)

    def _write_folder(self) -> None:
        try:
            with closing(self._convert_all()) as samples:
                for _ in samples:
                    pass  # The threads have written its files.
            for name, parts in self._layout.last_files():
                self._write_parts(name, parts)
        except BaseException:
            # The folder was empty, and must be so again for the next try. The threads have stopped by now.
            for file in list(self._dest.walk(is_system_file)):
                self._dest.delete(file.name)
            raise

    def _write_parts(self, name: str, parts: Iterable[bytes]) -> None:
        self._dest.write_with(name, lambda file: file.writelines(parts))

    def _convert_all(self) -> Generator[Files]:
        """Each usable sample's files, in order. Closing the generator stops the threads."""
        workers = _REMOTE_THREADS if self._dest.remote else usable_cores()
        with closing(Progress(self._selected.count, quiet=False)) as progress, threads(workers) as pool:
            for result in paced_map(self._run_task, self._tasks(), pool, 2 * workers):
                progress.advance()
                if isinstance(result, Converted):
                    self._written += 1
                    self._left_out.update(result.left_out)
                    yield result.files
                else:
                    self._left_out["the whole sample, which is unusable"] += 1
                    if len(self._failures) < _NAMED_FAILURES:
                        self._failures.append(result)
        if not self._written:
            raise BuildError(f"no sample of {self._dataset.shards} is usable, such as {self._failures[0]}")

    def _tasks(self) -> Iterator[_Task]:
        manifest = self._dataset.manifest
        if self._dest.remote:
            size = 1  # Each file is a request to wait for, so more tasks finish sooner.
        else:
            fitting = _TASK_BYTES * manifest.samples // manifest.bytes
            size = max(1, min(_MOST_TASK_SAMPLES, fitting))
        rows = enumerate(self._selected.rows())
        while task := list(islice(rows, size)):
            yield task

    def _not_read(self, row: Row, sample: StoredSample) -> Iterator[str]:
        """What the sample has besides the fields that the layout reads."""
        if len(resolutions_in(sample.more_facts)) > 1 and not self._layout.takes_resolutions:
            yield "smaller resolutions"
        for member in ordinary(row.shard.members, self._dataset.manifest.resolutions):
            if member in self._accounted_for or not row.has(member):
                continue
            # A sample without references has their members all the same.
            if member not in self._reference_members or sizes_from(lambda name: sample.more_facts.get(name, 0)):
                yield field_of(member)

    def _run_task(self, task: _Task) -> list[Converted | str]:
        """For each sample, its files or why it is unusable."""
        results: list[Converted | str] = []
        for number, row in task:
            try:
                sample = self._reader.read(row)
                converted = self._layout.convert(number, sample)
            except Rejected as rejected:  # No build has decoded the images of other people's shards.
                results.append(f"{row.key}: {rejected}")
                continue
            converted.left_out.extend(self._not_read(row, sample))
            if not self._as_zip:
                for name, data in converted.files.items():
                    self._dest.write_in_place(name, data)
            results.append(converted)
        return results
