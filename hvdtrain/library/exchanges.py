"""One `GradientExchange` for each set of variables.

A script makes a new tape at every step, and Keras may trace a step again on one rank only. Both must
find the buffers and residuals that the other ranks are using.
"""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.exchange.engines import Engine
from hvdtrain.exchange.gradients import GradientExchange


def unwrapped(variable: Any) -> Any:
    """Return the tf.Variable inside a Keras variable."""
    return variable.value if isinstance(variable, keras.Variable) else variable


def identity(variable: Any) -> str:
    """A key that no other variable of this process has had or will have."""
    return unwrapped(variable)._unique_id


class Exchanges:
    def __init__(self) -> None:
        self._known: dict[tuple[tuple[str, ...], str], GradientExchange] = {}

    def get(self, engine: Engine, variables: Sequence[Any], wire: str) -> GradientExchange:
        key = (tuple(map(identity, variables)), wire)
        if key not in self._known:
            with tf.init_scope():
                self._known[key] = GradientExchange(engine, [tuple(v.shape) for v in variables], wire)
            weakref.finalize(unwrapped(variables[0]), self._known.pop, key, None)
        return self._known[key]

    def residuals(self) -> dict[str, np.ndarray]:
        """What the codes have not sent yet, by variable."""
        totals: dict[str, Any] = {}
        for variables, exchange in self._with_feedback():
            for variable, residual in zip(variables, exchange.residual(), strict=True):
                totals[variable] = totals[variable] + residual if variable in totals else residual
        return totals

    def load_residuals(self, residuals: Mapping[str, np.ndarray]) -> None:
        """Replace the residuals of the given variables."""
        unplaced = dict(residuals)
        for variables, exchange in self._with_feedback():
            arrays = exchange.residual()
            for variable, array in zip(variables, arrays, strict=True):
                if variable in residuals:
                    array[...] = unplaced.pop(variable, 0.0)
            exchange.load_residual(arrays)

    def _with_feedback(self) -> list[tuple[tuple[str, ...], GradientExchange]]:
        return [(key[0], exchange) for key, exchange in self._known.copy().items() if exchange.state()]
