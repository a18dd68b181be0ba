"""The state of a trace's stateful random ops, such as `tf.random.normal`, kept in variables.

TensorFlow keeps it inside each op's kernel. There the ranks could not skip to their own rows, and each
program that is made from the trace would begin the same numbers again.
"""

import secrets
from collections.abc import Sequence

import tensorflow as tf

from hvdtrain.patches import compat
from hvdtrain.sharing.graph import Node


class Streams:
    def __init__(self) -> None:
        #: By an op and which of its calls it is: its variable, and its first state if it has a seed.
        self._streams: dict[tuple[tf.Operation, int], tuple[tf.Variable, list[int] | None]] = {}
        self._seeding = compat.latest_seeding()

    def of(self, draws: Sequence[Node], seeds: Sequence[tuple[int, int, int]]) -> dict[Node, tf.Variable]:
        """Each variable holds Philox's key, and the lower and the upper half of its counter."""
        variables, calls = {}, dict.fromkeys((node.op for node in draws), 0)
        for node, (first, second, spare) in zip(draws, seeds, strict=True):
            key, calls[node.op] = (node.op, calls[node.op]), calls[node.op] + 1
            if key not in self._streams:
                start = [first, 0, second] if first or second else None
                variable = tf.Variable(start or [spare, 0, 0], dtype=tf.int64, trainable=False)
                self._streams[key] = variable, start
            variables[node] = self._streams[key][0]
        return variables

    @property
    def were_reseeded(self) -> bool:
        """`tf.random.set_seed` throws the kernels away, so that their numbers begin again."""
        return bool(self._streams) and self._seeding is not compat.latest_seeding()

    def restart(self) -> None:
        self._seeding = compat.latest_seeding()
        for variable, start in self._streams.values():
            if start:
                variable.assign(start)


def seeds_of(draw: Node) -> tuple[int, int, int]:
    """The op's two seeds, which are zero if it has none, and one to use in that case."""
    return draw.attr("seed"), draw.attr("seed2"), secrets.randbits(62)
