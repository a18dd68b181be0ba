"""The one thread that drives the exchange's MPI requests. It sleeps between polls."""

import threading
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from mpi4py import MPI

# Seconds between polls. Under backprop every wake-up is taken from the computation, and the kernel's
# socket buffers keep the link busy meanwhile. Once a caller waits, only latency matters.
BACKGROUND_PAUSE = 1e-3
WAITING_PAUSE = 5e-5
# The codecs are bound by memory bandwidth, which a few threads exhaust.
MOST_WORKERS = 4


@dataclass
class _Task:
    coroutine: Coroutine[Any, Any, Any]
    outcome: Future = field(default_factory=Future)
    requests: int = 0


@dataclass
class Until:
    """Awaiting this suspends a task until the requests, or the worker's job, have completed."""

    event: list[MPI.Request] | Future

    def __await__(self) -> Generator[Any, None, None]:
        yield self.event


class Poller:
    """Runs coroutines side by side. After an error in any of them, every wait raises that error."""

    def __init__(self, cores: int) -> None:
        self._workers = ThreadPoolExecutor(min(cores, MOST_WORKERS), "hvdtrain-codec") if cores > 1 else None
        # Not a SimpleQueue: in Python 3.11 its `get` sleeps forever if the timeout ends at the wrong moment.
        self._wake = threading.Event()
        self._ready: deque[_Task] = deque()
        self._requests: list[MPI.Request] = []
        self._owners: list[_Task] = []
        self._changed = threading.Condition()
        self._waiters = 0
        self._error: BaseException | None = None
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="hvdtrain-exchange", daemon=True)
        self._thread.start()

    def start(self, coroutine: Coroutine[Any, Any, Any]) -> Future:
        task = _Task(coroutine)
        self._schedule(task)
        return task.outcome

    def wait(self, outcomes: Iterable[Future]) -> list[Any]:
        pending = list(outcomes)
        with self._changed:
            self._waiters += 1
            self._wake.set()
            self._changed.wait_for(lambda: self._error or all(outcome.done() for outcome in pending))
            self._waiters -= 1
        if self._error:
            raise self._error
        return [outcome.result() for outcome in pending]

    async def compute(self, function: Callable[[], Any]) -> Any:
        """Call `function` on a worker thread where the rank has cores for one, else right here."""
        if self._workers is None:
            return function()
        job = self._workers.submit(function)
        await Until(job)
        return job.result()

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join()
        if self._workers:
            self._workers.shutdown()

    def _run(self) -> None:
        failure: BaseException = RuntimeError("the exchange has been shut down")
        try:
            while not self._closed:
                if self._ready:
                    self._advance(self._ready.popleft())
                else:
                    self._sleep()
                self._poll()
        except BaseException as error:
            failure = error
        with self._changed:
            self._error = failure
            self._changed.notify_all()

    def _schedule(self, task: _Task) -> None:
        self._ready.append(task)
        self._wake.set()

    def _sleep(self) -> None:
        pause = WAITING_PAUSE if self._waiters else BACKGROUND_PAUSE
        self._wake.wait(pause if self._requests else None)
        self._wake.clear()

    def _advance(self, task: _Task) -> None:
        try:
            event = task.coroutine.send(None)
        except StopIteration as end:
            with self._changed:
                task.outcome.set_result(end.value)
                self._changed.notify_all()
            return
        if isinstance(event, Future):
            event.add_done_callback(lambda _: self._schedule(task))
        else:
            task.requests = len(event)
            self._requests += event
            self._owners += [task] * len(event)

    def _poll(self) -> None:
        # One test per wake-up: under mpi_yield_when_idle, each idle test gives away a whole time slice.
        finished = MPI.Request.Testsome(self._requests) if self._requests else None
        for index in sorted(finished or (), reverse=True):
            del self._requests[index]
            task = self._owners.pop(index)
            task.requests -= 1
            if not task.requests:
                # Ahead of buckets not yet begun: a peer may be waiting for this one's next hop.
                self._ready.appendleft(task)
