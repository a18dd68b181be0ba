"""End this job's own launcher if it outlives a stall.

After an abort, mpirun waits for an answer from every host, so behind a cut link it would hold the
allocation until TCP gives up. The rank that finds the stall leaves this script behind to see to that.
It uses only the standard library and Linux's /proc.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

# By the start of the command's name. These serve one job only, unlike slurmd or a shell.
_LAUNCHERS = ("mpirun", "mpiexec", "orterun", "prterun")
_DAEMONS = ("orted", "prted", "hydra_pmi_proxy")
_PATIENCE_SECONDS = 4.0


class _Process(NamedTuple):
    pid: int
    name: str
    parent: int
    started: str


def _read(pid: int) -> _Process | None:
    try:
        head, _, tail = Path(f"/proc/{pid}/stat").read_text().rpartition(")")
    except OSError:
        return None
    fields = tail.split()
    return None if fields[0] == "Z" else _Process(pid, head.partition("(")[2], int(fields[1]), fields[19])


def _find_launcher() -> _Process | None:
    """Return the nearest launcher above this process or, on a remote host, its daemon."""
    daemon, process = None, _read(os.getppid())
    while process is not None:
        if process.name.startswith(_LAUNCHERS):
            return process
        if daemon is not None and not process.name.startswith(_DAEMONS):
            break
        if process.name.startswith(_DAEMONS):
            daemon = process
        process = _read(process.parent)
    return daemon


def watch_launcher() -> None:
    """Start the script, out of reach of the signals that end the ranks."""
    if launcher := _find_launcher():
        with contextlib.suppress(OSError):
            subprocess.Popen(
                [sys.executable, "-I", "-S", __file__, str(launcher.pid), launcher.started],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )


def _outlives_patience(pid: int, started: str) -> bool:
    give_up = time.monotonic() + _PATIENCE_SECONDS
    # The start time tells the launcher from a later process with the same id.
    while (process := _read(pid)) and process.started == started:
        if time.monotonic() > give_up:
            return True
        time.sleep(0.1)
    return False


def _reap(pid: int, started: str) -> None:
    if not _outlives_patience(pid, started):
        return
    # Its children first. Once its ssh to the lost host has ended, mpirun exits with the job's own status.
    for entry in Path("/proc").glob("[0-9]*"):
        if (child := _read(int(entry.name))) and child.parent == pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(child.pid, signal.SIGKILL)
    if _outlives_patience(pid, started):
        os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    _reap(int(sys.argv[1]), sys.argv[2])
