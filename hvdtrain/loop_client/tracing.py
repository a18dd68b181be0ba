"""Changes how the script's own functions are traced: their gradients are marked, and batch norm is fused.

TensorFlow can still run the graph, with the same results. So the script's Python runs no more often than
under `python`, whether or not its calls are then shared.
"""

import contextvars
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import keras
import tensorflow as tf

from hvdtrain.exchange.formats import FP32, WireFormat
from hvdtrain.job import Job
from hvdtrain.keras_client.state import DistributeOptions
from hvdtrain.parallel.fused_batch_norm import batch_norm_for_sharing
from hvdtrain.patches import compat, patching
from hvdtrain.patches.function_internals import hooked
from hvdtrain.patches.keras_classes import classes
from hvdtrain.sharing import markers
from hvdtrain.updates import marking
from hvdtrain.updates.gradients import GradientReducer
from hvdtrain.updates.optimizer import OptimizerExchange, innermost


class _SumsFirst(OptimizerExchange):
    """The exchange for a `LossScaleOptimizer`, which always sums the gradients before the update.

    Running it before quantization would need changes to the script's inner optimizer.
    """

    def needs_own_gradients(self, optimizer: keras.Optimizer, variables: Sequence[Any]) -> bool:
        return False


class Tracing:
    def __init__(self, job: Job, options: DistributeOptions) -> None:
        self._job, self._has_own_statistics = job, options.sync_batch_norm is False
        #: The wire format of all the script's own loops. It is None until `auto` has chosen.
        self.wire = options.wire
        self._exchanges: WeakKeyDictionary[Any, OptimizerExchange] = WeakKeyDictionary()
        self._trace: marking.SharedTrace | None = None
        #: The layers whose moving statistics each rank takes from its own rows.
        self._unsynced: WeakSet[Any] = WeakSet()

    @property
    def is_under_way(self) -> bool:
        return self._trace is not None

    @contextmanager
    def marking(self) -> Iterator[None]:
        trace = marking.SharedTrace(self._exchange_for, self._tape_reducer, False, None)
        with ExitStack() as stack:
            stack.enter_context(patching.replaced(self, "_trace", trace))
            stack.enter_context(marking.tracing(trace))
            stack.enter_context(hooked(compat.TRACE_CONTEXT, _as_outside_any_step))
            stack.enter_context(hooked((marking, "apply"), _apply_with_a_fallback))
            for kind in classes("layers.BatchNormalization"):
                # Keras 2 fuses batch norm by itself.
                if kind is keras.layers.BatchNormalization or self._has_own_statistics:
                    stack.enter_context(hooked((kind, "__call__"), self._normalize))
            yield

    def decide(self, wire: WireFormat) -> None:
        self.wire = wire
        for exchange in self._exchanges.values():
            exchange.reducer = replace(exchange.reducer, wire=wire)

    def wire_of(self, found: Sequence[markers.Marker]) -> WireFormat:
        """Return the wire format of the gradients that have these markers. Unmarked ones go as float32."""
        if not found:
            return FP32
        is_read = any(each.only_if_read for each in found)
        is_summed_first = not any(each.update for each in found) and any(
            isinstance(each, _SumsFirst) for each in self._exchanges.values()
        )
        return self._tape_reducer().wire if is_read or is_summed_first else self.wire or FP32

    def resend_statistics(self) -> None:
        """Have the workers take rank 0's moving statistics, where each rank has kept its own."""
        if self._job.workers:
            moving = (each for layer in self._unsynced for each in (layer.moving_mean, layer.moving_variance))
            self._job.workers.originals.note_writes(compat.unwrapped(each).handle for each in moving)

    def _reducer(self) -> GradientReducer:
        return replace(GradientReducer.plain(), wire=self.wire or FP32)

    def _tape_reducer(self) -> GradientReducer:
        return self._reducer().for_a_tape()

    def _exchange_for(self, optimizer: Any) -> OptimizerExchange:
        if optimizer not in self._exchanges:
            if innermost(optimizer) is optimizer:
                self._exchanges[optimizer] = OptimizerExchange(self._reducer(), 1, False)
            else:
                self._exchanges[optimizer] = _SumsFirst(self._tape_reducer(), 1, False)
        return self._exchanges[optimizer]

    def _scope_of(self, layer: Any) -> str:
        if layer.synchronized or not self._has_own_statistics:
            return markers.WHOLE_BATCH_SCOPE
        self._unsynced.add(layer)
        return markers.OWN_ROWS_SCOPE

    def _normalize(self, original: Callable, layer: Any, *args: Any, **kwargs: Any) -> Any:
        if not markers.is_marking():
            return original(layer, *args, **kwargs)
        with batch_norm_for_sharing(layer, self._scope_of if self._has_own_statistics else None):
            return original(layer, *args, **kwargs)


def _apply_with_a_fallback(
    original: Callable, trace: marking.SharedTrace, *arguments: Any, **named: Any
) -> Any:
    """Trace the optimizer's ordinary update too, if `marking.apply` has left only a marker in its place.

    That happens for an optimizer that runs before quantization. A call that is not shared needs the real ops.
    """
    graph, apply = tf.compat.v1.get_default_graph(), partial(original, trace, *arguments, **named)
    count, result = len(markers.markers_in(graph)), apply()
    if not any(each.update for each in list(markers.markers_in(graph).values())[count:]):
        return result
    with markers.fallback(), patching.replaced(trace, "is_applying", True):
        return apply()


def _as_outside_any_step(original: Callable, *args: Any, **kwargs: Any) -> Any:
    """Keep the shared trace out of a tf.function's cache key, so that an inner function is traced only once.

    That is safe, because this trace serves unshared calls too.
    """
    return contextvars.Context().run(original, *args, **kwargs)
