"""The way of one compressed bucket through the mpi engine: within each host, then between hosts."""

import numpy as np

from hvdtrain.exchange.codecs import BLOCK
from hvdtrain.exchange.codecs.compiled import Codec
from hvdtrain.exchange.engines.channel import Channel, Network
from hvdtrain.exchange.engines.meter import Meter
from hvdtrain.exchange.layout import Bucket, divide
from hvdtrain.exchange.ring import add_into
from hvdtrain.exchange.stripes import sum_in_stripes


def _teams(network: Network) -> list[list[int]]:
    """Group the ranks that add up exactly before compressing: those of one host, if there are several."""
    world = network.world
    hosts: dict[str, list[int]] = {}
    for rank in world.ring:
        hosts.setdefault(world.hosts[rank], []).append(rank)
    return list(hosts.values()) if len(hosts) > 1 else [[rank] for rank in world.ring]


class StripedRoute:
    """One bucket's buffers, and its compressed sum.

    Each host's ranks pass a running fp32 sum along to their leader. The leaders exchange stripes and
    hand the resulting codes back. The lead rotates from bucket to bucket, which spreads the work.
    """

    def __init__(self, network: Network, meter: Meter, bucket: Bucket, codec: Codec, residual: np.ndarray):
        turned = [
            team[bucket.index % len(team) :] + team[: bucket.index % len(team)] for team in _teams(network)
        ]
        team = next(team for team in turned if network.world.rank in team)
        tag = network.new_tag()
        self._team = Channel(network, team, tag, meter, bucket.index)
        self._codec = codec
        self._residual = residual
        self._records = np.empty((bucket.size // BLOCK, codec.wire.words), np.int32)
        self._stripes = None
        if self._team.rank == 0:
            leaders = Channel(network, [team[0] for team in turned], tag, meter, bucket.index)
            self._stripes = _Stripes(leaders, codec, residual, self._records, out_is_free=len(team) == 1)
        self.restored = False  # set when a residual was loaded, which even a follower must then send

    async def sum(self, source: np.ndarray, out: np.ndarray) -> bool:
        team = self._team
        if team.rank < team.size - 1:
            await team.transfer(receive={team.rank + 1: out})
            await team.compute("reduce", add_into, out, source)
            source = out
        if self._stripes:
            await self._stripes.sum(source, out)
            await team.transfer(send=dict.fromkeys(range(1, team.size), self._records))
        else:
            if self.restored and self._residual.any():
                source = np.add(source, self._residual, out=out)
                self._residual.fill(0)
            self.restored = False
            await team.transfer(send={team.rank - 1: source})
            await team.transfer(receive={0: self._records})
        return await team.compute("decode", self._codec.decode, self._records, out)


class _Stripes:
    """The coder and the transport that `sum_in_stripes` needs, working in place on host memory."""

    def __init__(
        self, channel: Channel, codec: Codec, residual: np.ndarray, records: np.ndarray, *, out_is_free: bool
    ) -> None:
        self.rank, self.size = channel.rank, channel.size
        self._channel, self._codec, self._residual, self._records = channel, codec, residual, records
        self._peers = [(self.rank + step) % self.size for step in range(1, self.size)]
        self._own = divide(len(records), self.size)[self.rank]
        self._inbox_shape = (self.size - 1, *records[self._own].shape)
        # The bucket's output is idle until the last decode, so the peers' codes can land there.
        fits = out_is_free and np.prod(self._inbox_shape) <= residual.size
        self._spare = None if fits else np.empty(self._inbox_shape, np.int32)

    async def sum(self, source: np.ndarray, out: np.ndarray) -> None:
        self._source = source
        self._inbox = np.ndarray(self._inbox_shape, np.int32, out if self._spare is None else self._spare)
        await sum_in_stripes(self, self, len(self._records))
        del self._source, self._inbox  # TensorFlow can now free its gradient

    async def encode(self, blocks: slice) -> np.ndarray:
        values, records = _values(blocks), self._records[blocks]
        if records.size:
            # Without feedback, the residual is only the place where our own stripe is summed.
            residual = self._residual[values] if self._codec.wire.feedback or blocks == self._own else None
            await self._channel.compute("encode", self._codec.encode, self._source[values], residual, records)
        return records

    async def absorb(self, blocks: slice, received: np.ndarray) -> None:
        def add_all() -> None:
            for index, records in enumerate(received):
                self._codec.decode(records, total, add=self._codec.wire.feedback or index > 0)

        total = self._residual[_values(blocks)]
        if total.size:
            await self._channel.compute("reduce", add_all)

    async def alltoall(self, below: np.ndarray, above: np.ndarray, stripes: list[slice]) -> np.ndarray:
        # `below` and `above` are views of the bucket's records.
        await self._channel.transfer(
            send={peer: self._records[stripes[peer]] for peer in self._peers},
            receive=dict(zip(sorted(self._peers), self._inbox, strict=True)),
        )
        return self._inbox

    async def allgather(self, own: np.ndarray, stripes: list[slice]) -> np.ndarray:
        await self._channel.transfer(
            send=dict.fromkeys(self._peers, own),
            receive={peer: self._records[stripes[peer]] for peer in self._peers},
        )
        return self._records


def _values(blocks: slice) -> slice:
    return slice(blocks.start * BLOCK, blocks.stop * BLOCK)
