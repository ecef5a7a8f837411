"""rejects.jsonl: the inputs that did not become samples, each with its reason."""

import json
from collections.abc import Sequence
from typing import NamedTuple


class Reject(NamedTuple):
    source: str
    path: str
    reason: str
    detail: str
    key: str


def rejects_file(rejects: Sequence[Reject]) -> bytes:
    lines = (json.dumps(reject._asdict(), ensure_ascii=False) + "\n" for reject in sorted(rejects))
    return "".join(lines).encode(errors="backslashreplace")


def parse_rejects(data: bytes) -> list[Reject]:
    """A last line that is cut short is left out, so the start of the file will do."""
    return [Reject(**json.loads(line)) for line in data.split(b"\n")[:-1]]
