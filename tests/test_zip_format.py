"""Our reader of a zip's central directory, against the standard library's."""

import io
import random
import zipfile
from contextlib import suppress

import pytest

from shardwriter.errors import Rejected
from shardwriter.sources.trees.zip_format import BadZipError, Member, read_directory, read_member

CONTENTS = {"a.txt": b"short", "été/" + "long" * 80: bytes(range(256)) * 9, "empty": b"", "z": b"last" * 500}


def archive(comment=b"", contents=CONTENTS):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as written:
        written.comment = comment
        for name, data in contents.items():
            info = zipfile.ZipInfo(name)
            info.comment = b"about it"
            written.writestr(info, data, zipfile.ZIP_DEFLATED)
    return file.getvalue()


def read_all(data):
    entries = list(read_directory(io.BytesIO(data)))
    return entries, [read_member(lambda start, size: data[start : start + size], one.member) for one in entries]


@pytest.mark.parametrize("zip64_above", [None, 10, 100])
@pytest.mark.parametrize("comment", [b"", b"x" * 0xFFFF], ids=["bare", "commented"])
@pytest.mark.parametrize("prefix", [b"", b"#!/bin/sh\n"])
def test_it_lists_what_zipfile_lists(monkeypatch, zip64_above, comment, prefix):
    if zip64_above is not None:  # zipfile then writes the records of a huge archive for a small one
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", zip64_above)
    data = prefix + archive(comment)
    assert (b"PK\6\6" in data) == (zip64_above is not None)
    entries, contents = read_all(data)
    assert [(entry.raw_name.decode(), entry.member) for entry in entries] == [
        (info.filename, Member(info.header_offset, info.compress_type, info.file_size, info.compress_size, info.CRC))
        for info in zipfile.ZipFile(io.BytesIO(data)).infolist()
    ]
    assert contents == list(CONTENTS.values())


def test_an_empty_archive_and_every_cut_one():
    assert read_all(archive(contents={})) == ([], [])
    whole = archive()
    for size in range(len(whole)):
        with pytest.raises(BadZipError):
            read_all(whole[:size])


@pytest.mark.parametrize("zip64", [False, True])
def test_damage_gives_one_of_our_errors_and_never_wrong_bytes(monkeypatch, zip64):
    if zip64:
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    whole, generator = archive(), random.Random(0)
    for _ in range(3000):
        damaged = bytearray(whole)
        damaged[generator.randrange(len(whole))] = generator.choice([0, 1, 0x7F, 0xFF])
        with suppress(BadZipError, Rejected):
            assert set(read_all(bytes(damaged))[1]) <= set(CONTENTS.values())
