"""The compressed sum of one bucket, for any engine.

Rank j owns stripe j. It receives that stripe's codes from every other rank, adds them to its own
exact values, and encodes the total, which all ranks gather. So a value is rounded twice, however many
ranks there are. Each rank encodes each block once, and one residual serves both phases.
"""

from typing import Any, Protocol

from hvdtrain.exchange.layout import divide

Records = Any  # int32, a row per block: a NumPy array or a tensor, as the engine prefers


class Coder(Protocol):
    """One rank's values and residual for one bucket. Ranges count blocks."""

    async def encode(self, blocks: slice) -> Records: ...

    async def absorb(self, blocks: slice, received: Records) -> None:
        """Add the other ranks' codes, stacked in rank order, to what `encode` will see in `blocks`."""


class Transport(Protocol):
    rank: int
    size: int

    async def alltoall(self, below: Records, above: Records, stripes: list[slice]) -> Records:
        """Send away the stripes below and above ours. Return the others' codes for ours, stacked."""

    async def allgather(self, own: Records, stripes: list[slice]) -> Records: ...


async def sum_in_stripes(coder: Coder, transport: Transport, blocks: int) -> Records:
    """Return the codes of the sum: the same bytes on every rank."""
    stripes = divide(blocks, transport.size)
    own = stripes[transport.rank]
    below = await coder.encode(slice(0, own.start))
    above = await coder.encode(slice(own.stop, blocks))
    await coder.absorb(own, await transport.alltoall(below, above, stripes))
    return await transport.allgather(await coder.encode(own), stripes)
