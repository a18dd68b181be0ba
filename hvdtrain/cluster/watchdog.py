"""A thread on every rank that ends the job when it stalls, fails or loses its launcher.

Each rank sends its status to rank 0, which decides whether the job has stalled, and sends its own status
back. So rank 0 detects a rank that has gone silent, and the other ranks detect a silent rank 0. While MPI
starts or ends, no reports can be sent, and each rank only keeps a deadline.
"""

import math
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from hvdtrain.cluster import failure, reaper, signals
from hvdtrain.cluster.launcher import launcher_process, stopped_neighbours
from hvdtrain.cluster.progress import Progress
from hvdtrain.cluster.stall import Status, describe_silence, find_hang
from hvdtrain.errors import EXIT_FAILED

_TICK_SECONDS = 0.25
# These minimums apply even if the timeout is shorter, because a busy host can starve a thread for a moment,
# and can start some ranks much later than others.
_MIN_SILENCE_SECONDS = 3.0
_MIN_DEADLINE_SECONDS = 10.0
# How long a rank waits for rank 0 to print a failure before it does so itself.
_DELAY_SECONDS = 3.0
_GOODBYE = "goodbye"


def report_delay(rank: int) -> float:
    """Seconds to hold back a message that many ranks may have, so that only the first prints it."""
    return _DELAY_SECONDS * min(rank, 2)


