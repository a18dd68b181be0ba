"""Replaces TensorFlow's own distribution strategies for a script under `hvdtrain run`."""

from contextlib import ExitStack
from typing import Any

import tensorflow as tf

from hvdtrain.patches import function_internals, patching


class _StandIn(tf.distribute.Strategy):
    """Acts as the default strategy, which has one replica, so the script's batch size stays global."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Ignore the arguments, since the job decides the devices and how they communicate."""

    def __getattribute__(self, name: str) -> Any:
        if name in ("__class__", *_OWN_ATTRIBUTES):
            return super().__getattribute__(name)
        return getattr(tf.distribute.get_strategy(), name)

    @property
    def cluster_resolver(self) -> Any:
        """A script written for several workers asks the resolver whether it is the chief."""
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
    # Each replacement is a class, since Keras passes these names to `isinstance`.
    for module, name in places:
        undo.enter_context(patching.replaced(module, name, type(name, (_StandIn,), {})))
    undo.enter_context(function_internals.looping_over_distributed_datasets())
