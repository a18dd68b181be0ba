"""The interface of an engine. These base classes also serve a single rank, where MPI may be absent."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from hvdtrain.cluster import World
from hvdtrain.exchange.buckets import Exchange
from hvdtrain.exchange.formats import WireFormat
from hvdtrain.exchange.layout import Layout
from hvdtrain.exchange.meter import Meter
from hvdtrain.exchange.transport.channel import Channel
from hvdtrain.parallel.tensorflow.ops import all_finite, shape_of

HALVES = (tf.float16, tf.bfloat16)


class Operation(NamedTuple):
    """One way to combine the ranks' values."""

    #: Horovod's name for it.
    name: str
    pairwise: np.ufunc
    along_axis: Callable[..., tf.Tensor]


SUM = Operation("Sum", np.add, tf.reduce_sum)
OPERATIONS = {
    op.name: op
    for op in (
        SUM,
        Operation("Min", np.minimum, tf.reduce_min),
        Operation("Max", np.maximum, tf.reduce_max),
        Operation("Product", np.multiply, tf.reduce_prod),
    )
}


class Reducer:
    """Sums the flat float32 tensors of one layout, in buckets."""

    def sum(self, tensors: list[tf.Tensor], uncompressed: bool) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Return the sums and whether they are finite. If they are not, the residual is cleared."""
        return tensors, all_finite(tensors[:-1])

    def residual(self) -> np.ndarray:
        """Return the error-feedback residual, in the layout's order. It may be a live view."""
        raise NotImplementedError("one rank compresses nothing")

    def load_residual(self, residual: np.ndarray) -> None:
        raise NotImplementedError("one rank compresses nothing")


