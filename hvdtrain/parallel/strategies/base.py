"""What `Replica` asks of a strategy."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from hvdtrain.exchange.formats import WireFormat
from hvdtrain.exchange.meter import Meter

#: Identifies a strategy on every rank: the weights' shapes, the wire format, and a serial number among the
#: strategies that have the same shapes and format.
StrategyId = tuple[tuple[tuple[int, ...], ...], WireFormat, int]


class Delivery(NamedTuple):
    #: A flat tensor to apply to each weight, followed by the summed controls of `Strategy.lag` steps ago.
    sums: list[tf.Tensor]
    #: False, on all ranks alike, if a gradient was not finite in the step that the controls belong to.
    finite: tf.Tensor
    #: Whether the sums may be applied.
    usable: tf.Tensor
    #: False if this rank's own forward and backward pass in this step is discarded.
    kept: tf.Tensor
    #: Runs once the weights have been updated.
    afterwards: Callable[[], object] = lambda: None


class Strategy(ABC):
    #: Whether every rank applies the same sum, that of this very step, so that the replicas stay identical.
    synchronous = True
    #: How many steps late the summed controls arrive. They are zero until the first ones do.
    lag = 0
    #: Whether the optimizer should run before the exchange, whatever the wire format.
    needs_directions = False
    #: How many control values, such as the loss, it can send along with the gradients.
    controls = 0
    identity: StrategyId

    def __init__(self, weights: Sequence[tf.Variable], wire: WireFormat) -> None:
        self.wire, self.meter = wire, Meter()
        self.shapes = [tuple(weight.shape) for weight in weights]
        self.sizes = [math.prod(shape) for shape in self.shapes]

    @abstractmethod
    def exchange(self, values: list[tf.Tensor], uncompressed: bool) -> Delivery:
        """Exchange one step's values, in its graph: a flat tensor for each weight, and then the controls."""

    def mean(self, *, fresh: bool = True) -> list[np.ndarray]:
        """Return the mean of the ranks' weights, without changing any state.

        If `fresh` is false, the mean may be from some steps ago.
        """
        raise NotImplementedError("these replicas do not differ")

    def average(self) -> None:
        """Set every replica to the mean, eagerly or in a graph."""
        raise NotImplementedError("these replicas do not differ")

    def residuals(self) -> list[np.ndarray]:
        """Return the error-feedback residual of each weight, flat. It is empty if `state` holds them."""
        return []

    def load_residuals(self, residuals: Sequence[np.ndarray]) -> None:
        raise NotImplementedError("this strategy has no residuals by weight")

    def state(self) -> dict[str, np.ndarray]:
        """Return the rest of what this rank needs to resume bit for bit, on the same ranks and hosts."""
        return {}

    @abstractmethod
    def load_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Load what `state` returned, if it is among the arrays."""
