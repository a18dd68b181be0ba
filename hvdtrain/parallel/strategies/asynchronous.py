"""The base of the strategies that send one part of the model per step, and apply its sum some steps later."""

import math
import zlib
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from hvdtrain.checkpoint import migrate
from hvdtrain.exchange.buckets import Handle
from hvdtrain.exchange.formats import CODES, WireFormat
from hvdtrain.exchange.layout import Layout, Piece, aligned_zeros, divide
from hvdtrain.exchange.meter import Meter
from hvdtrain.parallel.strategies.base import Strategy
from hvdtrain.parallel.tensorflow.base_engine import Engine


def partition(sizes: Sequence[int], parts: int) -> list[list[Piece]]:
    """Cut tensors, laid end to end, into parts whose sizes differ by at most one value."""
    starts = np.cumsum([0, *sizes]).tolist()

    def pieces(part: slice) -> Iterator[Piece]:
        for tensor, size in enumerate(sizes):
            start, stop = max(part.start - starts[tensor], 0), min(part.stop - starts[tensor], size)
            if start < stop:
                yield Piece(tensor, start, stop)

    return [list(pieces(part)) for part in divide(starts[-1], parts)]


class Part:
    """The exchange of one part of the model: what this rank sent, the pending handles, and the sums."""

    def __init__(self, engine: Engine, pieces: list[Piece], wire: WireFormat, controls: int, meter: Meter):
        sizes = [piece.size for piece in pieces]
        self._layout = Layout(sizes, controls, compress=wire.compressed, ranks=engine.world.size)
        self.exchange = engine.exchange(self._layout, wire, meter)
        self.sent = aligned_zeros(self._layout.size)
        #: `applied` is what this rank has already applied in place of the sums. `share` is the fraction of
        #: the sums that must still be applied when they arrive.
        self.applied, self.share = aligned_zeros(self._layout.size), 1.0
        #: For each range of values that is sent: its tensor's index, its slice of that tensor, and its slice
        #: of `sent` and `sums`.
        self.ranges: list[tuple[int, slice, slice]] = []
        for piece, at in self._layout.placed():
            if piece.tensor == len(pieces):
                self.controls = at
            else:
                first = pieces[piece.tensor].start + piece.start
                self.ranges.append((pieces[piece.tensor].tensor, slice(first, first + piece.size), at))
        self.sums, self.finite = np.empty(0, np.float32), True
        self._handles: list[Handle] = []

    def start(self, *, uncompressed: bool) -> None:
        self.sums = np.empty(0, np.float32)  # This lets the exchange reuse the old sums' memory.
        self.share = 1.0
        self._handles = [
            self.exchange.start(bucket, self.sent[bucket.span], uncompressed=uncompressed)
            for bucket in self._layout.buckets
        ]

    def wait(self) -> None:
        if self._handles:
            (self.sums, self.finite), self._handles = self.exchange.finish(self._handles), []


