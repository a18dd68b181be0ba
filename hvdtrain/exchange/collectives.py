"""Collectives on tensors, eager or in a graph, and safe while buckets are in flight.

Every rank must call the same ones in the same order, outside XLA-compiled functions.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from hvdtrain.exchange.engines import Engine


def allreduce(engine: Engine, tensor: Any) -> tf.Tensor:
    """Sum over the ranks. Its gradient is the sum of the ranks' gradients."""

    @tf.custom_gradient
    def summed(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        return engine.allreduce(x), lambda upstream: allreduce(engine, upstream)

    return summed(_numeric(tensor))


def allgather(engine: Engine, tensor: Any) -> tf.Tensor:
    """Join the ranks' tensors along the first axis, whose length may differ. A scalar counts as one row."""
    tensor = tf.stop_gradient(_numeric(tensor))
    return engine.allgather(tensor[None] if tensor.shape.rank == 0 else tensor)


def broadcast(engine: Engine, tensor: Any, root: int) -> tf.Tensor:
    """Return the root's tensor on every rank. All must pass one of the same shape and type."""
    if not 0 <= root < engine.world.size:
        raise ValueError(f"root must be a rank from 0 to {engine.world.size - 1}, not {root}")
    return engine.broadcast(tf.stop_gradient(_numeric(tensor)), root)


def _numeric(value: Any) -> tf.Tensor:
    tensor = tf.convert_to_tensor(value)
    if not (tensor.dtype.is_numeric or tensor.dtype.is_bool):
        raise TypeError(f"collectives take numbers and booleans, not {tensor.dtype.name}")
    return tensor
