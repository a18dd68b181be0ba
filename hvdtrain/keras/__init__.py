"""Stands in for `horovod.tensorflow.keras`: `import hvdtrain.keras as hvd`."""

from typing import TYPE_CHECKING, Any

from hvdtrain.keras import callbacks
from hvdtrain.library import arguments as _arguments
from hvdtrain.library import collectives as _collectives
from hvdtrain.library.arguments import Average, Compression, Sum
from hvdtrain.library.collectives import allgather_object, broadcast_object, broadcast_variables
from hvdtrain.library.models import SyncBatchNormalization, load_model
from hvdtrain.library.optimizer import DistributedOptimizer
from hvdtrain.library.replicas import check_replicas
from hvdtrain.library.session import init, is_initialized, local_rank, local_size, rank, shutdown, size
from hvdtrain.library.sharding import shard
from hvdtrain.library.tape import DistributedGradientTape

__all__ = [
    "Average",
    "Compression",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "Sum",
    "SyncBatchNormalization",
    "allgather",
    "allgather_object",
    "allreduce",
    "broadcast",
    "broadcast_object",
    "broadcast_variables",
    "callbacks",
    "check_replicas",
    "init",
    "is_initialized",
    "load_model",
    "local_rank",
    "local_size",
    "rank",
    "shard",
    "shutdown",
    "size",
]


# Horovod's Keras module names and orders these functions' arguments in its own way.


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: _arguments.ReduceOp | None = None,
    compression: _arguments.WireFormat = Compression.none,
) -> Any:
    """Return the average (the default) or sum of `value` over the ranks, as a tensor."""
    return _collectives.allreduce(
        value,
        name=name,
        average=average,
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        op=op,
        compression=compression,
    )


def allgather(value: Any, name: str | None = None) -> Any:
    """Join the ranks' values along the first axis, whose length may differ."""
    return _collectives.allgather(value, name)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    """Return the root's value on every rank, as a tensor."""
    return _collectives.broadcast(value, root_rank, name)


if not TYPE_CHECKING:  # Type checkers should report the missing names.

    def __getattr__(name: str) -> Any:
        _arguments.missing(f"module {__name__!r}", name, _arguments.ABSENT)
