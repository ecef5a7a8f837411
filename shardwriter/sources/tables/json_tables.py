"""JSON and JSON Lines: finds the rows, whichever way they are laid out."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from shardwriter.errors import OptionError, Rejected
from shardwriter.format import cells, headers
from shardwriter.format.json_values import key_of, lookup, parse_json_at
from shardwriter.sources.tables.entries import captions_in, entries_of
from shardwriter.sources.tables.table import Entry, Rows, Table, names_an_image, numbered_header

_NOT_BLANK = re.compile(r"\S")


def read_json(text: str, table: Table) -> Iterator[Entry]:
    first_two = list(islice(json_values_in(text, table.name), 2))
    is_json_lines = len(first_two) > 1

    def values() -> Iterable[Any]:
        """JSON Lines are parsed again for each pass, so that they need not all be in memory."""
        return json_values_in(text, table.name) if is_json_lines else first_two

    try:
        if table.option and table.options.rows:
            yield from entries_of(rows_at_path(values, table), table, "json")
        elif is_json_lines:
            yield from entries_of(lambda: (_as_row(row, table) for row in values()), table, "json")
        else:
            yield from _entries_of_document(first_two[0], table)
    except OptionError:
        raise
    except Rejected as rejected:
        raise OptionError(f"{table.name}: {rejected.detail}") from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise OptionError(
            f"{table.name} is not laid out as rows, or as COCO's, kohya's or StyleGAN's JSON ({error!r:.200})"
        ) from None


def _entries_of_document(whole: Any, table: Table) -> Iterator[Entry]:
    if isinstance(whole, dict) and "annotations" in whole and _are_rows(whole.get("images")):
        return _coco(whole, table)
    if isinstance(whole, dict) and _has_stylegans_labels(whole):
        return (_stylegan(file, label) for file, label in whole["labels"] or ())
    found = _rows_under_a_key(whole, table) or whole
    return entries_of(lambda: _rows_of(found, table), table, "json")


def rows_at_path(values: Callable[[], Iterable[Any]], table: Table) -> Rows:
    """The rows that --rows leads to in each of the values."""
    path = table.options.rows or ""

    def rows() -> Iterator[Mapping[str, Any]]:
        for value in values():
            if found := lookup(value, path):
                yield from _rows_of(found, table)

    if not list(islice(rows(), 1)):
        first = next(iter(values()), None)
        keys = f", whose keys are {', '.join(islice(first, 20))}" if isinstance(first, dict) else ""
        raise OptionError(f"--rows {path} leads to no rows in {table.name}{keys}")
    return rows


def is_stylegans(data: bytes) -> bool:
    """Whether a dataset.json has StyleGAN's labels. Other tools write a file of that name too."""
    return bool(re.search(rb'"labels"\s*:\s*(null|\[\s*\[\s*")', data))


def json_values_in(text: str, name: str) -> Iterator[Any]:
    """One value for JSON, and one for each line of JSON Lines."""
    at = 0
    try:
        while start := _NOT_BLANK.search(text, at):
            value, at = parse_json_at(text, start.start())
            yield value
    except json.JSONDecodeError as error:
        raise OptionError(f"line {error.lineno} of {name} is not valid JSON: {error.msg}") from None


def _rows_of(value: Any, table: Table) -> Iterable[Mapping[str, Any]]:
    if isinstance(value, list):
        return (_as_row(row, table) for row in value)
    if not isinstance(value, dict):
        raise OptionError(f"{table.name} has {value!r:.60} where a list of rows should be")
    key = _file_key(value, table)
    files = value.get(key)
    if isinstance(files, list) and files and all(map(names_an_image, files)):  # a list for each column
        return (dict(zip(value, row)) for row in zip(*value.values(), strict=True))
    if isinstance(files, dict) and files and all(map(names_an_image, files.values())):  # pandas' default
        return ({column: by_row.get(row) for column, by_row in value.items()} for row in files)
    if key is not None and _is_one_row(value, key, table):
        return [value]
    # A key for each image, as kohya writes it.
    role = "label" if table.option == "labels" else "caption"
    return (_with_file(file, about, role) for file, about in value.items())


def _with_file(file: str, about: Any, role: str) -> dict[str, Any]:
    """A bare value is the image's caption or label, as `role` says."""
    row = about if isinstance(about, dict) else {role: about}
    return row | {"image_path": file}


