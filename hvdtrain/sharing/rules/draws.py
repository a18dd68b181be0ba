"""Random draws. A rank skips Philox's counter to its own rows, and gets its part of one machine's values."""

from collections.abc import Sequence
from contextlib import suppress

import tensorflow as tf

from hvdtrain.sharing.constants import known_entries
from hvdtrain.sharing.graph import STATEFUL_DRAWS, Choice, Node, NoRule
from hvdtrain.sharing.layouts import Split
from hvdtrain.sharing.rank import Rank
from hvdtrain.sharing.rules.base import Axes, rule

#: For each stateful op, the stateless one that gives the same values from a key and a counter.
STATELESS = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
}
#: For these ops and types, each count of the generator gives four values, so a rank can skip to its rows. The
#: others use a varying number of counts.
_SKIPPABLE = ("StatelessRandomUniformV2", "StatelessRandomNormalV2")
_SKIPPABLE_TYPES, _VALUES_PER_COUNT = (tf.float32, tf.float16, tf.bfloat16), 4
#: Values of an op's `alg` input. The automatic choice is Philox too, except in XLA.
_PHILOX, _AUTOMATIC = 1, 3
#: A stateful kernel moves its counter on by this much for each value that it draws.
_COUNTS_RESERVED = 256


@rule(" ".join([*STATELESS, *STATELESS.values(), "StatelessRandomUniformFullIntV2"]))
class Draw(Axes):
    """A stateful op runs as the stateless one. Its key and counter are in a variable of `Rank.streams`."""

    def __init__(self, node: Node) -> None:
        self._is_stateful = node.type in STATEFUL_DRAWS
        self._kind = STATELESS.get(node.type, node.type)
        labels = None
        # Even a draw of unknown rank needs this rule, or each rank's kernel would choose its own seed.
        with suppress(NoRule):
            labels = range(len(known_entries(node.inputs[0])))
        super().__init__(node, [], [labels], shapes={} if labels is None else {0: labels})

    def whole(self) -> Choice:
        return super().whole()._replace(emit=self._draw_all)

    def split_output(self, index: int, split: Split) -> Choice | None:
        node = self.node
        is_philox = self._is_stateful or node.inputs[3].integers[0] in (_PHILOX, _AUTOMATIC)
        if split != Split(0) or not is_philox or self._kind not in _SKIPPABLE:
            return None
        choice = node.outputs[0].dtype in _SKIPPABLE_TYPES and super().split_output(index, split)
        return choice._replace(emit=self._draw_own_rows) if choice else None

    def _draw_all(self, rank: Rank, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        if self._is_stateful:
            shape, *limits = inputs
            inputs = [shape, *self._next_state(rank, tf.reduce_prod(tf.cast(shape, tf.int64))), *limits]
        return [self._draw(rank, inputs)]

    def _draw_own_rows(self, rank: Rank, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        shape = inputs[0]
        size = tf.reduce_prod(tf.cast(shape, tf.int64))
        per_row = size // tf.cast(rank.length, tf.int64)
        state = inputs[1:] or self._next_state(rank, per_row * tf.cast(rank.total, tf.int64))
        key, counter, algorithm = state
        first = per_row * tf.cast(rank.start, tf.int64)
        lower, upper = tf.unstack(tf.bitcast(counter, tf.int64)[:2], 2)
        moved = lower + first // _VALUES_PER_COUNT
        skipped = tf.stack([moved, upper + tf.cast((lower < 0) & (moved >= 0), tf.int64)])
        # Draw from the start of a count, and drop the values before this rank's first. That is exact, because
        # a draw's values do not depend on how many follow them.
        spare = first % _VALUES_PER_COUNT
        flat = self._draw(rank, [(spare + size)[None], key, tf.bitcast(skipped, tf.uint64), algorithm])
        return [tf.reshape(flat[spare:], shape)]

    def _next_state(self, rank: Rank, values: tf.Tensor) -> list[tf.Tensor]:
        """The key, the counter and the algorithm of a stateful op's next draw."""
        stream = rank.streams[self.node]
        state = stream.read_value()
        stream.assign_add(tf.stack([0, values * _COUNTS_RESERVED, 0]), read_value=False)
        return [tf.bitcast(state[:1], tf.uint64), tf.bitcast(state[1:], tf.uint64), tf.constant(_PHILOX)]

    def _draw(self, rank: Rank, inputs: list[tf.Tensor]) -> tf.Tensor:
        names = ("shape", "key", "counter", "alg", "minval", "maxval")
        dtype = {} if len(inputs) > 4 else {"dtype": self.node.outputs[0].dtype}
        op = getattr(tf.raw_ops, self._kind)
        return rank.draw(lambda given: op(**dict(zip(names, given, strict=False)), **dtype), inputs)
