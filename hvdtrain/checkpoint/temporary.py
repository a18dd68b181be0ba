"""A temporary folder that is cleaned up even if the process that made it is killed."""

import os
import shutil
import socket
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

from hvdtrain import locks

#: A folder with this file may be deleted once nobody holds a lock on the file.
_LOCK = "in-use.lock"
#: The lock file has this name while the folder is to be kept.
_KEPT = "kept.lock"


class TemporaryFolder:
    """A folder that is deleted at exit, or after a kill by the next process on the host that makes one."""

    def __init__(self) -> None:
        # Hosts may share a temporary directory and not see each other's locks.
        prefix = f"hvdtrain-{socket.gethostname()}-bucket-"
        self.path = Path(tempfile.mkdtemp(prefix=prefix))
        weakref.finalize(self, _remove, self.path, os.getpid())
        # The file gets its name only once it is locked, so that the folder never looks abandoned.
        self._held = locks.lock(self.path / "new.lock")
        lock = (self.path / "new.lock").rename(self.path / _LOCK)
        if not locks.is_locked(lock):  # This file system has no locks, so no folder is known to be unused.
            return
        for other in self.path.parent.glob(f"{prefix}*/{_LOCK}"):
            with suppress(OSError):
                if other.stat().st_uid == os.getuid() and not locks.is_locked(other):
                    shutil.rmtree(other.parent)

    def keep(self) -> None:
        """Leave the folder to the user, however this process ends."""
        with suppress(FileNotFoundError):
            (self.path / _LOCK).rename(self.path / _KEPT)

    def stop_keeping(self) -> None:
        with suppress(FileNotFoundError):
            (self.path / _KEPT).rename(self.path / _LOCK)


def _remove(path: Path, owner: int) -> None:
    # A child that a script has forked must leave its parent's folder alone.
    if os.getpid() == owner and not (path / _KEPT).exists():
        shutil.rmtree(path, ignore_errors=True)
