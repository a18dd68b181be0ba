"""Ako's partial exchange (Watcharapichat et al., 2016), as an allreduce of one part of the model per step.

A rank applies its own gradient at once, and accumulates it for its peers. Step t sends what has accumulated
in part t mod P. When the ranks' sum arrives, `staleness` steps later, each applies it less its own share.

Momentum and Adam overshoot on gradients that come late. So with `stand_in`, each of the N ranks applies its
own update N times, as an estimate of the others' updates. It replaces that estimate by the real ones when
they arrive. The mean of the replicas then never lags behind the gradients.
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


class Partial(Asynchronous):
    name = "partial"

    def __init__(
        self,
        engine: Engine,
        weights: Sequence[tf.Variable],
        wire: WireFormat,
        controls: int,
        *,
        partitions: int,
        staleness: int,
        average_every: int,
        stand_in: bool = False,
    ) -> None:
        super().__init__(engine, weights, wire, controls, partitions, staleness)
        late = partitions > 1 or staleness > 0
        self.needs_directions = stand_in and late
        #: The steps between averagings. An adaptive optimizer or weight decay makes the replicas drift apart,
        #: and only averaging brings them together again.
        self._average_every = average_every if late else None
        self._own_copies = engine.world.size if stand_in and late else 1
        self._unsent = [np.zeros(size, np.float32) for size in self.sizes]
        #: The part of `_unsent` that dates from before the last averaging, and so is no longer in this rank's
        #: weights.
        self._earlier = [np.zeros(size, np.float32) for size in self.sizes]
        self._applied = [aligned_zeros(size) for size in self.sizes]

    def exchange(self, values: list[tf.Tensor], uncompressed: bool) -> Delivery:
        own_finite = all_finite(values[:-1])
        inputs, types = [own_finite, *values], [tf.bool] * 2 + [tf.float32] * len(values)
        finite, average, *sums = on_host(partial(self._step, uncompressed), inputs, types, "partial")
        finite, average = tf.reshape(finite, []), tf.reshape(average, [])
        # With staleness, the other ranks have moved on before they learn of a non-finite gradient. So only
        # this rank's gradient is dropped, and the step is not skipped.
        usable, kept = (tf.constant(True), own_finite) if self.lag else (finite, finite)
        return Delivery(sums, finite, usable, kept, lambda: tf.cond(average, self.average, lambda: None))

    def _step(self, uncompressed: bool, own_finite: tf.Tensor, *tensors: tf.Tensor) -> list:
        """Send this step's part.

        Return whether the part that is due was finite, whether to average the replicas now, and the sums.
        """
        *own, controls = map(as_array, tensors)
        if not own_finite:
            own = [np.zeros_like(each) for each in own]
        if self.wire.compressed and not self._steps:
            self._set_anchor()
        outgoing = self._part(self._steps)
        for tensor, span, at in outgoing.ranges:
            np.add(self._unsent[tensor][span], own[tensor][span], out=outgoing.sent[at])
        self._send_part(controls, bool(own_finite), uncompressed)
        for tensor, span, at in outgoing.ranges:
            np.subtract(outgoing.sent[at], self._earlier[tensor][span], out=outgoing.applied[at])
        outgoing.applied *= self._own_copies
        for applied, values in zip(self._applied, own, strict=True):
            np.multiply(values, self._own_copies, out=applied)

        due, totals, finite = self._receive_part(controls)
        if due:
            for tensor, span, at in due.ranges:
                self._applied[tensor][span] -= due.applied[at]
                self._applied[tensor][span] += due.sums[at] if due.share == 1 else due.share * due.sums[at]

        average = False
        if finite or self.lag:
            for unsent, values in zip(self._unsent, own, strict=True):
                unsent += values
            for tensor, span, _ in outgoing.ranges:
                self._unsent[tensor][span] = self._earlier[tensor][span] = 0
            self._steps += 1
            average = self._average_every is not None and self._steps % self._average_every == 0
        else:
            # The step is skipped, so drop the residual, which is the error of codes that no rank has applied.
            outgoing.exchange.residual.fill(0)
        return [finite, average, *map(as_tensor, self._applied), totals]

    def _averaged(self, means: list[np.ndarray]) -> None:
        held = self._own_copies / self._world.size
        for unsent, earlier in zip(self._unsent, self._earlier, strict=True):
            unsent -= held * (unsent - earlier)
            earlier[:] = unsent
        for part in self._unapplied().values():
            part.applied[:], part.share = 0, 1 - held
        self._anchor = means if self.wire.compressed else []

    def _arrays(self) -> dict[str, list[np.ndarray]]:
        return {"owed": self._unsent, "earlier": self._earlier}
