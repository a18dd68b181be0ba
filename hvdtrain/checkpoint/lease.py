"""One job at a time writes checkpoints, even where an earlier one is cut off and still holds the lock.

A job changes checkpoints only by renaming into and out of a scratch folder of its own. Its successor takes
that folder away first, after which the file system itself refuses each of those renames.
"""

import contextlib
import os
import shutil
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import BinaryIO

import psutil

from hvdtrain import locks
from hvdtrain.cluster.supervised import supervision
from hvdtrain.errors import HvdtrainError

_PREFIX, _BEAT = ".writer-", "heartbeat"
BEAT_SECONDS = 2.0


class Lease:
    def __init__(self, lock: Path, checkpoints: Path) -> None:
        self._path, self._checkpoints = lock, checkpoints
        self._file: BinaryIO | None = None
        given = supervision()
        # A requeued job is a later launch of the same one.
        job, requeues = os.environ.get("SLURM_JOB_ID"), int(os.environ.get("SLURM_RESTART_COUNT") or 0)
        own = (f"slurm{job}" if job else uuid.uuid4().hex, requeues)
        self._supervisor, self._launch = (given.supervisor, given.launch) if given else own
        self._released = threading.Event()
        self._name = f"{self._supervisor}-{self._launch}"
        self.scratch = checkpoints / f"{_PREFIX}{self._name}"

    def take(self) -> None:
        """Raise BlockingIOError if another job has the folder."""
        self._unlock()
        holder = self._holder()
        if self._compare(holder) > 0:
            raise BlockingIOError
        if self._compare(holder) < 0:  # Its host may be lost, and the lock held for as long.
            self._path.unlink(missing_ok=True)
        # A requeued job can start while its last attempt is still going down.
        self._file = file = locks.lock(self._path, timeout=2)
        if self._compare(holder) == 0 and self._is_alive(holder):
            self._unlock()
            raise BlockingIOError
        self.scratch.mkdir(parents=True, exist_ok=True)
        others = {path for path in self._checkpoints.glob(f"{_PREFIX}*") if path != self.scratch}
        if any(self._compare(path.name.removeprefix(_PREFIX)) > 0 for path in others):
            self.release()
            raise BlockingIOError
        file.truncate(0)
        file.write(self._name.encode())
        for path in others:
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(path.rename(self.scratch / path.name), ignore_errors=True)
        self._released = threading.Event()
        self._beat()
        threading.Thread(target=self._keep_beating, args=[self._released], daemon=True).start()

    def is_intact(self) -> bool:
        """False if the folder was deleted. Raise if another job has taken it over."""
        if self.scratch.is_dir():
            return True
        if self._holder() not in ("", self._name):
            raise HvdtrainError(f"a later job has taken over {self._path.parent}, so this one ends")
        return False

    def clear(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        with contextlib.suppress(OSError):
            self._checkpoints.rmdir()

    def release(self) -> None:
        if self._file:
            self.clear()
            self._unlock()

    def _keep_beating(self, released: threading.Event) -> None:
        while not released.wait(BEAT_SECONDS):
            self._beat()

    def _beat(self) -> None:
        with contextlib.suppress(OSError):
            (self.scratch / _BEAT).write_text(f"{socket.gethostname()} {os.getpid()} {time.time()}")

    def _is_alive(self, holder: str) -> bool:
        """A file system may have no locks, or grant one that another host holds. The heartbeat tells."""

        def beat() -> str:
            return (self._checkpoints / f"{_PREFIX}{holder}" / _BEAT).read_text(errors="replace")

        with contextlib.suppress(OSError):
            host, pid, *_ = *(first := beat()).split(" "), ""
            if host != socket.gethostname() or (pid.isdecimal() and psutil.pid_exists(int(pid))):
                for _ in range(25):
                    time.sleep(BEAT_SECONDS / 10)
                    if beat() != first:
                        return True
        return False

    def _unlock(self) -> None:
        self._released.set()
        if self._file:
            self._file.close()
            self._file = None

    def _holder(self) -> str:
        try:
            return self._path.read_text(errors="replace")
        except FileNotFoundError:
            return ""

    def _compare(self, name: str) -> int:
        """Above 0 for a later launch by this job's supervisor, and below 0 for an earlier one."""
        supervisor, _, launch = name.partition("-")
        return int(launch) - self._launch if supervisor == self._supervisor and launch.isdigit() else 0
