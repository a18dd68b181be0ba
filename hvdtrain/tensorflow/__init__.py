"""Stands in for `horovod.tensorflow`: `import hvdtrain.tensorflow as hvd`."""

from typing import TYPE_CHECKING, Any

from hvdtrain.library import arguments as _arguments
from hvdtrain.library import optimizer as _optimizer
from hvdtrain.library.arguments import Average, Compression, Sum
from hvdtrain.library.collectives import (
    allgather,
    allgather_object,
    allreduce,
    broadcast,
    broadcast_object,
    broadcast_variables,
)
from hvdtrain.library.models import SyncBatchNormalization, load_model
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


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: _arguments.WireFormat = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: _arguments.ReduceOp = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """`hvdtrain.keras.DistributedOptimizer`, with the order of arguments that `horovod.tensorflow` has."""
    _arguments.refuse("DistributedOptimizer", use_locking=(use_locking, False))
    return _optimizer.DistributedOptimizer(
        optimizer,
        name=name,
        device_dense=device_dense,
        device_sparse=device_sparse,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        backward_passes_per_step=backward_passes_per_step,
        op=op,
        gradient_predivide_factor=gradient_predivide_factor,
        average_aggregated_gradients=average_aggregated_gradients,
        num_groups=num_groups,
        groups=groups,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )


if not TYPE_CHECKING:  # Type checkers should report the missing names.

    def __getattr__(name: str) -> Any:
        _arguments.missing(f"module {__name__!r}", name, _arguments.ABSENT)
