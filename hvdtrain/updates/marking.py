"""Makes Keras's optimizers and gradient tapes mark their gradients while a shared step is traced.

Usually the optimizer is traced as in plain Keras, after a marker that becomes the exchange. An optimizer that
must see this rank's own gradients, as it must before low-bit quantization, is left out of the trace. It
becomes a single node, whose ops are added when each rank builds its own graph.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.patches import compat, optimizer_internals, patching
from hvdtrain.patches.keras_classes import classes
from hvdtrain.sharing import markers
from hvdtrain.sharing.markers import Piggyback
from hvdtrain.updates.fused_adam import fused
from hvdtrain.updates.gradients import GradientReducer, fits_buckets, is_overwritten
from hvdtrain.updates.optimizer import OptimizerExchange, innermost

#: Under plain SGD, the sparse gradient of a table of up to this many values is made dense before the sum.
#: That does not change SGD's result.
_SMALL_TABLE = 1 << 14
_CLIPPING = ("clipnorm", "clipvalue", "global_clipnorm")


@dataclass
class SharedTrace:
    #: Returns the exchange of an optimizer that the step applies, and gives it one if it has none.
    exchange_for: Callable[[keras.Optimizer], OptimizerExchange]
    #: Returns the reducer for gradients that the step reads by itself.
    tape_reducer: Callable[[], GradientReducer]
    #: Whether the ranks look up different numbers of rows, so that only dense gradients can be summed.
    needs_dense: bool
    #: Equal for traces that mark their gradients alike. A script's own tf.function is traced once for each
    #: key.
    key: Hashable
    #: True within an optimizer's `apply`, which may call another optimizer with the same gradients.
    is_applying: bool = False


_current: ContextVar[SharedTrace | None] = ContextVar("shared_trace", default=None)


def current() -> SharedTrace | None:
    """None unless a shared step is being traced."""
    return _current.get() if markers.is_marking() else None


@contextmanager
def tracing(trace: SharedTrace) -> Iterator[None]:
    token = _current.set(trace)
    try:
        with markers.marking():
            yield
    finally:
        _current.reset(token)


def trace_anew(original: Callable, *args: Any, **kwargs: Any) -> Any:
    """The hook on a tf.function's cache key.

    It keeps a shared step from reusing a trace that was made outside one, and so has no markers.
    """
    context, trace = original(*args, **kwargs), _current.get()
    return context._replace(context=(context.context, trace.key)) if trace else context


def tape_gradient(original: Callable, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
    """The hook on a tape.

    It marks the gradients, so that they are sent in the step's wire format even if the step clips or logs
    them itself.
    """
    gradients, trace = original(tape, target, sources, *args, **kwargs), current()
    # Under an outer tape these gradients are part of the forward pass, where quantizing would change the
    # loss.
    if not trace or compat.is_taped():
        return gradients
    flat = _marked(
        tf.nest.flatten(gradients), tf.nest.flatten(sources), trace.tape_reducer, only_if_read=True
    )
    return tf.nest.pack_sequence_as(gradients, flat)


def apply(
    trace: SharedTrace,
    update: Callable,
    optimizer: keras.Optimizer,
    grads: Any,
    trainable_variables: Any = None,
) -> Any:
    """Trace an optimizer's `apply` with marked gradients. `update` is Keras's original method."""
    if trace.is_applying or not len(grads) or (trainable_variables is None and not optimizer.built):
        return update(optimizer, grads, trainable_variables)
    variables = list(
        optimizer_internals.updated_variables(optimizer)
        if trainable_variables is None
        else trainable_variables
    )
    exchange, inner = trace.exchange_for(optimizer), innermost(optimizer)
    needs_terms = exchange.needs_own_gradients(inner, variables)
    if needs_terms or trace.needs_dense or exchange.reducer.sparse_as_dense:
        grads = [None if each is None else tf.convert_to_tensor(each) for each in grads]
    if needs_terms:
        return _mark_update(exchange, update, optimizer, grads, variables)
    sums = _marked(grads, variables, lambda: exchange.reducer)
    with patching.replaced(trace, "is_applying", True), fused(inner):
        return update(optimizer, list(map(partial(_dense_if_cheaper, inner), sums, variables)), variables)


def _marked(
    gradients: Sequence[Any], sources: Sequence[Any], reducer: Callable[[], GradientReducer], **options: bool
) -> list[Any]:
    """Mark the dense gradients of weights. The rules sum or gather the others, such as a table's rows."""
    weights, results = list(map(compat.unwrapped, sources)), list(gradients)
    places = [
        index
        for index in range(len(results))
        if isinstance(results[index], tf.Tensor) and fits_buckets(weights[index])
        if not is_overwritten(sources[index])
    ]
    exchange = _Sum([weights[index] for index in places], reducer)
    marked = markers.mark_sum([results[index] for index in places], exchange, **options)
    for index, gradient in zip(places, marked, strict=True):
        results[index] = gradient
    return results


@dataclass
class _Sum:
    """A marker's function, which sums the ranks' terms of these weights' gradients."""

    weights: list[tf.Variable]
    reducer: Callable[[], GradientReducer]

    def __call__(self, terms: list[Any], piggyback: Piggyback) -> list[Any]:
        sent = [each for each in zip(terms, self.weights, strict=True) if each[0] is not None]
        reducer = replace(self.reducer(), piggyback=piggyback)
        sums = iter(reducer.sum_terms(*map(list, zip(*sent, strict=True))) if sent else ())
        return [None if each is None else next(sums) for each in terms]

    def __reduce__(self) -> tuple:
        """Send a worker the reducer as it is now, so that the model that holds it need not be pickled."""
        return _Sum, (self.weights, partial(replace, self.reducer()))


def _mark_update(
    exchange: OptimizerExchange,
    update: Callable,
    optimizer: Any,
    gradients: Sequence[Any],
    variables: list[Any],
) -> None:
    optimizer_internals.build(optimizer, variables)
    present = [index for index, each in enumerate(gradients) if each is not None]

    def move_weights(terms: list[tf.Tensor], piggyback: Piggyback | None) -> None:
        given = dict(zip(present, terms, strict=True))
        exchange.apply_terms(
            update, optimizer, list(map(given.get, range(len(variables)))), variables, piggyback
        )

    written = list(map(compat.unwrapped, [*variables, *optimizer_internals.variables_of(optimizer)]))
    markers.mark_update([gradients[index] for index in present], written, move_weights)


def _dense_if_cheaper(optimizer: keras.Optimizer, gradient: Any, table: Any) -> Any:
    is_linear = type(optimizer) in classes("optimizers.SGD") and not any(
        getattr(optimizer, x) for x in _CLIPPING
    )
    if isinstance(gradient, tf.IndexedSlices) and is_linear and math.prod(table.shape) <= _SMALL_TABLE:
        return tf.convert_to_tensor(gradient)
    return gradient
