"""The mpi engine: TensorFlow ops that hand host memory to the polling thread.

An op that blocks takes no resource, so tf.function keeps all such ops in program order. Every rank
therefore blocks on the same thing next, which rules out deadlock even with one inter-op thread.
"""

import functools
from collections.abc import Callable, Coroutine
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.cluster import Devices, World
from hvdtrain.exchange.codecs import Format
from hvdtrain.exchange.engines import arrays
from hvdtrain.exchange.engines.channel import Channel, Network
from hvdtrain.exchange.engines.host import HostExchange
from hvdtrain.exchange.engines.meter import Meter
from hvdtrain.exchange.layout import Bucket, Layout
from hvdtrain.exchange.overlap import send_early
from hvdtrain.exchange.packing import new_turnstile, pack


class MpiEngine:
    name = "mpi"

    def __init__(self, world: World, devices: Devices) -> None:
        self.world = world
        self._on_cpu = devices.gpu is None
        self.network = Network(world, devices.threads)
        self._channel = Channel(self.network, world.ring, self.network.new_tag(), Meter())

    def reducer(self, layout: Layout, wire: Format | None, meter: Meter) -> "_Reducer":
        return _Reducer(HostExchange(self.network, layout, wire, meter), layout, self._on_cpu)

    def allreduce(self, tensor: tf.Tensor) -> tf.Tensor:
        return self._collective(arrays.allreduce, tensor, tensor.shape)

    def allgather(self, tensor: tf.Tensor) -> tf.Tensor:
        return self._collective(
            arrays.allgather, tensor, tf.TensorShape([None]).concatenate(tensor.shape[1:])
        )

    def broadcast(self, tensor: tf.Tensor, root: int) -> tf.Tensor:
        return self._collective(functools.partial(arrays.broadcast, root=root), tensor, tensor.shape)

    def _collective(
        self, collective: Callable[..., Coroutine[Any, Any, np.ndarray]], tensor: tf.Tensor, shape: Any
    ) -> tf.Tensor:
        def run(array: np.ndarray) -> np.ndarray:
            return self.network.run(collective(self._channel, np.asarray(array, order="C")))

        result = tf.numpy_function(run, [tensor], tensor.dtype, name="collective")
        result.set_shape(shape)
        return result


class _Reducer:
    """No values are copied on the way in or out, except to pack small tensors into a bucket.

    `tf.py_function` passes its tensors by reference, where `tf.numpy_function` would copy them, and
    DLPack lends the sums back.
    """

    def __init__(self, host: HostExchange, layout: Layout, on_cpu: bool) -> None:
        self._host, self._layout, self._on_cpu = host, layout, on_cpu
        self._turnstile = new_turnstile()

    def sum(self, tensors: list[tf.Tensor], exact: bool | tf.Tensor) -> tuple[list[tf.Tensor], tf.Tensor]:
        layout, departures = self._layout, []
        for wave in layout.waves():
            # With a resource among its inputs, a start is ordered only against this exchange's own
            # ops. Without one it would wait for every stateful op in backprop.
            inputs = [self._turnstile.handle, exact, *(pack(bucket, tensors) for bucket in wave)]
            with tf.device("CPU:0"):
                departures.append(
                    tf.py_function(functools.partial(self._start, wave), inputs, [], name="start")
                )
        # On a GPU the host runs ahead of the device, and waiting for a start would stall its queue.
        if self._on_cpu and not tf.executing_eagerly():
            send_early(departures)
        with tf.device("CPU:0"):
            with tf.control_dependencies(departures[-1:]):
                flat, finite = tf.py_function(self._finish, [], [tf.float32, tf.bool], name="finish")
            flat.set_shape([layout.size])
            finite.set_shape([])
            with tf.control_dependencies([finite]):
                self._turnstile.assign(0.0, read_value=False)  # a later sum in this graph starts after this
            places = zip(layout.homes, layout.sizes, strict=True)
            return [tf.slice(flat, [home], [size]) for home, size in places], finite

    @tf.autograph.experimental.do_not_convert
    def _start(self, wave: list[Bucket], _: tf.Tensor, exact: tf.Tensor, *sources: tf.Tensor) -> None:
        for bucket, source in zip(wave, sources, strict=True):
            self._host.start(bucket, np.asarray(memoryview(source)), exact=bool(exact))

    @tf.autograph.experimental.do_not_convert
    def _finish(self) -> tuple[tf.Tensor, bool]:
        sums, finite = self._host.finish()
        return tf.experimental.dlpack.from_dlpack(sums.__dlpack__()), finite

    def residual(self) -> np.ndarray:
        return self._host.residual

    def load_residual(self, residual: np.ndarray) -> None:
        self._host.load_residual(residual)
