"""Reads a user's table in batches of rows, so that it may be larger than memory.

The content decides the kind: Parquet, JSON, JSON Lines, or delimited text. A table may also be a folder of Parquet
files, or a glob of any files. Only a single JSON document is read as a whole.
"""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import IO, Any, NamedTuple

from shardwriter.building.joining.json_rows import is_json, json_rows
from shardwriter.errors import OptionError, Rejected, one_line
from shardwriter.format import headers
from shardwriter.format.captions import decode_chunks
from shardwriter.imaging.formats import MAX_FILE_BYTES
from shardwriter.sources.patterns import locate
from shardwriter.sources.tables.delimited import DelimitedRows, Layout, first_rows_of, layout_by_header
from shardwriter.sources.tables.read import PARQUET_START, refuse_blank_or_commented, refuse_packed
from shardwriter.storage import File, Store
from shardwriter.storage.hidden import is_hidden

BATCH_ROWS = 16_384
_CHUNK_BYTES = 1 << 20
_START_CHARACTERS = 1 << 16  # The kind and the header are looked for in these.

Row = Mapping[str, Any]


class Batch(NamedTuple):
    kind: str  # "csv", "json" or "parquet", which says how the table writes numbers
    ids: list[Any]
    names: Sequence[str]  # of the other columns
    # The cells of these rows in these columns. Only now do those of a Parquet file become Python objects.
    cells: Callable[[Sequence[int], Sequence[str]], dict[str, list[Any]]]


@dataclass(frozen=True)
class TableReader:
    store: Store  # a file, a folder or a glob
    id_column: str
    encoding: str
    wants: Callable[[str], bool]  # whether the column of this name is needed, beside the ids
    may_be_list: bool = False  # whether text without a header is taken for one id on each line

    def batches(self) -> Iterator[Batch]:
        """The first is read at once, so that a wrong file or column is told before the dataset's ids are read."""
        batches = self._batches()
        first = next(batches, None)
        if first is None:
            raise OptionError(f"{self.store} has no rows")
        return self._of_one_kind(first, batches)

    def _of_one_kind(self, first: Batch, rest: Iterator[Batch]) -> Iterator[Batch]:
        yield first
        for batch in rest:
            if batch.kind != first.kind:
                raise OptionError(f"{self.store} has both {first.kind} and {batch.kind} files: pass one kind at a time")
            yield batch

    def _batches(self) -> Iterator[Batch]:
        folder, files = locate(self.store)
        if files is None:
            files = [file for file in folder.walk(is_hidden) if file.name.endswith(".parquet")]
        if not files:
            raise OptionError(f"{self.store} is neither a file nor a folder of Parquet files")
        for file in sorted(files):
            try:
                yield from self._batches_of(_opener(folder, file), folder.describe(file.name))
            except Rejected as rejected:
                raise OptionError(rejected.detail) from None

    def _batches_of(self, open_file: Callable[[], IO[bytes]], name: str) -> Iterator[Batch]:
        with open_file() as file:
            first_bytes = file.read(len(PARQUET_START))
        if first_bytes == PARQUET_START:
            return self._parquet_batches(open_file, name)
        refuse_packed(first_bytes, name)
        lines = partial(_lines, open_file, name, self.encoding)
        start = _start_of(lines())
        refuse_blank_or_commented(start, name)
        if is_json(start):
            return self._in_batches(json_rows(lines, name, self.id_column, self._find_ids), "json", name)
        return self._in_batches(self._delimited_rows(lines, start, name), "csv", name)

    def _delimited_rows(self, lines: Callable[[], Iterator[str]], start: str, name: str) -> Iterator[Row]:
        first_rows = first_rows_of(start, name)
        for spellings in self._id_spellings():
            if layout := layout_by_header(first_rows, spellings):
                return DelimitedRows(lines, layout, name)()
        if not self.may_be_list:
            first_line = start.lstrip().partition("\n")[0].strip()
            raise self._no_ids(name, f"a header must name it and another; the file starts {first_line[:100]!r}")
        # A table of one column, in which a spreadsheet or pandas has quoted what needs it.
        at, header = next(((at, cells) for at, cells in enumerate(first_rows[","]) if any(cells)), (0, []))
        if self._find_ids(header):
            delimiter = "," if len(header) > 1 else "\t"
            return DelimitedRows(lines, Layout(delimiter, header, at + 1), name)()
        return ({self.id_column: _unquoted(line.strip())} for line in lines() if not line.isspace())

    def _in_batches(self, rows: Iterator[Row], kind: str, name: str) -> Iterator[Batch]:
        while some := list(islice(rows, BATCH_ROWS)):
            names = list(dict.fromkeys(chain.from_iterable(some)))
            id_column = self._require_ids(names, name)
            names.remove(id_column)
            yield Batch(kind, [row.get(id_column) for row in some], names, partial(_cells_of_rows, some))

    def _parquet_batches(self, open_file: Callable[[], IO[bytes]], name: str) -> Iterator[Batch]:
        from pyarrow import ArrowException, parquet

        try:
            with open_file() as file:
                table = parquet.ParquetFile(file, buffer_size=_CHUNK_BYTES, pre_buffer=False)
                names = table.schema_arrow.names
                if len(set(names)) < len(names):
                    raise OptionError(f"{name} has two columns named {max(names, key=names.count)!r}: rename one")
                id_column = self._require_ids(names, name)
                names.remove(id_column)
                for batch in table.iter_batches(BATCH_ROWS, columns=[id_column, *filter(self.wants, names)]):
                    yield Batch("parquet", batch[id_column].to_pylist(), names, partial(_cells_of_arrow, batch))
        except (ArrowException, OSError) as error:
            raise OptionError(f"{name} is damaged: {one_line(error)}") from error

    def _id_spellings(self) -> list[list[str]]:
        """Best first. The sources may be under one of the names that a build looks for."""
        usual = headers.FILE if self.id_column == "source" else ()
        return [[spelling] for spelling in (headers.plain(self.id_column), *usual)]

    def _find_ids(self, names: Iterable[str]) -> str | None:
        """Which of these columns has the ids."""
        names = list(names)
        if self.id_column in names:
            return self.id_column
        for spellings in self._id_spellings():
            if matches := [name for name in names if headers.plain(name) in spellings]:
                return matches[0]
        return None

    def _require_ids(self, names: Sequence[str], table: str) -> str:
        id_column = self._find_ids(names)
        if id_column is None:
            raise self._no_ids(table, f"it has {', '.join(names[:20])}")
        return id_column

    def _no_ids(self, table: str, instead: str) -> OptionError:
        return OptionError(
            f"{table} has no column {self.id_column!r} ({instead}): "
            "if the table has its own name for the ids, pass --on FIELD=COLUMN"
        )


