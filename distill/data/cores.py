"""How many CPU cores a job really has."""

import math
import os

from joblib import cpu_count  # type: ignore[import-untyped]


def _count(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None


def cores_per_rank(ranks: int) -> int:
    """One rank's share of the cores that affinity, a container's quota and SLURM allow.

    `ranks` counts those of all machines.
    """
    cores: int = cpu_count()
    if allotted := _count("SLURM_CPUS_PER_TASK"):
        sharing = math.ceil(ranks / (_count("SLURM_NTASKS") or 1))
    else:
        allotted = _count("SLURM_CPUS_ON_NODE") or cores
        sharing = _count("LOCAL_WORLD_SIZE") or math.ceil(ranks / (_count("SLURM_NNODES") or 1))
    return max(min(cores, allotted) // sharing, 1)
