"""Carries the buckets of a `DeviceReducer` with Horovod's ops, which run beside backprop."""

import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.cluster import World
from hvdtrain.exchange.formats import WireFormat
from hvdtrain.exchange.layout import Bucket, Layout, ring_share
from hvdtrain.exchange.meter import Meter
from hvdtrain.parallel.tensorflow.device_reducer import DeviceReducer
from hvdtrain.parallel.tensorflow.device_stripes import Move
from hvdtrain.parallel.tensorflow.installed_horovod import load_horovod
from hvdtrain.parallel.tensorflow.ops import after, clock, new_token, note_in_flight
from hvdtrain.parallel.tensorflow.overlap import send_early
from hvdtrain.patches import compat

hvd = load_horovod()
# The public hvd.allreduce wraps this in casts, and in a branch for sparse tensors.
allreduce = partial(hvd.mpi_ops._allreduce, op=hvd.Sum)
_numbers = itertools.count()


def named(collective: Callable[..., Any], tensor: tf.Tensor, name: str) -> tf.Tensor:
    """Call one of Horovod's ops, which it matches by name. It refuses a name that is already in flight."""
    # Scopes differ from rank to rank, so Horovod is told to ignore them. A new scope keeps TensorFlow from
    # adding a suffix to make the name unique.
    with tf.name_scope("horovod"):
        return compat.keep(tf.nest.flatten(collective(tensor, name=name, ignore_name_scope=True))[0])


class _SumInProgress:
    """The collectives of one sum, as they are traced or run."""

    def __init__(self, token: tf.Tensor) -> None:
        self.token, self.words_sent = token, 0
        #: For each bucket: the input of its first collective, and the result of its latest one.
        self.starts: dict[Bucket, tf.Tensor] = {}
        self.results: dict[Bucket, tf.Tensor] = {}


class HorovodReducer(DeviceReducer):
    def __init__(self, world: World, layout: Layout, wire: WireFormat, meter: Meter, *, on_cpu: bool) -> None:
        super().__init__(world, layout, wire)
        self._meter, self._on_cpu = meter, on_cpu
        self._name, self._token = f"exchange{next(_numbers)}", new_token()

    def sum(self, tensors: list[tf.Tensor], uncompressed: bool) -> tuple[list[tf.Tensor], tf.Tensor]:
        self._current = current = _SumInProgress(self._token.read_value())
        sums, finite = super().sum(tensors, uncompressed)
        del self._current
        if self._on_cpu and not tf.executing_eagerly():
            send_early([start.op for start in current.starts.values()])
        with tf.control_dependencies(list(current.starts.values())):
            began = clock(current.token)
        with tf.control_dependencies([finite, *current.results.values()]):
            count = partial(self._count_step, 4 * current.words_sent)
            counted = tf.numpy_function(count, [began], tf.float32, stateful=False)
        note_in_flight(counted)
        self._token.assign(counted, read_value=False)
        return sums, finite

    def _count_step(self, bytes_sent: int, began: float) -> np.float32:
        self._meter.add_wait(time.perf_counter() - float(began))
        self._meter.bytes_sent += bytes_sent
        return np.float32(0)

    def _allreduce(self, bucket: Bucket, values: tf.Tensor) -> tf.Tensor:
        # Horovod does not report what it sent, so count what a ring allreduce would.
        self._current.words_sent += ring_share(bucket.size, self._place, hvd.size())
        return self._send(bucket, "sum", allreduce, values)

    def _alltoall(self, bucket: Bucket, move: Move, rows: tf.Tensor) -> tf.Tensor:
        return self._move(bucket, move, partial(hvd.alltoall, splits=tf.constant(move.sent)), rows)

    def _allgather(self, bucket: Bucket, move: Move, rows: tf.Tensor) -> tf.Tensor:
        return self._move(bucket, move, hvd.allgather, rows)

    def _move(self, bucket: Bucket, move: Move, collective: Callable[..., Any], rows: tf.Tensor) -> tf.Tensor:
        self._current.words_sent += (sum(move.sent) - move.sent[self._place]) * move.words
        return tf.reshape(self._send(bucket, move.name, collective, rows), [sum(move.received), move.words])

    def _send(
        self, bucket: Bucket, phase: str, collective: Callable[..., Any], tensor: tf.Tensor
    ) -> tf.Tensor:
        current = self._current
        # A rank that has nothing to send in this phase must still have taken part in the one before.
        with tf.control_dependencies([current.results[bucket]] if bucket in current.results else []):
            tensor = after(current.token, tensor)
        current.starts.setdefault(bucket, tensor)
        send = partial(named, collective, name=f"{self._name}_{bucket.index}_{phase}")
        current.results[bucket] = self._timed(bucket, "transfer", send, tensor)
        return current.results[bucket]

    def _timed(self, bucket: Bucket, name: str, work: Callable[..., Any], *given: tf.Tensor) -> Any:
        def record(start: float) -> bool:
            self._meter.record(name, bucket.index, float(start), time.perf_counter())
            return True

        if self._meter.trace is None:
            return work(*given)
        with tf.control_dependencies(list(map(tf.identity, given))):
            start = clock(self._current.token)
        with tf.control_dependencies([start]):
            results = work(*given)
        with tf.control_dependencies(tf.nest.flatten(results)[:1]):
            recorded = compat.keep(tf.numpy_function(record, [start], tf.bool, stateful=False))
        with tf.control_dependencies([recorded]):
            return tf.nest.map_structure(lambda each: each if each is None else tf.identity(each), results)
