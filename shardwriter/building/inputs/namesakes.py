"""Samples of our datasets that have the key of a removed sample.

Two folders of one name give their different pictures the same keys. The digests of the original images tell those
apart from copies, whatever size each dataset has stored. A dataset that was built from another one no longer has them.
"""

import logging
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from shardwriter.building.inputs.job import Job
from shardwriter.building.inputs.key_clashes import origins_in
from shardwriter.building.inputs.removed import is_known_only_by_path
from shardwriter.format.removals import Removals, contains, is_among, picture_of_digest, pictures_in
from shardwriter.sources import Content, Source
from shardwriter.sources.kinds.own import OwnSource, digest_of_row, has_original

_log = logging.getLogger(__name__)


class _Namesake(NamedTuple):
    is_copy: bool  # whether it is known to show a removed picture
    original: bytes | None  # the digest of the image that it was first made from


class Namesakes:
    """A source's indexes and ledgers are read when first needed."""

    def __init__(self, sources: Sequence[Source], removals: Removals) -> None:
        self._sources = {source.name: source for source in sources if isinstance(source, OwnSource)}
        self._removals = removals
        self._in = cache(lambda name: _namesakes_in(self._sources[name], removals))

    def other_picture(self, job: Job) -> Job | None:
        """For a job with a removed key. If it is known to show another picture, the job with a key that is free."""
        key = str(job.record.key).encode()
        if job.source not in self._sources:
            if self._sources and not job.succeeds_removed:
                self._warn_if_it_differs(job.preloaded())
            return None
        if not contains(self._removals.keys, key):
            return None
        namesake = self._in(job.source)[key]
        if namesake.is_copy:
            return None
        of_every_source = filter(None, (self._in(name).get(key) for name in self._sources))
        removed_originals = {one.original for one in of_every_source if one.is_copy and one.original}
        if namesake.original in removed_originals:
            return None
        if not namesake.original or (not removed_originals and is_known_only_by_path(self._removals, _path_of(job))):
            _warn_of(job)
            return None
        if job.key == job.record.key:
            job = job.with_new_key()
        return None if contains(self._removals.keys, job.key.encode()) else job

    def _warn_if_it_differs(self, job: Job) -> None:
        """For a plain file that is merged with our datasets. It may be the removed picture, compressed again."""
        digest = job.image_digest()
        if digest and not self._removals.has_picture(picture_of_digest(digest)):
            _warn_of(job)


def _namesakes_in(source: OwnSource, removals: Removals) -> dict[bytes, _Namesake]:
    dataset, origins = source.dataset, origins_in(source)
    origins = origins[is_among(origins["key"], removals.keys) & has_original(dataset.manifest, origins["source"])]
    originals = dict(origins[["key", "digest"]].tolist())
    namesakes = {}
    for index in dataset.map_shards(dataset.index):
        stored = pictures_in(index)
        for row in np.flatnonzero(is_among(index.rows["key"], removals.keys)).tolist():
            key = bytes(index.rows["key"][row])
            digests = filter(None, [digest_of_row(index, row), originals.get(key)])
            is_copy = any(map(removals.has_picture, [int(stored[row]), *map(picture_of_digest, digests)]))
            namesakes[key] = _Namesake(is_copy, originals.get(key))
    return namesakes


def _path_of(job: Job) -> str:
    """In the source that it was first built from."""
    content = job.preloaded().loaded
    return content.finished.path if isinstance(content, Content) and content.finished else job.record.path


def _warn_of(job: Job) -> None:
    _log.warning(
        f"Left out {_path_of(job)} of {job.source}, which has the key of a removed sample, "
        f"{job.record.key or job.key}. "
        "Nothing tells whether it is a copy or another picture. If it is another, append its file under a new name"
    )
