"""Start and end the job. It ends cleanly if all ranks end together, and with MPI_Abort if one fails."""

import atexit
import os
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from hvdtrain.cluster import failure, library, signals
from hvdtrain.cluster.launcher import Launch, find_launch, is_first_on_host, lacks_process_manager
from hvdtrain.cluster.network import interface_advice
from hvdtrain.cluster.progress import Progress
from hvdtrain.cluster.stall import FINALIZE
from hvdtrain.cluster.versions import core_versions
from hvdtrain.cluster.watchdog import Watchdog, report_delay
from hvdtrain.cluster.world import World, is_agreed
from hvdtrain.errors import HvdtrainError, InputError


@dataclass(frozen=True)
class _Job:
    world: World
    watchdog: Watchdog | None
    owns_mpi: bool
    pid: int
    #: Whether the world has all of the launched ranks, and not only a subset from `init(comm=...)`.
    whole: bool = True


#: By default, a job ends once a rank has made no progress for this long.
STALL_SECONDS = 300

_job: _Job | None = None
#: This variable holds the id of the process that has joined the job. Its children inherit the launcher's
#: variables, and would otherwise take themselves for ranks.
_RANK_PID = "HVDTRAIN_RANK_PID"


def run(
    main: Callable[[World], int], *, stall_timeout: float = STALL_SECONDS, same_versions: bool = True
) -> int:
    """Call `main` on this rank of the job, report any error once, and return the exit status.

    A `stall_timeout` of 0 never times out.
    """
    try:
        world = _join(stall_timeout)
        if same_versions:
            _check_versions(world)
        status = main(world)
    except BaseException as error:
        clean_exit = isinstance(error, SystemExit) and not error.code
        status = 0 if clean_exit else _handle(error)
    stop()
    return status


def start(*, stall_timeout: float = STALL_SECONDS, members: Any = None) -> World:
    """Join the job, once. From then on an uncaught error ends all ranks, and a normal exit calls `stop`.

    With `members`, an mpi4py communicator or a list of ranks, the world is those ranks alone.
    """
    if _job is not None:
        return _job.world
    signals.survive_slurms_warning()
    previous_hook = sys.excepthook

    def end_job(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        if find_launch() is None and not isinstance(error, HvdtrainError):
            previous_hook(kind, failure.in_the_script(error), error.__traceback__)
            return
        status = _handle(error)
        if isinstance(error, HvdtrainError):
            sys.exit(status)

    sys.excepthook = end_job
    world = _join(stall_timeout, members)
    atexit.register(stop)
    _check_versions(world)
    world.pause_watchdog()
    return world


def set_stall_timeout(seconds: float) -> None:
    if _job is not None and _job.watchdog is not None:
        _job.watchdog.set_timeout(seconds)


def stop() -> None:
    """Wait for the other ranks, run the shutdown hooks and end MPI. Later calls do nothing."""
    global _job
    job = _job
    if job is None or job.pid != os.getpid():  # A forked child is not a rank.
        return
    world, watchdog = job.world, job.watchdog
    failure.flush_output()
    _job = None
    try:
        world.heartbeat(FINALIZE)
        if library.is_running():
            world.barrier_at_end()
        world.run_shutdown_hooks()
        if watchdog is not None and library.is_running():
            world.barrier_at_end()
            with watchdog.deadline(FINALIZE, "The run's files were already written."):
                watchdog.disconnect()
                if job.owns_mpi and job.whole:
                    library.finalize()
            if job.owns_mpi and not job.whole:
                # This has no deadline, because it waits for the ranks outside this world, which may run for
                # hours more.
                library.finalize()
    except BaseException as error:
        if watchdog is None:
            raise
        watchdog.fail(*failure.explain(error, f"rank {world.rank} on {world.host}"))
    if watchdog is not None:
        watchdog.close()


def abandon() -> None:
    """Let this process end without waiting for ranks that cannot respond. The launcher ends those."""
    global _job
    if _job is not None and _job.watchdog is not None:
        _job.watchdog.close()
    _job = None


def fail(error: BaseException) -> NoReturn:
    """End every rank, because of an error on this one."""
    assert _job is not None and _job.watchdog is not None
    _job.watchdog.fail(*failure.explain(error, f"rank {_job.world.rank} on {_job.world.host}"))


def _join(stall_timeout: float, members: Any = None) -> World:
    global _job
    if _job is not None:
        return _job.world
    # A multiprocessing pool that spawns its workers imports the script again in each, so they call `init`
    # too.
    is_child = os.environ.get(_RANK_PID, str(os.getpid())) != str(os.getpid())
    launch, progress = None if is_child else find_launch(), Progress()
    owns_mpi = not library.is_running()
    if launch is None or (launch.size == 1 and lacks_process_manager(launch)):
        if isinstance(members, list):
            library.check_members(members, 0, 1)
        _job = _Job(World(None, progress), None, False, os.getpid())
        return _job.world

    os.environ[_RANK_PID] = str(os.getpid())
    watchdog = Watchdog(progress, launch.rank, stall_timeout)
    try:
        with watchdog.deadline("start-up", interface_advice()):
            everyone = _connect(launch)
            comm = library.private_comm(members)
            world = World(comm, progress)
            watchdog.connect(comm.Dup(), world.rank, world.hosts)
    except BaseException:
        watchdog.close()
        raise
    _job = _Job(world, watchdog, owns_mpi, os.getpid(), whole=world.size == everyone.Get_size())
    return world


def _connect(launch: Launch) -> Any:
    # Under Open MPI's mpirun, MPICH would abort in MPI_Init with an obscure message about PMI versions.
    foreign = launch.by_open_mpi and library.describe().startswith("MPICH")
    if not foreign and not lacks_process_manager(launch):
        comm = library.initialize()
        if comm.Get_rank() == launch.rank and launch.size in (None, comm.Get_size()):
            return comm
        if comm.Get_size() > 1:  # The variables were inherited from some outer launch.
            return comm
        library.finalize()
    loaded = f" mpi4py loads {library.describe()}." if "mpi4py.MPI" in sys.modules else ""
    raise InputError(
        f"{launch.launcher} started {launch.size or 'several'} separate worlds of one rank, which would "
        f"each train alone.{loaded} {launch.advice}"
    )


def _check_versions(world: World) -> None:
    if world.size > 1:
        world.require_same(core_versions())


def _handle(error: BaseException) -> int:
    """Report an error. Return its exit status if the ranks can all end cleanly, and abort if not."""
    if _job is None:
        # The ranks cannot yet agree on who reports, so the first on each host does.
        rank = launch.rank if (launch := find_launch()) else 0
        message, status = failure.explain(error, f"rank {rank} on {socket.gethostname()}" if launch else "")
        # The others wait, because the launcher kills all ranks as soon as one exits.
        time.sleep(report_delay(rank) + (0 if is_first_on_host() else report_delay(1)))
        if library.is_running():
            failure.abort(message, status)
        if is_first_on_host():
            failure.report(message)
        return status
    world = _job.world
    if _job.watchdog is not None and world.size > 1 and not is_agreed(error):
        fail(error)
    message, status = failure.explain(error, "")
    (failure.report if world.is_chief else failure.record)(message)
    return status
