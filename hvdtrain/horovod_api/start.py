"""`init`, with Horovod's arguments."""

from collections.abc import Sized
from typing import Any

from hvdtrain import job as jobs
from hvdtrain.cluster import STALL_SECONDS
from hvdtrain.errors import InputError
from hvdtrain.horovod_api.arguments import refuse


def init(
    comm: Any = None,
    process_sets: Any = None,
    *,
    engine: str | None = None,
    stall_timeout: float = STALL_SECONDS,
    check_replicas: bool | None = None,
) -> None:
    """Join the job and take this rank's GPU and threads. From now on an uncaught error ends all ranks.

    With `comm`, an mpi4py communicator or a list of ranks, the job is those ranks alone. `engine` is auto,
    mpi, nccl or horovod, and defaults to `$HVDTRAIN_ENGINE` or auto. `check_replicas` is on unless it is
    False, or `$HVDTRAIN_CHECK_REPLICAS` is 0. Later calls do nothing.
    """
    refuse("init", process_sets=(process_sets or None, None))
    if comm is not None and jobs.is_initialized() and jobs.current().script:
        _require_all_ranks(comm)
    jobs.start(comm, engine=engine, stall_timeout=stall_timeout, check_replicas=check_replicas)


def _require_all_ranks(comm: Any) -> None:
    """Under `hvdtrain run` the job has begun before the script, with all ranks in it."""
    size = len(comm) if isinstance(comm, Sized) else comm.Get_size()
    if size not in (0, jobs.size()):
        raise InputError(
            "hvd.init(comm=...) cannot choose some of the ranks under `hvdtrain run`. "
            "Start this script with mpirun and python"
        )
