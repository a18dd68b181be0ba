"""Batch normalization over the global batch.

Keras's own `synchronized=True` does nothing outside `tf.distribute`.
"""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from hvdtrain.parallel.replica import Replica
from hvdtrain.parallel.tensorflow.base_engine import Engine
from hvdtrain.patches import compat, table

_Norm: TypeAlias = keras.layers.BatchNormalization
#: The replica through which each layer synchronizes. The entry for the class itself serves every layer that
#: was made with `synchronized=True`.
_replicas: weakref.WeakKeyDictionary[object, Replica | None] = weakref.WeakKeyDictionary()
_real_rows: ContextVar[tf.Tensor | None] = ContextVar("real_rows", default=None)
_has_all_rows: ContextVar[bool] = ContextVar("has_all_rows", default=False)


@contextmanager
def counting_only(rows: tf.Tensor) -> Iterator[None]:
    """Within the block, the statistics leave out the examples for which `rows` holds 0, such as padding."""
    token = _real_rows.set(rows)
    try:
        yield
    finally:
        _real_rows.reset(token)


def synchronize_batch_norm(replica: Replica | None, model: keras.Layer | None = None) -> None:
    """Make the batch norm in `model` train on the statistics of all ranks' examples.

    A `replica` of None turns that off. With no `model`, this applies to every layer that was made with
    `synchronized=True`. The layers keep their class and config, so a model still saves as plain Keras. All
    ranks must make each training call together.
    """
    table.install(table.FOR_ANY_STEP)
    for key in [_Norm] if model is None else compat.layers_of(model):
        _replicas[key] = replica


def moments(original: Callable, layer: _Norm, inputs: tf.Tensor, mask: tf.Tensor | None) -> object:
    if (replica := replica_for(layer)) is None:
        return original(layer, inputs, mask)
    weights = None if mask is None else tf.expand_dims(mask, layer.axis)
    return _global_moments(replica, compat.reduction_axes(layer), inputs, weights)


def moments_in_keras_2(
    original: Callable, layer: Any, inputs: tf.Tensor, axes: list[int], keep_dims: bool, mask: Any = None
) -> object:
    if (replica := replica_for(layer)) is None:
        return original(layer, inputs, axes, keep_dims, mask)
    weights = None if mask is None else tf.expand_dims(mask, -1)
    shape = [1 if axis in axes else size for axis, size in enumerate(inputs.shape)] if keep_dims else [-1]
    return tuple(tf.reshape(each, shape) for each in _global_moments(replica, axes, inputs, weights))


@contextmanager
def on_the_whole_batch() -> Iterator[None]:
    """Within the block, layers are given all ranks' rows, and so have nothing to synchronize."""
    token = _has_all_rows.set(True)
    try:
        yield
    finally:
        _has_all_rows.reset(token)


def replica_for(layer: _Norm) -> Replica | None:
    """Return the replica through which the layer synchronizes, or None if it uses only its own input."""
    replica = _replicas.get(layer) or (_replicas.get(_Norm) if layer.synchronized else None)
    return replica if replica and replica.world.size > 1 and not _has_all_rows.get() else None


def _global_moments(
    replica: Replica, axes: Sequence[int], inputs: tf.Tensor, mask: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return each channel's mean and variance over all ranks, whose batches may differ in size."""
    engine = replica.engine
    channels = math.prod(size for axis, size in enumerate(inputs.shape) if axis not in axes)
    with replica.guard(f"synchronized batch norm of {channels} channels"):
        inputs = tf.identity(inputs)
    weights = None if mask is None else tf.cast(mask, inputs.dtype)
    if (rows := _real_rows.get()) is not None:
        rows = _for_each_row(rows, tf.shape(inputs)[0])
        rows = tf.reshape(tf.cast(rows, inputs.dtype), [-1] + [1] * (inputs.shape.rank - 1))
        weights = rows if weights is None else rows * weights
    count = tf.cast(tf.reduce_prod(tf.gather(tf.shape(inputs), axes)), inputs.dtype)
    if weights is not None:
        count = tf.reduce_sum(weights) * tf.math.divide_no_nan(count, tf.cast(tf.size(weights), count.dtype))

    def total(values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(values if weights is None else values * weights, axes, keepdims=True)

    mean = tf.math.divide_no_nan(total(inputs), count)
    # The gradient through the mean adds nothing to a first derivative, and would cost a pass over the data.
    spread = tf.reshape(total(tf.math.squared_difference(inputs, tf.stop_gradient(mean))), [-1])
    mean = tf.reshape(mean, [-1])

    return _combine(engine, count, mean, spread)


def _for_each_row(real: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    """Spread the examples' mask over a layer's `length` rows.

    After a reshape such as to [examples * time, channels], each example has several rows, one after another.
    If the rows do not divide among the examples, none can be told to be padding, and all count.
    """
    examples = tf.size(real)
    owners = tf.minimum(tf.range(length) // tf.maximum(length // examples, 1), examples - 1)
    return tf.where(length % examples == 0, tf.gather(real, owners), tf.ones([], real.dtype))


def _combine(engine: Engine, count: tf.Tensor, mean: tf.Tensor, spread: tf.Tensor) -> tuple[Any, Any]:
    """Compute the global mean and variance from each rank's count, mean and sum of squared deviations."""
    # Summing the ranks' raw squares would be simpler, but cancels badly in float32.
    row = tf.stack([tf.fill(mean.shape, count), mean, spread])
    rank, size = engine.world.rank, engine.world.size
    table = engine.allreduce(tf.pad(row[None], [[rank, size - 1 - rank], [0, 0], [0, 0]]))
    counts, means, spreads = tf.unstack(table, 3, axis=1)
    counts = tf.stop_gradient(counts)
    total = tf.reduce_sum(counts, 0)
    mean = tf.math.divide_no_nan(tf.reduce_sum(counts * means, 0), total)
    spread = tf.reduce_sum(spreads + counts * tf.square(means - mean), 0)
    return mean, tf.math.divide_no_nan(spread, total)
