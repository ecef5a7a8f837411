"""Which published samples an update would remove, told before any work where that is possible."""

import json
from collections.abc import Iterable, Sequence

import numpy as np

from shardwriter.building.holdings import Holdings
from shardwriter.building.work import Job
from shardwriter.errors import BuildError, Rejected, ShardwriterError
from shardwriter.imaging.geometry import Geometry
from shardwriter.imaging.picture import Picture
from shardwriter.parallel import map_on_threads
from shardwriter.storage import Store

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


def refuse_losses(store: Store, holdings: Holdings, lost: Sequence[int] | np.ndarray, after_work: bool = False) -> None:
    if len(lost):
        named = ", ".join(_name(holdings, at) for at in lost[:_NAMED]) + ", ..." * (len(lost) > _NAMED)
        raise BuildError(
            f"this would remove {len(lost):,} of the samples in {store}, whose inputs are gone or now rejected "
            f"({named}), so the dataset is unchanged: pass --update --prune to allow it, or --append to keep the "
            "samples of other sources" + "; the shards written so far are kept for that run" * after_work
        )


def _name(holdings: Holdings, at: int) -> str:
    try:
        return str(json.loads(holdings.twin(at).read(["json"]).members["json"])["source"])
    except ShardwriterError:
        return f"one in the lost shard {holdings.numbers[at]}"
