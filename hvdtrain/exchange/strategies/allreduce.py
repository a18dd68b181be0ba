"""Every rank applies the same sum of all ranks' gradients."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from hvdtrain.exchange.engines import Engine
from hvdtrain.exchange.gradients import GradientExchange
from hvdtrain.exchange.strategies import LocalRule, StepInput, StepOutput, UpdateRule

_EXACT = "exchange/"


class Allreduce:
    def __init__(self, engine: Engine, rule: UpdateRule, wire: str, controls: int) -> None:
        self._rule, self._ranks = rule, engine.world.size
        shapes = [tuple(weight.shape) for weight in rule.weights]
        self._exchange = GradientExchange(engine, shapes, wire, controls=controls)
        self.wire, self.meter, self.lag = self._exchange.wire, self._exchange.meter, 0
        self._coded = self.wire.startswith("q")
        self._local = rule.local(self.wire, self._ranks)
        self.per_rank = self._local.per_rank if self._local else ()
        self._portable = self._local.residual_name if self._local else "residual"

    def update(self, step: StepInput) -> StepOutput:
        return self._sum_directions(step, self._local) if self._local else self._sum_gradients(step)

    def _sum_gradients(self, step: StepInput) -> StepOutput:
        sums, controls, finite = self._exchange.sum(step.gradients, step.controls, exact=step.exact)

        def apply() -> None:
            # How many images were corrupt is known only now. Most steps have none, and skip this pass.
            factor = step.examples / tf.maximum(controls[0], 1.0)
            means = tf.cond(factor == 1.0, lambda: list(sums), lambda: [s * factor for s in sums])
            self._rule.apply(means, step.rate)

        tf.cond(finite, apply, lambda: None)
        return StepOutput(controls, finite, finite)

    def _sum_directions(self, step: StepInput, local: LocalRule) -> StepOutput:
        directions, commit = local.propose(step.gradients)
        sums, controls, finite = self._exchange.sum(directions, step.controls, exact=step.exact)

        def apply() -> None:
            self._rule.descend(sums, step.rate, self._ranks)
            commit()

        tf.cond(finite, apply, lambda: None)
        return StepOutput(controls, finite, finite)

    def state(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        if not self._coded:
            return {}, {}
        exact = {_EXACT + name: array for name, array in self._exchange.state().items()}
        return exact, {f"{self._portable}/{i}": array for i, array in enumerate(self._exchange.residual())}

    def load_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        exact = {name.removeprefix(_EXACT): a for name, a in arrays.items() if name.startswith(_EXACT)}
        if exact:
            self._exchange.load_state(exact)
        elif self._coded and f"{self._portable}/0" in arrays:
            self._exchange.load_residual(
                [arrays[f"{self._portable}/{i}"] for i in range(len(self._rule.weights))]
            )
