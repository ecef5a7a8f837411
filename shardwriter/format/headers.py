"""Which header of a user's table names the file, the image, the caption or the label."""

import re
from collections.abc import Collection, Sequence

from shardwriter.errors import OptionError, did_you_mean

# Best first. Names are compared without case, spaces and punctuation.
FILE = ("filename", "imagepath", "filepath", "imagefile", "imagefilename", "imagename", "image", "file", "path", "img")
IMAGE = ("image", "img", "jpg", "jpeg", "png", "webp", "imagebytes", "photo")
CAPTION = ("caption", "captions", "text", "txt", "prompt", "description")
LABEL = ("label", "labels", "class", "finelabel", "cls", "category")


def plain(name: str) -> str:
    """The spelling in which names are compared: "File Name" is "filename"."""
    return re.sub(r"[\W_]", "", name.casefold())


def pick(columns: Collection[str], usual: Sequence[str], given: str | None, flag: str, table: str) -> str | None:
    """The column that the user has `given` with `flag`, or else the best of the `usual` ones, or None."""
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
    if len(matches) > 1 and _is_in_doubt(plain(matches[0]), plain(matches[1]), usual):
        raise OptionError(f"{table} has the columns {' and '.join(matches)}: choose one with {flag}")
    return matches[0] if matches else None


def _is_in_doubt(best: str, second: str, usual: Sequence[str]) -> bool:
    """Of "text" and "prompt", either may be the caption. Only a column that is called so is a clear choice."""
    return best == second or (usual is CAPTION and best not in ("caption", "captions"))
