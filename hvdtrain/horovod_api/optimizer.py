"""`DistributedOptimizer`: a Keras optimizer that averages gradients before it clips and applies them."""

from typing import Any

import keras
import tensorflow as tf

from hvdtrain.horovod_api import keras_2, tape
from hvdtrain.horovod_api.arguments import reducer_from
from hvdtrain.job.collectives import Average, ReduceOp
from hvdtrain.job.compression import Compression, Compressor
from hvdtrain.updates import stale_traces
from hvdtrain.updates.optimizer import add_exchange, innermost, optimizer_classes


def DistributedOptimizer(
    optimizer: keras.Optimizer,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: ReduceOp = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: Any = None,
    scale_local_gradients: bool = True,
) -> keras.Optimizer:
    """Make `optimizer` apply the average of all ranks' gradients, and return it.

    It keeps its class, state and config, so a model that is saved with it loads in plain Keras.
    """
    reducer = reducer_from("DistributedOptimizer", **locals())
    keras_2.adapt()
    keras_2.refuse_graph_mode("DistributedOptimizer")
    if not isinstance(optimizer, optimizer_classes()):
        raise NotImplementedError(
            f"DistributedOptimizer takes instances of Keras's optimizers, not {optimizer!r}. Use one from "
            "keras.optimizers or tf_keras.optimizers, or leave it unwrapped and use DistributedGradientTape"
        )
    if backward_passes_per_step != int(backward_passes_per_step) or backward_passes_per_step < 1:
        raise ValueError(f"backward_passes_per_step must be 1 or more, not {backward_passes_per_step!r}")
    add_exchange(optimizer, reducer, int(backward_passes_per_step), average_aggregated_gradients)
    stale_traces.retire(innermost(optimizer))
    return optimizer


@tf.autograph.experimental.do_not_convert  # AutoGraph would add its own names to `locals()`.
def PartialDistributedOptimizer(
    optimizer: keras.Optimizer,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: ReduceOp = Average,
    groups: Any = None,
    process_set: Any = None,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> keras.Optimizer:
    """`DistributedOptimizer`, but the weights of `local_layers` are each rank's own."""
    options = dict(locals())
    weights = tape.weights_of(options.pop("local_layers"))
    DistributedOptimizer(**options)
    for weight in weights:
        optimizer.register_local_var(weight)
    return optimizer
