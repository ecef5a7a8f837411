"""Which rank this process is, and how many there are.

The first of these that has an answer decides: the keywords `rank=` and `world_size=`, the process group of
`torch.distributed`, and the environment variables of the launcher that started the process. Without any of them, the
process is the only rank.
"""

import logging
import os
from functools import cache
from typing import NamedTuple

import torch.distributed

from shardwriter.errors import OptionError
from shardwriter.parallel import cpu_quota, usable_cores

_log = logging.getLogger(__name__)


class Rank(NamedTuple):
    rank: int
    world_size: int


_ALONE = Rank(0, 1)


class _Launcher(NamedTuple):
    """A program that starts ranks, by the names of the environment variables that it sets."""

    rank: str
    world_size: str
    local_world_size: str  # the number of ranks on this machine


_TORCHRUN = _Launcher("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")  # accelerate and DeepSpeed too
_OPEN_MPI = _Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
_MPICH = _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")  # Intel MPI too
# A batch script that runs no srun has SLURM_NTASKS set although it is one process, so this is the step's count.
_SRUN = _Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS_PER_NODE")


def find_rank(rank: int | None, world_size: int | None) -> Rank:
    """Fills in whichever of the two the user left out."""
    if world_size is None:
        launched = _launched()
        world_size = launched.world_size
        if rank is None:
            rank = launched.rank
    elif rank is None and world_size == 1:
        rank = 0
    elif rank is None:
        launched = _launched()
        if launched.world_size != world_size:
            raise OptionError(f"world_size={world_size} needs rank= as well, since no launcher gives it")
        rank = launched.rank
    whole_numbers = hasattr(rank, "__index__") and hasattr(world_size, "__index__")
    if not whole_numbers or not 0 <= rank < world_size:
        raise OptionError(f"rank={rank!r} is not among the {world_size} of world_size; pass both")
    return Rank(rank, world_size)


def cores_per_rank() -> int:
    """This rank's share of the machine's cores."""
    own_cores = usable_cores()
    # The launcher may have pinned this rank to its share already, so it is the machine's cores that are divided.
    machine_cores = min(filter(None, (os.cpu_count(), cpu_quota())), default=own_cores)
    return max(1, min(own_cores, machine_cores // _ranks_on_this_machine()))


def _ranks_on_this_machine() -> int:
    launcher = _launcher()
    if launcher is None:
        return 1
    count = os.environ.get(launcher.local_world_size, "")
    return max(1, int(count)) if count.isdecimal() else 1


def warn_if_tasks_are_ignored() -> None:
    """Warns where srun's variables were ignored and perhaps should not have been.

    `srun -n8 bash train.sh` looks just like an interactive shell, and does start eight ranks.
    """
    tasks = os.environ.get(_SRUN.world_size, "1")
    if tasks != "1" and _in_interactive_job() and not _launcher() and not in_process_group():
        _warn_of_tasks(tasks)


@cache
def _warn_of_tasks(tasks: str) -> None:
    """The cache has it warn only once."""
    _log.warning(
        "this Slurm job looks interactive, so this process loads the whole dataset although the step has %s tasks. "
        "If they all train, start torch.distributed first or pass rank= and world_size=; if not, pass world_size=1",
        tasks,
    )


def _launched() -> Rank:
    if in_process_group():
        return Rank(torch.distributed.get_rank(), torch.distributed.get_world_size())
    launcher = _launcher()
    if launcher is None:
        return _ALONE
    rank, world_size = os.environ[launcher.rank], os.environ[launcher.world_size]
    if not (rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size)):
        raise OptionError(
            f"the environment has {launcher.rank}={rank!r} and {launcher.world_size}={world_size!r}, which name no "
            "rank: unset them, or pass rank= and world_size="
        )
    return Rank(int(rank), int(world_size))


def _launcher() -> _Launcher | None:
    """The innermost launcher. srun comes last, since it often starts one of the others on each machine."""
    launchers = [_TORCHRUN, _OPEN_MPI]
    # srun can set MPICH's other two variables as well, even for a shell, so only this one shows that MPICH is there.
    if _MPICH.local_world_size in os.environ:
        launchers.append(_MPICH)
    if not _in_interactive_job():
        launchers.append(_SRUN)
    for launcher in launchers:
        if os.environ.get(launcher.rank) and os.environ.get(launcher.world_size):
            return launcher
    return None


def in_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _in_interactive_job() -> bool:
    """Whether this is a Slurm shell. `srun -n8 --pty bash` reports eight tasks, yet what is typed there runs in one.

    Lightning goes by the same two job names. The terminal's port also gives away a job that has another name.
    """
    return os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive") or "SLURM_PTY_PORT" in os.environ