class Asynchronous(Strategy):
    """A strategy under which the ranks' weights differ.

    The anchor is a set of weights that all ranks share. To average their weights, the ranks compress and sum
    their differences from it.
    """

    synchronous = False
    #: The prefix of the names in its saved state.
    name: str
    #: How many times this rank applies its own values while it waits for the sum. It is 1, or the number of
    #: ranks if its own update stands in for the others'.
    _own_copies = 1

    def __init__(
        self,
        engine: Engine,
        weights: Sequence[tf.Variable],
        wire: WireFormat,
        controls: int,
        parts: int,
        staleness: int,
    ) -> None:
        super().__init__(weights, wire)
        self.lag, self._weights, self._world = staleness, weights, engine.world
        # If a part is sent again before its last sum is applied, it needs another set of buffers.
        cut = partition(self.sizes, parts) * math.ceil((staleness + 1) / parts)
        # One more control counts the ranks whose gradient was not finite.
        self._parts = [Part(engine, pieces, wire, controls + 1, self.meter) for pieces in cut]
        # Average with at least 4 bits. With fewer, the error in how far all replicas have moved from the
        # anchor would be larger than the differences between them.
        (everything,), mean_wire = partition(self.sizes, 1), CODES[4] if wire.low_bit else wire
        self._whole = Part(engine, everything, mean_wire, 0, self.meter)
        #: One flat array for each weight. While there is no anchor, averaging sends the weights themselves,
        #: in fp32.
        self._anchor: list[np.ndarray] = []
        self._steps = 0
        engine.world.on_shutdown(self._wait_for_all)

    def mean(self, *, fresh: bool = True) -> list[np.ndarray]:
        residual = self._whole.exchange.residual.copy()
        means = self._mean(self._read_weights())
        self._whole.exchange.load_residual(residual)
        return [each.reshape(shape) for each, shape in zip(means, self.shapes, strict=True)]

    def average(self) -> None:
        def averaged(*weights: np.ndarray) -> list[np.ndarray]:
            means = self._mean([each.flatten() for each in weights])
            self._averaged([each.copy() for each in means])
            return means

        given = [tf.cast(weight, tf.float32) for weight in self._weights]
        means = tf.numpy_function(averaged, given, [tf.float32] * len(given), name="average")
        for weight, mean in zip(self._weights, tf.nest.flatten(means), strict=True):
            weight.assign(tf.cast(tf.reshape(mean, weight.shape), weight.dtype))

    @abstractmethod
    def _averaged(self, means: list[np.ndarray]) -> None:
        """Adjust the state after the replicas were averaged.

        The mean already includes part of the sums that are still to arrive, and that part must not be applied
        again.
        """

    @abstractmethod
    def _arrays(self) -> dict[str, list[np.ndarray]]:
        """Return the subclass's own state to save, by name. An array that a checkpoint lacks is zeroed."""

    def _mean(self, flat: list[np.ndarray]) -> list[np.ndarray]:
        """Return the ranks' mean of these flat weights. The arrays in `flat` are overwritten with it."""
        if len(set(self._world.allgather(tuple(zlib.crc32(each.data) for each in flat)))) == 1:
            return flat
        whole, waited = self._whole, self.meter.wait_seconds
        for tensor, span, at in whole.ranges:
            whole.sent[at] = flat[tensor][span] - (self._anchor[tensor][span] if self._anchor else 0)
        whole.start(uncompressed=not self._anchor)
        whole.wait()
        # The meter counts only the waits within steps, and this may be called outside one.
        self.meter.wait_seconds = waited
        for tensor, span, at in whole.ranges:
            mean = whole.sums[at] / self._world.size if whole.finite else np.nan
            flat[tensor][span] = mean + (self._anchor[tensor][span] if self._anchor else 0)
        return flat

    def _set_anchor(self) -> None:
        self._anchor = self._mean(self._read_weights())

    def _read_weights(self) -> list[np.ndarray]:
        return [np.array(weight, np.float32).reshape(-1) for weight in self._weights]

    def _send_part(self, controls: np.ndarray, own_finite: bool, uncompressed: bool) -> None:
        outgoing = self._part(self._steps)
        outgoing.sent[outgoing.controls] = [*controls, not own_finite]
        outgoing.start(uncompressed=uncompressed)

    def _receive_part(self, controls: np.ndarray) -> tuple[Part | None, np.ndarray, bool]:
        """Wait for the part whose sum is due at this step.

        Return that part, or None if it has no usable sums; its summed controls; and whether all gradients
        were finite in the step that sent it.
        """
        if self._steps < self.lag:
            return None, np.zeros_like(controls), True
        due = self._part(self._steps - self.lag)
        due.wait()
        *totals, non_finite_ranks = due.sums[due.controls]
        return due if due.finite else None, np.array(totals, np.float32), due.finite and not non_finite_ranks

    def _part(self, step: int) -> Part:
        return self._parts[step % len(self._parts)]

    def _unapplied(self) -> dict[str, Part]:
        steps = range(max(self._steps - self.lag, 0), self._steps)
        return {f"{self.name}/turn-{step}": self._part(step) for step in steps}

    def _wait_for_all(self) -> None:
        for part in self._parts:
            part.wait()

    def _buffers(self) -> dict[str, np.ndarray]:
        """All state that can be loaded in place, by its name."""
        lists = {**self._arrays(), "residual": [part.exchange.residual for part in self._parts]}
        lists["mean-residual"] = [self._whole.exchange.residual]
        named = {f"{self.name}/{k}/{i}": each for k, v in lists.items() for i, each in enumerate(v)}
        for name, part in self._unapplied().items():
            named |= {f"{name}/sent": part.sent, f"{name}/applied": part.applied}
        return named

    def state(self) -> dict[str, np.ndarray]:
        """Wait for the pending sums and store them too. They are still applied at their own step."""
        self._wait_for_all()
        state = {f"{self.name}/turn": np.array([self._steps]), **self._buffers()}
        state |= {f"{self.name}/anchor/{index}": anchor for index, anchor in enumerate(self._anchor)}
        for name, part in self._unapplied().items():
            state |= {f"{name}/sums": part.sums, f"{name}/finite": np.array([part.finite])}
            state[f"{name}/share"] = np.array([part.share])
        return state

    def load_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._wait_for_all()
        arrays = migrate.strategy_state(arrays, self._own_copies)
        self._steps = int(arrays.get(f"{self.name}/turn", [0])[0])
        anchors = (f"{self.name}/anchor/{index}" for index in range(len(self.sizes)))
        self._anchor = [arrays[name].copy() for name in anchors if name in arrays]
        for name, buffer in self._buffers().items():
            buffer[:] = arrays.get(name, 0)
        for name, part in self._unapplied().items():
            part.sums, part.finite = arrays[f"{name}/sums"], bool(arrays[f"{name}/finite"][0])
            part.share = float(arrays[f"{name}/share"][0])
