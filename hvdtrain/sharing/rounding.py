"""Makes the ops that every rank repeats round identically, wherever their result goes into a variable.

A gradient may differ in its last bit, because the exchange gives all ranks the same sum. The same difference
in the update that follows would make the replicas drift apart.
"""

from collections.abc import Sequence
from functools import partial

import tensorflow as tf

from hvdtrain.parallel.tensorflow import scatter
from hvdtrain.sharing.graph import Block, Node, Value
from hvdtrain.sharing.layouts import REPLICATED
from hvdtrain.sharing.rank import Rank
from hvdtrain.sharing.rules import HEAVY

#: TensorFlow computes a sum of up to this many values in one thread, so its order is fixed.
_LONG_SUM = 1024


def round_alike(block: Block, *, on_gpu: bool, results_count: bool = False) -> None:
    """Fix the rounding of the ops that lead to an effect.

    `results_count` says that the block's results go into variables too.
    """
    stored: set[Value] = set(block.outputs if results_count else ())
    for node in reversed(block.nodes):
        is_used = any(each in stored and each.layout == REPLICATED for each in node.outputs)
        for inner in node.blocks:
            round_alike(inner, on_gpu=on_gpu, results_count=is_used)
        if node.marker or not (is_used or node.has_effect):
            continue
        stored.update(node.inputs)
        if node.blocks:
            node.avoids_xla = any(each.avoids_xla for inner in node.blocks for each in inner.nodes)
        elif not node.choice.emit and all(each == REPLICATED for each in node.choice.inputs):
            _fix_the_order(node, on_gpu)


def _fix_the_order(node: Node, on_gpu: bool) -> None:
    emit = None
    if node.type in HEAVY:
        # XLA picks a product's kernel by timing several, so the ranks may pick different ones. A product of
        # the batch's rows may stay in XLA, because its result only ends in a metric.
        node.avoids_xla = not any(each.facts.has_rows for each in node.inputs)
    elif node.type in ("Sum", "Mean", "L2Loss", "EuclideanNorm"):
        if node.inputs[0].dtype == tf.float32 and node.inputs[0].estimate() > _LONG_SUM:
            emit = _reduce_in_float64
    elif node.type in ("ResourceScatterAdd", "ResourceScatterSub"):
        if node.inputs[2].dtype.is_floating and node.inputs[2].facts.dims:
            emit = partial(_scatter_merged_rows, on_gpu=on_gpu)
    elif node.type == "UnsortedSegmentSum" and on_gpu and node.inputs[0].dtype.is_floating:
        emit = _sum_segments
    if emit:
        node.choice = node.choice._replace(emit=partial(emit, node))


def _reduce_in_float64(node: Node, rank: Rank, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
    """Sum in float64, since a float32 sum's last bit depends on the host's number of threads."""
    wide = tf.cast(inputs[0], tf.float64)
    if node.type == "L2Loss":
        return [tf.cast(tf.nn.l2_loss(wide), tf.float32)]
    total = getattr(tf.raw_ops, node.type)(input=wide, axis=inputs[1], keep_dims=node.attr("keep_dims"))
    return [tf.cast(total, tf.float32)]


def _scatter_merged_rows(node: Node, rank: Rank, inputs: list[tf.Tensor], *, on_gpu: bool) -> list[tf.Tensor]:
    variable, indices, rows = inputs
    if indices.shape.rank != 1:
        return node.copy(inputs)
    merged = scatter.merged(tf.IndexedSlices(rows, indices), on_gpu=on_gpu)
    return node.copy([variable, merged.indices, merged.values])


def _sum_segments(node: Node, rank: Rank, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
    return [scatter.sum_in_any_order(*inputs)]
