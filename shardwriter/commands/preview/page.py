"""Writes one HTML page that shows a dataset and needs nothing else to open."""

import json
from importlib.resources import files
from string import Template

from shardwriter.commands.preview.content import survey
from shardwriter.errors import OptionError
from shardwriter.format.dataset import StoredDataset
from shardwriter.storage import Store

_SIGNATURE = b'<meta name="generator" content="shardwriter">'


def preview(dataset: StoredDataset, page: Store, samples: int, latents: str | None, overwrite: bool) -> None:
    if samples < 0:
        raise OptionError(f"--samples takes a whole number from 0 up, not {samples}")
    if not page.root.lower().endswith((".html", ".htm")):
        raise OptionError(f"the page's name should end in .html, unlike {page}")
    if page.stat("") and not overwrite and _SIGNATURE not in page.read_range("", 0, 1024):
        raise OptionError(f"{page} exists and is not an earlier preview: choose another name, or pass --overwrite")
    data = survey(dataset, samples, latents)
    parts = {kind: (files(__package__) / f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")}
    # The script puts all of this on the page as text. Without a "<", no caption can end its element.
    text = Template(parts.pop("html")).substitute(parts, data=json.dumps(data).replace("<", r"\u003c"))
    page.parent.write(page.name, text.encode())
