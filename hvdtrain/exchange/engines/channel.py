"""Point-to-point messages among a group of ranks, for one bucket or one collective at a time."""

import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from mpi4py import MPI

from hvdtrain.cluster import World
from hvdtrain.exchange.engines.meter import Meter
from hvdtrain.exchange.engines.poller import Poller, Until

T = TypeVar("T")

# MPI 3 counts a message's bytes in a C int.
_LONGEST_MESSAGE = 1 << 30


class Network:
    """A private communicator and its polling thread. Creating one is collective."""

    def __init__(self, world: World, cores: int) -> None:
        assert world.comm is not None
        self.world = world
        self.comm = world.comm.Dup()
        self.poller = Poller(cores)
        self._tags = 0
        world.on_shutdown(self.poller.close)

    def new_tag(self) -> int:
        """Tags keep concurrent buckets apart. All ranks must ask for theirs in the same order."""
        self._tags += 1
        return self._tags

    def wait(self, outcomes: Sequence[Future]) -> list[Any]:
        with self.world.waiting():
            return self.poller.wait(outcomes)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return self.wait([self.poller.start(coroutine)])[0]


@dataclass
class Channel:
    """`rank` and the keys of `transfer` are places in `members`, which lists ranks of the world."""

    network: Network
    members: Sequence[int]
    tag: int
    meter: Meter
    bucket: int = 0

    def __post_init__(self) -> None:
        self.rank = self.members.index(self.network.world.rank)
        self.size = len(self.members)

    async def transfer(
        self, *, send: Mapping[int, np.ndarray] | None = None, receive: Mapping[int, np.ndarray] | None = None
    ) -> None:
        """Move contiguous arrays as bytes, all at once. Empty ones are skipped on both sides."""
        start, comm = time.perf_counter(), self.network.comm
        requests = self._post(comm.Irecv, receive or {}) + self._post(comm.Isend, send or {})
        if requests:
            self.meter.bytes_sent += sum(array.nbytes for array in (send or {}).values())
            await Until(requests)
            self.meter.record("transfer", self.bucket, start, time.perf_counter())

    async def compute(self, name: str, function: Callable[..., Any], *args: Any) -> Any:
        def timed() -> Any:
            start = time.perf_counter()
            result = function(*args)
            self.meter.record(name, self.bucket, start, time.perf_counter())
            return result

        return await self.network.poller.compute(timed)

    def _post(self, call: Callable[..., MPI.Request], arrays: Mapping[int, np.ndarray]) -> list[MPI.Request]:
        return [
            call(array.reshape(-1).view(np.uint8)[at : at + _LONGEST_MESSAGE], self.members[place], self.tag)
            for place, array in arrays.items()
            for at in range(0, array.nbytes, _LONGEST_MESSAGE)
        ]