def _opener(folder: Store, file: File) -> Callable[[], IO[bytes]]:
    """A small file is read once. That also serves a pipe, which has no size and cannot be read again."""
    if file.size <= _CHUNK_BYTES:
        return partial(io.BytesIO, folder.read(file.name))
    return partial(folder.pinned(file).open, file.name)


def _lines(open_file: Callable[[], IO[bytes]], name: str, encoding: str) -> Iterator[str]:
    """The lines of a text file. Whatever ends them there, here it is "\\n"."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    unfinished: list[str] = []  # the pieces of a line that goes on in the next chunk
    with open_file() as file:
        for text in decode_chunks(iter(partial(file.read, _CHUNK_BYTES), b""), name, encoding):
            *whole, rest = newlines.decode(text).split("\n")
            if whole:
                whole[0] = "".join([*unfinished, whole[0]])
                unfinished = []
            unfinished.append(rest)
            if len(unfinished) * _CHUNK_BYTES > MAX_FILE_BYTES:
                raise OptionError(f"{name} has a line of more than {MAX_FILE_BYTES:,} bytes: put each row on its own")
            for line in whole:
                yield line + "\n"
    if last := "".join(unfinished):
        yield last + "\n"


def _start_of(lines: Iterable[str]) -> str:
    start = io.StringIO()
    for line in lines:
        start.write(line[:_START_CHARACTERS])
        if start.tell() >= _START_CHARACTERS:
            break
    return start.getvalue()


def _unquoted(line: str) -> str:
    """Windows puts quotes around a path that it copies, and a spreadsheet around one with a comma."""
    is_quoted = len(line) > 1 and line[0] == line[-1] == '"'
    return line[1:-1].replace('""', '"') if is_quoted else line


def _cells_of_rows(rows: Sequence[Row], positions: Sequence[int], names: Sequence[str]) -> dict[str, list[Any]]:
    return {name: [rows[at].get(name) for at in positions] for name in names}


def _cells_of_arrow(batch: Any, positions: Sequence[int], names: Sequence[str]) -> dict[str, list[Any]]:
    return {name: batch[name].take(positions).to_pylist() for name in names}
