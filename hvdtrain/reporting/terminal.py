"""Find the user's terminal, which under a launcher is the launcher's and not the rank's."""

import os
import sys
from pathlib import Path

_LAUNCHERS = {
    "mpirun",
    "mpiexec",
    "orterun",
    "prterun",
    "prte",
    "mpiexec.hydra",
    "mpirun.openmpi",
    "mpirun.mpich",
}
#: These start ranks for a launcher that is elsewhere.
_DAEMONS = {"orted", "prted", "slurmstepd"}
#: Room for the `[1,0]<stdout>:` that horovodrun puts before each write.
_TAG_WIDTH = 16


def terminal_width() -> int | None:
    """The columns that a progress bar may use, or None where the output goes to a log.

    Open MPI gives each rank a pseudo-terminal even in a batch job, so `isatty` alone cannot tell.
    """
    pid = os.getppid()
    try:
        while pid > 1:
            name, _, rest = Path(f"/proc/{pid}/stat").read_text().partition("(")[2].rpartition(")")
            if name in _DAEMONS:
                return None
            if name in _LAUNCHERS:
                width = _width(os.readlink(f"/proc/{pid}/fd/1"))
                return width and max(40, width - _TAG_WIDTH)
            pid = int(rest.split()[1])
    except OSError:
        pass  # No /proc, or an ancestor that belongs to someone else: no launcher of ours.
    return (os.get_terminal_size().columns or 80) if sys.stdout.isatty() else None


def _width(device: str) -> int | None:
    if not device.startswith(("/dev/pts/", "/dev/tty")):
        return None
    descriptor = os.open(device, os.O_WRONLY | os.O_NOCTTY)
    try:
        return os.get_terminal_size(descriptor).columns or 80
    finally:
        os.close(descriptor)