def _as_row(value: Any, table: Table) -> Mapping[str, Any]:
    if isinstance(value, list):
        file_at = None if table.options.file_column else 0
        return dict(zip(numbered_header(len(value), file_at, table), value))
    if not isinstance(value, dict):
        raise TypeError(f"{value!r:.60} is no row")
    return value


def _file_key(row: Mapping[str, Any], table: Table) -> str | None:
    """The key that names the image, or at which the path to its name starts."""
    if given := table.options.file_column:
        return key_of(row, given) or key_of(row, re.split(r"[.[]", given)[0])
    return next((key for key in row if headers.plain(key) in headers.FILE), None)


def _is_one_row(value: Mapping[str, Any], file_key: str, table: Table) -> bool:
    """Whether the object is a single row, and not one with a key for each image, one of them called `image`."""
    file = value[file_key]
    if table.options.file_column or names_an_image(file):
        return True
    if isinstance(file, dict | list):
        return False
    usual = (*headers.CAPTION, *headers.LABEL, "tags", headers.plain(table.options.caption_column or "caption"))
    is_plain_word = headers.plain(file_key) in ("image", "img", "file", "path")
    return not is_plain_word or any(headers.plain(key) in usual for key in value)


def _are_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _rows_under_a_key(whole: Any, table: Table) -> list[Any] | None:
    """As in {"info": ..., "data": [rows]}."""
    if not isinstance(whole, dict) or any(map(names_an_image, whole)):
        return None
    file_key = _file_key(whole, table)
    if file_key is not None and not _are_rows(whole[file_key]):
        return None
    lists = [key for key, value in whole.items() if _are_rows(value)]
    keys = [key for key in lists if _file_key(whole[key][0], table) is not None]
    if len(keys) > 1 and table.option:
        raise OptionError(f"{table.name} has rows under several keys: pass --rows with one of {', '.join(keys[:20])}")
    if len(keys) == 1:
        return list(whole[keys[0]])
    if len(lists) == 1 and len(whole) > 1:  # Its rows name their images under an unusual key.
        return list(whole[lists[0]])
    return None


def _has_stylegans_labels(whole: Mapping[str, Any]) -> bool:
    labels = whole.get("labels", False)
    if labels is None:
        return not any(map(names_an_image, whole.values()))
    return isinstance(labels, list) and all(isinstance(pair, list) for pair in labels)


def _stylegan(file: str, label: Any) -> Entry:
    """A class, or a vector. StyleGAN converts either with numpy, which takes numbers written as text too."""
    if isinstance(label, list):
        return Entry(file, metadata={"labels": [float(one) if isinstance(one, str) else one for one in label]})
    if isinstance(label, str) and re.fullmatch(r"-?\d+(\.\d+)?", label.strip()):
        label = float(label) if "." in label else int(label)
    if cells.is_label(label):
        return Entry(file, label=cells.label(label))
    return Entry(file, metadata={"labels": label})


def _coco(whole: Mapping[str, Any], table: Table) -> Iterator[Entry]:
    """Captions are among the annotations, which refer to the images by id."""
    options, annotations = table.options, whole["annotations"]
    column = options.caption_column or "caption"
    captions: dict[str, list[Any]] = {}
    if column != "none":
        captions = _captions_by_image_id(annotations, column, table)
    for image in whole["images"]:
        file = lookup(image, options.file_column or "file_name")
        if file is None:
            raise OptionError(
                f"an image in {table.name} has no {options.file_column or 'file_name'}: "
                f"pass --file-column with one of {_text_keys(image)}"
            )
        metadata = {key: value for key, value in image.items() if key in ("id", "license")}
        yield Entry(str(file), captions_in(captions.get(str(image["id"])), column), None, metadata)
    listed = {str(image["id"]) for image in whole["images"]}
    table.notes["table rows without an image"] += sum(len(captions[one]) for one in captions.keys() - listed)


def _captions_by_image_id(annotations: list[Any], column: str, table: Table) -> dict[str, list[Any]]:
    captions: dict[str, list[Any]] = {}
    for annotation in annotations:
        found = lookup(annotation, column)
        if found is not None:
            captions.setdefault(str(annotation["image_id"]), []).extend(found if isinstance(found, list) else [found])
    if annotations and not captions:
        raise OptionError(
            f"{table.name} has COCO annotations without {column!r}: pass the captions_*.json file, "
            f"or --caption-column with one of {_text_keys(annotations[0])}"
        )
    return captions


def _text_keys(row: Mapping[str, Any]) -> str:
    return ", ".join([key for key, value in row.items() if isinstance(value, str)] or row)
