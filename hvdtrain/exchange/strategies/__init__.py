"""A strategy owns the update: it takes a step's gradients, applies what it should and exposes its state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import numpy as np
    import tensorflow as tf

    from hvdtrain.exchange.gradients import GradientExchange


@dataclass(frozen=True)
class StepInput:
    """One rank's share of a step."""

    #: Of this rank's summed loss, divided by `examples`, in the order of the update rule's weights.
    gradients: Sequence[tf.Tensor]
    #: A float32 vector to be summed over the ranks. The first entry counts this rank's real examples.
    controls: tf.Tensor
    #: The size of the global batch, corrupt images included.
    examples: tf.Tensor
    rate: tf.Tensor
    #: True while the exchange must be exact, whatever the wire format.
    exact: tf.Tensor


class UpdateRule(Protocol):
    """An optimizer, as strategies see it. Weights are in the order that backprop reaches them."""

    weights: Sequence[tf.Variable]
    #: The state of plain or Nesterov momentum, one per weight; empty for any other rule.
    velocities: Sequence[tf.Variable]

    def apply(self, gradients: Sequence[tf.Tensor], rate: tf.Tensor) -> None: ...

    def accelerate(self, gradients: Sequence[tf.Tensor]) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """The directions that momentum would move in, and the new velocities. Nothing is assigned."""

    def descend(self, directions: Sequence[tf.Tensor], rate: tf.Tensor) -> None: ...


class Strategy(Protocol):
    exchange: GradientExchange
    #: The rule's variables that differ between ranks under this strategy.
    per_rank: Sequence[tf.Variable]

    def update(self, step: StepInput) -> tuple[tf.Tensor, tf.Tensor]:
        """Inside the step's graph: return the summed controls, and whether the step was applied."""

    def state(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """This rank's own state: in its exact form, and in a form whose mean suits any world."""

    def load_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Take the exact form if it is there, else the other."""
