"""The horovod engine: Horovod's plain collectives, so that tensors can stay on a GPU and use NCCL."""

import itertools
import os
from collections.abc import Callable

import horovod.tensorflow as hvd
import tensorflow as tf
from horovod.tensorflow import mpi_ops

from hvdtrain.cluster import Devices, World
from hvdtrain.exchange.codecs import Format
from hvdtrain.exchange.engines.device import DeviceReducer
from hvdtrain.exchange.engines.meter import Meter
from hvdtrain.exchange.layout import Layout
from hvdtrain.exchange.overlap import keep
from hvdtrain.exchange.packing import after, new_turnstile

# Horovod matches the ranks' ops by name, and refuses a name that is already in flight. Name scopes
# are left out of it: those that TensorFlow invents for a cond's branches differ from rank to rank.
_exchanges = itertools.count()


class HorovodEngine:
    name = "horovod"

    def __init__(self, world: World, devices: Devices) -> None:
        self.world = world
        self.on_cpu = devices.gpu is None
        # Fusion would make the order of sums depend on timing. Buckets take its place.
        os.environ["HOROVOD_FUSION_THRESHOLD"] = "0"
        os.environ.pop("HOROVOD_AUTOTUNE", None)
        # Horovod's ranks are places in the ring, so that a host's ranks are neighbours.
        self.place = world.ring.index(world.rank)
        world.barrier()
        with world.waiting():
            self._comm = world.comm.Split(0, self.place)
            hvd.init(comm=self._comm)
        world.on_shutdown(hvd.shutdown)
        self._turnstile = new_turnstile()

    def reducer(self, layout: Layout, wire: Format | None, meter: Meter) -> DeviceReducer:
        return DeviceReducer(self, f"exchange{next(_exchanges)}", layout, wire, meter)

    def allreduce(self, tensor: tf.Tensor) -> tf.Tensor:
        if tensor.dtype == tf.bfloat16:  # unknown to Horovod
            return tf.cast(self.allreduce(tf.cast(tensor, tf.float32)), tf.bfloat16)
        return self._in_order(self.sum, tensor, "allreduce")

    def allgather(self, tensor: tf.Tensor) -> tf.Tensor:
        if tensor.dtype == tf.bfloat16:
            return tf.bitcast(self.allgather(tf.bitcast(tensor, tf.float16)), tf.bfloat16)
        gathered = self._in_order(self.gather, tensor, "allgather")
        if list(self.world.ring) == sorted(self.world.ring):
            return gathered
        owners = self._in_order(self.gather, tf.fill(tf.shape(tensor)[:1], self.world.rank), "allgather")
        return tf.gather(gathered, tf.argsort(owners, stable=True))

    def broadcast(self, tensor: tf.Tensor, root: int) -> tf.Tensor:
        if tensor.dtype == tf.bfloat16:
            return tf.bitcast(self.broadcast(tf.bitcast(tensor, tf.float16), root), tf.bfloat16)
        place = self.world.ring.index(root)
        return self._in_order(
            lambda x, name: keep(hvd.broadcast(x, place, name=name, ignore_name_scope=True)),
            tensor,
            "broadcast",
        )

    def _in_order(self, collective: Callable[..., tf.Tensor], tensor: tf.Tensor, name: str) -> tf.Tensor:
        """Horovod's ops are stateless, so TensorFlow could otherwise fold, prune or reorder them."""
        result = collective(after(self._turnstile.read_value(), tensor), name)
        with tf.control_dependencies([result]):
            self._turnstile.assign(0.0, read_value=False)
        return result

    # The transport for buckets.

    def sum(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        # The public hvd.allreduce wraps this in casts, and in a branch for sparse tensors.
        return keep(mpi_ops._allreduce(tensor, name=name, ignore_name_scope=True, op=hvd.Sum))

    def gather(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        return keep(hvd.allgather(tensor, name=name, ignore_name_scope=True))

    def scatter(self, tensor: tf.Tensor, rows: list[int], name: str) -> tf.Tensor:
        return keep(hvd.alltoall(tensor, splits=tf.constant(rows), name=name, ignore_name_scope=True)[0])
