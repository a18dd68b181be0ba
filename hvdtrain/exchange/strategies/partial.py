"""Ako's partial exchange (Watcharapichat et al., 2016), as an allreduce of one part of the model per step.

A rank applies its own gradient at once, and adds it to what it owes its peers. Step t sends what is owed
for part t mod P. When the ranks' sum arrives, `staleness` steps later, each applies it less its own share.

Momentum and Adam overshoot on gradients that come late. With `stand_in`, a rank applies its own step N times
over, in place of its peers' steps, and takes that back as theirs arrive. So the replicas' mean is on time.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from hvdtrain.exchange.codecs import FORMATS
from hvdtrain.exchange.engines.channel import Channel, Network
from hvdtrain.exchange.engines.host import HostExchange, aligned_zeros
from hvdtrain.exchange.engines.meter import Meter
from hvdtrain.exchange.layout import Layout, Piece, divide
from hvdtrain.exchange.packing import all_finite
from hvdtrain.exchange.ring import ring_allreduce
from hvdtrain.exchange.strategies import StepInput, StepOutput, UpdateRule


def partition(sizes: Sequence[int], parts: int) -> list[list[Piece]]:
    """Cut tensors, laid end to end, into parts whose sizes differ by at most one value."""
    starts = np.cumsum([0, *sizes]).tolist()

    def pieces(part: slice) -> Iterator[Piece]:
        for tensor, size in enumerate(sizes):
            start, stop = max(part.start - starts[tensor], 0), min(part.stop - starts[tensor], size)
            if start < stop:
                yield Piece(tensor, start, stop)

    return [list(pieces(part)) for part in divide(starts[-1], parts)]


class _Parcel:
    """The buffers and the residual with which one part travels."""

    def __init__(self, network: Network, meter: Meter, part: list[Piece], wire: str, controls: int) -> None:
        code = FORMATS.get(wire)
        self._layout = Layout([(piece.size,) for piece in part], controls, compress=code is not None)
        self.host = HostExchange(network, self._layout, code, meter)
        self.sent = aligned_zeros(self._layout.size)
        #: For each range that travels: its tensor, its place there, and its place in the parcel.
        self.ranges: list[tuple[int, slice, slice]] = []
        for piece, at in self._layout.placed():
            if piece.tensor == len(part):
                self.controls = at
            else:
                first = part[piece.tensor].start + piece.start
                self.ranges.append((part[piece.tensor].tensor, slice(first, first + piece.size), at))
        self.sums: np.ndarray | None = None
        self.finite, self._travelling = True, False

    def send(self, *, exact: bool) -> None:
        self.sums, self._travelling = None, True
        for bucket in self._layout.buckets:
            self.host.start(bucket, self.sent[bucket.span], exact=exact)

    def wait(self) -> None:
        if self._travelling:
            (self.sums, self.finite), self._travelling = self.host.finish(), False


class Partial:
    def __init__(
        self,
        network: Network,
        rule: UpdateRule,
        wire: str,
        controls: int,
        *,
        partitions: int,
        staleness: int,
        average_every: int,
        stand_in: bool = False,
    ) -> None:
        self.wire, self.meter, self.lag = wire, Meter(), staleness
        self.per_rank: Sequence[tf.Variable] = [*rule.weights, *rule.variables().values()]
        self._network, self._rule, self._ranks = network, rule, network.world.size
        late = partitions > 1 or staleness > 0
        self._average_every = average_every if late else None
        #: For how many ranks this one's values count until the sum arrives.
        self._stands_for = self._ranks if stand_in and late else 1
        self._local = (
            rule.before_exchange(self._ranks) if stand_in and late else rule.local(wire, self._ranks)
        )
        self._ring = Channel(network, network.world.ring, network.new_tag(), self.meter)

        sizes = [math.prod(weight.shape) for weight in rule.weights]
        self._owed = [np.zeros(size, np.float32) for size in sizes]
        self._applied = [aligned_zeros(size) for size in sizes]
        # A part may be due to leave again before its last sum is applied, so it may need several parcels.
        parts = partition(sizes, partitions) * math.ceil((staleness + 1) / partitions)
        # One more control counts the ranks whose gradient was not finite.
        self._parcels = [_Parcel(network, self.meter, part, wire, controls + 1) for part in parts]
        self._turn = 0
        network.world.on_shutdown(self._settle)

    def update(self, step: StepInput) -> StepOutput:
        rule, proposal = self._rule, self._local.propose(step.gradients) if self._local else None
        own = proposal.directions if proposal else step.gradients
        sound = all_finite(own)
        with tf.device("CPU:0"):
            types = [tf.bool, tf.bool, tf.float32, *[tf.float32] * len(own)]
            inputs = [sound, step.exact, step.controls, *own]
            applied, average, controls, *flat = tf.py_function(self._trade, inputs, types, name="trade")
        applied, average = tf.reshape(applied, []), tf.reshape(average, [])
        values = [tf.reshape(each, weight.shape) for each, weight in zip(flat, rule.weights, strict=True)]
        # Under staleness the peers have moved on before they hear of a bad gradient, so only it is dropped.
        moves, kept = (tf.constant(True), sound) if self.lag else (applied, applied)
        if proposal:
            tf.cond(moves, lambda: rule.descend(values, step.rate, self._ranks), lambda: None)
            tf.cond(kept, proposal.commit, lambda: None)
        else:
            tf.cond(moves, lambda: rule.apply(values, step.rate), lambda: None)
        tf.cond(average, self._average, lambda: None)
        return StepOutput(tf.reshape(controls, step.controls.shape), applied, kept)

    @tf.autograph.experimental.do_not_convert
    def _trade(self, sound: tf.Tensor, exact: tf.Tensor, controls: tf.Tensor, *tensors: tf.Tensor) -> list:
        """Send this step's part. Return whether all is well, whether to average, the controls, the values."""
        own = [np.asarray(memoryview(each)).reshape(-1) for each in tensors]
        if not sound:
            own = [np.zeros_like(each) for each in own]
        leaving = self._parcel(self._turn)
        for tensor, span, at in leaving.ranges:
            np.add(self._owed[tensor][span], own[tensor][span], out=leaving.sent[at])
        leaving.sent[leaving.controls] = [*controls.numpy(), not sound]
        leaving.send(exact=bool(exact))
        for applied, values in zip(self._applied, own, strict=True):
            np.multiply(values, self._stands_for, out=applied)

        news, well = np.zeros(len(controls), np.float32), True
        if self._turn >= self.lag:
            due = self._parcel(self._turn - self.lag)
            due.wait()
            assert due.sums is not None
            news, well = due.sums[due.controls][:-1].copy(), due.finite and not due.sums[due.controls][-1]
            for tensor, span, at in due.ranges if due.finite else ():
                self._applied[tensor][span] -= self._stands_for * due.sent[at]
                self._applied[tensor][span] += due.sums[at]

        average = False
        if well or self.lag:
            for owed, values in zip(self._owed, own, strict=True):
                owed += values
            for tensor, span, _ in leaving.ranges:
                self._owed[tensor][span] = 0
            self._turn += 1
            average = self._average_every is not None and self._turn % self._average_every == 0
        else:
            leaving.host.residual.fill(0)  # nobody applied the codes that it belongs to
        lent = (tf.experimental.dlpack.from_dlpack(each.__dlpack__()) for each in self._applied)
        return [bool(well), average, news, *lent]

    def _average(self) -> None:
        """Replicas that an adaptive optimizer or weight decay has parted never rejoin by themselves."""

        def mean(own: np.ndarray) -> np.ndarray:
            total = np.empty_like(own)
            self._network.run(ring_allreduce(self._ring, own, total))
            return total / np.float32(self._ranks)

        for weight in self._rule.weights:
            averaged = tf.numpy_function(mean, [tf.reshape(weight, [-1])], tf.float32, name="average")
            weight.assign(tf.reshape(averaged, weight.shape))

    def _parcel(self, turn: int) -> _Parcel:
        return self._parcels[turn % len(self._parcels)]

    def _unapplied(self) -> dict[str, _Parcel]:
        turns = range(max(self._turn - self.lag, 0), self._turn)
        return {f"partial/turn-{turn}": self._parcel(turn) for turn in turns}

    def _settle(self) -> None:
        for parcel in self._parcels:
            parcel.wait()

    def state(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Sums under way are waited for and stored, and still applied at their own step."""
        self._settle()
        exact = {"partial/turn": np.array([self._turn])}
        exact |= {f"partial/owed/{index}": owed for index, owed in enumerate(self._owed)}
        exact |= {f"partial/residual/{index}": each.host.residual for index, each in enumerate(self._parcels)}
        for name, parcel in self._unapplied().items():
            assert parcel.sums is not None
            exact |= {f"{name}/sent": parcel.sent, f"{name}/sums": parcel.sums}
            exact[f"{name}/finite"] = np.array([parcel.finite])
        return exact, {}

    def load_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        if "partial/turn" not in arrays:
            return
        self._turn = int(arrays["partial/turn"][0])
        for index, owed in enumerate(self._owed):
            owed[:] = arrays[f"partial/owed/{index}"]
        for index, parcel in enumerate(self._parcels):
            parcel.host.load_residual(arrays[f"partial/residual/{index}"])
        for name, parcel in self._unapplied().items():
            parcel.sent[:] = arrays[f"{name}/sent"]
            parcel.sums, parcel.finite = arrays[f"{name}/sums"], bool(arrays[f"{name}/finite"][0])
