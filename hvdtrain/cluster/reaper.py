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
_PATIENCE_SECONDS = 6.0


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
    if (launcher := _find_launcher()) is None:
        return
    everyone = (_read(int(entry.name)) for entry in Path("/proc").glob("[0-9]*"))
    # Its children too, for its ssh to the lost host. But it goes first: Open MPI 5 exits with 0 if ssh ends.
    targets = [launcher, *(each for each in everyone if each and each.parent == launcher.pid)]
    with contextlib.suppress(OSError):
        subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, *(f"{each.pid}:{each.started}" for each in targets)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )


def _alive(targets: list[str]) -> list[int]:
    # The start time tells a process from a later one with the same id.
    found = (_read(int(target.partition(":")[0])) for target in targets)
    return [each.pid for each in found if each and f"{each.pid}:{each.started}" in targets]


def _reap(targets: list[str]) -> None:
    give_up = time.monotonic() + _PATIENCE_SECONDS
    while _alive(targets) and time.monotonic() < give_up:
        time.sleep(0.1)
    for pid in _alive(targets):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    _reap(sys.argv[1:])
