"""Runs Keras's Adam on TensorFlow's fused kernel, which makes one pass over a weight instead of many."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.patches import compat, optimizer_internals, patching
from hvdtrain.patches.keras_classes import classes


def is_fusable(optimizer: keras.Optimizer) -> bool:
    if type(optimizer) not in classes("optimizers.Adam", "optimizers.AdamW"):
        return False
    return not (optimizer.amsgrad or getattr(optimizer, "adaptive_epsilon", False))


def fused(optimizer: keras.Optimizer) -> AbstractContextManager:
    """Within the block, the optimizer uses the fused kernel if it can. Results differ only by rounding."""
    if not is_fusable(optimizer):
        return nullcontext()
    plain = optimizer.update_step

    def update_step(gradient: Any, variable: Any, *rate: Any) -> None:
        """`rate` is empty under Keras 2, which passes no learning rate."""
        weight = compat.unwrapped(variable)
        if not isinstance(gradient, tf.Tensor) or weight.dtype != tf.float32:
            return plain(gradient, variable, *rate)
        (first,), (second,) = optimizer_internals.slots_at(optimizer, [weight])
        beta_1, beta_2 = (tf.cast(each, tf.float32) for each in (optimizer.beta_1, optimizer.beta_2))
        count = tf.cast(optimizer.iterations + 1, tf.float32)
        tf.raw_ops.ResourceApplyAdam(
            **{"var": weight.handle, "m": first.handle, "v": second.handle},
            **{"beta1": beta_1, "beta2": beta_2, "beta1_power": beta_1**count, "beta2_power": beta_2**count},
            lr=tf.cast(rate[0] if rate else optimizer.learning_rate, tf.float32),
            epsilon=tf.cast(optimizer.epsilon, tf.float32),
            grad=tf.cast(gradient, tf.float32),
        )

    return patching.replaced(optimizer, "update_step", update_step)
