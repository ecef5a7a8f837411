"""The names by which filters, `ls`, exports and joins ask for something about a sample.

A name is one of `BUILT_IN`, or else a key of the metadata, which includes the values that columns add. A key whose
name is taken is written as in Python: `metadata["width"]`.
"""

import json
import re

from shardwriter.format.fields import RESERVED_NAMES
from shardwriter.format.sample import Facts

IN_INDEX = ("key", *Facts._fields)
NUMBERS = (*Facts._fields, "aspect", "short_side")
TEXTS = ("key", "label_name", "source", "caption")
BUILT_IN = (*IN_INDEX, "aspect", "short_side", "label_name", "source", "caption", "captions", "metadata")
KEY_HASH = "key_hash"  # the checksum of the key, which decides the side of a split. It is not offered to users.

_TAKEN = frozenset((*BUILT_IN, *RESERVED_NAMES, KEY_HASH))
_SUBSCRIPT = re.compile(r"""metadata\[("(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"|'[^'\\]*')\]""")


def subscript(key: str) -> str:
    """The name that means this metadata key, whatever the key is."""
    return f"metadata[{json.dumps(key, ensure_ascii=False)}]"


def name_of(key: str) -> str:
    """The shortest name that means this metadata key."""
    return subscript(key) if key in _TAKEN or _SUBSCRIPT.fullmatch(key) else key


def metadata_key(name: str) -> str | None:
    """The metadata key that a name means, or None for a name that is built in."""
    if name in BUILT_IN or name == KEY_HASH:
        return None
    match = _SUBSCRIPT.fullmatch(name)
    if match is None:
        return name
    quoted = match[1]
    return str(json.loads(quoted)) if quoted.startswith('"') else quoted[1:-1]
