"""The changes to Keras 3's own classes, each for a place where Keras offers no hook.

Importing this installs them. They do nothing to a script that has not called `init` or wrapped an optimizer.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.exchange.sync_batch_norm import global_moments
from hvdtrain.library import session as sessions
from hvdtrain.library.gradients import merged
from hvdtrain.library.optimizer import distribution_of


def _around(owner: type, name: str) -> Callable[[Callable], Callable]:
    """Replace a method with a function that takes the original as its first argument."""

    def install(hook: Callable) -> Callable:
        original = getattr(owner, name)

        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs)

        setattr(owner, name, tf.autograph.experimental.do_not_convert(method))
        return hook

    return install


@_around(keras.optimizers.LossScaleOptimizer, "apply")
def _exchange_before_the_overflow_check(original: Callable, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """`compile` adds this wrapper by itself, and it would skip the exchange on a rank that overflows."""
    if distribution := distribution_of(optimizer):
        return distribution.apply(original, optimizer, *args, **kwargs)
    return original(optimizer, *args, **kwargs)


@_around(keras.Model, "_resolve_auto_jit_compile")
def _no_automatic_xla(original: Callable, model: keras.Model) -> bool:
    """On a GPU, Keras would compile the whole step, and XLA cannot communicate."""
    return not sessions.is_distributed() and original(model)


@_around(keras.layers.BatchNormalization, "_moments")
def _synchronized_moments(original: Callable, layer: Any, inputs: tf.Tensor, mask: Any) -> Any:
    """Give `synchronized=True` its meaning, which Keras does only under tf.distribute."""
    if not (layer.synchronized and sessions.is_distributed()):
        return original(layer, inputs, mask)
    session = sessions.current()
    engine = session.engine
    with session.lockstep.before(f"synchronized batch norm of {inputs.shape[layer.axis]} channels"):
        inputs = tf.identity(inputs)
    return global_moments(engine, layer, inputs, mask)


@_around(keras.Optimizer, "assign_add")
@_around(keras.Optimizer, "assign_sub")
def _scatter_in_a_fixed_order(original: Callable, optimizer: Any, variable: Any, value: Any) -> Any:
    """Threads add repeated rows to a variable in any order, which would let the replicas drift."""
    if isinstance(value, tf.IndexedSlices) and sessions.is_distributed():
        value = merged(value)
    return original(optimizer, variable, value)
