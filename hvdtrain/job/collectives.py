"""Allreduce and allgather for a script's tensors. They work eagerly and in a graph, and have gradients."""

import enum
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.job.compression import Compression, Compressor, checked_wire
from hvdtrain.parallel.tensorflow import xla
from hvdtrain.parallel.tensorflow.base_engine import HALVES, OPERATIONS, SUM, Operation
from hvdtrain.parallel.tensorflow.ops import shape_of
from hvdtrain.patches import compat


class ReduceOp(enum.Enum):
    Average = "Average"
    Sum = "Sum"
    Min = "Min"
    Max = "Max"
    Product = "Product"


Average, Sum, Min, Max, Product = ReduceOp


def checked_op(op: Any, allowed: tuple[ReduceOp, ...] = (Average, Sum)) -> ReduceOp:
    if op not in allowed:
        names = " or ".join(f"hvd.{each.name}" for each in allowed)
        raise NotImplementedError(f"hvdtrain does not support op={op!r} here: use {names}")
    return op


@tf.autograph.experimental.do_not_convert
def allreduce(
    tensor: Any,
    *,
    op: ReduceOp = Average,
    name: str | None = None,
    compression: Compressor = Compression.none,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """Combine the ranks' tensors or `tf.IndexedSlices` by `op`."""
    wire = checked_wire(compression)
    if isinstance(tensor, tf.IndexedSlices):
        factor = prescale_factor * postscale_factor / operation_for(checked_op(op))[1]
        values = scaled_by(allgather(tensor.values, name), factor)
        return tf.IndexedSlices(values, allgather(tensor.indices, name), tensor.dense_shape)
    checked_op(op, tuple(ReduceOp))

    def forward(own: tf.Tensor) -> tf.Tensor:
        sent, dtype = compression.compress(scaled_by(own, prescale_factor))
        job, place = jobs.current(), place_of(f"allreduce ({op.value}, {wire.name})", name, own)
        with job.synchronizer.before(place, shape_of(own), (_send_neutral_values, op, sent.dtype)):
            result = job.replica.engine.allreduce(sent, *operation_for(op))
        return scaled_by(compression.decompress(result, dtype), postscale_factor)

    def differentiable(own: tf.Tensor) -> tf.Tensor:
        return with_gradient(own, forward, differentiable)

    return differentiable(as_numbers("allreduce", tensor))


@tf.autograph.experimental.do_not_convert
def allgather(tensor: Any, name: str | None = None) -> tf.Tensor:
    """Join the ranks' tensors along the first axis, whose length may differ."""
    job, tensor = jobs.current(), tf.convert_to_tensor(tensor)
    tensor = tensor[None] if tensor.shape.rank == 0 else tensor

    def forward(own: tf.Tensor) -> tf.Tensor:
        with before_moving_rows(place_of("allgather", name, own), own, (_send_no_rows, own.dtype)):
            return job.replica.engine.allgather(own)

    def backward(upstream: tf.Tensor) -> tf.Tensor:
        rows, rank, size = tf.shape(tensor)[0], job.world.rank, job.world.size
        if compat.in_xla():
            return allreduce(upstream)[rank * rows :][:rows]
        # Collect the row counts with a sum, which also has an entry for a rank that is in `hvd.join()`.
        counts = allreduce(tf.one_hot(rank, size, rows), op=Sum)
        return allreduce(upstream)[tf.reduce_sum(counts[:rank]) :][:rows]

    return with_gradient(tensor, forward, backward)


def before_moving_rows(place: str, tensor: tf.Tensor, filler: tuple = ()) -> AbstractContextManager:
    """Check that the ranks are at the same collective, with tensors of the same shape.

    Their numbers of rows may differ, except inside XLA, which fixes all shapes.
    """
    synchronizer = jobs.current().synchronizer
    if not compat.in_xla():
        return synchronizer.before(f"{place} rows", shape_of(tensor)[1:], filler)
    xla.avoid("it gathers rows, of which the ranks may have different numbers")
    return synchronizer.before(f"{place} inside XLA, where all ranks need as many rows", shape_of(tensor))


def with_gradient(tensor: tf.Tensor, forward: Callable, backward: Callable) -> tf.Tensor:
    def gradient(upstream: Any) -> tf.Tensor:
        return backward(tf.convert_to_tensor(upstream))

    return tf.custom_gradient(lambda own: (forward(own), gradient))(tensor)


def operation_for(op: ReduceOp) -> tuple[Operation, int]:
    """Return the engine's operation for `op`, and the number by which to divide its result."""
    return (SUM, jobs.size()) if op is Average else (OPERATIONS[op.value], 1)


def _send_neutral_values(op: ReduceOp, dtype: tf.DType, shape: tuple[int, ...]) -> None:
    least, most = (dtype.min, dtype.max) if dtype.is_integer else (-math.inf, math.inf)
    neutral = tf.constant({Min: most, Max: least, Product: 1}.get(op, 0), dtype)
    jobs.current().replica.engine.allreduce(tf.fill(shape, neutral), *operation_for(op))


def _send_no_rows(dtype: tf.DType, shape: tuple[int, ...]) -> None:
    jobs.current().replica.engine.allgather(tf.zeros((0, *shape), dtype))


def as_numbers(function: str, value: Any) -> tf.Tensor:
    tensor = tf.convert_to_tensor(value)
    if tensor.dtype.is_bool:
        raise TypeError(f"{function} takes numbers: cast the booleans first")
    return tensor


def place_of(kind: str, name: str | None, tensor: tf.Tensor) -> str:
    return f"{kind}{f' {name!r}' if name else ''} of {tensor.dtype.name}"


def scaled_by(tensor: tf.Tensor, factor: float) -> tf.Tensor:
    """Multiply in a type that is wide enough for the factor, and cast back to the tensor's type."""
    if not tf.is_tensor(factor) and factor == 1:
        return tensor
    wide = tf.float64 if tensor.dtype.is_integer else tf.float32 if tensor.dtype in HALVES else tensor.dtype
    return tf.cast(tf.cast(tensor, wide) * factor, tensor.dtype)
