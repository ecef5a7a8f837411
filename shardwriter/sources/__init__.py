"""Where inputs come from. A `Source` lists a cheap `Record` for each input, and a record loads its `Content`.

A source can be read without a build:

    source = open_source("train2017.zip", captions="captions_train2017.json")
    for record in source.records():
        content = record.load()
        print(record.path, record.label, content.captions, len(content.image))

To build from something else, subclass `Source`, whose docstring has an example, and pass an instance to `build`.

From a path to a source: `find` groups the paths that were given, `recognise` tells what each holds, and a module of
`kinds/` opens it. To add a built-in source, start at `kinds/__init__.py`. Folders, zips and plain tars are all
`trees/` of files, which `files/` reads with the help of `tables/`.
"""

from shardwriter.errors import Rejected
from shardwriter.sources.files.checks import check_tables
from shardwriter.sources.find import Found, check_use, find_sources, found_files
from shardwriter.sources.opening import open_source
from shardwriter.sources.source import Content, LazyRecords, Record, Source

__all__ = [
    "Content",
    "Found",
    "LazyRecords",
    "Record",
    "Rejected",
    "Source",
    "check_tables",
    "check_use",
    "find_sources",
    "found_files",
    "open_source",
]
