"""Text for the user's terminal.

Under a launcher, that terminal belongs to the launcher and not to the rank.
"""

import contextlib
import os
import sys

import psutil

from hvdtrain.cluster.launcher import LAUNCHER_NAMES

#: Room for the `[1,0]<stdout>:` that horovodrun puts before each write.
_TAG_WIDTH = 16


def terminal_width() -> int | None:
    """The columns that a progress bar may use, or None where the output goes to a log.

    Open MPI gives each rank a pseudo-terminal even in a batch job, so `isatty` alone cannot tell.
    """
    # Errors are ignored, because an ancestor process that we may not inspect is not our launcher.
    with contextlib.suppress(OSError, psutil.Error):
        for process in psutil.Process().parents():
            # These daemons start ranks for a launcher on another host. MPICH's proxy is not listed, because
            # it also runs on the launcher's own host.
            if process.name() in ("orted", "prted", "slurmstepd"):
                return None
            if process.name().startswith(LAUNCHER_NAMES) or process.name() == "prte":
                # psutil names only the terminal of standard input.
                width = _width(os.readlink(f"/proc/{process.pid}/fd/1"))
                return width and max(40, width - _TAG_WIDTH)
    return (os.get_terminal_size().columns or 80) if sys.stdout.isatty() else None


def printable(text: str) -> str:
    """Escape the control characters that a file's name may hold, so that the terminal does not get them."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def as_text(rows: list[list[str]]) -> str:
    """Format the rows as aligned columns."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _width(device: str) -> int | None:
    if not device.startswith(("/dev/pts/", "/dev/tty")):
        return None
    descriptor = os.open(device, os.O_WRONLY | os.O_NOCTTY)
    try:
        return os.get_terminal_size(descriptor).columns or 80
    finally:
        os.close(descriptor)
