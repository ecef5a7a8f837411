"""One stamp for all that a command reads, which can be taken without listing anything.

It covers each source's archives, the tables and lists that its options name, and those options. The inputs ledger
keeps the stamp of the last command that changed the dataset, so the same command again can stop at once.

A command has no stamp if anything that it reads is a folder of files or a Python object, since only a listing shows
whether those have changed.
"""

import os
from collections.abc import Sequence

from shardwriter.building.settings import local_paths
from shardwriter.building.stored.source_records import PER_SOURCE
from shardwriter.errors import ShardwriterError
from shardwriter.format.checksum import RunningChecksum, fingerprint
from shardwriter.format.sample import COMPANIONS
from shardwriter.options import LABEL_WORDS, BuildOptions, settings_to_store
from shardwriter.sources.kinds.index_beside import indexes_beside, mark_of
from shardwriter.sources.source import Archives
from shardwriter.sources.tables.find import names_of_tables_beside
from shardwriter.storage import Store, open_store

_CHUNK_BYTES = 1 << 20


def stamp_of_source(name: str, archives: Archives | None, options: BuildOptions) -> str | None:
    """`options` are the source's own. Take this before the tables are read, so that a later edit cannot hide."""
    if archives is None or options.where:  # What a filter takes depends on the shards' index too.
        return None
    folder, files = archives
    if not all(file.version for file in files):  # A web server may give no ETag and no time.
        return None
    try:
        stamps = [_stamp_of(open_store(location, options.source_access)) for location in _named_locations(options)]
        if not options.captions:
            stamps += [_stamp_of(folder.below(table)) for table in names_of_tables_beside(folder)]
        tars = [file for file in files if file.name.endswith(".tar")]
        if tars and (mark := mark_of(indexes_beside(folder, tars))):
            stamps.append(mark)
    except ShardwriterError:
        return None  # Reading the source reports this, if it matters.
    if None in stamps:
        return None
    settings = local_paths.public_settings(options)
    own_settings = settings_to_store({option: settings[option] for option in PER_SOURCE})
    return fingerprint([name, [(file.name, file.stamp) for file in sorted(files)], stamps, own_settings])


def stamp_of_command(sources: Sequence[str | None]) -> str | None:
    """From the stamps of its sources, whose order matters to --limit."""
    return None if None in sources else fingerprint(sources)


def _named_locations(options: BuildOptions) -> list[str]:
    """The values of options that may lead to a file or a folder."""
    lists = [*(options.include or ()), *(options.exclude or ()), options.positions]
    labels = None if options.labels in LABEL_WORDS else options.labels
    values = [*(options.captions or ()), labels, options.class_names]
    values += [getattr(options, option) for option in COMPANIONS]
    values += options.reference or ()
    values += [value for value in lists if value and local_paths.is_list_file(value)]
    return [value for value in values if value]


def _stamp_of(location: Store) -> str | None:
    """None for a folder or a pattern, whose files only a listing shows."""
    file = location.stat("")
    if location.remote:
        return f"{location.name} {file.stamp}" if file and file.version else None
    if file:
        return f"{location.name} {_checksum_of(location)}"
    if "*" in location.root or os.path.lexists(location.root):
        return None
    return "absent"  # It is a column's name, or a path inside the archive.


def _checksum_of(file: Store) -> str:
    """This takes milliseconds. Unlike a modification time, it shows every edit, and stays the same after a copy."""
    running = RunningChecksum()
    with file.open("") as content:
        while chunk := content.read(_CHUNK_BYTES):
            running.update(chunk)
    return running.hexdigest()
