"""A strategy owns the update: it takes a step's gradients, applies what it should and exposes its state."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    import numpy as np
    import tensorflow as tf

    from hvdtrain.exchange.engines.meter import Meter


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


class StepOutput(NamedTuple):
    #: Summed over the ranks. They are those of `Strategy.lag` steps ago, and zero before there are any.
    controls: tf.Tensor
    #: False, on all ranks alike, if a non-finite gradient was skipped in the step that they belong to.
    applied: tf.Tensor
    #: False if this rank's pass in this step was thrown away.
    kept: tf.Tensor


class Proposal(NamedTuple):
    #: Where this rank alone would move each weight, at a rate of 1.
    directions: Sequence[tf.Tensor]
    #: Advances the optimizer's state. It is not called for a step that is skipped.
    commit: Callable[[], None]


class LocalRule(Protocol):
    """An optimizer's arithmetic, done on each rank before the exchange."""

    #: What a checkpoint calls the codes' residual. One in other units must not be taken for it.
    residual_name: str
    per_rank: Sequence[tf.Variable]

    def propose(self, gradients: Sequence[tf.Tensor]) -> Proposal: ...


class UpdateRule(Protocol):
    """An optimizer, as strategies see it. Weights are in the order that backprop reaches them."""

    weights: Sequence[tf.Variable]

    def variables(self) -> dict[str, tf.Variable]: ...

    def apply(self, gradients: Sequence[tf.Tensor], rate: tf.Tensor) -> None: ...

    def local(self, wire: str, ranks: int) -> LocalRule | None:
        """Where this is not None, the wire format should carry its directions instead of gradients."""

    def before_exchange(self, ranks: int) -> LocalRule | None:
        """The optimizer as each rank can run it, whatever the wire format. None if it has no such form."""

    def descend(self, sums: Sequence[tf.Tensor], rate: tf.Tensor, ranks: int) -> None:
        """Move along the mean of the ranks' directions."""


class Strategy(Protocol):
    wire: str
    meter: Meter
    #: By how many steps the summed controls trail.
    lag: int
    #: The rule's variables that differ between ranks under this strategy.
    per_rank: Sequence[tf.Variable]

    def update(self, step: StepInput) -> StepOutput:
        """Called inside the step's graph."""

    def state(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """This rank's own state: in its exact form, and in a form whose mean suits any world."""

    def load_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Take the exact form if it is there, else the other."""
