"""Batch normalization over the global batch.

Keras's own `synchronized=True` does nothing outside `tf.distribute`.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import keras
import tensorflow as tf

from hvdtrain.exchange import collectives

if TYPE_CHECKING:
    from hvdtrain.exchange.engines import Engine


def synchronize_batch_norm(model: keras.Layer, engine: Engine) -> None:
    """Make every `BatchNormalization` in `model` train on the statistics of all ranks' examples.

    The layers keep their class and config, so the model still saves as plain Keras. All ranks must
    then make each training call together, outside XLA.
    """
    if engine.world.size == 1:
        return
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.BatchNormalization):
            layer._moments = partial(global_moments, engine, layer)


def global_moments(
    engine: Engine, layer: keras.layers.BatchNormalization, inputs: tf.Tensor, mask: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return each channel's mean and variance over all ranks, whose batches may differ in size."""
    axes = layer._reduction_axes
    if mask is None:
        count = tf.cast(tf.reduce_prod(tf.gather(tf.shape(inputs), axes)), inputs.dtype)
        weights = None
    else:
        weights = tf.cast(tf.expand_dims(mask, layer.axis), inputs.dtype)
        count = tf.reduce_sum(weights)

    def total(values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(values if weights is None else values * weights, axes, keepdims=True)

    mean = tf.math.divide_no_nan(total(inputs), count)
    spread = tf.reshape(total(tf.math.squared_difference(inputs, tf.stop_gradient(mean))), [-1])
    mean = tf.reshape(mean, [-1])

    # The ranks' means and spreads are combined, not raw sums of squares, which cancel badly in float32.
    table = _gather(engine, tf.stack([tf.fill(tf.shape(mean), count), mean, spread]))
    counts, means, spreads = tf.unstack(table, 3, axis=1)
    counts = tf.stop_gradient(counts)
    everyone = tf.reduce_sum(counts, 0)
    mean = tf.math.divide_no_nan(tf.reduce_sum(counts * means, 0), everyone)
    spread = tf.reduce_sum(spreads + counts * tf.square(means - mean), 0)
    return mean, tf.math.divide_no_nan(spread, everyone)


def _gather(engine: Engine, row: tf.Tensor) -> tf.Tensor:
    """Stack the ranks' rows. Every rank's loss depends on this row, so its gradient is a sum over ranks."""

    @tf.custom_gradient
    def gather(row: tf.Tensor) -> tuple[tf.Tensor, object]:
        def gradient(upstream: tf.Tensor) -> tf.Tensor:
            return collectives.allreduce(engine, tf.convert_to_tensor(upstream))[engine.world.rank]

        table = collectives.allgather(engine, row[None])
        return tf.ensure_shape(table, [engine.world.size, *row.shape]), gradient

    return gather(row)
