"""The horovod engine: Horovod's plain collectives, so that tensors can stay on a GPU and use NCCL."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

from hvdtrain.cluster import World
from hvdtrain.exchange.formats import WireFormat
from hvdtrain.exchange.layout import Layout
from hvdtrain.exchange.meter import Meter
from hvdtrain.parallel.tensorflow.base_engine import SUM, Engine, Operation, Reducer
from hvdtrain.parallel.tensorflow.devices import Devices
from hvdtrain.parallel.tensorflow.horovod_reducer import HorovodReducer, allreduce, named
from hvdtrain.parallel.tensorflow.installed_horovod import load_horovod
from hvdtrain.parallel.tensorflow.ops import after, in_flight, new_token, note_in_flight

hvd = load_horovod()


class HorovodEngine(Engine):
    # Buckets of up to 16 MB. On a GPU, a smaller bucket's kernels would take longer to launch than to run.
    bucket_scale = 8
    compiles = False

    def __init__(self, world: World, devices: Devices) -> None:
        super().__init__(world, "horovod")
        self._on_cpu = devices.gpu is None
        # Horovod's tensor fusion would make the order of sums depend on timing. Our buckets take its place.
        os.environ["HOROVOD_FUSION_THRESHOLD"] = "0"
        os.environ.pop("HOROVOD_AUTOTUNE", None)
        world.barrier()
        with world.waiting():
            # Horovod's ranks are positions in the ring, so that a host's ranks are neighbours.
            self._comm = world.comm.Split(0, world.ring.index(world.rank))
            hvd.init(comm=self._comm)
        world.on_shutdown(hvd.shutdown)
        self._token = new_token()

    def reducer(self, layout: Layout, wire: WireFormat, meter: Meter) -> Reducer:
        return HorovodReducer(self.world, layout, wire, meter, on_cpu=self._on_cpu)

    def in_turn(self, block: Callable[[], tf.Tensor]) -> tf.Tensor:
        with tf.control_dependencies(in_flight()):
            return block()

    def _allreduce(self, tensor: tf.Tensor, op: Operation) -> tf.Tensor:
        if tensor.dtype.is_complex and op is SUM:
            return _by_parts(partial(self._allreduce, op=op), tensor)
        return self._in_order(partial(allreduce, op=getattr(hvd, op.name)), tensor, "allreduce")

    def _alltoall(self, tensor: tf.Tensor, sent: Any, received: Any) -> tf.Tensor:
        ring = list(self.world.ring)
        scatter = partial(hvd.alltoall, splits=tf.gather(sent, ring))
        arrived = self._in_order(scatter, _reordered(tensor, sent, ring), "alltoall")
        return _reordered(arrived, tf.gather(received, ring), [ring.index(rank) for rank in sorted(ring)])

    def _allgather(self, tensor: tf.Tensor, rows: Any = None) -> tf.Tensor:
        if tensor.dtype.is_complex:
            return _by_parts(self._allgather, tensor)
        gathered = self._in_order(hvd.allgather, tensor, "allgather")
        if list(self.world.ring) == sorted(self.world.ring):
            return gathered
        owners = self._in_order(hvd.allgather, tf.fill(tf.shape(tensor)[:1], self.world.rank), "allgather")
        return tf.gather(gathered, tf.argsort(owners, stable=True))

    def _broadcast(self, tensor: tf.Tensor, root: int) -> tf.Tensor:
        from_root = partial(hvd.broadcast, root_rank=self.world.ring.index(root))
        return self._in_order(from_root, tensor, "broadcast")

    def _in_order(self, collective: Callable[..., tf.Tensor], tensor: tf.Tensor, name: str) -> tf.Tensor:
        """Run a collective in program order.

        Horovod's ops are stateless, so TensorFlow could otherwise fold, prune or reorder them.
        """
        # Horovod has no bfloat16. These collectives only move data, so the bits can travel as float16.
        if tensor.dtype == tf.bfloat16:
            return tf.bitcast(self._in_order(collective, tf.bitcast(tensor, tf.float16), name), tf.bfloat16)
        result = named(collective, after(self._token.read_value(), tensor), name)
        note_in_flight(result)
        with tf.control_dependencies([result]):
            self._token.assign(0.0, read_value=False)
        return result


def _by_parts(collective: Callable[[tf.Tensor], tf.Tensor], tensor: tf.Tensor) -> tf.Tensor:
    """Run a collective on the real and imaginary parts, because Horovod has no complex types."""
    parts = collective(tf.stack([tf.math.real(tensor), tf.math.imag(tensor)], -1))
    return tf.complex(parts[..., 0], parts[..., 1])


def _reordered(tensor: tf.Tensor, rows: tf.Tensor, order: list[int]) -> tf.Tensor:
    """Cut a tensor into parts with these numbers of rows, and join them in another order."""
    if order == sorted(order):
        return tensor
    parts = tf.split(tensor, rows, num=len(order))
    return tf.concat([parts[index] for index in order], 0)
