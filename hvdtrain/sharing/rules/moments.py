"""Computes a variance over the rows in the same round trip as the mean that it is taken around.

Each rank takes its moments around its own mean. Once all have arrived, they are shifted to the batch's mean.
"""

from collections.abc import Sequence
from functools import partial

import tensorflow as tf

from hvdtrain.sharing.graph import Choice, Node
from hvdtrain.sharing.layouts import REPLICATED, SUM
from hvdtrain.sharing.rank import Rank

#: The order of the moment, keyed by the op whose result is averaged and the op that subtracts the centre.
_POWERS = {("Sub", "Sub"): 1, ("Square", "Sub"): 2, ("SquaredDifference", "SquaredDifference"): 2}


def without_waiting(node: Node, choice: Choice) -> Choice:
    """Improve the choice for a mean of `x - centre`, or of its square, if the centre is a pending sum."""
    if (
        node.type != "Mean"
        or choice.outputs[0] != SUM
        or node.outputs[0].dtype not in (tf.float32, tf.float64)
    ):
        return choice
    last = node.inputs[0].producer
    source = last.inputs[0].producer if last and last.type == "Square" else last
    if not (last and source and (power := _POWERS.get((last.type, source.type)))):
        return choice
    (values, centre), split = source.inputs, choice.inputs[0]
    if (
        source.is_local
        or (values.layout, centre.layout) != (split, SUM)
        or values.dims != node.inputs[0].dims
    ):
        return choice
    axes = sorted({each % values.rank for each in node.inputs[1].integers})
    if centre.facts.dims != tuple(1 if axis in axes else size for axis, size in enumerate(values.dims)):
        return choice
    emit = partial(_moment, power, [] if node.attr("keep_dims") else axes)
    reads = [(values, split), (centre, REPLICATED)]
    return Choice(choice.inputs, [REPLICATED], emit, partial(_own_moments, axes), reads)


def _own_moments(axes: list[int], rank: Rank, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
    """Put this rank's mean, mean deviation and variance into its row of a table of all ranks.

    The mean deviation would be zero but for the rounding of the mean, which it corrects.
    """
    mean = tf.reduce_mean(inputs[0], axes, keepdims=True)
    deviations = inputs[0] - mean
    own = tf.stack(
        [mean, *(tf.reduce_mean(x, axes, keepdims=True) for x in (deviations, tf.square(deviations)))]
    )
    return [tf.pad(own[None], [[rank.index, rank.size - 1 - rank.index], *[[0, 0]] * own.shape.rank])]


def _moment(power: int, dropped: list[int], rank: Rank, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
    _, centre, table = inputs
    means, first, second = tf.unstack(table, 3, axis=1)
    shift = means - centre
    moments = first + shift if power == 1 else second + shift * (2 * first + shift)
    shares = tf.reshape(tf.cast(rank.shares, table.dtype), [-1, *[1] * centre.shape.rank])
    result = tf.reduce_sum(shares * moments, 0)
    return [tf.squeeze(result, dropped) if dropped else result]
