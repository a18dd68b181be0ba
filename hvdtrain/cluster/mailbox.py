"""Messages of any size from one rank to another, in order, with no round trip."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from hvdtrain.cluster import library
from hvdtrain.cluster.world import World

#: The tags of a message's last segment, of its other segments, and of an empty message for flow control.
_LAST, _MORE, _PACE = range(3)
#: A sender can get at most twice this many messages ahead of its receiver. That bounds the memory in which
#: MPI holds unread messages.
_MESSAGES_PER_PACE = 32
#: MPI 3 counts a message's bytes in a C int.
_LONGEST_SEGMENT = 1 << 30


class Mailbox:
    """One rank's end of the messages between all ranks.

    Creating a mailbox is collective. Only one thread at a time may send, and only one may receive.
    """

    def __init__(self, world: World) -> None:
        self._world, self._comm, self._mpi = world, world.comm.Dup(), library.load()
        self._sent: Counter[int] = Counter()
        self._paces: dict[int, Any] = {}

    def send(self, messages: Mapping[int, bytes], *, has_flow_control: bool = True) -> None:
        """Send each rank its message. Return once MPI can finish delivering them without this thread."""
        world, requests = self._world, []
        for rank, message in messages.items():
            most = _LONGEST_SEGMENT if world.hosts[rank] == world.host else library.SEGMENT_BYTES
            self._sent[rank] += 1
            if has_flow_control and self._sent[rank] % _MESSAGES_PER_PACE == 0:
                # A synchronous send completes only when the receiver has read all earlier messages. So
                # waiting for the previous one keeps this sender from running far ahead.
                requests += [self._paces[rank]] if rank in self._paces else []
                self._paces[rank] = self._comm.Issend(b"", rank, _PACE)
            for start in range(0, len(message), most):
                tag = _MORE if start + most < len(message) else _LAST
                requests.append(self._comm.Isend(memoryview(message)[start : start + most], rank, tag))
        for request in requests:
            world.sleep_until(request)

    def receive(self, source: int, *, spin_seconds: float = 0.0) -> bytearray:
        """Wait for a rank's next message. Busy-wait for the first `spin_seconds`, for a lower latency."""
        world, status, segments = self._world, self._mpi.Status(), []
        while True:
            probed = world.wait_for(lambda: self._comm.Improbe(source, status=status), spin_seconds)
            segments.append(bytearray(status.Get_count()))
            world.sleep_until(probed.Irecv(segments[-1]))
            world.progress.received_from(source)
            if status.Get_tag() == _LAST:
                return segments[0] if len(segments) == 1 else bytearray().join(segments)

    def sender(self) -> int | None:
        """Return a rank whose message has begun to arrive, or None if there is none."""
        status = self._mpi.Status()
        return status.Get_source() if self._comm.Iprobe(status=status) else None

    def close(self) -> None:
        """Complete all sends, as MPI_Finalize requires. The receivers must have read all their messages."""
        for request in self._paces.values():
            self._world.sleep_until(request)
