"""Train batch norm with TensorFlow's fused kernel.

Keras 3 builds it from a dozen elementwise operations, which take half of a ResNet step on a CPU.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.parallel import share as shares
from hvdtrain.parallel.sync_batch_norm import combine, replica_for
from hvdtrain.parallel.tensorflow import compat
from hvdtrain.parallel.tensorflow.base_engine import Engine

_Norm: TypeAlias = keras.layers.BatchNormalization
#: cuDNN takes no smaller epsilon.
_LEAST_EPSILON = 1e-5


def fuse_batch_norm(model: keras.Model) -> None:
    """Change how the layers compute, not what. Their class, config and weights stay."""
    for layer in filter(_is_fusable, compat.layers_of(model)):
        layer.call = partial(_call, layer)


@contextmanager
def fused_batch_norm(model: keras.Model) -> Iterator[None]:
    """The same, for what is traced or run within a block."""
    with ExitStack() as stack:
        for layer in filter(_is_fusable, compat.layers_of(model)):
            stack.enter_context(compat.replaced(layer, "call", partial(_call, layer)))
        yield


def _is_fusable(layer: keras.Layer) -> bool:
    if type(layer) is not _Norm or getattr(layer, "renorm", False):
        return False
    return layer.epsilon >= _LEAST_EPSILON and layer.variable_dtype == "float32"


def _call(layer: _Norm, inputs: tf.Tensor, training: bool | None = None, mask: Any = None) -> tf.Tensor:
    share, replica = shares.current(), replica_for(layer)
    if not (
        training
        and layer.trainable
        and mask is None
        and inputs.shape.rank == 4
        and layer.axis in (-1, 3)
        and not (share and share.replay)
        and (replica is None or (share and not share.plan.differentiates_twice))
    ):
        return _Norm.call(layer, inputs, training=training, mask=mask)
    channels = inputs.shape[-1]
    scale = layer.gamma.value if layer.scale else tf.ones(channels)
    offset = layer.beta.value if layer.center else tf.zeros(channels)
    normalize = partial(_over_all_ranks, replica.engine) if replica else _over_own_rows
    outputs, *statistics = normalize(tf.cast(inputs, layer.compute_dtype), scale, offset, layer.epsilon)
    for moving, value in zip((layer.moving_mean, layer.moving_variance), statistics, strict=True):
        moving.assign(layer.momentum * moving.value + (1 - layer.momentum) * value)
    return outputs


def _count(images: tf.Tensor) -> Any:
    """The values in a channel. A number where it is known, as each op costs time to trace."""
    size, channels = images.shape.num_elements(), images.shape[-1]
    return (
        np.float32(size // channels) if size else tf.cast(tf.size(images, tf.int64) // channels, tf.float32)
    )


def _over_own_rows(images: tf.Tensor, scale: Any, offset: Any, epsilon: float) -> tuple[Any, Any, Any]:
    outputs, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(
        x=images, scale=scale, offset=offset, mean=tf.zeros(0), variance=tf.zeros(0), epsilon=epsilon
    )
    # The kernel reports the unbiased variance, and Keras keeps the biased one.
    return outputs, mean, variance * (1 - 1 / _count(images))


def _over_all_ranks(
    engine: Engine, images: tf.Tensor, scale: Any, offset: Any, epsilon: float
) -> tuple[Any, ...]:
    """The kernel normalizes with its own rows' statistics, and a scale and offset that make up for that.

    So it runs twice, first for the statistics. The backward pass is the kernel's own, and a correction.
    """
    ones, count = tf.ones(images.shape[-1]), _count(images)
    _, own_mean, own_variance = map(
        tf.stop_gradient, _over_own_rows(tf.stop_gradient(images), ones, ones, epsilon)
    )

    @tf.custom_gradient
    def with_statistics(x: tf.Tensor) -> tuple[Any, Any]:
        def gradient(upstream: tf.Tensor, of_mean: tf.Tensor, of_variance: tf.Tensor) -> tf.Tensor:
            slope = of_variance * (2 / count)
            return upstream + _affine(x, slope, of_mean / count - slope * own_mean)

        return (tf.identity(x), tf.identity(own_mean), tf.identity(own_variance)), gradient

    images, tracked_mean, tracked_variance = with_statistics(images)
    _, mean, variance = combine(engine, count, tracked_mean, tracked_variance * count)
    gain = scale * tf.math.rsqrt(variance + epsilon)
    adjusted = gain * tf.sqrt(tracked_variance + epsilon), offset + gain * (tracked_mean - mean)
    return _over_own_rows(images, *adjusted, epsilon)[0], mean, variance


def _affine(images: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
    """In one pass, where a product and a sum that broadcast take several times as long."""
    moments = {"mean": tf.zeros_like(scale), "variance": tf.fill(scale.shape, 0.5), "epsilon": 0.5}
    return tf.raw_ops.FusedBatchNormV3(x=images, scale=scale, offset=offset, is_training=False, **moments)[0]
