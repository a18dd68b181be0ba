"""The changes that `init` makes to Keras's optimizers and its choice of XLA, where Keras offers no hook."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.horovod_api import session as sessions
from hvdtrain.horovod_api.gradients import merged
from hvdtrain.horovod_api.optimizer import exchange_of, note_use
from hvdtrain.parallel.tensorflow.compat import AUTOMATIC_XLA, around


@around((keras.optimizers.LossScaleOptimizer, "apply"))
def _exchange_before_the_overflow_check(original: Callable, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """`compile` adds this wrapper by itself, and it would skip the exchange on a rank that overflows."""
    note_use(optimizer)
    if exchange := exchange_of(optimizer):
        return exchange.apply(original, optimizer, *args, **kwargs)
    return original(optimizer, *args, **kwargs)


@around((keras.Optimizer, "apply"))
def _note_each_optimizer(original: Callable, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """`join` must find the optimizer that a distributed tape's gradients go to."""
    note_use(optimizer)
    return original(optimizer, *args, **kwargs)


@around(AUTOMATIC_XLA)
def _no_automatic_xla(original: Callable, model: keras.Model) -> bool:
    """On a GPU, Keras would compile the whole step, and XLA cannot communicate."""
    return not sessions.is_distributed() and original(model)


@around((keras.Optimizer, "assign_add"))
@around((keras.Optimizer, "assign_sub"))
def _scatter_in_a_fixed_order(original: Callable, optimizer: Any, variable: Any, value: Any) -> Any:
    """Threads add repeated rows to a variable in any order, which would let the replicas drift."""
    if isinstance(value, tf.IndexedSlices) and sessions.is_distributed():
        value = merged(value)
    return original(optimizer, variable, value)
