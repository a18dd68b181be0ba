"""Kill this job's launcher if it does not exit after a stall.

After an abort, mpirun waits for an answer from every host. If a host is unreachable, mpirun would hold the
allocation until TCP gives up. So the rank that detects the stall starts this file as a separate process,
which waits a few seconds and then kills the launcher.
"""

import contextlib
import subprocess
import sys

import psutil

_WAIT_SECONDS = 6.0


def watch(launcher: psutil.Process | None) -> None:
    """Start this file in a session of its own, where the signals that end the ranks do not reach it."""
    if launcher is None:
        return
    targets = []
    with contextlib.suppress(OSError, psutil.Error):
        # Include the launcher's children, one of which is its ssh to the lost host. The launcher must be
        # killed first, because Open MPI 5 exits with status 0 if its ssh ends.
        for process in (launcher, *launcher.children()):
            with contextlib.suppress(psutil.NoSuchProcess):
                targets.append(_identity(process))
        command, quiet = [sys.executable, "-P", __file__, *targets], subprocess.DEVNULL
        subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True)


def _identity(process: psutil.Process) -> str:
    # The start time tells a process from a later one with the same id. It is measured from boot, because the
    # wall clock may be adjusted meanwhile.
    return f"{process.pid}:{process.create_time() - psutil.boot_time():.2f}"


def _reap(targets: list[str]) -> None:
    processes = []
    for target in targets:
        with contextlib.suppress(psutil.Error):
            if _identity(process := psutil.Process(int(target.partition(":")[0]))) == target:
                processes.append(process)
    _, alive = psutil.wait_procs(processes, _WAIT_SECONDS)
    for process in sorted(alive, key=processes.index):
        with contextlib.suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    _reap(sys.argv[1:])
