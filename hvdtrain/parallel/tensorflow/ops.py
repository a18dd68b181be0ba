"""TensorFlow ops that the engines share."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.exchange.layout import Bucket, Layout, Piece

_IN_FLIGHT = "hvdtrain_in_flight"


def pack(bucket: Bucket, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """Gather a bucket's values from flat tensors. A bucket of one piece shares its tensor's memory."""
    return tf.concat(pieces(bucket, tensors), 0)


def pieces(bucket: Bucket, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    return [_cut(tensors[piece.tensor], piece) for piece in bucket.pieces]


def unpack(layout: Layout, sums: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The reverse of `pack`, for all buckets."""
    parts: list[list[tf.Tensor]] = [[] for _ in layout.sizes]
    for bucket, total in zip(layout.buckets, sums, strict=True):
        cuts = tf.split(total, [piece.size for piece in bucket.pieces])
        for piece, cut in zip(bucket.pieces, cuts, strict=True):
            parts[piece.tensor].append(cut)
    return [tf.concat(cuts, 0) if cuts else tf.zeros([0]) for cuts in parts]


def _cut(tensor: tf.Tensor, piece: Piece) -> tf.Tensor:
    return tensor if piece.size == tensor.shape[0] else tf.slice(tensor, [piece.start], [piece.size])


def shape_of(tensor: tf.Tensor) -> Any:
    """Return the shape as an array if it is known now, as XLA's custom calls need, or else as a tensor."""
    return np.array(tensor.shape, np.int32) if tensor.shape.is_fully_defined() else tf.shape(tensor)


def all_finite(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """Test each tensor's sum, which is finite only if all its terms are, to avoid a temporary tensor."""
    return tf.reduce_all(tf.math.is_finite([0.0, *map(tf.reduce_sum, tensors)]))


def on_host(function: Callable[..., Any], inputs: Sequence[Any], types: Any, name: str) -> Any:
    """`tf.py_function`, with its inputs, its ops and its results all in host memory."""

    @tf.autograph.experimental.do_not_convert
    def call(*values: tf.Tensor) -> Any:
        # TensorFlow would build a Python result on the GPU, and fetch it with the GIL held. That can deadlock
        # with DLPack's deleter, which needs the GIL.
        with tf.device("CPU:0"):
            results = function(*values)
            if results is None:
                return None
            if isinstance(types, tf.DType):
                return tf.convert_to_tensor(results, types)
            return [tf.convert_to_tensor(each, dtype) for each, dtype in zip(results, types, strict=True)]

    with tf.device("CPU:0"):
        return tf.py_function(call, inputs, types, name=name)


def clock(given: tf.Tensor) -> tf.Tensor:
    """Read `time.perf_counter` once `given` has been computed.

    `tf.timestamp` cannot be used, because it raises an error when ops must be deterministic.
    """
    # Stateless, so that it waits for no other op. Its input keeps it from being folded into a constant.
    now = tf.numpy_function(lambda _: time.perf_counter(), [given], tf.float64, stateful=False)
    return tf.reshape(now, [])


def new_token() -> tf.Variable:
    """Create a variable that only orders ops, as tf.function runs a resource's users in program order."""
    with tf.init_scope(), tf.device("CPU:0"):
        return tf.Variable(0.0, trainable=False, name="token")


def after(token: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
    """Return `tensor` after `token` is read. Unlike a control edge, this also stops constant folding."""
    # A `tf.cond` copies nothing, and is the only identity that Grappler cannot optimize away.
    return tf.cond(tf.equal(token, 0.0), lambda: tensor, lambda: tensor)


def note_in_flight(result: tf.Tensor) -> None:
    """Record the result of a collective that TensorFlow does not keep in program order."""
    if tf.is_symbolic_tensor(result):
        result.graph.add_to_collection(_IN_FLIGHT, result)


def in_flight() -> list[tf.Tensor]:
    """Return the results of the collectives that may still be running.

    An op that blocks on the other ranks must wait for these first, or it might take the only thread that
    could finish them.
    """
    if tf.executing_eagerly():
        return []
    graph = tf.compat.v1.get_default_graph()
    return [result for result in graph.get_collection(_IN_FLIGHT) if result.graph is graph]
