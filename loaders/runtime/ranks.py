"""Which rank this process is, and how many there are."""

import logging
import os
from functools import cache
from typing import NamedTuple

import torch.distributed

from shardwriter.errors import OptionError
from shardwriter.parallel import cpu_quota, usable_cores

_log = logging.getLogger(__name__)


class _Launcher(NamedTuple):
    """The names of its environment variables."""

    rank: str
    world_size: str
    on_this_node: str


_TORCHRUN = _Launcher("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")  # accelerate and DeepSpeed too
_OPEN_MPI = _Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
_MPICH = _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")  # Intel MPI too
# A batch script that runs no srun has SLURM_NTASKS set although it is one process, so this is the step's count.
_SRUN = _Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS_PER_NODE")


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    needs_launcher = world_size is None or (rank is None and world_size != 1)
    found = _launched() if needs_launcher else (0, 1)
    if world_size is None:
        world_size = found[1]
    if rank is None:
        if world_size not in (1, found[1]):
            raise OptionError(f"world_size={world_size} needs rank= as well, since no launcher gives it")
        rank = found[0] if world_size > 1 else 0
    if not all(hasattr(one, "__index__") for one in (rank, world_size)) or not 0 <= rank < world_size:
        raise OptionError(f"rank={rank!r} is not among the {world_size} of world_size; pass both")
    return rank, world_size


def cores_per_rank() -> int:
    launcher = _launcher()
    on_this_node = os.environ.get(launcher.on_this_node, "") if launcher else ""
    sharing = max(1, int(on_this_node)) if on_this_node.isdecimal() else 1
    cores = usable_cores()
    shared = min(filter(None, (os.cpu_count(), cpu_quota())), default=cores)  # a rank's affinity may be its own share
    return max(1, min(cores, shared // sharing))


def warn_if_tasks_are_ignored() -> None:
    """`srun -n8 bash train.sh` looks just like an interactive shell, and does start eight ranks."""
    tasks = os.environ.get(_SRUN.world_size, "1")
    if tasks != "1" and _in_interactive_job() and not _launcher() and not _in_process_group():
        _warn_of_tasks(tasks)


@cache
def _warn_of_tasks(tasks: str) -> None:
    _log.warning(
        "this Slurm job looks interactive, so this process loads the whole dataset although the step has %s tasks. "
        "If they all train, start torch.distributed first or pass rank= and world_size=; if not, pass world_size=1",
        tasks,
    )


def _launched() -> tuple[int, int]:
    if _in_process_group():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    launcher = _launcher()
    if launcher is None:
        return 0, 1
    rank, world_size = os.environ[launcher.rank], os.environ[launcher.world_size]
    if not (rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size)):
        raise OptionError(
            f"the environment has {launcher.rank}={rank!r} and {launcher.world_size}={world_size!r}, which name no "
            "rank: unset them, or pass rank= and world_size="
        )
    return int(rank), int(world_size)


def _launcher() -> _Launcher | None:
    """The innermost one, since srun often starts the others, once for each node."""
    launchers = [_TORCHRUN, _OPEN_MPI]
    if _MPICH.on_this_node in os.environ:  # srun can set the other two as well, for a shell too
        launchers.append(_MPICH)
    if not _in_interactive_job():
        launchers.append(_SRUN)
    return next((one for one in launchers if os.environ.get(one.rank) and os.environ.get(one.world_size)), None)


def _in_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _in_interactive_job() -> bool:
    """`srun -n8 --pty bash` reports eight tasks, and what is typed there runs in one. Lightning goes by these two
    job names. The terminal's port also gives away another shell, or a job with a name of its own."""
    return os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive") or "SLURM_PTY_PORT" in os.environ