class Watchdog:
    def __init__(self, progress: Progress, rank: int, timeout: float) -> None:
        self._progress = progress
        self._rank = rank
        self._launcher = os.getppid()
        self._program = threading.get_ident()
        self._clock = self._progressed_at = self._reported_at = 0.0
        self._events = -1
        self._grace = 0.0
        self._deadline: tuple[float, str, str] | None = None
        self._comm: Any = None
        self._hosts: tuple[str, ...] = ()
        self._heard_at: dict[int, float] = {}
        self._statuses: dict[int, Status] = {}
        self._sends: dict[int, Any] = {}
        self._departed: set[int] = set()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self.set_timeout(timeout)
        threading.Thread(target=self._watch, name="hvdtrain-watchdog", daemon=True).start()

    def set_timeout(self, seconds: float) -> None:
        """A timeout of 0 never ends the job."""
        with self._lock:
            self._timeout = seconds if seconds > 0 else math.inf
            self._interval = min(self._timeout / 10, 5.0)
            # The reports so far were spaced for the earlier timeout, so their gaps must not count as silence.
            self._heard_at = dict.fromkeys(self._heard_at, self._clock)

    @contextmanager
    def deadline(self, phase: str, advice: str = "") -> Iterator[None]:
        """End the job if a block, in which the ranks cannot report, outlasts the timeout."""
        self._deadline = (self._clock, phase, advice)
        try:
            yield
        finally:
            self._deadline = None

    def connect(self, comm: Any, rank: int, hosts: tuple[str, ...]) -> None:
        """Start reporting, over a communicator that nothing else uses. It is None in a world of one."""
        peers = range(1, len(hosts)) if rank == 0 else [0]
        with self._lock:
            self._rank = rank
            self._heard_at = dict.fromkeys(peers, self._clock)
            self._statuses = dict.fromkeys(peers, Status())
            self._comm, self._hosts = comm, hosts

    def disconnect(self) -> None:
        """Stop reporting, and receive the pending reports, as MPI_Finalize requires. Collective."""
        with self._lock:
            self._hosts = ()
        sends = [*self._sends.values(), *(self._comm.isend(_GOODBYE, peer) for peer in self._heard_at)]
        while len(self._departed) < len(self._heard_at) or not all(send.Test() for send in sends):
            self._receive()
            time.sleep(0.001)

    def close(self) -> None:
        self._closed.set()

    def fail(self, message: str, status: int) -> NoReturn:
        """End the job. Rank 0 prints the first failure that reaches it, so there is one message."""
        if self._rank != 0:
            failure.record(message)
            try:
                send = self._comm.isend((message, status), 0) if self._hosts else None
                give_up = time.monotonic() + _DELAY_SECONDS + report_delay(self._rank - 1) / 2
                while time.monotonic() < give_up:
                    if send is not None:
                        send.Test()
                    time.sleep(0.01)
            finally:
                failure.abort(message, status)
        failure.abort(message, status)

    def _watch(self) -> None:
        before = time.monotonic()
        while not self._closed.wait(_TICK_SECONDS):
            # Time in which this thread did not run is not counted: the whole job may have been suspended.
            now = time.monotonic()
            self._clock += min(now - before, 4 * _TICK_SECONDS)
            before = now
            try:
                self._check_launcher()
                self._check_deadline()
                with self._lock:
                    if self._hosts:
                        self._check_ranks()
            except Exception as error:
                time.sleep(report_delay(self._rank))
                reaper.watch(launcher_process())
                failure.abort(f"{self._name()}: lost touch with the other ranks: {error}", EXIT_FAILED)

    def _name(self) -> str:
        return f"rank {self._rank} on {socket.gethostname()}"

    def _check_launcher(self) -> None:
        if os.getppid() != self._launcher:
            failure.abort(f"{self._name()}: the launcher is gone", EXIT_FAILED, through_mpi=False)

    def _check_deadline(self) -> None:
        if (deadline := self._deadline) is None:
            return
        began, phase, advice = deadline
        limit = max(self._timeout, _MIN_DEADLINE_SECONDS)
        if self._clock - began > limit + report_delay(self._rank):
            message = f"stalled in {phase}: {self._name()} has waited {limit:g} s for the other ranks."
            for rank in stopped_neighbours():
                message += f" Frozen: rank {rank} on {socket.gethostname()}."
            reaper.watch(launcher_process())
            failure.abort(f"{message} {advice}".rstrip(), EXIT_FAILED, through_mpi=False)

    def _check_ranks(self) -> None:
        self._receive()
        # Imports are progress too: they can take long on a busy host or a shared file system.
        if self._events != (events := self._progress.events + len(sys.modules)):
            self._events, self._progressed_at = events, self._clock
        while self._progress.senders:
            if (peer := self._progress.senders.pop()) in self._heard_at:
                self._heard_at[peer] = self._clock
        if self._grace != self._progress.grace:
            self._grace = self._progress.grace
            self._heard_at = dict.fromkeys(self._heard_at, self._clock)
        if self._clock - self._reported_at < self._interval:
            return
        self._reported_at = self._clock
        own = self._status()
        for peer in self._heard_at:
            # At most one report is under way to a peer, so that none pile up for a frozen one.
            if peer not in self._sends or self._sends[peer].Test():
                self._sends[peer] = self._comm.isend(own, peer)
        verdict = self._find_silence()
        if verdict is None and self._rank == 0 and not self._departed:
            verdict = find_hang({0: own, **self._statuses}, self._hosts, self._timeout)
        if verdict is not None:
            reaper.watch(launcher_process())
            failure.abort(verdict, EXIT_FAILED)

    def _find_silence(self) -> str | None:
        limit = max(self._timeout, _MIN_SILENCE_SECONDS)
        silences = {
            peer: self._clock - heard_at - max(self._grace, self._statuses[peer].grace)
            for peer, heard_at in self._heard_at.items()
            if peer not in self._departed
        }
        delay = report_delay(self._rank) + 2 * self._interval * min(self._rank, 2)
        if max(silences.values(), default=0) <= limit + delay:
            return None
        # Ranks behind one cut link sent their last reports at different moments.
        silent = {peer: self._statuses[peer] for peer, silence in silences.items() if silence > limit / 2}
        return describe_silence(silent, self._hosts, limit)

    def _receive(self) -> None:
        from mpi4py import MPI

        sender = MPI.Status()
        misses = 0
        # A probe that finds nothing still makes MPI process the network, so the next probe may find a
        # message.
        while self._comm is not None and misses < 3:
            probed = self._comm.improbe(status=sender)
            if probed is None:
                misses += 1
                continue
            peer = sender.Get_source()
            # A blocking recv would never return if the peer froze in the middle of a message.
            message = self._complete(probed.irecv())
            if isinstance(message, Status):
                self._statuses[peer], self._heard_at[peer] = message, self._clock
                self._progress.worker_interrupted |= message.interrupted
            elif message == _GOODBYE:
                self._departed.add(peer)
            else:
                failure.abort(*message)

    def _complete(self, request: Any) -> Any:
        give_up = time.monotonic() + max(self._timeout, _MIN_SILENCE_SECONDS)
        while not (outcome := request.test())[0]:
            if time.monotonic() > give_up:
                raise TimeoutError("a report broke off")
            time.sleep(0.001)
        return outcome[1]

    def _status(self) -> Status:
        progress = self._progress
        idle = self._clock - self._progressed_at
        return Status(
            phase=progress.phase,
            beats=progress.beats,
            idle=idle,
            waiting=progress.is_waiting,
            paused=progress.paused,
            slow_work="".join(progress.slow_work[-1:]),
            grace=progress.grace,
            place=self._place() if idle > self._timeout / 2 else "",
            interrupted=progress.is_worker and signals.received(),
        )

    def _place(self) -> str:
        """Describe the main thread's innermost frames, skipping those of libraries if there are others."""
        frames = traceback.extract_stack(sys._current_frames().get(self._program))
        own = [frame for frame in frames if not _is_library_file(frame.filename)] or frames
        return " < ".join(f"{Path(f.filename).name}:{f.lineno} {f.name}" for f in reversed(own[-3:]))


def _is_library_file(filename: str) -> bool:
    parts = ("/tensorflow/python/", "/keras/src/", "/hvdtrain/cluster/", "/threading.py", "/contextlib.py")
    return any(part in filename for part in parts)
