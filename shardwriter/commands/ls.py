"""`shardwriter ls`: a line for each sample, made a shard at a time from the catalogs and the columns."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardwriter.commands.selected import Selected, SelectedRows
from shardwriter.format.metadata_keys import check_names
from shardwriter.messages import printable

_as_json = json.JSONEncoder(ensure_ascii=False).encode


def list_samples(selected: Selected, names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """An unknown name is refused at once, and the samples are read as they are taken."""
    check_names(selected.dataset, names)

    def of_shard(rows: SelectedRows) -> list[dict[str, Any]]:
        return [dict(zip(names, values)) for values in zip(*map(rows.of, names))]

    return (sample for samples in selected.map(of_shard, many=len(names) > 1) for sample in samples)


def text_line(sample: Mapping[str, Any]) -> str:
    """The values with tabs between them. A tab, a line break or a terminal's escape within one is spelt out."""
    return "\t".join([printable(_as_text(value)) for value in sample.values()])


def json_line(sample: Mapping[str, Any]) -> str:
    line = _as_json(sample)
    # JSON leaves some line breaks and control characters as they are, unless it escapes all that is not ASCII.
    return line if line.isprintable() else json.dumps(sample)


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return "" if value is None else _as_json(value)
