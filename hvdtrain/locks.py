"""Locks on files. Each is an `flock`, which ends with its process, however that ends."""

import errno
import fcntl
import math
import time
from pathlib import Path
from typing import BinaryIO

#: What Lustre, NFS and Cray's DVS answer where they are mounted without locks.
_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524)


def lock(path: Path, timeout: float = math.inf) -> BinaryIO:
    """Return the file, which is locked until it is closed, or raise BlockingIOError.

    Where the file system has no locks, go on: a marker file would outlive a killed job.
    """
    file, give_up = path.open("a+b", buffering=0), time.monotonic() + timeout
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        except OSError as error:
            if error.errno in _UNSUPPORTED:
                return file
            if not isinstance(error, BlockingIOError) or time.monotonic() > give_up:
                file.close()
                raise
        time.sleep(0.05)


def is_locked(path: Path) -> bool:
    """Asking needs no right to write."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
