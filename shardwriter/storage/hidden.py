"""Files that people do not think of as being in a folder: hidden ones, and those that the system put there."""

_SYSTEM_NAMES = {"__macosx", ".ds_store", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found"}


def is_system_file(path: str) -> bool:
    """Whether the last part of the path is one that operating systems and file servers leave behind."""
    name = path.rpartition("/")[2]
    return name.startswith("._") or name.lower() in _SYSTEM_NAMES


def is_hidden(path: str) -> bool:
    """Whether the last part of the path is a dot file or a system file."""
    return path.rpartition("/")[2].startswith(".") or is_system_file(path)


def is_hidden_path(path: str) -> bool:
    """Whether any part of the path is hidden. `..` is a way up, not a name."""
    # Archives list millions of paths, and this spares nearly all of them the split below.
    may_be_hidden = "/." in path or "__" in path or path.startswith(".") or is_hidden(path)
    return may_be_hidden and any(part != ".." and is_hidden(part) for part in path.split("/"))
