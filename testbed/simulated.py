"""Hundreds of ranks in one process, to test routes at scale and to count what they send.

A send completes only once its receive is posted, as MPI allows, so a route that relies on buffering fails.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hvdtrain.cluster.world import ring_order
from hvdtrain.exchange.transport.channel import Message, Transport, Until


@dataclass
class _Task:
    owner: "SimulatedTransport"
    coroutine: Coroutine[Any, Any, Any]
    future: Future = field(default_factory=Future)
    unmatched: int = 0
    #: The length of the longest chain of messages that has led to this task's present state.
    rounds: int = 0


class SimulatedNetwork:
    """A transport for each entry of `hosts`. Start all ranks' work first: any `wait` then runs it.

    If `dry`, messages are matched and counted, but no value is touched, so a model of any size fits.
    """

    def __init__(self, hosts: Sequence[str], *, dry: bool = False) -> None:
        self.dry = dry
        ring = ring_order(tuple(hosts))
        self.ranks = [SimulatedTransport(self, rank, hosts, ring) for rank in range(len(hosts))]
        self.ready: deque[_Task] = deque()
        #: By sender, receiver and tag: the sends, and the receives, that await their counterpart.
        self._posted: dict[tuple[int, int, int], tuple[list, list]] = defaultdict(lambda: ([], []))

    def advance(self) -> None:
        if not self.ready:
            raise RuntimeError(f"deadlock: unmatched (sender, receiver, tag): {list(self._posted)[:5]}")
        task = self.ready.popleft()
        try:
            sends, receives, tag = task.coroutine.send(None)
        except StopIteration as end:
            task.owner.rounds = max(task.owner.rounds, task.rounds)
            task.future.set_result(end.value)
            return
        rank, rounds, task.unmatched = task.owner.rank, task.rounds, len(sends) + len(receives)
        for peer, data in sends:
            self._match((rank, peer, tag), 0, (task, data, rounds))
        for peer, data in receives:
            self._match((peer, rank, tag), 1, (task, data, rounds))

    def _match(self, key: tuple[int, int, int], side: int, entry: tuple[_Task, np.ndarray, int]) -> None:
        sends, receives = queues = self._posted[key]
        queues[side].append(entry)
        if sends and receives:
            (sender, data, rounds), (receiver, buffer, _) = sends.pop(0), receives.pop(0)
            if not self.dry or buffer.size != data.size:
                buffer.data[:] = data.data  # Unlike NumPy, a memoryview refuses any other length.
            receiver.rounds = max(receiver.rounds, rounds + 1)
            for task in (sender, receiver):
                task.unmatched -= 1
                if not task.unmatched:
                    self.ready.append(task)
            if not (sends or receives):
                del self._posted[key]


class SimulatedTransport(Transport):
    """Counts what its rank has sent. `rounds` is how often the slowest of its sums paid the latency."""

    def __init__(self, network: SimulatedNetwork, rank: int, hosts: Sequence[str], ring: Sequence[int]):
        super().__init__(rank, hosts, ring)
        self._network = network
        self.messages = self.bytes_sent = self.bytes_between_hosts = self.rounds = 0

    def start(self, coroutine: Coroutine[Any, Any, Any], *, background: bool = True) -> Future:
        self._network.ready.append(task := _Task(self, coroutine))
        return task.future

    def wait(self, future: Future) -> Any:
        while not future.done():
            self._network.advance()
        return future.result()

    async def compute(self, function: Callable[[], Any]) -> Any:
        return True if self._network.dry else function()

    def post(self, sends: list[Message], receives: list[Message], tag: int) -> Until:
        self.messages += len(sends)
        for peer, data in sends:
            self.bytes_sent += data.size
            self.bytes_between_hosts += data.size * (self.hosts[peer] != self.hosts[self.rank])
        return Until((sends, receives, tag))
