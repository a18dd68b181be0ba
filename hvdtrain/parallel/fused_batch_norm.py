"""Train batch norm with TensorFlow's fused kernel.

Keras 3 builds it from a dozen elementwise operations, which take half of a ResNet step on a CPU.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.parallel.sync_batch_norm import on_the_whole_batch, replica_for
from hvdtrain.patches import compat, patching
from hvdtrain.patches.keras_classes import classes

_Norm: TypeAlias = keras.layers.BatchNormalization
#: cuDNN takes no smaller epsilon.
_LEAST_EPSILON = 1e-5


def fuse_batch_norm(model: keras.Model) -> None:
    """Make the model's batch norm use the fused kernel. The layers keep their class, config and weights."""
    for layer in filter(_is_fusable, compat.layers_of(model)):
        layer.call = partial(_call, layer)


@contextmanager
def fused_batch_norm(model: keras.Model) -> Iterator[None]:
    """Like `fuse_batch_norm`, but only for what is traced or run within the block."""
    with ExitStack() as stack:
        for layer in filter(_is_fusable, compat.layers_of(model)):
            stack.enter_context(patching.replaced(layer, "call", partial(_call, layer)))
        yield


@contextmanager
def batch_norm_for_sharing(model: keras.Model, scope_of: Callable[[_Norm], str] | None) -> Iterator[None]:
    """Prepare batch norm for a step that is traced on the whole batch, and then divided among the ranks.

    The layers use the fused op where they can, because its sharing rule needs the fewest round trips.
    `scope_of` gives the name scope for a layer's ops, which tells the rules whether to take the statistics of
    the whole batch or of this rank's rows.
    """

    def call(layer: _Norm, inputs: tf.Tensor, training: bool | None = None, mask: Any = None) -> tf.Tensor:
        with tf.name_scope(scope_of(layer)) if scope_of else nullcontext():
            if not _is_fusable(layer):
                return type(layer).call(layer, inputs, training=training, mask=mask)
            return _call(layer, inputs, training, mask, any_rank=True)

    with ExitStack() as stack:
        stack.enter_context(on_the_whole_batch())
        stock = [each.call for each in classes("layers.BatchNormalization")]
        for layer in compat.layers_of(model):
            if type(layer).call in stock:
                stack.enter_context(patching.replaced(layer, "call", partial(call, layer)))
        yield


def _is_fusable(layer: keras.Layer) -> bool:
    if type(layer) is not _Norm or getattr(layer, "renorm", False):
        return False
    return layer.epsilon >= _LEAST_EPSILON and layer.variable_dtype == "float32"


def _call(
    layer: _Norm, inputs: tf.Tensor, training: bool | None = None, mask: Any = None, *, any_rank: bool = False
) -> tf.Tensor:
    rank = inputs.shape.rank
    suits = rank and (rank == 4 or (any_rank and rank > 1)) and layer.axis in (-1, rank - 1)
    if not (training and layer.trainable and mask is None and suits) or replica_for(layer):
        return _Norm.call(layer, inputs, training=training, mask=mask)
    channels, images = inputs.shape[-1], tf.cast(inputs, layer.compute_dtype)
    scale = layer.gamma.value if layer.scale else tf.ones(channels)
    offset = layer.beta.value if layer.center else tf.zeros(channels)
    if rank != 4:
        images = tf.reshape(images, [tf.shape(inputs)[0], -1, 1, channels])
    outputs, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(
        x=images, scale=scale, offset=offset, mean=tf.zeros(0), variance=tf.zeros(0), epsilon=layer.epsilon
    )
    # The kernel reports the unbiased variance, and Keras keeps the biased one.
    statistics = mean, variance * (1 - 1 / _count(images))
    for moving, value in zip((layer.moving_mean, layer.moving_variance), statistics, strict=True):
        moving.assign(layer.momentum * moving.value + (1 - layer.momentum) * value)
    return outputs if rank == 4 else tf.reshape(outputs, tf.shape(inputs))


def _count(images: tf.Tensor) -> Any:
    """Return the number of values in a channel.

    If the shape is known, this is a plain number, because every op costs time to trace.
    """
    size, channels = images.shape.num_elements(), images.shape[-1]
    return (
        np.float32(size // channels) if size else tf.cast(tf.size(images, tf.int64) // channels, tf.float32)
    )
