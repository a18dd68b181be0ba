"""What the launcher's environment says about this process, read without MPI."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Launch:
    """How this process was launched. `size` is None if the launcher does not say."""

    launcher: str
    rank: int
    size: int | None
    #: What to tell the user if this launcher's ranks fail to form one MPI world.
    advice: str

    @property
    def by_open_mpi(self) -> bool:
        return self.launcher.startswith("Open MPI")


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
#: Prefixes of the process names of launchers and their daemons. Unlike slurmd or a shell, each such process
#: serves one job only, so it is safe to end with the job.
LAUNCHER_NAMES = ("mpirun", "mpiexec", "orterun", "prterun")
DAEMON_NAMES = ("orted", "prted", "hydra_pmi_proxy")
STOPPED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "HOROVOD_SIZE", "SLURM_STEP_NUM_TASKS")


def find_launch(env: Mapping[str, str] = os.environ) -> Launch | None:
    """Return how this process was launched, or None if it was simply run."""
    for launcher, marker, rank, advice in _LAUNCHERS:
        if marker not in env or rank not in env:
            continue
        if launcher == "srun" and _is_slurm_shell(env):
            return None
        size = next((int(env[name]) for name in _SIZES if name in env), None)
        return Launch(launcher, int(env[rank]), size, advice)
    return None


def _is_slurm_shell(env: Mapping[str, str]) -> bool:
    """Whether this Slurm step is only the interactive shell of `srun --pty` or `salloc`."""
    return "SLURM_PTY_PORT" in env and os.isatty(0)


def lacks_process_manager(launch: Launch, env: Mapping[str, str] = os.environ) -> bool:
    """Whether the ranks have no means to find each other. Open MPI aborts in MPI_Init on that."""
    means = ("PMIX_RANK", "PMI_RANK", "PMI_FD", "I_MPI_PMI_LIBRARY", "OMPI_COMM_WORLD_RANK")
    return launch.launcher in ("srun", "horovodrun --gloo") and not any(name in env for name in means)


def launched_rank() -> int:
    """Return this process's rank according to the launcher, or 0 if there is none."""
    launch = find_launch()
    return launch.rank if launch else 0


def is_first_on_host() -> bool:
    names = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "HOROVOD_LOCAL_RANK", "SLURM_LOCALID")
    return next((os.environ[name] for name in names if name in os.environ), "0") == "0"


def launcher_process() -> psutil.Process | None:
    """Return the nearest launcher among this process's ancestors, or on a remote host its daemon."""
    daemon = None
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process().parents():
            if process.name().startswith(LAUNCHER_NAMES):
                return process
            if process.name().startswith(DAEMON_NAMES):
                daemon = process
            elif daemon is not None:
                break
    return daemon


def stopped_neighbours() -> list[int]:
    """Return the ranks on this host that are stopped (SIGSTOP, a debugger)."""
    ranks = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            stopped = process.status() in STOPPED
            if stopped and process.ppid() == os.getppid() and (launch := find_launch(process.environ())):
                ranks.append(launch.rank)
    return sorted(ranks)
