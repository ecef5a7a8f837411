"""Writes one HTML page that shows a dataset and needs nothing else to open."""

import json
from importlib.resources import files
from string import Template

from shardwriter.commands.preview.content import page_content
from shardwriter.errors import OptionError
from shardwriter.format.opened_version import OpenedVersion
from shardwriter.storage import Store

_SIGNATURE = b'<meta name="generator" content="shardwriter">'
_HEAD_BYTES = 1024  # The signature lies within these.


def preview(version: OpenedVersion, page: Store, samples: int, latents: str | None, overwrite: bool) -> None:
    """`latents` is the VAE that decodes a few latents, "" for the dataset's own, or None to decode none."""
    if samples < 0:
        raise OptionError(f"--samples takes a whole number from 0 up, not {samples}")
    if not page.root.lower().endswith((".html", ".htm")):
        raise OptionError(f"the page's name should end in .html, unlike {page}")
    if page.stat("") and not overwrite and _SIGNATURE not in page.read_range("", 0, _HEAD_BYTES):
        raise OptionError(f"{page} exists and is not an earlier preview: choose another name, or pass --overwrite")
    # The JSON stands inside a script element. Without a "<" in it, no caption can end that element.
    data = json.dumps(page_content(version, samples, latents)).replace("<", r"\u003c")
    html = Template(_resource("page.html")).substitute(css=_resource("page.css"), js=_resource("page.js"), data=data)
    page.parent.write(page.name, html.encode())


def _resource(name: str) -> str:
    return (files(__package__) / name).read_text("utf-8")
