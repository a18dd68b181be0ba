"""Point-to-point messages among a group of ranks, for one bucket or one collective at a time."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Generator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np

from hvdtrain.exchange.meter import Meter

#: A peer's rank in the world, and the bytes to send to it or to fill from it.
Message = tuple[int, np.ndarray]


@dataclass
class Until:
    """A coroutine awaits this to suspend itself. The transport resumes it when `event` has completed."""

    event: Any

    def __await__(self) -> Generator[Any, None, None]:
        yield self.event


class Transport(ABC):
    """One rank's means of running coroutines side by side, and of moving their messages."""

    def __init__(self, rank: int, hosts: Sequence[str], ring: Sequence[int]) -> None:
        self.rank, self.hosts, self.ring = rank, hosts, ring
        self._tags = 0

    def new_tag(self) -> int:
        """Tags keep concurrent buckets apart. All ranks must ask for theirs in the same order."""
        self._tags += 1
        return self._tags

    @abstractmethod
    def start(self, coroutine: Coroutine[Any, Any, Any], *, background: bool = True) -> Future:
        """Start a coroutine. If `background` is false, it may not run until the caller waits for it."""

    @abstractmethod
    def wait(self, future: Future) -> Any: ...

    @abstractmethod
    def post(self, sends: list[Message], receives: list[Message], tag: int) -> Until: ...

    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return self.wait(self.start(coroutine, background=False))

    async def compute(self, function: Callable[[], Any]) -> Any:
        return function()


@dataclass
class Channel:
    """Messages within a group of ranks, whose ranks in the world are listed in `members`.

    `rank`, and the keys that `transfer` takes, are positions in `members` and not ranks in the world.
    """

    transport: Transport
    members: Sequence[int]
    tag: int
    meter: Meter
    bucket: int = 0

    def __post_init__(self) -> None:
        self.rank = self.members.index(self.transport.rank)
        self.size = len(self.members)

    async def transfer(
        self, *, send: Mapping[int, np.ndarray] | None = None, receive: Mapping[int, np.ndarray] | None = None
    ) -> None:
        """Move contiguous arrays as bytes, all at once. Empty ones are skipped on both sides."""
        start, sends, receives = time.perf_counter(), self._messages(send), self._messages(receive)
        if sends or receives:
            self.meter.bytes_sent += sum(data.size for _, data in sends)
            await self.transport.post(sends, receives, self.tag)
            self.meter.record("transfer", self.bucket, start, time.perf_counter())

    async def compute(self, name: str, function: Callable[..., Any], *args: Any) -> Any:
        def timed() -> Any:
            start = time.perf_counter()
            result = function(*args)
            self.meter.record(name, self.bucket, start, time.perf_counter())
            return result

        return await self.transport.compute(timed)

    def _messages(self, arrays: Mapping[int, np.ndarray] | None) -> list[Message]:
        items = (arrays or {}).items()
        return [(self.members[at], array.reshape(-1).view(np.uint8)) for at, array in items if array.size]
