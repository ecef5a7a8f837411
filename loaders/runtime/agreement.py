"""Has the ranks of a process group open the same version of a dataset, even if a commit lands while they start.

They agree through the group's key-value store. Each rank offers the newest version that it sees, and the first offer
stands. Nobody waits for anybody, so it does no harm if only some ranks make a loader.

Ranks cannot tell which of their loaders belong together, except by what those are like. So the first loader with
certain settings on one rank goes with the first such loader on each other rank, the second with the second, and so on.
A rank that makes one more than the others is out of step from then on. `check_pass` is there for that case,
and for loaders that were made before the process group.
"""

import json
import os
from collections import Counter
from collections.abc import Sequence

import torch.distributed

from shardwriter.errors import OptionError
from shardwriter.format.checksum import fingerprint
from shardwriter.loaders.config import DataConfig
from shardwriter.loaders.plan.selection import Selection
from shardwriter.loaders.runtime.ranks import in_process_group
from shardwriter.storage import redact

_offers: Counter[str] = Counter()  # how many this process has made on each subject
_forked_from_a_rank = False


class Agreement:
    """Stands for one loader on all ranks. `more_settings` tell it from others that select the same samples."""

    def __init__(self, config: DataConfig, more_settings: object) -> None:
        # The seed is left out, since a script may give each rank's `Dataset` its own.
        places = [redact(os.fspath(location)) for location in config.locations]
        self._loader = fingerprint(repr([places, Selection.of(config).settings(), more_settings]))
        self._needs_check = None in config.versions

    def version_to_open(self, dataset_number: int, newest: int) -> int:
        return _first_offer(f"open/{self._loader}/{dataset_number}", [newest])[0]

    def check_pass(self, versions: Sequence[int]) -> None:
        """Raises OptionError if another rank trains on other versions. It looks only at a loader's first pass."""
        if not self._needs_check:
            return
        self._needs_check = False
        for own, other in zip(versions, _first_offer(f"pass/{self._loader}", versions)):
            if own != other:
                raise OptionError(
                    f"this rank reads version {own} of a dataset and another rank reads version {other}, so they "
                    "would not share one epoch: pass the same version= on every rank. Or make loaders after the "
                    "process group has started, and give a loader that only some ranks make world_size=1 "
                    "and no rank="
                )


def _first_offer(subject: str, offer: Sequence[int]) -> list[int]:
    if not in_process_group() or _forked_from_a_rank:
        return list(offer)
    _offers[subject] += 1
    # torchrun's store outlives the ranks when it restarts them.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    key = f"shardwriter/{attempt}/{subject}/{_offers[subject]}"
    store = torch.distributed.distributed_c10d._get_default_store()  # It has no public equivalent.
    try:
        # With "" as the expected value, this sets a key only if it is new, and returns what the key then holds.
        standing: list[int] = json.loads(store.compare_set(key, "", json.dumps(list(offer))))
    except RuntimeError:  # An MPI group has no working store, and rank 0 may have ended and taken its store with it.
        return list(offer)
    return standing


def _after_fork() -> None:
    """A child, such as a DataLoader's worker, shares its parent's connection to the store and must not use it."""
    global _forked_from_a_rank
    _forked_from_a_rank = in_process_group()


os.register_at_fork(after_in_child=_after_fork)
