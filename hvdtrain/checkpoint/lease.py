"""Lets one job at a time write checkpoints, even if an earlier job is cut off and still holds the lock.

A job changes checkpoints only by renaming into and out of a scratch folder of its own. The job that takes
over first removes that folder, after which the file system itself refuses the earlier job's renames.
"""

import contextlib
import os
import shutil
import threading
import uuid
from pathlib import Path
from typing import BinaryIO, NamedTuple

from hvdtrain import locks
from hvdtrain.checkpoint import heartbeat
from hvdtrain.cluster.supervised import supervision
from hvdtrain.errors import HvdtrainError

_PREFIX, _BEAT = ".writer-", "heartbeat"
BEAT_SECONDS = 2.0


class Launch(NamedTuple):
    """One start of a job. A supervisor's relaunch and Slurm's requeue are later launches of the same job."""

    job: str
    number: int

    @classmethod
    def current(cls) -> "Launch":
        if given := supervision():
            return cls(given.supervisor, given.launch)
        job, requeues = os.environ.get("SLURM_JOB_ID"), int(os.environ.get("SLURM_RESTART_COUNT") or 0)
        return cls(f"slurm{job}" if job else uuid.uuid4().hex, requeues)

    @property
    def name(self) -> str:
        return f"{self.job}-{self.number}"

    def compare(self, name: str) -> int:
        """Return above 0 if `name` is a later launch of this job, below 0 if an earlier one, and else 0."""
        job, _, number = name.partition("-")
        return int(number) - self.number if job == self.job and number.isdigit() else 0


class Lease:
    def __init__(self, lock: Path, checkpoints: Path) -> None:
        self._path, self._checkpoints = lock, checkpoints
        self._file: BinaryIO | None = None
        self._launch, self._released = Launch.current(), threading.Event()
        self.scratch = checkpoints / f"{_PREFIX}{self._launch.name}"

    def take(self) -> None:
        """Raise BlockingIOError if another job has the folder."""
        self._unlock()
        holder = self._holder()
        if self._launch.compare(holder) > 0:
            raise BlockingIOError
        if self._launch.compare(holder) < 0:  # A lost host of an earlier launch may never release its lock.
            self._path.unlink(missing_ok=True)
        # A requeued job can start while its last attempt is still going down.
        self._file = file = locks.lock(self._path, timeout=2)
        if self._launch.compare(holder) == 0 and self._is_alive(holder):
            self._unlock()
            raise BlockingIOError
        self.scratch.mkdir(parents=True, exist_ok=True)
        others = {path for path in self._checkpoints.glob(f"{_PREFIX}*") if path != self.scratch}
        if any(self._launch.compare(path.name.removeprefix(_PREFIX)) > 0 for path in others):
            self.release()
            raise BlockingIOError
        file.truncate(0)
        file.write(self._launch.name.encode())
        for path in others:
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(path.rename(self.scratch / path.name), ignore_errors=True)
        self._released = threading.Event()
        self._beat()
        threading.Thread(target=self._keep_beating, args=[self._released], daemon=True).start()

    def is_intact(self) -> bool:
        """Return False if the folder was deleted. Raise if another job has taken it over."""
        if self.scratch.is_dir():
            return True
        if self._holder() not in ("", self._launch.name):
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
            (self.scratch / _BEAT).write_text(heartbeat.beat())

    def _is_alive(self, holder: str) -> bool:
        """Watch the holder's heartbeat, since a file system may have no locks, or none across hosts."""
        path = self._checkpoints / f"{_PREFIX}{holder}" / _BEAT
        with contextlib.suppress(OSError):
            # The file is empty for a moment while it is rewritten, which does not mean that it is absent.
            return heartbeat.is_alive(lambda: path.read_text(errors="replace") or "empty", BEAT_SECONDS)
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
