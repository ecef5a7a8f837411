"""Files that people do not think of as being in a folder."""

_LITTER = {"__macosx", ".ds_store", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found"}


def is_litter(name: str) -> bool:
    """What operating systems and file servers leave behind."""
    last = name.rpartition("/")[2]
    return last.startswith("._") or last.lower() in _LITTER


def is_hidden(name: str) -> bool:
    return name.rpartition("/")[2].startswith(".") or is_litter(name)
