"""The ranks of a job, and the small collectives that keep them in step."""

import logging
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from itertools import groupby
from typing import Any, TypeVar

from hvdtrain.cluster import signals, supervised
from hvdtrain.cluster.progress import Progress
from hvdtrain.errors import HvdtrainError, InputError

T = TypeVar("T")
E = TypeVar("E", bound=Exception)
log = logging.getLogger(__name__)

_READY_TAG = 32001
_OBJECT_TAG = 32002
_SHORTEST_SLEEP, _LONGEST_SLEEP = 1e-4, 5e-3
#: Poll for this long before sleeping. Each test advances a collective by only one round, so it takes a few
#: tests to complete even when all of its messages have arrived.
_SPIN_SECONDS = 2e-4


class World:
    """This rank's view of the job. `World()` is a world of one, with no MPI.

    Every rank must call the collectives in the same order, from one thread. They take any picklable
    object, of any size, and sleep while they wait.
    """

    def __init__(self, comm: Any = None, progress: Progress | None = None) -> None:
        self.comm = comm
        self.progress = progress = progress or Progress()
        self.heartbeat, self.long_phase = progress.heartbeat, progress.long_phase
        self.pause_watchdog, self.waiting = progress.pause_watchdog, progress.waiting
        self.rank: int = 0 if comm is None else comm.Get_rank()
        self.size: int = 1 if comm is None else comm.Get_size()
        self.is_chief = self.rank == 0
        #: True on rank 0 while the others wait for its `on_chief`.
        self.is_in_chief_section = False
        #: True on rank 0 under `hvdtrain run`, except while its workers run a function together with it.
        self.workers_are_idle = False
        #: The gradient exchange calls this during a long wait, to check that the other ranks will ever
        #: arrive.
        self.on_long_wait: Callable[[], object] | None = None
        #: Every wait for other ranks calls this. Under `hvdtrain run` it raises if a worker has failed.
        self.on_any_wait: Callable[[], object] | None = None
        self.host = socket.gethostname()
        self._hooks: list[Callable[[], object]] = []
        if comm is not None:
            from mpi4py.util import pkl5

            self._objects = pkl5.Intracomm(comm)
            self._ending = comm.Dup()
        self.hosts: tuple[str, ...] = tuple(self.allgather(self.host))
        self.local_rank = self.hosts[: self.rank].count(self.host)
        self.local_size = self.hosts.count(self.host)
        self.ring = ring_order(self.hosts)

    @property
    def interrupted(self) -> bool:
        """Whether a signal has reached this rank or one of its workers, or its supervisor asks it to stop."""
        return signals.received() or self.progress.worker_interrupted or supervised.asked_to_stop()

    @cached_property
    def background(self) -> "World":
        """A copy of this world for a second thread. The watchdog ignores it. Its first use is collective."""
        return World(self.comm.Dup() if self.size > 1 else None)

    def on_shutdown(self, hook: Callable[[], object]) -> None:
        """Call `hook` after all ranks have finished and before MPI ends. The newest hook runs first."""
        self._hooks.append(hook)

    def run_shutdown_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop()()

    def barrier(self) -> None:
        if self.workers_are_idle:
            raise HvdtrainError("only rank 0 runs this script, so it needs hvd.init() before any collective")
        if self.size > 1:
            self.sleep_until(self.comm.Ibarrier())

    def barrier_at_end(self) -> None:
        """Wait for every rank to finish. Unlike `barrier`, this never matches another collective."""
        if self.size > 1:
            self.sleep_until(self._ending.Ibarrier())

    # MPI's blocking calls busy-wait. So each method below first sleeps until its peers have arrived.

    def broadcast(self, value: T, root: int = 0) -> T:
        """Return the root's value on every rank."""
        if self.size == 1:
            return value
        self.barrier()
        result: Any = self._objects.bcast(value if self.rank == root else None, root)
        return value if self.rank == root else result

    def allgather(self, value: T) -> list[T]:
        """Return every rank's value, by rank."""
        if self.size == 1:
            return [value]
        # Gather and broadcast, because pkl5's allgather sends a message for every pair of ranks.
        return self.broadcast(self.gather(value))

    def allgather_on_host(self, value: T) -> list[T]:
        """Return the values of the ranks on this host, by local rank. All hosts must take part."""
        everyone = zip(self.allgather(value), self.hosts, strict=True)
        return [each for each, host in everyone if host == self.host]

    def warn(self, applies: bool, message: str) -> None:
        """Warn once, on rank 0, with `%s` standing for the ranks to which the message applies."""
        if ranks := [rank for rank, flag in enumerate(self.gather(applies)) if flag]:
            log.warning(message, name_ranks(ranks, self.hosts))

    def gather(self, value: T) -> list[T]:
        """Return every rank's value on rank 0, and an empty list elsewhere."""
        if self.size == 1:
            return [value]
        self.barrier()
        return self._objects.gather(value) or []

    def send(self, value: object, to: int) -> None:
        """Send to another rank, and return once it has called `receive`."""
        self.sleep_until(self.comm.Issend(b"", to, _READY_TAG))
        self._objects.send(value, to, _OBJECT_TAG)

    def receive(self, source: int) -> Any:
        self.sleep_until(self.comm.Irecv(bytearray(), source, _READY_TAG))
        return self._objects.recv(None, source, _OBJECT_TAG)

    def sleep_until(self, request: Any) -> None:
        """Wait for an MPI request without holding a core."""
        self.wait_for(request.Test)

    def wait_for(self, poll: Callable[[], T], spin_seconds: float = _SPIN_SECONDS) -> T:
        """Call `poll` until it returns something true, and return that."""
        if result := poll():
            self.progress.events += 1
            return result
        began = time.monotonic()
        with self.waiting():
            while not (result := poll()):
                if (waited := time.monotonic() - began) > spin_seconds:
                    if self.on_any_wait:
                        self.on_any_wait()
                    time.sleep(min(_SHORTEST_SLEEP + waited / 10, _LONGEST_SLEEP))
        return result

    def on_chief(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone. Every rank gets its result, or its HvdtrainError."""
        result: Any = None
        error = None
        if self.is_chief:
            self.is_in_chief_section = True
            try:
                with self.long_phase("rank 0's own work"):
                    result = work()
            except HvdtrainError as caught:
                error = caught
            finally:
                self.is_in_chief_section = False
        result, packed = self.broadcast((result, _pack(error)))
        if packed:
            raise _agreed(*packed) from error
        return result

    @contextmanager
    def raise_together(self) -> Iterator[None]:
        """Raise any rank's HvdtrainError on all ranks, at the end of a block that has no collectives."""
        error = None
        try:
            yield
        except HvdtrainError as caught:
            error = caught
        failures = {rank: packed for rank, packed in enumerate(self.allgather(_pack(error))) if packed}
        if failures:
            kind, message = first = next(iter(failures.values()))
            ranks = [rank for rank, packed in failures.items() if packed == first]
            if len(ranks) < self.size:
                message = f"{name_ranks(ranks, self.hosts)}: {message}"
            raise _agreed(kind, message) from error

    def require_same(self, values: Mapping[str, object]) -> None:
        """Refuse to go on unless every rank has the same values as rank 0."""
        everyone = self.gather(dict(values))
        message = self.broadcast(_differences(everyone, self.hosts) if self.is_chief else "")
        if message:
            raise _agreed(InputError, message)


def ring_order(hosts: tuple[str, ...]) -> tuple[int, ...]:
    """Order the ranks host by host, so that a ring crosses the network once per host."""
    place = {host: index for index, host in enumerate(dict.fromkeys(hosts))}
    return tuple(sorted(range(len(hosts)), key=lambda rank: place[hosts[rank]]))


def name_ranks(ranks: Iterable[int], hosts: tuple[str, ...]) -> str:
    """Return text such as `rank 1 on a, ranks 4-6 on b`."""
    by_host: dict[str, list[int]] = {}
    for rank in sorted(ranks):
        by_host.setdefault(hosts[rank], []).append(rank)
    names = []
    for host, local in by_host.items():
        runs = [[rank for _, rank in run] for _, run in groupby(enumerate(local), lambda p: p[1] - p[0])]
        text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
        names.append(f"rank{'s' * (len(local) > 1)} {text} on {host}")
    return ", ".join(names)


def is_agreed(error: BaseException) -> bool:
    """Whether every rank raised this error together, so that the job can end without an abort."""
    return getattr(error, "agreed", False)


def agreed(error: E) -> E:
    """Mark an error that every rank is about to raise."""
    vars(error)["agreed"] = True
    return error


def _agreed(kind: type[HvdtrainError], message: str) -> HvdtrainError:
    # Bypass the constructor, because a subclass's may take other arguments.
    return agreed(kind.__new__(kind, message))


def _pack(error: HvdtrainError | None) -> tuple[type[HvdtrainError], str] | None:
    return None if error is None else (type(error), str(error))


def _differences(everyone: list[dict[str, object]], hosts: tuple[str, ...]) -> str:
    lines = []
    for key in dict.fromkeys(key for values in everyone for key in values):
        groups: dict[str, list[int]] = {}
        for rank, values in enumerate(everyone):
            groups.setdefault(str(values.get(key, "missing")), []).append(rank)
        if len(groups) > 1:
            sides = (f"{value[:200]} ({name_ranks(ranks, hosts)})" for value, ranks in groups.items())
            lines.append(f"  {key}: {' but '.join(sides)}")
    return "\n".join(["the ranks must agree, but these differ:", *lines]) if lines else ""
