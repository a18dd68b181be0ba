"""Hands the launching shell's variables from a host's agent to its ranks.

mpirun would send their values to the other hosts unencrypted, and some are secrets. So the supervisor sends
them to each agent, through ssh. Each rank starts as this program, which takes them and becomes the command.
"""

import json
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from hvdtrain.cluster import supervised

#: This program may need these in order to start, so they are left to mpirun.
SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME")
_LINK = "variables"


def offer(variables: Mapping[str, str], folder: str) -> IO[str]:
    """Offer the variables to this host's ranks for as long as the returned file is open.

    The file has no name, so even an agent that is killed leaves no secret behind.
    """
    file = tempfile.TemporaryFile("w+", dir=folder)  # noqa: SIM115
    json.dump(variables, file)
    file.flush()
    Path(folder, _LINK).unlink(missing_ok=True)
    Path(folder, _LINK).symlink_to(f"/proc/{os.getpid()}/fd/{file.fileno()}")
    return file


def taking_them(command: Sequence[str]) -> list[str]:
    """Return a command that runs this one with the variables that its host's agent offers."""
    return [sys.executable, "-P", "-m", __name__, *command]


def main(command: list[str]) -> None:
    given, host = supervised.supervision(), socket.gethostname()
    assert given
    try:
        offered = json.loads(Path(given.folders[host], _LINK).read_bytes())
    except (KeyError, OSError) as error:
        sys.exit(
            f"hvdtrain: error: a rank on {host} cannot get your shell's variables from its agent: {error!r}"
        )
    # Undo Python's start-up, which has added to `os.environ` and has ignored these signals.
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    inherited = dict(entry.split("=", 1) for entry in entries if "=" in entry[1:])
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execve(command[0], command, inherited | offered)


if __name__ == "__main__":
    main(sys.argv[1:])
