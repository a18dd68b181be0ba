"""Refuses to run a `tf.function` that traced an optimizer's update before the optimizer was wrapped.

Such a trace has no exchange. It does no harm until it is called again, so the call is the error.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import keras
import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.errors import InputError
from hvdtrain.patches import compat, function_internals, patching
from hvdtrain.patches.keras_classes import classes
from hvdtrain.patches.optimizer_internals import updated_ids
from hvdtrain.updates.taped import taped_wires

#: For each optimizer, the graphs that hold an update of it with no exchange.
_plain_graphs: Callable[[], WeakKeyDictionary[keras.Optimizer, WeakSet[tf.Graph]]] = jobs.per_job(
    WeakKeyDictionary
)


def note_plain_update(optimizer: keras.Optimizer) -> None:
    """Record that the graph which is being traced applies `optimizer` with no exchange."""
    _plain_graphs().setdefault(optimizer, WeakSet()).add(tf.compat.v1.get_default_graph())


def retire(optimizer: keras.Optimizer) -> None:
    """Make sure that no earlier trace of `optimizer` runs again, unless a tape exchanges its gradients."""
    graphs = _plain_graphs().pop(optimizer, None)
    if graphs and jobs.is_distributed() and updated_ids(optimizer).isdisjoint(taped_wires()):
        _guard().add(graphs)


class _Guard:
    """Its hooks are installed only once there is a stale trace, since they slow every call a little."""

    def __init__(self) -> None:
        self._stale, self._cleared = WeakSet[tf.Graph](), WeakSet[tf.Graph]()
        self._retraced = WeakSet[keras.Model]()
        self._hooks = ExitStack()
        self._hooks.enter_context(function_internals.hooked(compat.FUNCTION_CALL, self._call))
        targets = [(each, "train_on_batch") for each in classes("Model")]
        self._hooks.enter_context(patching.patched(targets, self._train_on_batch))

    def add(self, graphs: WeakSet[tf.Graph]) -> None:
        self._stale |= graphs
        self._cleared.clear()
        self._retraced.clear()

    def _call(self, original: Callable, function: Any, *args: Any, **kwargs: Any) -> Any:
        if function.graph not in self._cleared and not function_internals.is_exporting():
            if any(each in self._stale for each in function_internals.graphs_within(function.graph)):
                raise InputError(
                    f"the tf.function {function.graph.name} was traced before its optimizer was wrapped in "
                    "DistributedOptimizer, so it would train with no exchange of gradients. Wrap the "
                    "optimizer before the first step, or make the tf.function anew"
                )
            self._cleared.add(function.graph)
        return original(function, *args, **kwargs)

    def _train_on_batch(self, original: Callable, model: Any, *args: Any, **kwargs: Any) -> Any:
        """Have Keras trace its own step again, as `fit` does."""
        if model not in self._retraced:
            self._retraced.add(model)
            model.train_function = None
        return original(model, *args, **kwargs)


_guard: Callable[[], _Guard] = jobs.per_job(_Guard)
