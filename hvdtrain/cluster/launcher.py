"""What the launcher's environment says about this process, read without MPI."""

import os
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Launch:
    """The launcher's view. `size` is None where it does not say."""

    launcher: str
    rank: int
    size: int | None
    cure: str


_OWN_MPIRUN = (
    "Use the mpirun of the MPI that mpi4py loads, or set MPI4PY_LIBMPI to the libmpi.so of this launcher."
)
_SRUN = "Use `mpirun` inside the allocation, or `srun --mpi=pmix` (Open MPI) or `srun --mpi=pmi2` (MPICH)."
_GLOO = "Use `horovodrun --mpi`, with a Horovod from `hvdtrain build-horovod`."

# The first match wins: ranks under mpirun also inherit the Slurm variables of mpirun's own daemon.
# SLURM_STEP_NUM_TASKS is set by srun only, whereas a batch script has SLURM_PROCID and SLURM_NTASKS too.
_LAUNCHERS = (
    ("Open MPI's mpirun", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", _OWN_MPIRUN),
    ("MPICH's mpiexec", "MPI_LOCALNRANKS", "PMI_RANK", _OWN_MPIRUN),
    ("horovodrun --gloo", "HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_RANK", _GLOO),
    ("srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", _SRUN),
    ("a PMI launcher", "PMI_SIZE", "PMI_RANK", _OWN_MPIRUN),
    ("a PMIx launcher", "PMIX_RANK", "PMIX_RANK", _OWN_MPIRUN),
)
_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "HOROVOD_SIZE", "SLURM_STEP_NUM_TASKS")
# Slurm's step number for the shell that salloc opens. It is no launch of ranks.
_INTERACTIVE_STEP = str(0xFFFFFFFA)


def find_launch(env: Mapping[str, str] = os.environ) -> Launch | None:
    """Return how this process was launched, or None if it was simply run."""
    for launcher, marker, rank, cure in _LAUNCHERS:
        if marker not in env or rank not in env:
            continue
        if launcher == "srun" and env.get("SLURM_STEP_ID") in (_INTERACTIVE_STEP, "-6"):
            continue
        size = next((int(env[name]) for name in _SIZES if name in env), None)
        return Launch(launcher, int(env[rank]), size, cure)
    return None


def launched_rank() -> int:
    """Return this process's rank according to the launcher, or 0 if there is none."""
    launch = find_launch()
    return launch.rank if launch else 0
