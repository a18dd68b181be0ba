"""The transport over MPI. A background thread polls the requests, unless a waiting caller does so itself."""

import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from mpi4py import MPI

from hvdtrain.cluster import World
from hvdtrain.cluster.library import SEGMENT_BYTES
from hvdtrain.exchange.transport.channel import Message, Transport, Until

# Seconds between polls. Under backprop every wake-up is taken from the computation, and the kernel's
# socket buffers keep the link busy meanwhile. Once a caller waits, only latency matters.
BACKGROUND_PAUSE = 1e-3
WAITING_PAUSE = 5e-5
# A waiting caller polls for this long before it first sleeps. That covers a small exchange on a fast link.
_SPIN_SECONDS = 3e-4
# After waiting for this long, a caller runs the world's checks that the other ranks will arrive.
_LONG_SECONDS = 5e-3
# The codecs are bound by memory bandwidth, which a few threads exhaust.
MOST_WORKERS = 4
# MPI 3 counts a message's bytes in a C int.
_LONGEST_MESSAGE = 1 << 30


@dataclass
class _Task:
    coroutine: Coroutine[Any, Any, Any]
    future: Future = field(default_factory=Future)
    requests: int = 0


class MpiTransport(Transport):
    """Creating one is collective. After an error in any coroutine, every wait raises that error."""

    def __init__(self, world: World, cores: int) -> None:
        super().__init__(world.rank, world.hosts, world.ring)
        self._world, self._comm = world, world.comm.Dup()
        self._workers = ThreadPoolExecutor(min(cores, MOST_WORKERS), "hvdtrain-codec") if cores > 1 else None
        # Not a SimpleQueue: in Python 3.11 its `get` sleeps forever if the timeout ends at the wrong moment.
        self._wake = threading.Event()
        self._ready: deque[_Task] = deque()
        self._requests: list[MPI.Request] = []
        #: For each request, its task, and the peer if it is a receive.
        self._owners: list[tuple[_Task, int | None]] = []
        #: Held by the thread that is advancing tasks and polling requests.
        self._driving = threading.Lock()
        self._waiters: set[int] = set()
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._work, name="hvdtrain-exchange", daemon=True)
        self._thread.start()
        world.on_shutdown(self._close)

    def start(self, coroutine: Coroutine[Any, Any, Any], *, background: bool = True) -> Future:
        self._ready.append(task := _Task(coroutine))
        if background:
            self._wake.set()
        return task.future

    def wait(self, future: Future) -> Any:
        if not future.done():
            self._waiters.add(threading.get_ident())
            try:
                with self._world.waiting():
                    self._drive_until(future)
            finally:
                self._waiters.discard(threading.get_ident())
                if self._ready or self._requests:
                    self._wake.set()
        if self._error:
            raise self._error
        return future.result()

    def post(self, sends: list[Message], receives: list[Message], tag: int) -> Until:
        """Between hosts a message travels in segments, each of which tells the watchdog of progress."""
        requests = []
        for call, messages in ((self._comm.Irecv, receives), (self._comm.Isend, sends)):
            for peer, data in messages:
                most = _LONGEST_MESSAGE if self.hosts[peer] == self._world.host else SEGMENT_BYTES
                source = peer if messages is receives else None
                requests += [
                    (call(data[at : at + most], peer, tag), source) for at in range(0, data.size, most)
                ]
        return Until(requests)

    async def compute(self, function: Callable[[], Any]) -> Any:
        """Call `function` on a worker thread where the rank has cores for one, else right here."""
        if self._workers is None:
            return function()
        job = self._workers.submit(function)
        await Until(job)
        return job.result()

    def _close(self) -> None:
        self._error = self._error or RuntimeError("the exchange has been shut down")
        self._wake.set()
        self._thread.join()
        if self._workers:
            self._workers.shutdown()

    def _work(self) -> None:
        while not self._error:
            if self._waiters or not self._drive():
                self._wake.wait(BACKGROUND_PAUSE if self._requests and not self._waiters else None)
                self._wake.clear()

    def _drive_until(self, future: Future) -> None:
        """Poll on the caller's thread, because switching threads would cost more than a small exchange."""
        began = time.perf_counter()
        while not (self._error or future.done()):
            if not self._drive() and (waited := time.perf_counter() - began) > _SPIN_SECONDS:
                for check in (self._world.on_long_wait, self._world.on_any_wait):
                    if waited > _LONG_SECONDS and check:
                        check()
                time.sleep(WAITING_PAUSE)

    def _drive(self) -> bool:
        """Advance a task, and poll. Return whether there may be more to do at once."""
        with self._driving:
            try:
                if advances := bool(self._ready):
                    self._advance(self._ready.popleft())
                self._poll()
            except BaseException as error:
                self._error = error
        return advances or bool(self._ready)

    def _schedule(self, task: _Task) -> None:
        self._ready.append(task)
        self._wake.set()

    def _advance(self, task: _Task) -> None:
        try:
            event = task.coroutine.send(None)
        except StopIteration as end:
            task.future.set_result(end.value)
            return
        if isinstance(event, Future):
            event.add_done_callback(lambda _: self._schedule(task))
        else:
            task.requests = len(event)
            self._requests += [request for request, _ in event]
            self._owners += [(task, source) for _, source in event]

    def _poll(self) -> None:
        # One test per wake-up: under mpi_yield_when_idle, each idle test gives away a whole time slice.
        finished = MPI.Request.Testsome(self._requests) if self._requests else None
        for index in sorted(finished or (), reverse=True):
            del self._requests[index]
            task, source = self._owners.pop(index)
            if source is not None:
                self._world.progress.received_from(source)
            task.requests -= 1
            if not task.requests:
                # Run it before buckets that have not begun, as a peer may be waiting for its next message.
                self._ready.appendleft(task)
