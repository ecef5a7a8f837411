"""From the bytes of a text file to text and captions."""

import codecs
import re
from collections.abc import Iterable, Iterator

import webencodings

from shardwriter.errors import Rejected

SIDECAR_EXTENSIONS = ("txt", "caption")
MAX_SIDECAR_BYTES = 1 << 20


def decode_text(data: bytes, name: str, encoding: str) -> str:
    """A byte order mark decides the encoding, and `encoding` does where there is none."""
    try:
        text, _ = webencodings.decode(data, webencodings.Encoding(encoding, codecs.lookup(encoding)), "strict")
    except UnicodeError:
        raise _not_text(name, f"is not {encoding} text;") from None
    return _without_nuls(text, name)


def decode_chunks(chunks: Iterable[bytes], name: str, encoding: str) -> Iterator[str]:
    """Like `decode_text`, for a file that is too large to hold."""
    try:
        texts, _ = webencodings.iter_decode(chunks, webencodings.Encoding(encoding, codecs.lookup(encoding)), "strict")
        for text in texts:
            yield _without_nuls(text, name)
    except UnicodeError:
        raise _not_text(name, f"is not {encoding} text;") from None


def _without_nuls(text: str, name: str) -> str:
    """UTF-16 without its mark passes for UTF-8, with NULs between the letters."""
    if "\0" in text:
        raise _not_text(name, "holds NUL characters, as UTF-16 without a byte order mark does; remove them,")
    return text


def _not_text(name: str, problem: str) -> Rejected:
    return Rejected(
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
