"""The loss scale of `mixed_float16`. The step adjusts it on the device, so the host need not wait for it."""

import tensorflow as tf

#: The scale doubles after this many steps with no overflow.
_GROWTH_STEPS = 2000


class LossScale:
    """A dynamic loss scale. `lag` is the number of steps by which an overflow is reported late."""

    def __init__(self, lag: int) -> None:
        self._lag = lag
        #: `age` counts the steps since the scale last changed.
        self.scale, self.age = tf.Variable(1.0, trainable=False), tf.Variable(0.0, trainable=False)

    def start_from(self, scale: float, age: int) -> None:
        self.scale.assign(scale)
        self.age.assign(age)

    def adjust(self, finite: tf.Tensor) -> None:
        age = self.age + 1
        # Ignore an overflow in a step that began before the scale last changed: it says nothing of this
        # scale.
        changes = tf.where(finite, age >= _GROWTH_STEPS, age > self._lag)
        changed = tf.maximum(self.scale * tf.where(finite, 2.0, 0.5), 1.0)
        self.scale.assign(tf.where(changes, changed, self.scale))
        self.age.assign(tf.where(changes, 0.0, age))
