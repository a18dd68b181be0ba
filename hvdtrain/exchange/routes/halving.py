"""The uncompressed sum in few rounds: halve and add between pairs of ranks, then double back.

It takes 2 log2(N) - 1 rounds, where the ring takes 2 (N - 1), and sends as many bytes. Ranks beyond a power
of two hand their values to a neighbour and get the sum from it, which costs two more rounds.
"""

from functools import partial

import numpy as np

from hvdtrain.exchange.routes.base import Route
from hvdtrain.exchange.transport.channel import Channel

#: Where the ring's messages would hold fewer values than this, latency costs more than their bytes.
_SHORT_MESSAGE = 1 << 14


def suits(values: int, ranks: int) -> bool:
    """Whether halving beats the ring. On three ranks it does not: it saves one round, but sends more."""
    return ranks != 3 and values < _SHORT_MESSAGE * ranks


class Halving(Route):
    async def sum(self, source: np.ndarray, out: np.ndarray) -> bool:
        channel = self.channel(self.transport.ring)
        await halving_allreduce(channel, source, out)
        return await channel.compute("reduce", lambda: bool(np.isfinite(out[: self.bucket.checked]).all()))


async def halving_allreduce(
    channel: Channel, source: np.ndarray, out: np.ndarray, op: np.ufunc = np.add
) -> None:
    """Neighbours in the channel pair up first, so the largest messages stay within a host."""
    rank, paired = channel.rank, 1 << (channel.size.bit_length() - 1)
    spare = channel.size - paired
    if rank < 2 * spare and rank % 2:
        await channel.transfer(send={rank - 1: source})
        await channel.transfer(receive={rank - 1: out})
        return

    async def add(peer: int, leaving: np.ndarray, total: np.ndarray) -> None:
        term = np.empty_like(total)
        await channel.transfer(send={peer: leaving}, receive={peer: term})
        # Both peers must use the same order of operands, because the minimum of 0 and -0 depends on it.
        first, second = (total, term) if rank < peer else (term, total)
        await channel.compute("reduce", np.errstate(all="ignore")(partial(op, out=total)), first, second)

    await channel.compute("reduce", np.copyto, out, source)
    if rank < 2 * spare:
        await add(rank + 1, out[:0], out)
    members = [*range(0, 2 * spare, 2), *range(2 * spare, channel.size)]
    place, kept, way_back = members.index(rank), out, []
    for distance in (1 << level for level in range(paired.bit_length() - 1)):
        peer = members[place ^ distance]
        if 2 * distance == paired:  # The last halving and the first doubling, in one round.
            await add(peer, kept, kept)
            break
        lower, upper = np.split(kept, [kept.size // 2])
        kept, given = (upper, lower) if place & distance else (lower, upper)
        await add(peer, given, kept)
        way_back.append((peer, kept, given))
    for peer, kept, given in reversed(way_back):
        await channel.transfer(send={peer: kept}, receive={peer: given})
    if rank < 2 * spare:
        await channel.transfer(send={rank + 1: out})
