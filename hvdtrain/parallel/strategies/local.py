"""Local steps, as in streaming DiLoCo (Douillard et al., 2025): what travels is the change of the weights.

Each rank trains by itself, and the weights are cut into H parts. The anchor is a set of weights that all
ranks share. Step t sends how far part t mod H has moved from the anchor. When the ranks' mean change arrives,
an outer optimizer applies it to the anchor. Each rank then takes the anchor's new values for that part, plus
the updates that it has made since it sent the part.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import tensorflow as tf

from hvdtrain.exchange.formats import WireFormat
from hvdtrain.exchange.layout import aligned_zeros
from hvdtrain.parallel.strategies.asynchronous import Asynchronous
from hvdtrain.parallel.strategies.base import Delivery
from hvdtrain.parallel.tensorflow.base_engine import Engine
from hvdtrain.parallel.tensorflow.mpi_engine import as_array, as_tensor
from hvdtrain.parallel.tensorflow.ops import all_finite, on_host


class Local(Asynchronous):
    name = "local"
    needs_directions = True

    def __init__(
        self,
        engine: Engine,
        weights: Sequence[tf.Variable],
        wire: WireFormat,
        controls: int,
        *,
        local_steps: int,
        staleness: int,
        outer_momentum: float,
    ) -> None:
        super().__init__(engine, weights, wire, controls, local_steps, staleness)
        self._momentum = outer_momentum
        self._velocity = [np.zeros(size, np.float32) for size in self.sizes] if outer_momentum else []
        #: What to add to each weight. It is zero except in the part that arrived last, whose ranges
        #: `_corrected` lists.
        self._corrections = [aligned_zeros(size) for size in self.sizes]
        self._corrected: list[np.ndarray] = []

    def exchange(self, values: list[tf.Tensor], uncompressed: bool) -> Delivery:
        *own, controls = values
        flat = [tf.reshape(tf.cast(weight, tf.float32), [-1]) for weight in self._weights]
        inputs = [all_finite(own), controls, *flat]
        results = on_host(
            partial(self._step, uncompressed), inputs, [tf.bool] * 2 + [tf.float32] * len(values), "local"
        )
        finite, usable, totals, *corrections = results
        finite, usable = tf.reshape(finite, []), tf.reshape(usable, [])

        def correct() -> None:
            for weight, correction in zip(self._weights, corrections, strict=True):
                tf.cond(tf.size(correction) > 0, partial(_add, weight, correction), lambda: None)

        return Delivery([*(each * self._world.size for each in own), totals], finite, usable, usable, correct)

    def mean(self, *, fresh: bool = True) -> list[np.ndarray]:
        if fresh or self._steps <= len(self._parts) + self.lag:
            return super().mean()
        return [each.reshape(shape).copy() for each, shape in zip(self._anchor, self.shapes, strict=True)]

    def _step(self, uncompressed: bool, own_finite: tf.Tensor, *tensors: tf.Tensor) -> list:
        controls, *weights = map(as_array, tensors)
        if not self._steps:
            self._set_anchor()
        outgoing = self._part(self._steps)
        for tensor, span, at in outgoing.ranges:
            np.subtract(weights[tensor][span], self._anchor[tensor][span], out=outgoing.sent[at])
        self._send_part(controls, bool(own_finite), uncompressed)

        due, totals, finite = self._receive_part(controls)
        while self._corrected:
            self._corrected.pop().fill(0)
        ranges = due.ranges if due and due.share else []
        for tensor, span, at in ranges:
            assert due
            move = np.multiply(due.sums[at], 1 / self._world.size, out=self._corrections[tensor][span])
            if self._velocity:  # Nesterov momentum, with an outer learning rate of 1.
                velocity = self._velocity[tensor][span]
                velocity *= self._momentum
                velocity += move
                move += self._momentum * velocity
            self._anchor[tensor][span] += move
            move -= due.sent[at]
            self._corrected.append(move)
        self._steps += 1
        touched, nothing = {tensor for tensor, _, _ in ranges}, np.empty(0, np.float32)
        corrections = (
            as_tensor(each) if i in touched else nothing for i, each in enumerate(self._corrections)
        )
        return [finite, own_finite, totals, *corrections]

    def _averaged(self, means: list[np.ndarray]) -> None:
        self._anchor = means
        for part in self._unapplied().values():
            part.share = 0

    def _arrays(self) -> dict[str, list[np.ndarray]]:
        return {"velocity": self._velocity}


def _add(weight: tf.Variable, flat: tf.Tensor) -> None:
    weight.assign_add(tf.cast(tf.reshape(flat, weight.shape), weight.dtype), read_value=False)
