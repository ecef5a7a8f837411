"""Which rank this process is, and how many there are."""

import os

import torch.distributed

from shardwriter.errors import OptionError
from shardwriter.parallel import usable_cores

# torchrun, accelerate and DeepSpeed; Open MPI; srun. A batch script that runs no srun has SLURM_NTASKS
# set although it is one process, which is why the step's count is used.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS_PER_NODE"),
)


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    found = _launched()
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
    sharing = next((int(os.environ[name]) for *_, name in _LAUNCHERS if os.environ.get(name, "").isdigit()), 1)
    cores = usable_cores()
    return max(1, min(cores, (os.cpu_count() or cores) // sharing))


def _launched() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    for rank, world_size, _ in _LAUNCHERS:
        if rank in os.environ and world_size in os.environ:
            return int(os.environ[rank]), int(os.environ[world_size])
    return 0, 1
