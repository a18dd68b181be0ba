"""Horovod's grouped collectives. Grouping only affects speed, so each loops over the plain collective."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from hvdtrain.horovod_api.collectives import allgather, allreduce, reducescatter
from hvdtrain.job.collectives import Average, ReduceOp
from hvdtrain.job.compression import Compression, Compressor


@tf.autograph.experimental.do_not_convert  # AutoGraph would add its own names to `locals()`.
def grouped_allreduce(
    tensors: Sequence[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: Any = None,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Any]:
    return _each(allreduce, **locals())


@tf.autograph.experimental.do_not_convert
def grouped_allgather(
    tensors: Sequence[Any], name: str | None = None, ignore_name_scope: bool = False, process_set: Any = None
) -> list[tf.Tensor]:
    return _each(allgather, **locals())


@tf.autograph.experimental.do_not_convert
def grouped_reducescatter(
    tensors: Sequence[Any],
    device_dense: str = "",
    compression: Compressor = Compression.none,
    op: ReduceOp = Average,
    process_set: Any = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[tf.Tensor]:
    return _each(reducescatter, **locals())


def _each(collective: Callable, tensors: Sequence[Any], name: str | None = None, **options: Any) -> list[Any]:
    # The name includes the count, so that ranks with lists of different lengths fail at the first tensor.
    return [
        collective(tensor, name=f"{name or 'group'}, {place} of {len(tensors)}", **options)
        for place, tensor in enumerate(tensors, 1)
    ]
