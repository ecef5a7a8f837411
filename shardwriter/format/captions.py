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
        problem = "holds NUL characters, as UTF-16 without a byte order mark does; remove them,"
    except UnicodeError:
        problem = f"is not {encoding} text;"
    raise Rejected(
        "caption encoding",
        f"{name} {problem} save it as UTF-8, or name its encoding with --caption-encoding",
    )


def lines_of(text: str) -> list[str]:
    """Only at line ends: `splitlines` also splits at characters that a caption may hold."""
    return [line.strip() for line in re.split(r"\r\n?|\n", text)]


def check_caption_size(name: str, size: int) -> None:
    if size > MAX_SIDECAR_BYTES:
        raise Rejected("too large", f"the caption file {name} has more than {MAX_SIDECAR_BYTES:,} bytes")


def read_sidecar(data: bytes, name: str, encoding: str, per: str) -> list[str]:
    check_caption_size(name, len(data))
    return split_captions(decode_text(data, name, encoding), per)


def split_captions(text: str, per: str) -> list[str]:
    """One caption `per` "line" or "file". With "auto", paragraphs are one caption and plain lines one each."""
    lines = lines_of(text.strip())
    if per == "file" or (per == "auto" and "" in lines):
        lines = ["\n".join(lines)]
    return [line for line in lines if line]
