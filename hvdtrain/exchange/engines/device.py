"""The horovod engine's exchange of buckets, all in TensorFlow ops on the gradients' own device."""

from __future__ import annotations

import time
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from hvdtrain.exchange.codecs import BLOCK, Format, graph
from hvdtrain.exchange.engines.meter import Meter
from hvdtrain.exchange.layout import Bucket, Layout, divide
from hvdtrain.exchange.overlap import keep, send_early
from hvdtrain.exchange.packing import after, all_finite, new_turnstile, pack, unpack
from hvdtrain.exchange.stripes import sum_in_stripes

if TYPE_CHECKING:
    from hvdtrain.exchange.engines.horovod import HorovodEngine


class DeviceReducer:
    def __init__(self, engine: HorovodEngine, name: str, layout: Layout, wire: Format | None, meter: Meter):
        self._engine, self._name, self._layout, self._wire, self._meter = engine, name, layout, wire, meter
        self._turnstile = new_turnstile()
        kept = [bucket for bucket in layout.buckets if bucket.coded and wire and wire.feedback]
        with tf.init_scope():
            self._residuals = {
                bucket.index: tf.Variable(tf.zeros([bucket.size // BLOCK, BLOCK]), trainable=False)
                for bucket in kept
            }
        self._step_bytes = {exact: self._count_bytes(exact) for exact in (False, True)}

    def sum(self, tensors: list[tf.Tensor], exact: bool | tf.Tensor) -> tuple[list[tf.Tensor], tf.Tensor]:
        turn = self._turnstile.read_value()
        trips = [
            _Trip(self._engine, f"{self._name}_{bucket.index}", bucket, self._meter, turn, exact)
            for bucket in self._layout.buckets
        ]
        for trip in trips:
            source = after(turn, pack(trip.bucket, tensors))
            if self._wire and trip.bucket.coded:
                trip.go_in_stripes(source, self._wire, self._residuals.get(trip.bucket.index))
            else:
                trip.go_exactly(source)
        if self._engine.on_cpu and not tf.executing_eagerly():
            send_early([trip.departure.op for trip in trips])

        finite = tf.reduce_all([trip.finite for trip in trips])
        for index, residual in self._residuals.items():
            residual.assign(tf.where(finite, trips[index].unsent, 0.0), read_value=False)
        with tf.control_dependencies([trip.departure for trip in trips]):
            began = _clock(turn)
        with tf.control_dependencies([finite, *(trip.sum for trip in trips)]):
            counted = tf.numpy_function(self._count_step, [began, exact], tf.float32, stateful=False)
        self._turnstile.assign(counted, read_value=False)
        return unpack(self._layout, [trip.sum for trip in trips]), finite

    def residual(self) -> np.ndarray:
        flat = np.zeros(self._layout.size, np.float32)
        for index, residual in self._residuals.items():
            flat[self._layout.buckets[index].span] = residual.numpy().reshape(-1)
        return flat

    def load_residual(self, residual: np.ndarray) -> None:
        for index, variable in self._residuals.items():
            variable.assign(residual[self._layout.buckets[index].span].reshape(variable.shape))

    def _count_step(self, began: float, exact: bool) -> np.float32:
        self._meter.wait_seconds += time.perf_counter() - float(began)
        self._meter.bytes_sent += self._step_bytes[bool(exact)]
        return np.float32(0)

    def _count_bytes(self, exact: bool) -> int:
        """Horovod does not say what it sent, so an allreduce is counted as a ring."""
        size, total = self._engine.world.size, 0
        for bucket in self._layout.buckets:
            rows, row_bytes = bucket.size, 4
            if self._wire and bucket.coded and not exact:
                rows, row_bytes = bucket.size // BLOCK, 4 * self._wire.words
            own = divide(rows, size)[self._engine.place]
            total += (rows + (size - 2) * (own.stop - own.start)) * row_bytes
        return total


class _Trip:
    """The ops of one bucket in one step. It is both the coder and the transport of `sum_in_stripes`."""

    departure: tf.Tensor  # once this is computed, Horovod can take the bucket
    sum: tf.Tensor
    finite: tf.Tensor
    unsent: tf.Tensor

    def __init__(
        self, engine: HorovodEngine, name: str, bucket: Bucket, meter: Meter, turn: tf.Tensor, exact: Any
    ) -> None:
        self.bucket, self.rank, self.size = bucket, engine.place, engine.world.size
        self._engine, self._name, self._meter, self._turn, self._exact = engine, name, meter, turn, exact

    def go_exactly(self, source: tf.Tensor) -> None:
        self.departure = source
        self.sum, self.finite = self._allreduce(source)

    def go_in_stripes(self, source: tf.Tensor, wire: Format, residual: tf.Variable | None) -> None:
        self._wire = wire
        self._values = tf.reshape(source, [-1, BLOCK])
        if residual is not None:
            self._values += residual
        self._own: tf.Tensor | None = None  # our stripe's total, once the others' codes are in
        self._errors: dict[tuple[int, int], tf.Tensor] = {}
        records = _run(sum_in_stripes(self, self, self.bucket.size // BLOCK))

        def decoded() -> tuple[tf.Tensor, tf.Tensor]:
            values = self._timed("decode", records, lambda: graph.decode(wire, records))
            return tf.reshape(values, [-1]), graph.is_finite(records)

        self.sum, self.finite = self._if_exact(lambda: self._allreduce(source), decoded)
        if residual is not None:
            held, errors = residual.read_value(), [self._errors[key] for key in sorted(self._errors)]
            self.unsent = self._if_exact(lambda: held, lambda: tf.concat(errors, 0))

    async def encode(self, blocks: slice) -> tf.Tensor:
        def encoded() -> tf.Tensor:
            records, sent = graph.encode(self._wire, values)
            self._errors[blocks.start, blocks.stop] = values - sent
            return records

        if blocks.start == blocks.stop:
            return tf.zeros([0, self._wire.words])
        values = self._values[blocks] if self._own is None else self._own
        return self._timed("encode", values, encoded)

    async def absorb(self, blocks: slice, received: tf.Tensor) -> None:
        def summed() -> tf.Tensor:
            terms = graph.decode(self._wire, received)
            return self._values[blocks] + tf.reduce_sum(tf.reshape(terms, [self.size - 1, rows, BLOCK]), 0)

        rows = blocks.stop - blocks.start
        self._received = received
        self._own = self._timed("reduce", received, summed)

    async def alltoall(self, below: tf.Tensor, above: tf.Tensor, stripes: list[slice]) -> tf.Tensor:
        rows = [stripe.stop - stripe.start for stripe in stripes]
        own, rows[self.rank] = rows[self.rank], 0
        self.departure = after(self._turn, tf.concat([below, above], 0))
        return self._transfer(
            self.departure,
            (self.size - 1) * own,
            lambda x: self._engine.scatter(x, rows, f"{self._name}_out"),
        )

    async def allgather(self, own: tf.Tensor, stripes: list[slice]) -> tf.Tensor:
        # A rank whose stripe is empty must still take part in the first phase.
        with tf.control_dependencies([self._received]):
            own = after(self._turn, own)
        return self._transfer(own, stripes[-1].stop, lambda x: self._engine.gather(x, f"{self._name}_back"))

    def _transfer(self, records: tf.Tensor, rows: int, move: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        shape = [rows, self._wire.words]
        moved = self._if_exact(
            lambda: tf.zeros(shape), lambda: self._timed("transfer", records, lambda: move(records))
        )
        return tf.reshape(moved, shape)

    def _allreduce(self, source: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        total = self._timed("transfer", source, lambda: self._engine.sum(source, f"{self._name}_sum"))
        return total, all_finite([total[: self.bucket.checked]])

    def _if_exact(self, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
        if tf.is_symbolic_tensor(self._exact):
            return tf.cond(self._exact, yes, no)
        return yes() if self._exact else no()

    def _timed(self, name: str, needed: tf.Tensor, work: Callable[[], tf.Tensor]) -> tf.Tensor:
        def record(start: float) -> bool:
            self._meter.record(name, self.bucket.index, float(start), time.perf_counter())
            return True

        if self._meter.trace is None:
            return work()
        with tf.control_dependencies([tf.identity(needed)]):
            start = _clock(self._turn)
        with tf.control_dependencies([start]):
            result = work()
        with tf.control_dependencies([result]):
            recorded = keep(tf.numpy_function(record, [start], tf.bool, stateful=False))
        with tf.control_dependencies([recorded]):
            return tf.identity(result)


def _clock(turn: tf.Tensor) -> tf.Tensor:
    # Stateless, so that it waits for no other op. Its input keeps it from being folded into a constant.
    return tf.numpy_function(lambda _: time.perf_counter(), [turn], tf.float64, stateful=False)


def _run(coroutine: Coroutine[Any, Any, tf.Tensor]) -> tf.Tensor:
    """Building ops never waits, so the coroutine ends in its first step."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("a coroutine that builds ops was suspended")
