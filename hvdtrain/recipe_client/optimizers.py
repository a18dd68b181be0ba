"""The optimizers, on TensorFlow's fused kernels.

Keras's own are not used: they make several passes over each weight, their SGD keeps the rate inside the
velocity (wrong whenever the rate changes), and their weight decay is decoupled where the recipes' is not.
"""

from collections.abc import Callable, Sequence
from functools import partial

import tensorflow as tf

from hvdtrain.exchange.formats import WireFormat
from hvdtrain.parallel.tensorflow import directions
from hvdtrain.parallel.tensorflow.directions import BETA_1, BETA_2, EPSILON, LocalAdam, LocalMomentum
from hvdtrain.trainer.settings import Settings

_ops = tf.raw_ops
_FIRST_ACCUMULATOR = 0.1


def _accumulator(weight: tf.Tensor) -> tf.Tensor:
    return tf.fill(weight.shape, _FIRST_ACCUMULATOR)


def _ftrl_linear(weight: tf.Tensor) -> tf.Tensor:
    # FTRL derives each weight from this sum. Starting it at zero would wipe out the initial weights.
    return -weight * _FIRST_ACCUMULATOR**0.5


_Slots = dict[str, Callable[[tf.Tensor], tf.Tensor]]
_ADAM = partial(_ops.ResourceApplyAdam, beta1=BETA_1, beta2=BETA_2, epsilon=EPSILON)
#: Each optimizer's kernel, and the initializer of each slot. A slot is named after the kernel's argument.
_KERNELS: dict[str, tuple[Callable[..., object], _Slots]] = {
    "sgd": (lambda var, grad, lr: _ops.ResourceApplyGradientDescent(var=var, alpha=lr, delta=grad), {}),
    "momentum": (_ops.ResourceApplyMomentum, {"accum": tf.zeros_like}),
    "nesterov": (partial(_ops.ResourceApplyMomentum, use_nesterov=True), {"accum": tf.zeros_like}),
    "adam": (_ADAM, {"m": tf.zeros_like, "v": tf.zeros_like}),
    "adamw": (_ADAM, {"m": tf.zeros_like, "v": tf.zeros_like}),
    "adadelta": (
        partial(_ops.ResourceApplyAdadelta, rho=0.95, epsilon=EPSILON),
        {"accum": tf.zeros_like, "accum_update": tf.zeros_like},
    ),
    "adagrad": (partial(_ops.ResourceApplyAdagradV2, epsilon=EPSILON), {"accum": _accumulator}),
    "ftrl": (
        partial(_ops.ResourceApplyFtrl, l1=0.0, l2=0.0, lr_power=-0.5, multiply_linear_by_lr=True),
        {"accum": _accumulator, "linear": _ftrl_linear},
    ),
    "rmsprop": (
        partial(_ops.ResourceApplyRMSProp, rho=0.9, momentum=0.0, epsilon=EPSILON),
        {"ms": tf.zeros_like, "mom": tf.zeros_like},
    ),
}


class Optimizer:
    """`decayed` tells, for each weight, whether weight decay applies to it."""

    def __init__(self, settings: Settings, weights: Sequence[tf.Variable], decayed: Sequence[bool]) -> None:
        self.weights = weights
        self._name, self._momentum = settings.optimizer, settings.momentum
        self._decays = [settings.weight_decay * applies for applies in decayed]
        self._kernel, slots = _KERNELS[self._name]
        self._slots = {name: [tf.Variable(start(w)) for w in weights] for name, start in slots.items()}
        self._updates = tf.Variable(0, dtype=tf.int64)
        self._has_momentum = self._name in ("momentum", "nesterov")

    def variables(self) -> dict[str, tf.Variable]:
        slots = {f"{name}/{i}": slot for name, each in self._slots.items() for i, slot in enumerate(each)}
        return {"updates": self._updates, **slots}

    def apply(self, gradients: Sequence[tf.Tensor], rate: tf.Tensor) -> None:
        shared = {"lr": rate}
        if self._has_momentum:
            shared["momentum"] = self._momentum
        if self._kernel is _ADAM:
            count = tf.cast(self._updates.assign_add(1), tf.float32)
            shared.update(beta1_power=BETA_1**count, beta2_power=BETA_2**count)
        self._apply_decoupled_decay(rate)
        gradients = self._decayed(gradients)
        for index, (weight, gradient) in enumerate(zip(self.weights, gradients, strict=True)):
            slots = {name: each[index].handle for name, each in self._slots.items()}
            self._kernel(var=weight.handle, grad=gradient, **slots, **shared)

    def local(self, wire: WireFormat, ranks: int, always: bool = False) -> LocalMomentum | LocalAdam | None:
        """Return the form of the optimizer that runs on each rank before the exchange, or None.

        It is None if the optimizer has no such form, or if `wire` does not call for one and `always` is
        false.
        """
        if not (always or directions.runs_before(wire, momentum=self._has_momentum)):
            return None

        def estimate(shares: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            return self._decayed([each * ranks for each in shares])

        slots = self._slots
        if self._has_momentum:
            return LocalMomentum(estimate, slots["accum"], self._momentum, nesterov=self._name == "nesterov")
        if self._kernel is _ADAM:
            return LocalAdam(estimate, slots["m"], slots["v"], self._updates, ranks)
        return None

    def descend(self, sums: Sequence[tf.Tensor], rate: tf.Tensor, ranks: int) -> None:
        """Update the weights with the mean of the directions that the ranks' local optimizers gave."""
        self._apply_decoupled_decay(rate)
        share = rate / ranks
        for weight, total in zip(self.weights, sums, strict=True):
            _ops.ResourceApplyGradientDescent(var=weight.handle, alpha=share, delta=total)

    def _apply_decoupled_decay(self, rate: tf.Tensor) -> None:
        """AdamW's weight decay, which bypasses the gradient."""
        for weight, decay in zip(self.weights, self._decays, strict=True):
            if decay and self._name == "adamw":
                weight.assign_sub(rate * decay * weight)

    def _decayed(self, gradients: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        if self._name == "adamw":
            return list(gradients)
        rows = zip(gradients, self.weights, self._decays, strict=True)
        return [gradient + decay * weight if decay else gradient for gradient, weight, decay in rows]