class Engine:
    """Collectives on tensors, eager or in a graph, and safe while buckets are in flight.

    Every rank must call the same ones in the same order.
    """

    #: Multiplies the sizes of buckets. It is passed to `Layout` as `scale`.
    bucket_scale = 1
    #: Whether buckets are sent while backprop runs. The host then also sees how long a step waits for them.
    overlaps = True
    #: Whether XLA can compile the collectives. Inside XLA, all ranks' tensors must have one static shape.
    compiles = True
    #: A channel for messages between the ranks' host memories, if the engine has one.
    channel: Channel | None = None

    def __init__(self, world: World, name: str) -> None:
        self.world, self.name = world, name

    def reducer(self, layout: Layout, wire: WireFormat, meter: Meter) -> Reducer:
        return Reducer()

    def exchange(self, layout: Layout, wire: WireFormat, meter: Meter) -> Exchange:
        """Return an exchange in host memory, for a strategy that waits for a sum only in a later step."""
        raise NotImplementedError(f"the {self.name} engine sums within one step")

    def in_turn(self, block: Callable[[], tf.Tensor]) -> tf.Tensor:
        """Call `block`, which makes a host op that waits for other ranks, and order it among the collectives.

        All ranks must wait for things in the same order, or they could deadlock.
        """
        return block()

    def call_from_xla(self, function: Callable[[], object]) -> None:
        """Have a compiled program call a function, in its turn among the collectives."""
        raise NotImplementedError(f"the {self.name} engine has no calls inside XLA")

    def allreduce(self, tensor: Any, op: Operation = SUM, divisor: int = 1) -> tf.Tensor:
        """Combine the ranks' tensors and divide by `divisor`, truncating integers.

        The gradient is right only for a sum.
        """

        @tf.custom_gradient
        def reduced(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            if x.dtype in HALVES:
                # A ring allreduce would round to 16 bits at every hop. A reduce-scatter and an allgather
                # round once, and send as many bytes.
                flat = tf.reshape(x, [-1])
                own = self.reducescatter(flat, op, divisor)
                result = tf.reshape(self._allgather(own, self.rows_for_each(flat)), shape_of(x))
            else:
                result = tf.cast(_divided(self._allreduce(_widened(x, divisor), op), divisor), x.dtype)
            return result, lambda upstream: self.allreduce(upstream, op, divisor)

        return reduced(_numeric(tensor))

    def reducescatter(self, tensor: Any, op: Operation = SUM, divisor: int = 1) -> tf.Tensor:
        """Return this rank's rows of the `allreduce`.

        If they divide unevenly, the first ranks get one more.
        """
        tensor, size, rank = tf.stop_gradient(_numeric(tensor)), self.world.size, self.world.rank
        rows = self.rows_for_each(tensor)
        arrived = self._alltoall(tensor, rows, rows[rank] * np.ones(size, np.int32))
        terms = tf.reshape(arrived, tf.concat([[size, rows[rank]], shape_of(tensor)[1:]], 0))
        total = op.along_axis(_widened(terms, divisor), axis=0)
        return tf.cast(_divided(total, divisor), tensor.dtype)

    def alltoall(self, tensor: Any, rows: tf.Tensor | None = None) -> tuple[tf.Tensor, Any]:
        """Send the next `rows[r]` rows to each rank r. Return what arrives, and how many rows from each.

        If `rows` is None, every rank must have the same number of rows, and sends an equal part to each rank.
        """
        tensor = tf.stop_gradient(_numeric(tensor))
        if rows is None:
            rows = received = self.rows_for_each(tensor)
        else:
            tensor, received = tensor[: tf.reduce_sum(rows)], self.allgather(rows[None])[:, self.world.rank]
        return self._alltoall(tensor, rows, received), received

    def allgather(self, tensor: Any, rows: Any = None) -> tf.Tensor:
        """Join the ranks' tensors along the first axis, whose length may differ. A scalar is one row.

        `rows` says how many each rank has. Where the caller knows that, it saves a round trip.
        """
        tensor = tf.stop_gradient(_numeric(tensor))
        return self._allgather(tensor[None] if tensor.shape.rank == 0 else tensor, rows)

    def broadcast(self, tensor: Any, root: int) -> tf.Tensor:
        """Return the root's tensor on every rank. All must pass one of the same shape and type."""
        return self._broadcast(tf.stop_gradient(_numeric(tensor)), root)

    def rows_for_each(self, tensor: tf.Tensor) -> Any:
        """Return how many of the tensor's rows each rank gets, as plain numbers if its shape is known."""
        size = self.world.size
        return (shape_of(tensor)[0] + np.arange(size - 1, -1, -1, dtype=np.int32)) // size

    def _allreduce(self, tensor: tf.Tensor, op: Operation) -> tf.Tensor:
        return tf.identity(tensor)

    def _alltoall(self, tensor: tf.Tensor, sent: Any, received: Any) -> tf.Tensor:
        return tf.identity(tensor)

    def _allgather(self, tensor: tf.Tensor, rows: Any = None) -> tf.Tensor:
        return tf.identity(tensor)

    def _broadcast(self, tensor: tf.Tensor, root: int) -> tf.Tensor:
        return tf.identity(tensor)


def _widened(tensor: tf.Tensor, divisor: int) -> tf.Tensor:
    """Cast to a type that every engine can add, and in which a mean of integers does not overflow."""
    if tensor.dtype.is_integer and (divisor > 1 or tensor.dtype.size < 4):
        return tf.cast(tensor, tf.uint64 if tensor.dtype == tf.uint64 else tf.int64)
    return tf.cast(tensor, tf.float32) if tensor.dtype in HALVES else tensor


def _divided(tensor: tf.Tensor, divisor: int) -> tf.Tensor:
    if divisor == 1:
        return tensor
    return tf.truncatediv(tensor, divisor) if tensor.dtype.is_integer else tensor / divisor


def _numeric(value: Any) -> tf.Tensor:
    tensor = tf.convert_to_tensor(value)
    if not (tensor.dtype.is_numeric or tensor.dtype.is_bool):
        raise TypeError(f"collectives take numbers and booleans, not {tensor.dtype.name}")
    return tensor
