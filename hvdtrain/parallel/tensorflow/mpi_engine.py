"""The mpi engine: TensorFlow ops that hand host memory to the exchange.

The ops that block have no resource among their inputs, so tf.function keeps them all in program order. Every
rank therefore blocks on the same thing next, which rules out deadlock even with one inter-op thread.
"""

import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.cluster import World
from hvdtrain.exchange import arrays
from hvdtrain.exchange.buckets import Exchange, Handle
from hvdtrain.exchange.formats import WireFormat
from hvdtrain.exchange.layout import FEWEST, Bucket, Layout
from hvdtrain.exchange.meter import Meter
from hvdtrain.exchange.transport.channel import Channel
from hvdtrain.parallel.tensorflow.base_engine import Engine, Operation, Reducer
from hvdtrain.parallel.tensorflow.devices import Devices
from hvdtrain.parallel.tensorflow.ops import new_token, on_host, pack
from hvdtrain.parallel.tensorflow.overlap import send_early


def as_array(tensor: tf.Tensor) -> np.ndarray:
    """View an argument of `tf.py_function`, which passes by reference where `tf.numpy_function` copies."""
    return np.asarray(memoryview(tensor))


def as_tensor(array: np.ndarray) -> tf.Tensor:
    """Share the array's memory with TensorFlow."""
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


class MpiEngine(Engine):
    compiles = False

    def __init__(self, world: World, devices: Devices) -> None:
        # Importing this loads MPI, which a single process does not need.
        from hvdtrain.exchange.transport.mpi import MpiTransport

        super().__init__(world, "mpi")
        self._on_cpu = devices.gpu is None
        self._transport = MpiTransport(world, devices.threads)
        self._meter = Meter()
        self.channel = Channel(self._transport, world.ring, self._transport.new_tag(), self._meter)

    def exchange(self, layout: Layout, wire: WireFormat, meter: Meter) -> Exchange:
        return Exchange(self._transport, layout, wire, meter)

    def reducer(self, layout: Layout, wire: WireFormat, meter: Meter) -> Reducer:
        return _Reducer(self.exchange(layout, wire, meter), layout, self._on_cpu)

    def _allreduce(self, tensor: tf.Tensor, op: Operation) -> tf.Tensor:
        return self._run(partial(arrays.allreduce, op=op.pairwise), tensor.shape, tensor)

    def _allgather(self, tensor: tf.Tensor, rows: Any = None) -> tf.Tensor:
        return self._run(arrays.allgather, _any_rows(tensor), tensor, *([] if rows is None else [rows]))

    def _alltoall(self, tensor: tf.Tensor, sent: Any, received: Any) -> tf.Tensor:
        return self._run(arrays.alltoall, _any_rows(tensor), tensor, sent, received)

    def _broadcast(self, tensor: tf.Tensor, root: int) -> tf.Tensor:
        return self._run(partial(arrays.broadcast, root=root), tensor.shape, tensor)

    def _run(self, collective: Callable[..., Coroutine], shape: Any, *tensors: tf.Tensor) -> tf.Tensor:
        def run(*given: np.ndarray) -> np.ndarray:
            began, arguments = time.perf_counter(), [np.asarray(each, order="C") for each in given]
            result = self._transport.run(collective(self.channel, *arguments))
            self._meter.add_wait(time.perf_counter() - began)
            return result

        result = tf.numpy_function(run, tensors, tensors[0].dtype, name="collective")
        result.set_shape(shape)
        return result


def _any_rows(tensor: tf.Tensor) -> tf.TensorShape:
    return tf.TensorShape([None]).concatenate(tensor.shape[1:])


class _Reducer(Reducer):
    """Sums in host memory. Values are copied only to pack small tensors into a bucket."""

    def __init__(self, exchange: Exchange, layout: Layout, on_cpu: bool) -> None:
        self._exchange, self._layout, self._on_cpu = exchange, layout, on_cpu
        self._token = new_token()
        self._handles: list[Handle] = []

    def sum(self, tensors: list[tf.Tensor], uncompressed: bool) -> tuple[list[tf.Tensor], tf.Tensor]:
        layout = self._layout
        is_small = len(layout.buckets) == 1 and layout.size < FEWEST
        flat, finite = (self._sum_in_one_op if is_small else self._sum_overlapped)(tensors, uncompressed)
        flat.set_shape([layout.size])
        finite.set_shape([])
        with tf.device("CPU:0"):
            ranges = zip(layout.offsets, layout.sizes, strict=True)
            return [tf.slice(flat, [offset], [size]) for offset, size in ranges], finite

    def _sum_in_one_op(self, tensors: list[tf.Tensor], uncompressed: bool) -> Any:
        """Sum in a single op, which copies its data.

        For a small model, the copy costs less than further ops would.
        """
        (bucket,) = self._layout.buckets

        def exchange(source: np.ndarray) -> tuple[np.ndarray, bool]:
            handle = self._exchange.start(bucket, source, uncompressed=uncompressed, background=False)
            sums, finite = self._exchange.finish([handle])
            return sums.copy(), finite

        source = tf.stop_gradient(pack(bucket, tensors))
        return tf.numpy_function(exchange, [source], [tf.float32, tf.bool], name="sum")

    def _sum_overlapped(self, tensors: list[tf.Tensor], uncompressed: bool) -> Any:
        layout, starts = self._layout, []
        for stage in layout.stages():
            # With a resource among its inputs, a start is ordered only against this exchange's own
            # ops. Without one it would wait for every stateful op in backprop.
            inputs = [self._token.handle, *(pack(bucket, tensors) for bucket in stage)]
            starts.append(on_host(partial(self._start, stage, uncompressed), inputs, [], "start"))
        # On a GPU the host runs ahead of the device, and waiting for a start would stall its queue.
        if self._on_cpu and not tf.executing_eagerly():
            send_early(starts)
        with tf.device("CPU:0"):
            with tf.control_dependencies(starts[-1:]):
                flat, finite = on_host(self._finish, [], [tf.float32, tf.bool], "finish")
            with tf.control_dependencies([finite]):
                self._token.assign(0.0, read_value=False)  # A later sum in this graph waits for this.
        return flat, finite

    def _start(self, stage: list[Bucket], uncompressed: bool, _: tf.Tensor, *sources: tf.Tensor) -> None:
        if stage[0].index == 0:
            self._handles = []  # A step that failed halfway leaves its handles behind.
        for bucket, source in zip(stage, sources, strict=True):
            self._handles.append(self._exchange.start(bucket, as_array(source), uncompressed=uncompressed))

    def _finish(self) -> tuple[tf.Tensor, bool]:
        handles, self._handles = self._handles, []
        sums, finite = self._exchange.finish(handles)
        return as_tensor(sums), finite

    def residual(self) -> np.ndarray:
        return self._exchange.residual

    def load_residual(self, residual: np.ndarray) -> None:
        self._exchange.load_residual(residual)
