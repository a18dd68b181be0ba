"""The compressed sum of one bucket on a device: what each rank sends, and what it computes in between.

The ranks of one host, called a node group, cut the bucket into shards, and each rank sums one shard in fp32.
Each shard then has one holder on every host. Those holders sum it in stripes, as `exchange/routes/stripes.py`
describes, and pass its codes on to their groups. So each host sends as many bytes to the others as on the mpi
engine.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import tensorflow as tf

from hvdtrain.exchange.formats import BLOCK, WireFormat
from hvdtrain.exchange.layout import divide
from hvdtrain.parallel.tensorflow.graph_codecs import decode, encode, is_finite
from hvdtrain.parallel.tensorflow.xla import compiled

#: Pairs of a rank and a number of rows.
_Counts = Iterable[tuple[int, int]]


class Move(NamedTuple):
    """One alltoall: the rows that go to each rank, those that come from each, and the words in a row."""

    name: str
    sent: list[int]
    received: list[int]
    words: int


class DeviceStripes:
    """One rank's part in the compressed sum of a bucket.

    `groups` lists each host's ranks, in rising order. `gather`, `encode_theirs`, `encode_own` and `decode`
    are compiled by XLA, and are called in that order.
    """

    def __init__(self, wire: WireFormat, blocks: int, groups: list[list[int]], rank: int) -> None:
        self._wire, self._blocks = wire, blocks
        group = next(each for each in groups if rank in each)
        place, width = group.index(rank), min(map(len, groups))
        shards = divide(blocks, width)
        # There are as many shards as the smallest host has ranks, so a larger host's extra ranks hold none.
        column = [each[place] for each in groups] if place < width else [rank]
        self._shard = shards[place] if place < width else slice(0, 0)
        rows = self._shard.stop - self._shard.start
        stripes = divide(rows, len(column))
        self._own, self._peers = stripes[column.index(rank)], len(column) - 1
        own = self._own.stop - self._own.start

        def move(name: str, sent: _Counts, received: _Counts, words: int = wire.words) -> Move:
            by_rank = [dict(sent), dict(received)]
            sent_rows, received_rows = (
                [each.get(r, 0) for r in range(groups[-1][-1] + 1)] for each in by_rank
            )
            return Move(name, sent_rows, received_rows, words)

        #: Whether any host has several ranks. If none has, `within` and `around` are left out.
        self.grouped = any(len(each) > 1 for each in groups)
        holders = [(peer, s.stop - s.start) for peer, s in zip(group, shards, strict=False)]
        owners = [(peer, s.stop - s.start) for peer, s in zip(column, stripes, strict=True)]
        others = [(peer, count) for peer, count in owners if peer != rank]
        self.within = move("within", holders, ((peer, rows) for peer in group), BLOCK)
        self.out = move("out", others, ((peer, own) for peer, _ in others))
        self.back = move("back", ((peer, own) for peer in column), owners)
        self.around = move("around", ((peer, rows) for peer in group), holders)
        self._terms = len(group)

        self.gather, self.encode_theirs = compiled(self._gather), compiled(self._encode_theirs)
        self.encode_own, self.decode = compiled(self._encode_own), compiled(self._decode)

    @property
    def moves(self) -> list[Move]:
        return [self.within, self.out, self.back, self.around] if self.grouped else [self.out, self.back]

    def _gather(self, pieces: Sequence[tf.Tensor], residual: tf.Tensor | None) -> tf.Tensor:
        values = tf.reshape(tf.concat(pieces, 0), [self._blocks, BLOCK])
        return values if residual is None else values + residual

    def _encode_theirs(self, terms: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the group's sum of this rank's shard, and the records of the other hosts' stripes."""
        shard = tf.reduce_sum(tf.reshape(terms, [self._terms, terms.shape[0] // self._terms, BLOCK]), 0)
        return shard, self._encode(tf.concat([shard[: self._own.start], shard[self._own.stop :]], 0))

    def _encode_own(self, shard: tf.Tensor, received: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the sum of this rank's stripe, and its records."""
        total = shard[self._own]
        total += tf.reduce_sum(tf.reshape(decode(self._wire, received), [self._peers, *total.shape]), 0)
        return total, self._encode(total)

    def _decode(
        self, records: tf.Tensor, shard: tf.Tensor, sent: tf.Tensor, total: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor | None]:
        """Return the flat sums, whether they are finite, and this rank's quantization error."""
        sums, residual, own = decode(self._wire, records), None, self._own
        if self._wire.feedback:
            # Decode the records that were really sent. XLA may compute a code twice, and round it
            # differently.
            theirs, middle = decode(self._wire, sent), total - sums[self._shard][own]
            below, above = shard[: own.start] - theirs[: own.start], shard[own.stop :] - theirs[own.start :]
            margins = [self._shard.start, self._blocks - self._shard.stop]
            residual = tf.pad(tf.concat([below, middle, above], 0), [margins, [0, 0]])
        return tf.reshape(sums, [-1]), is_finite(records), residual

    def _encode(self, values: tf.Tensor) -> tf.Tensor:
        return encode(self._wire, values) if values.shape[0] else tf.zeros([0, self._wire.words])
