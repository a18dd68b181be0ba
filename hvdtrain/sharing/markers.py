"""Marks the gradients in a step's graph while it is traced, so that they go through the gradient exchange.

The rules alone would sum any gradient correctly, in float32. A marker adds what only the caller knows: the
wire format, the strategy, and the weights that the gradients belong to. It is traced as an identity.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias

import tensorflow as tf

#: The attributes in which a graph keeps its markers, by op name, and the names of the ops traced in
#: `fallback`.
_MARKERS, _FALLBACK = "hvdtrain_markers", "hvdtrain_fallback"
#: The ops whose names hold this scope take their statistics from this rank's rows alone.
OWN_ROWS_SCOPE = "hvdtrain_own_rows"
#: The ops whose names hold this scope use the whole batch's statistics, even in a step that estimates others.
WHOLE_BATCH_SCOPE = "hvdtrain_whole_batch"


@dataclass
class Piggyback:
    """Small float32 values that need a sum. Sending them with the gradients saves a round trip."""

    values: tf.Tensor | None
    #: Set by the marker that has sent the values with its gradients. It stays None if no marker has.
    sums: tf.Tensor | None = None
    #: How many round trips the markers of this round have made.
    round_trips: int = 0


#: Takes this rank's term of each gradient, or None for one that is already summed, and returns the sums.
SumGradients: TypeAlias = Callable[[list[tf.Tensor | None], Piggyback], Sequence[tf.Tensor | None]]
#: Takes this rank's terms and updates the weights. Without a piggyback, the gradients are already summed.
UpdateWeights: TypeAlias = Callable[[list[tf.Tensor], Piggyback | None], None]


@dataclass(frozen=True, eq=False)
class Marker:
    sum: SumGradients | None = None
    update: UpdateWeights | None = None
    #: Whether to drop the marker if its gradients only go on to another marker, without the step reading
    #: them.
    only_if_read: bool = False


_is_marking: ContextVar[bool] = ContextVar("is_marking", default=False)


@contextmanager
def marking() -> Iterator[None]:
    """Turn markers on while a step that will be shared is traced."""
    token = _is_marking.set(True)
    try:
        yield
    finally:
        _is_marking.reset(token)


def is_marking() -> bool:
    """Whether to add markers now. Code that runs eagerly during the trace is not part of the step."""
    return _is_marking.get() and not tf.executing_eagerly()


def mark_sum(
    gradients: Sequence[tf.Tensor], function: SumGradients, *, only_if_read: bool = False
) -> list[tf.Tensor]:
    """Return the gradients, marked so that the shared step replaces them with `function` of the terms."""
    return _mark(Marker(sum=function, only_if_read=only_if_read), gradients) if gradients else []


def mark_update(
    gradients: Sequence[tf.Tensor], variables: Sequence[tf.Variable], function: UpdateWeights
) -> None:
    """Have the shared step call `function` here. It is ordered as an op that writes to the `variables`."""
    _mark(Marker(update=function), [*gradients, *(each.handle for each in variables)])


@contextmanager
def fallback() -> Iterator[None]:
    """Trace the ordinary update that a marker replaces, so that the graph can also run unshared.

    A shared step leaves out the ops that are traced within this context.
    """
    graph = tf.compat.v1.get_default_graph()
    count = len(graph.get_operations())
    yield
    _kept(graph, _FALLBACK, set()).update(op.name for op in graph.get_operations()[count:])


def markers_in(graph: tf.Graph) -> Mapping[str, Marker]:
    """Return the markers by op name, in program order. A graph that was loaded from a file has none."""
    return getattr(graph, _MARKERS, {})


def fallback_in(graph: tf.Graph) -> Collection[str]:
    return getattr(graph, _FALLBACK, ())


def carry_over(op: tf.Operation, copy: tf.Operation) -> None:
    """Give the copy of an op in another graph the op's marker, or its place in a fallback."""
    if marker := markers_in(op.graph).get(op.name):
        _kept(copy.graph, _MARKERS, {})[copy.name] = marker
    if op.name in fallback_in(op.graph):
        _kept(copy.graph, _FALLBACK, set()).add(copy.name)


def _kept(graph: tf.Graph, attribute: str, empty: Any) -> Any:
    """Return a collection that is stored on the graph itself, so that it is freed with the graph."""
    if not hasattr(graph, attribute):
        setattr(graph, attribute, empty)
    return getattr(graph, attribute)


def _mark(marker: Marker, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    results = tf.identity_n(list(tensors), name="hvdtrain_marker")
    _kept(results[0].graph, _MARKERS, {})[results[0].op.name] = marker
    return list(results)
