"""The nccl engine: collectives inside XLA programs, so that a step which communicates compiles whole."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.cluster import World
from hvdtrain.exchange.buckets import Exchange
from hvdtrain.exchange.formats import WireFormat
from hvdtrain.exchange.layout import Bucket, Layout
from hvdtrain.exchange.meter import Meter
from hvdtrain.exchange.nccl import calls
from hvdtrain.exchange.nccl.calls import Call
from hvdtrain.parallel.tensorflow import xla
from hvdtrain.parallel.tensorflow.base_engine import SUM, Engine, Operation, Reducer
from hvdtrain.parallel.tensorflow.custom_calls import CustomCalls
from hvdtrain.parallel.tensorflow.device_reducer import DeviceReducer
from hvdtrain.parallel.tensorflow.device_stripes import Move
from hvdtrain.parallel.tensorflow.nccl_ops import NcclOps
from hvdtrain.parallel.tensorflow.ops import shape_of
from hvdtrain.patches import compat


class NcclEngine(Engine):
    """Collectives over NCCL. The `host` engine carries what only the hosts need, such as tensors' lengths."""

    # Buckets of up to 128 MB. No transfer overlaps with backprop here, so more buckets would only add
    # latency.
    bucket_scale, overlaps, compiles = 64, False, True

    def __init__(self, host: Engine, custom_calls: CustomCalls, ops: NcclOps) -> None:
        super().__init__(host.world, "nccl")
        self._host, self._custom_calls, self._ops = host, custom_calls, ops

    def exchange(self, layout: Layout, wire: WireFormat, meter: Meter) -> Exchange:
        return self._host.exchange(layout, wire, meter)

    def reducer(self, layout: Layout, wire: WireFormat, meter: Meter) -> Reducer:
        return _Reducer(
            self.world, layout, wire, partial(self._ops.run, meter=meter), self._custom_calls.device
        )

    def in_turn(self, block: Callable[[], tf.Tensor]) -> tf.Tensor:
        return self._custom_calls.in_turn(block)

    def call_from_xla(self, function: Callable[[], object]) -> None:
        self._custom_calls.call_python(function)

    def _allreduce(self, tensor: tf.Tensor, op: Operation) -> tf.Tensor:
        return tf.reshape(self._ops.run(_sum(self.world, tensor, op), tensor), shape_of(tensor))

    def _broadcast(self, tensor: tf.Tensor, root: int) -> tf.Tensor:
        return tf.reshape(self._ops.run(partial(calls.broadcast, root=root), tensor), shape_of(tensor))

    def _allgather(self, tensor: tf.Tensor, rows: Any = None) -> tf.Tensor:
        def describe(_: int, rows: list[int], row_size: int) -> Call:
            return calls.allgather([each * row_size for each in rows], self.world.rank)

        if rows is None:
            own = shape_of(tensor)[:1]
            rows = (
                [own[0]] * self.world.size
                if compat.in_xla()
                else self.in_turn(lambda: self._host.allgather(own))
            )
        return self._move_rows(describe, tensor, rows)

    def _alltoall(self, tensor: tf.Tensor, sent: Any, received: Any) -> tf.Tensor:
        def describe(_: int, received: list[int], row_size: int, sent: list[int]) -> Call:
            leaving, arriving = ([each * row_size for each in rows] for rows in (sent, received))
            return calls.alltoall(leaving, arriving, self.world.rank, order=range(self.world.size))

        return self._move_rows(describe, tensor, received, sent)

    def _move_rows(
        self, describe: Callable[..., Call], tensor: tf.Tensor, rows: Any, *more: Any
    ) -> tf.Tensor:
        """Run a collective that moves rows between the ranks.

        `describe` gets the tensor's size in bytes, the number of `rows` from each rank, the bytes in a row,
        and anything in `more`.
        """
        row_shape = shape_of(tensor)[1:]
        row_size = tensor.dtype.size * (tf.reduce_prod if tf.is_tensor(row_shape) else np.prod)(row_shape)
        flat = self._ops.run(describe, tensor, rows, row_size, *more)
        total = None if tf.is_tensor(rows) else sum(rows)
        moved = tf.reshape(flat, tf.concat([[tf.cast(tf.reduce_sum(rows), tf.int32)], row_shape], 0))
        moved.set_shape(tf.TensorShape([total]).concatenate(tensor.shape[1:]))
        return moved


class _Reducer(DeviceReducer):
    def __init__(
        self, world: World, layout: Layout, wire: WireFormat, run: Callable[..., tf.Tensor], device: str
    ) -> None:
        with tf.device(device):
            super().__init__(world, layout, wire)
        self._world, self._run, self._device = world, run, device
        self._compiled_sum = xla.compiled(super().sum)

    def sum(self, tensors: list[tf.Tensor], uncompressed: bool) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Run the whole sum as one XLA program, or as part of the step's program if that is compiled."""
        with tf.device(self._device):
            return self._compiled_sum(list(map(tf.stop_gradient, tensors)), uncompressed)

    def _allreduce(self, bucket: Bucket, values: tf.Tensor) -> tf.Tensor:
        return self._run(_sum(self._world, values, SUM), values)

    def _alltoall(self, bucket: Bucket, move: Move, rows: tf.Tensor) -> tf.Tensor:
        sent, received = _in_bytes(move.sent, move), _in_bytes(move.received, move)
        return self._move(calls.alltoall(sent, received, self._world.rank, self._world.ring), move, rows)

    def _allgather(self, bucket: Bucket, move: Move, rows: tf.Tensor) -> tf.Tensor:
        return self._move(calls.allgather(_in_bytes(move.received, move), self._world.rank), move, rows)

    def _move(self, call: Call, move: Move, rows: tf.Tensor) -> tf.Tensor:
        return tf.reshape(self._run(lambda _: call, rows), [sum(move.received), move.words])


def _sum(world: World, tensor: tf.Tensor, op: Operation) -> Callable[[int], Call]:
    dtype = np.dtype(tensor.dtype.as_numpy_dtype)
    return partial(calls.allreduce, dtype=dtype, operator=op.pairwise, rank=world.rank, ranks=world.size)


def _in_bytes(rows: list[int], move: Move) -> list[int]:
    return [4 * move.words * each for each in rows]
