"""Files that people do not think of as being in a folder."""

_LITTER = {"__macosx", ".ds_store", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found"}


def is_litter(name: str) -> bool:
    """What operating systems and file servers leave behind."""
    last = name.rpartition("/")[2]
    return last.startswith("._") or last.lower() in _LITTER


def is_hidden(name: str) -> bool:
    return name.rpartition("/")[2].startswith(".") or is_litter(name)


def is_hidden_path(path: str) -> bool:
    """Whether any part is hidden. `..` is a way up, not a name."""
    return ("/." in path or "__" in path or is_hidden(path) or path.startswith(".")) and any(
        part != ".." and is_hidden(part) for part in path.split("/")
    )
