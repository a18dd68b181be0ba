"""Optimizers that run before compression.

Each rank computes an update direction, and the ranks average them.

Error feedback sends what compression left out in later steps. That works only if the weights move in
proportion to what is sent. Momentum applied after compression would amplify the error tenfold before it is
corrected. Adam applied after compression would mistake the error for variance, and magnify it wherever a
gradient is small compared with the rest of its block.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import tensorflow as tf

from hvdtrain.exchange.formats import WireFormat

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-7

#: Turns a rank's terms of the gradient into its own estimate of the whole gradient, with weight decay.
Estimate = Callable[[Sequence[tf.Tensor]], list[tf.Tensor]]


def runs_before(wire: WireFormat, *, momentum: bool) -> bool:
    """Whether the optimizer should run before compression to this format.

    `momentum` is true for SGD with momentum, and false for an adaptive optimizer.
    """
    # From 4 bits up, Adam loses nothing by running after compression, where it has the true second moment.
    return wire.feedback if momentum else wire.low_bit


class Proposal(NamedTuple):
    #: How this rank alone would move each weight, at a learning rate of 1.
    directions: Sequence[tf.Tensor]
    #: Advances the optimizer's state. It is not called for a step that is skipped.
    commit: Callable[[], None]


class LocalMomentum:
    """SGD with momentum on each rank. The mean of the ranks' velocities equals that of a single machine."""

    #: The name of the residual in a checkpoint. Adam's residual is in other units, so it has another name.
    residual_name = "residual"

    def __init__(
        self, estimate: Estimate, velocities: Sequence[tf.Variable], momentum: float, *, nesterov: bool
    ) -> None:
        self.per_rank = velocities
        self._estimate, self._momentum, self._nesterov = estimate, momentum, nesterov

    def propose(self, gradients: Sequence[tf.Tensor]) -> Proposal:
        own = self._estimate(gradients)
        directions = velocities = [
            self._momentum * old + g for old, g in zip(self.per_rank, own, strict=True)
        ]
        if self._nesterov:
            directions = [g + self._momentum * new for new, g in zip(velocities, own, strict=True)]
        return Proposal(directions, partial(_assign, self.per_rank, velocities))


class LocalAdam:
    """Adam on each rank. The mean of the first moments equals a single machine's. The second is estimated.

    A rank's gradient has N times the variance of the global one, so its square alone would make the steps up
    to sqrt(N) times too short. So the second moment gives that square a weight of 1/N, and gives the
    remaining weight to the square of the first moment.
    """

    residual_name = "direction-residual"

    def __init__(
        self,
        estimate: Estimate,
        first: Sequence[tf.Variable],
        second: Sequence[tf.Variable],
        updates: tf.Variable | tf.Tensor,
        ranks: int,
        betas: tuple[float, float] = (BETA_1, BETA_2),
        epsilon: float = EPSILON,
    ) -> None:
        """`updates` is the number of updates so far. If it is a variable, each commit increments it."""
        self.per_rank: Sequence[tf.Variable] = [*first, *second]
        self._estimate, self._moments = estimate, list(zip(first, second, strict=True))
        self._updates, self._betas = updates, betas
        # XLA fuses 14 passes over memory into one. A GPU needs that less, and may lack XLA's compiler.
        self._advance = _adam_step(*betas, epsilon, ranks, compiled="CPU" in first[0].device)

    def propose(self, gradients: Sequence[tf.Tensor]) -> Proposal:
        updates = self._updates + 1
        corrections = 1 - tf.constant(self._betas) ** tf.cast(updates, tf.float32)
        rows = zip(self._estimate(gradients), self._moments, strict=True)
        directions, first, second = zip(
            *(self._advance(g, m.value(), v.value(), corrections) for g, (m, v) in rows), strict=True
        )
        state, values = [*self.per_rank], [*first, *second]
        if isinstance(self._updates, tf.Variable):
            state, values = [*state, self._updates], [*values, updates]
        return Proposal(directions, partial(_assign, state, values))


@cache
def _adam_step(beta_1: float, beta_2: float, epsilon: float, ranks: int, *, compiled: bool) -> Callable:
    def step(gradient: tf.Tensor, m: tf.Tensor, v: tf.Tensor, corrections: tf.Tensor) -> list[tf.Tensor]:
        m = beta_1 * m + (1 - beta_1) * gradient
        mean, share = m * (1 / corrections[0]), 1 / ranks
        v = beta_2 * v + (1 - beta_2) * (share * tf.square(gradient) + (1 - share) * tf.square(mean))
        return [tf.sqrt(corrections[1]) * mean / (tf.sqrt(v) + epsilon), m, v]

    return tf.function(step, jit_compile=compiled, autograph=False)


def _assign(variables: Sequence[tf.Variable], values: Sequence[tf.Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
