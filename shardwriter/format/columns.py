"""Which column of a table is the file, the image, the caption or the label."""

import re
from collections.abc import Collection, Sequence

from shardwriter.errors import OptionError, did_you_mean

# Best first. Names are compared without case, spaces and punctuation.
FILE = ("filename", "imagepath", "filepath", "imagefile", "imagefilename", "imagename", "image", "file", "path", "img")
IMAGE = ("image", "img", "jpg", "jpeg", "png", "webp", "imagebytes", "photo")
CAPTION = ("caption", "captions", "text", "txt", "prompt", "description")
LABEL = ("label", "labels", "class", "finelabel", "cls", "category")


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def pick(columns: Collection[str], usual: Sequence[str], given: str | None, flag: str, table: str) -> str | None:
    if given == "none":
        return None
    if given is not None:
        matches = [given] if given in columns else [name for name in columns if plain(name) == plain(given)]
        if len(matches) != 1:
            raise OptionError(
                f"{table} has no column {given!r}{did_you_mean(given, columns)}; it has {', '.join(columns)}"
            )
        return matches[0]
    matches = sorted((name for name in columns if plain(name) in usual), key=lambda name: usual.index(plain(name)))
    ranks = [usual.index(plain(name)) for name in matches]
    if len(matches) > 1 and (ranks[0] == ranks[1] or (usual is CAPTION and ranks[0] > 1)):
        raise OptionError(f"{table} has the columns {' and '.join(matches)}: choose one with {flag}")
    return matches[0] if matches else None
