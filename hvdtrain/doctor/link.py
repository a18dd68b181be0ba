"""Check a sum over all ranks, and measure the link between them."""

import statistics
import time
from dataclasses import dataclass

import numpy as np

from hvdtrain.cluster.world import World

_SUM_VALUES = 100_003
_PINGS = 100
_SMALLEST_BYTES, _LARGEST_BYTES = 1 << 18, 1 << 25
_ENOUGH_SECONDS = 0.2
_TRIALS = 3


@dataclass(frozen=True)
class Link:
    """`wrong_ranks` got a wrong sum. Latency is one way, from rank 0 to `far_rank`."""

    wrong_ranks: list[int]
    far_rank: int
    latency_seconds: float
    bytes_per_second: float


def measure_link(world: World) -> Link:
    """Check an allreduce, and measure latency and bandwidth. Collective, and needs two ranks or more."""
    comm = world.comm.Dup()
    world.heartbeat("checking a sum")
    # Whole numbers make the sum exact in any order. They differ by position and by rank, so that data which
    # arrive in the wrong place change the result.
    pattern = np.arange(_SUM_VALUES, dtype=np.float64)
    total = np.empty_like(pattern)
    comm.Allreduce(pattern * (world.rank + 1), total)
    correct = world.allgather(np.array_equal(total, pattern * (world.size * (world.size + 1) // 2)))

    world.heartbeat("measuring latency")
    far = next((rank for rank, host in enumerate(world.hosts) if host != world.hosts[0]), 1)
    trips, byte = [], bytearray(1)
    for _ in range(_PINGS if world.rank in (0, far) else 0):
        began = time.perf_counter()
        if world.is_chief:
            comm.Send(byte, far)
            comm.Recv(byte, far)
        else:
            comm.Recv(byte, 0)
            comm.Send(byte, 0)
        trips.append(time.perf_counter() - began)
        world.heartbeat("measuring latency")
    latency = world.broadcast(statistics.median(trips) / 2 if trips else 0.0)

    place = world.ring.index(world.rank)
    after, before = world.ring[(place + 1) % world.size], world.ring[place - 1]

    def pass_on(size: int) -> float:
        """Time every rank sending to its neighbour in the ring at once, as in training."""
        world.heartbeat("measuring bandwidth")
        outgoing, incoming = np.ones(size, np.uint8), np.ones(size, np.uint8)
        comm.Barrier()
        began = time.perf_counter()
        comm.Sendrecv(outgoing, after, recvbuf=incoming, source=before)
        return max(world.allgather(time.perf_counter() - began))

    size = _SMALLEST_BYTES
    while size < _LARGEST_BYTES and pass_on(size) < _ENOUGH_SECONDS:
        size *= 2
    bandwidth = size / statistics.median(pass_on(size) for _ in range(_TRIALS))
    comm.Free()
    return Link([rank for rank, right in enumerate(correct) if not right], far, latency, bandwidth)
