"""Add up the gradients of several backward passes, so that they are exchanged once."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from hvdtrain.patches.compat import variable_id


class Accumulator:
    def __init__(self) -> None:
        #: The total for each variable, by its id. A variable that has never had a gradient has no entry.
        self.totals: dict[str, tf.Variable] = {}

    def add(self, variables: Sequence[Any], gradients: Sequence[Any]) -> None:
        for variable, gradient in zip(variables, gradients, strict=True):
            if gradient is None:
                continue
            if (key := variable_id(variable)) not in self.totals:
                with tf.init_scope():
                    self.totals[key] = tf.Variable(tf.zeros(variable.shape, variable.dtype), trainable=False)
            self.totals[key].assign_add(tf.convert_to_tensor(gradient), read_value=False)

    def take(self, variable: Any) -> tf.Tensor | None:
        """Return the variable's total, and start it again from zero."""
        if (total := self.totals.get(variable_id(variable))) is None:
            return None
        value = total.read_value()
        total.assign(tf.zeros_like(value), read_value=False)
        return value
