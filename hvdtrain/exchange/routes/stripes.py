"""The compressed sum of one bucket: in fp32 within each host, then in stripes between hosts.

The ranks of one host form a node group, and pass a running sum along to the group's leader. The bucket is cut
into one stripe for each leader. Leader j receives the other leaders' codes for stripe j, adds them to its own
values, encodes the total, and sends that to all of them. So a value is rounded twice, however many ranks
there are, and one residual serves both phases.

Very many leaders form a grid, and do this along its rows and then, for each stripe, along its columns. That
rounds once more, and takes 4 sqrt(N) messages where one level takes 2 N.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hvdtrain.exchange.formats import BLOCK
from hvdtrain.exchange.layout import divide
from hvdtrain.exchange.routes.base import Route
from hvdtrain.exchange.routes.ring import reduce_into
from hvdtrain.exchange.transport.channel import Channel

#: Beyond this many leaders, there are two levels.
_MOST_IN_ONE_LEVEL = 32


class _Level(NamedTuple):
    channel: Channel
    #: The blocks that its members add up, and the stripe of them that each one owns.
    blocks: slice
    stripes: list[slice]

    @property
    def own(self) -> slice:
        return self.stripes[self.channel.rank]


def node_groups(ring: Sequence[int], hosts: Sequence[str], turn: int = 0) -> list[list[int]]:
    """The ranks of each host, leader first. On a single host, each rank is a group of its own."""
    by_host: dict[str, list[int]] = {}
    for rank in ring:
        by_host.setdefault(hosts[rank], []).append(rank)
    groups = list(by_host.values()) if len(by_host) > 1 else [[rank] for rank in ring]
    return [group[turn % len(group) :] + group[: turn % len(group)] for group in groups]


class Stripes(Route):
    def __post_init__(self) -> None:
        # Importing Numba takes a second and 100 MB, which an fp32 run need not pay.
        from hvdtrain.exchange.codecs.compiled import Codec

        super().__post_init__()
        self._codec = Codec(self.wire)
        self._records = np.empty((self.bucket.size // BLOCK, self.wire.words), np.int32)
        # Each bucket has a different rank of the host as its leader, which spreads the work.
        groups = node_groups(self.transport.ring, self.transport.hosts, self.bucket.index)
        self._group = self.channel(next(group for group in groups if self.transport.rank in group))
        if self._group.rank == 0:
            self._levels = self._plan([group[0] for group in groups])
            shapes = [(each.channel.size - 1, *self._records[each.own].shape) for each in self._levels]
            # Without a running sum, `out` is idle until the last decode, so the peers' codes can land there.
            room = self.bucket.size if self._group.size == 1 else -1
            self._inboxes = [(s, None if np.prod(s) <= room else np.empty(s, np.int32)) for s in shapes]

    def _plan(self, leaders: list[int]) -> list[_Level]:
        rank, everything = self.transport.rank, slice(0, len(self._records))
        count = 1 if len(leaders) <= _MOST_IN_ONE_LEVEL else round(math.sqrt(len(leaders)))
        rows, width = [leaders[part] for part in divide(len(leaders), count)], len(leaders) // count
        row = self.channel(next(each for each in rows if rank in each))
        # A row that is longer than the others has a member with no stripe, and so no column.
        stripes = divide(everything.stop, width) + [slice(0, 0)] * (row.size - width)
        first = _Level(row, everything, stripes)
        if count == 1 or row.rank >= width:
            return [first]
        start, stop = first.own.start, first.own.stop
        stripes = [slice(start + each.start, start + each.stop) for each in divide(stop - start, count)]
        return [first, _Level(self.channel([each[row.rank] for each in rows]), first.own, stripes)]

    async def sum(self, source: np.ndarray, out: np.ndarray) -> bool:
        group = self._group
        if group.rank < group.size - 1:
            await group.transfer(receive={group.rank + 1: out})
            await group.compute("reduce", reduce_into, out, source)
            source = out
        if group.rank == 0:
            await self._sum_between_leaders(source, out)
            await group.transfer(send=dict.fromkeys(range(1, group.size), self._records))
        else:
            # Only leaders keep a residual, but a checkpoint from another layout gives every rank one.
            if self.residual_was_loaded and self.residual.any():
                source = np.add(source, self.residual, out=out)
                self.residual.fill(0)
            self.residual_was_loaded = False
            await group.transfer(send={group.rank - 1: source})
            await group.transfer(receive={0: self._records})
        return await group.compute("decode", self._codec.decode, self._records, out)

    async def _sum_between_leaders(self, source: np.ndarray, out: np.ndarray) -> None:
        records, way_back = self._records, []
        # Without feedback, the residual is only the place where our own stripe is summed.
        summed = self.wire.feedback
        for level, (shape, memory) in zip(self._levels, self._inboxes, strict=True):
            channel, own = level.channel, level.own
            peers = [(channel.rank + step) % channel.size for step in range(1, channel.size)]
            theirs = {peer: records[level.stripes[peer]] for peer in peers}
            inbox = np.ndarray(shape, np.int32, out if memory is None else memory)
            await self._encode(source, slice(level.blocks.start, own.start), summed)
            await self._encode(source, slice(own.stop, level.blocks.stop), summed)
            await channel.transfer(send=theirs, receive=dict(zip(sorted(peers), inbox, strict=True)))
            if own.start < own.stop:
                await channel.compute("reduce", self._add_to_residual, inbox, own, summed)
            summed = True
            way_back.append((channel, dict.fromkeys(peers, records[own]), theirs))
        await self._encode(source, self._levels[-1].own, summed)
        for channel, ours, theirs in reversed(way_back):
            await channel.transfer(send=ours, receive=theirs)

    async def _encode(self, source: np.ndarray, blocks: slice, with_residual: bool) -> None:
        if blocks.start < blocks.stop:
            residual = self.residual[_values(blocks)] if with_residual else None
            arguments = (source[_values(blocks)], residual, self._records[blocks])
            await self._group.compute("encode", self._codec.encode, *arguments)

    def _add_to_residual(self, inbox: np.ndarray, blocks: slice, keep: bool) -> None:
        for index, records in enumerate(inbox):
            self._codec.decode(records, self.residual[_values(blocks)], add=keep or index > 0)


def _values(blocks: slice) -> slice:
    return slice(blocks.start * BLOCK, blocks.stop * BLOCK)
