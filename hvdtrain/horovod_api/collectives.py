"""Horovod's collectives on tensors. They work eagerly and in a graph, and have Horovod's gradients.

`device_dense`, `device_sparse` and `ignore_name_scope` cannot change a result, and are ignored.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.horovod_api.arguments import refuse
from hvdtrain.job import collectives
from hvdtrain.job.collectives import (
    Average,
    ReduceOp,
    Sum,
    as_numbers,
    before_moving_rows,
    checked_op,
    operation_for,
    place_of,
    scaled_by,
    with_gradient,
)
from hvdtrain.job.compression import Compression, Compressor, checked_wire
from hvdtrain.job.sync import after
from hvdtrain.parallel.tensorflow import xla
from hvdtrain.parallel.tensorflow.graph_errors import BadArgument, on_host
from hvdtrain.parallel.tensorflow.ops import shape_of
from hvdtrain.patches import compat


@tf.autograph.experimental.do_not_convert
def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: Any = None,
    ignore_name_scope: bool = False,
) -> Any:
    """Combine the ranks' tensors or `tf.IndexedSlices` by `op`, which defaults to `Average`."""
    refuse("allreduce", process_set=(process_set, None))
    if op is None:
        op = Average if average is None or average else Sum
    elif average is not None:
        raise ValueError("op supersedes average: give only one of them")
    return collectives.allreduce(
        tensor,
        op=op,
        name=name,
        compression=compression,
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
    )


@tf.autograph.experimental.do_not_convert
def allgather(
    tensor: Any, name: str | None = None, ignore_name_scope: bool = False, process_set: Any = None
) -> tf.Tensor:
    """Join the ranks' tensors along the first axis, whose length may differ."""
    refuse("allgather", process_set=(process_set, None))
    return collectives.allgather(tensor, name)


@tf.autograph.experimental.do_not_convert
def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: Any = None,
) -> tf.Tensor:
    """Return the root's tensor on every rank. All must pass one of the same shape and type."""
    refuse("broadcast", process_set=(process_set, None))
    check_root(root_rank)
    job = jobs.current()

    def forward(own: tf.Tensor) -> tf.Tensor:
        with job.synchronizer.before(place_of(f"broadcast from rank {root_rank}", name, own), shape_of(own)):
            return job.replica.engine.broadcast(own, root_rank)

    def backward(upstream: tf.Tensor) -> tf.Tensor:
        mean = allreduce(upstream)
        return mean if job.world.rank == root_rank else tf.zeros_like(mean)

    return with_gradient(tf.convert_to_tensor(tensor), forward, backward)


@tf.autograph.experimental.do_not_convert
def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: Any = None,
) -> Any:
    """Send each rank its share of the rows, and return those that arrive, in the order of their senders.

    Shares are equal, or have `splits[rank]` rows. With `splits`, also return each sender's number of rows.
    """
    refuse("alltoall", process_set=(process_set, None))
    job, tensor, received = jobs.current(), tf.convert_to_tensor(tensor), []
    rows, ranks = None, job.world.size
    if compat.in_xla() and splits is None and tensor.shape.is_fully_defined():
        _shares(shape_of(tensor), [])
    else:
        xla.refuse("alltoall has splits, or a tensor whose shape is not known when it is traced")
        given = tf.convert_to_tensor([] if splits is None else splits, tf.int32)
        rows = tf.reshape(on_host(_shares, [tf.shape(tensor), given], tf.int32, "splits"), [ranks])

    def forward(own: tf.Tensor) -> tf.Tensor:
        with after(rows), before_moving_rows(place_of("alltoall", name, own), own):
            result, counts = job.replica.engine.alltoall(own, rows)
        received.append(counts)
        return result

    def backward(upstream: tf.Tensor) -> tf.Tensor:
        if rows is None:
            return alltoall(upstream, name=name)
        returned, _ = alltoall(upstream, received[0], name)
        return tf.concat([returned, tf.zeros_like(tensor[tf.reduce_sum(rows) :])], 0)

    result = with_gradient(tensor, forward, backward)
    return result if splits is None else (result, received[0])


@tf.autograph.experimental.do_not_convert
def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Compressor = Compression.none,
    op: ReduceOp = Average,
    name: str | None = None,
    process_set: Any = None,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> tf.Tensor:
    """Return this rank's rows of the average or sum. Leftover rows go to the first ranks."""
    refuse("reducescatter", process_set=(process_set, None))
    kind = f"reducescatter ({checked_op(op).value}, {checked_wire(compression).name})"
    job, tensor = jobs.current(), as_numbers("reducescatter", tensor)
    if tensor.shape.rank == 0:
        raise BadArgument("reducescatter shares out rows, and a scalar has none")

    def forward(own: tf.Tensor) -> tf.Tensor:
        sent, dtype = compression.compress(scaled_by(own, prescale_factor))
        with job.synchronizer.before(place_of(kind, name, own), shape_of(own)):
            result = job.replica.engine.reducescatter(sent, *operation_for(op))
        return scaled_by(compression.decompress(result, dtype), postscale_factor)

    def backward(upstream: tf.Tensor) -> tf.Tensor:
        world = job.world
        own = scaled_by(upstream, prescale_factor * postscale_factor * (world.size if op is Sum else 1))
        if not compat.in_xla():
            return allgather(own, name)
        # Inside XLA, allgather needs the same number of rows from each rank. So pad with zeros, and sum.
        rows = job.replica.engine.rows_for_each(tensor)
        margins = [rows[: world.rank].sum(), rows[world.rank + 1 :].sum()]
        return allreduce(tf.pad(own, [margins, *[[0, 0]] * (own.shape.rank - 1)]), op=Sum, name=name)

    return with_gradient(tensor, forward, backward)


def check_root(root_rank: int) -> None:
    if root_rank not in range(jobs.size()):
        raise ValueError(f"root_rank must be from 0 to {jobs.size() - 1}, not {root_rank!r}")


def _shares(shape: Any, splits: Any) -> Any:
    ranks, rows, given = jobs.size(), np.asarray(shape)[:1].sum(), np.asarray(splits)
    if not len(shape):
        raise BadArgument("alltoall shares out rows, and a scalar has none")
    if not given.size:
        if rows % ranks:
            raise BadArgument(f"alltoall cannot share {rows} rows equally among {ranks} ranks: give splits")
        return np.full(ranks, rows // ranks, np.int32)
    if given.shape != (ranks,) or given.min() < 0 or given.sum() > rows:
        raise BadArgument(
            f"alltoall needs {ranks} splits that add up to {rows} rows at most, not {given.tolist()}"
        )
    return splits
