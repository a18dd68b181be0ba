"""What a script meets under `hvdtrain run`: stand-ins for TensorFlow's own strategies."""

from contextlib import ExitStack
from typing import Any

import tensorflow as tf

from hvdtrain.patches import function_internals, patching


class _StandIn(tf.distribute.Strategy):
    """Acts as the default strategy, of one replica. So the script's batch size stays the global one."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """The devices and the ways to communicate are the job's."""

    def __getattribute__(self, name: str) -> Any:
        if name in ("__class__", *_OWN_ATTRIBUTES):
            return super().__getattribute__(name)
        return getattr(tf.distribute.get_strategy(), name)

    @property
    def cluster_resolver(self) -> Any:
        """Scripts for several workers ask it whether they are the chief."""
        is_for_workers = type(self).__name__.startswith("MultiWorker")
        return tf.distribute.cluster_resolver.TFConfigClusterResolver() if is_for_workers else None

    def experimental_distribute_dataset(self, dataset: Any, options: Any = None) -> Any:
        return function_internals.as_distributed(dataset)

    def distribute_datasets_from_function(self, dataset_fn: Any, options: Any = None) -> Any:
        return function_internals.as_distributed(dataset_fn(tf.distribute.InputContext()))

    experimental_distribute_datasets_from_function = distribute_datasets_from_function


_OWN_ATTRIBUTES = {name for name in vars(_StandIn) if not name.startswith("_")}


def stand_in_for_strategies(undo: ExitStack) -> None:
    names = ("MirroredStrategy", "MultiWorkerMirroredStrategy")
    places = [(tf.distribute, name) for name in names] + [(tf.distribute.experimental, names[1])]
    for module, name in places:  # Keras asks whether a strategy is an instance of them.
        undo.enter_context(patching.replaced(module, name, type(name, (_StandIn,), {})))
    undo.enter_context(function_internals.looping_over_distributed_datasets())
