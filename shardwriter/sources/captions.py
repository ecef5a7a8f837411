"""From the bytes of a text file to text and captions."""

import codecs
import re

import webencodings

from shardwriter.errors import Rejected

SIDECAR_EXTENSIONS = ("txt", "caption")
MAX_SIDECAR_BYTES = 1 << 20


def decode_text(data: bytes, name: str, encoding: str) -> str:
    """A byte order mark decides the encoding, and `encoding` does where there is none."""
    try:
        text, _ = webencodings.decode(data, webencodings.Encoding(encoding, codecs.lookup(encoding)), "strict")
        if "\0" not in text:  # UTF-16 without its mark passes for UTF-8, with NULs between the letters
            return str(text)
    except UnicodeError:
        pass
    raise Rejected(
        "caption encoding",
        f"{name} is not {encoding} text; save it as UTF-8, or name its encoding with --caption-encoding",
    )


def lines_of(text: str) -> list[str]:
    """Only at line ends: `splitlines` also splits at characters that a caption may hold."""
    return [line.strip() for line in re.split(r"\r\n?|\n", text)]


def read_sidecar(data: bytes, name: str, encoding: str, per: str) -> list[str]:
    """Each line that is not blank, or with `per="file"` all of them as one."""
    if len(data) > MAX_SIDECAR_BYTES:
        raise Rejected("too large", f"the caption file {name} has more than {MAX_SIDECAR_BYTES:,} bytes")
    lines = lines_of(decode_text(data, name, encoding))
    return list(filter(None, ["\n".join(lines).strip()] if per == "file" else lines))
