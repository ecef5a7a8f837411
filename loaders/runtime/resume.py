"""Decides on which version of its datasets a loader finishes the epoch of a state.

The steps that a state counts mean something only under the order that they were taken in. If the loader's own version
gives the same order, as it does after most additions of fields, the state simply fits. Otherwise the rest of that one
epoch is read from the version that the state names, which stays readable until `clean`.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from shardwriter.errors import DatasetError, OptionError
from shardwriter.format.manifest import Cleaned, read_version
from shardwriter.loaders.pipeline import Pipeline, table_checksums
from shardwriter.loaders.plan.state import Cursor, State
from shardwriter.loaders.runtime.prefetch import Prefetcher
from shardwriter.loaders.versions import open_versions
from shardwriter.messages import counted

_ANOTHER_DATASET = "the dataset is another one, or was built again"

_log = logging.getLogger(__name__)


class Prefetchers:
    """A loader's own prefetcher, and a second one while an epoch is finished on the version that a state names."""

    def __init__(self, prefetcher_for: Callable[[Pipeline], Prefetcher], own: Pipeline) -> None:
        self._prefetcher_for = prefetcher_for
        self._own = prefetcher_for(own)
        self._resumed: dict[int, Prefetcher] = {}  # by epoch, of which there is one at most

    def of(self, epoch: int) -> Prefetcher:
        return self._resumed.get(epoch, self._own)

    def resume_at(self, cursor: Cursor, pipeline: Pipeline) -> None:
        self._resumed = {}
        if pipeline is not self._own.pipeline and cursor.segments:
            self._resumed[cursor.epoch] = self._prefetcher_for(pipeline)

    def reached(self, cursor: Cursor) -> None:
        """Once the loader stands at the start of any epoch, nothing of a state's version is left to finish."""
        if not cursor.segments:
            self._resumed = {}


def pipeline_for(state: State, own: Pipeline, settings: Mapping[str, Any]) -> Pipeline:
    """The pipeline that gives the rest of the state's epoch, or an OptionError that says why none does."""
    differences = state.differences(settings)
    if len(state.versions) != len(own.versions):
        differences.append(_ANOTHER_DATASET)
    if differences:
        raise state.refused("; ".join(differences))
    if _fits(state, own):
        return own
    if state.versions == own.versions:
        raise state.refused(_misfit(state, own))

    if _is_cleaned(state, own):
        # A release's state has no order to compare, and without a filter its shard table alone decides the order.
        same_table = state.order is None and _has_same_tables(state, own) and own.config.where is None
        if not state.cursor.segments or (same_table and not own.takes_geometry_from_fields):
            return own
        raise state.refused(f"{_saved_on(state)}, which has been cleaned, and this version has another order")
    try:
        opened = open_versions(replace(own.config, version=state.versions))
    except DatasetError as error:
        raise state.refused(f"{_ANOTHER_DATASET} ({error})") from error
    if table_checksums([one.dataset for one in opened]) != state.settings.get("dataset"):
        raise state.refused(_ANOTHER_DATASET)
    if not state.cursor.segments:  # No step of its epoch was taken.
        return own

    try:
        earlier = Pipeline(own.config, opened, aligned=own.aligned)
    except OptionError as error:
        problem = f"{_saved_on(state)}, which has another order than this one and does not fit these keywords ({error})"
        raise state.refused(problem) from error
    if not _fits(state, earlier):
        raise state.refused(_misfit(state, earlier))
    if earlier.mix.fingerprint == own.mix.fingerprint:
        return own
    _log.info("%s, so the rest of epoch %d is read from that version", _saved_on(state), state.cursor.epoch)
    return earlier


def _fits(state: State, pipeline: Pipeline) -> bool:
    if state.samples not in (None, pipeline.mix.samples):
        return False
    if state.order is not None:
        return state.order == pipeline.mix.fingerprint
    return state.versions == pipeline.versions and _has_same_tables(state, pipeline)


def _has_same_tables(state: State, pipeline: Pipeline) -> bool:
    return bool(state.settings.get("dataset") == table_checksums(pipeline.datasets))


def _misfit(state: State, pipeline: Pipeline) -> str:
    """Why a state does not fit the very versions that it names."""
    if not _has_same_tables(state, pipeline):
        return _ANOTHER_DATASET
    if state.samples is not None and state.samples != pipeline.mix.samples:
        return f"the same selection took {counted(state.samples, 'sample')} and now takes {pipeline.mix.samples:,}"
    return "the samples are in other buckets, as they are when fields= gains or loses latents that were added"


def _is_cleaned(state: State, own: Pipeline) -> bool:
    pairs = zip(own.datasets, state.versions)
    return any(isinstance(read_version(dataset.indexes, version), Cleaned) for dataset, version in pairs)


def _saved_on(state: State) -> str:
    numbers = ", ".join(map(str, state.versions))
    return f"the state was saved on {'version' if len(state.versions) == 1 else 'the versions'} {numbers}"
