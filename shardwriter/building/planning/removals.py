"""Which published samples an update would remove, told before any work where that is possible."""

import json
from collections.abc import Iterable

import numpy as np

from shardwriter.building.pipeline.items import Job
from shardwriter.building.settings.request import Request
from shardwriter.building.stored.samples import Holdings
from shardwriter.errors import BuildError, Rejected, ShardwriterError
from shardwriter.format.sample import string_code
from shardwriter.imaging.geometry import Geometry
from shardwriter.imaging.picture import Picture
from shardwriter.parallel import map_on_threads

_NAMED = 3


def foresee(jobs: Iterable[Job], holdings: Holdings, geometry: Geometry, workers: int) -> list[tuple[bytes, bytes]]:
    """The key and image digest of each job that will make a sample. Only its content tells a renamed
    file from a lost one, and an edited image from one that has gone bad."""

    def identify(job: Job) -> tuple[bytes, bytes] | None:
        key, digest = job.identify()
        at = holdings.find(job.key)
        try:
            content = job.take_content()
            if at is not None and not content.finished:
                picture = Picture(content.image)
                placement = geometry.place(picture.size)
                if digest != holdings.rows["digest"][at]:
                    picture.render(placement, geometry)
        except Rejected:
            return None
        return key, digest

    return list(filter(None, map_on_threads(identify, jobs, workers)))


def refuse_losses(request: Request, holdings: Holdings, lost: np.ndarray, after_work: bool = False) -> None:
    if not len(lost):
        return
    named = [_name(holdings, at) for at in lost[:_NAMED]]
    if len(lost) > _NAMED:
        named.append("...")
    remedy = f"pass {'--prune' if request.options.update else '--update --prune'} to allow it"
    others = np.array([string_code(name) for name in request.sources_not_given()], np.uint64)
    of_others = np.isin(holdings.rows["source"][lost], others)
    if (of_others & ~holdings.current[lost]).any():  # an append cannot make these again
        remedy += ", or run --update with all of its sources, and without --append"
    elif of_others.any():
        remedy += ", or --append to keep the samples of other sources"
    if "limit" in request.given_sources.inherited:
        remedy += ", or --limit none if the stored --limit leaves them out"
    if after_work:
        remedy += "; the shards written so far are kept for that run"
    raise BuildError(
        f"this would remove {len(lost):,} of the samples in {request.store}, whose inputs are gone or now rejected "
        f"({', '.join(named)}), so the dataset is unchanged: {remedy}"
    )


def _name(holdings: Holdings, at: int) -> str:
    try:
        return str(json.loads(holdings.twin(at).read(["json"]).members["json"])["source"])
    except ShardwriterError:
        return f"one in the lost shard {holdings.numbers[at]}"
