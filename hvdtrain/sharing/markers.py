"""Marks the gradients in a step's graph while it is traced, so that they can take the gradients' route.

The rules alone would sum any gradient correctly, in float32. A marker adds what only the caller knows: the
wire format, the strategy, and the weights that the gradients belong to. It is traced as an identity.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias

import tensorflow as tf

#: The attributes in which a graph keeps its markers by their ops' names, and the names of its fallback's ops.
_MARKERS, _FALLBACK = "hvdtrain_markers", "hvdtrain_fallback"
#: The ops whose names hold this scope take their statistics from this rank's rows alone.
OWN_ROWS_SCOPE = "hvdtrain_own_rows"
#: The ops whose names hold this one take the whole batch's statistics, even in a step that does not wait.
WHOLE_BATCH_SCOPE = "hvdtrain_whole_batch"


@dataclass
class Riders:
    """Small float32 values that wait for a sum. Going with the gradients saves them a round trip."""

    values: tf.Tensor | None
    #: Whoever carries them sets this.
    sums: tf.Tensor | None = None
    #: The exchanges that the markers of this round have made.
    round_trips: int = 0


#: It gets this rank's term of each gradient, or None for one that has been summed, and returns the sums.
SumGradients: TypeAlias = Callable[[list[tf.Tensor | None], Riders], Sequence[tf.Tensor | None]]
#: It gets this rank's terms and moves the weights. Without riders, the gradients have been summed already.
UpdateWeights: TypeAlias = Callable[[list[tf.Tensor], Riders | None], None]


@dataclass(frozen=True, eq=False)
class Marker:
    sum: SumGradients | None = None
    update: UpdateWeights | None = None
    #: Whether the marker counts only if the step reads the gradients before it gives them to another marker.
    only_if_read: bool = False


_is_marking: ContextVar[bool] = ContextVar("is_marking", default=False)


@contextmanager
def marking() -> Iterator[None]:
    """Surrounds the trace of a step that is to be shared."""
    token = _is_marking.set(True)
    try:
        yield
    finally:
        _is_marking.reset(token)


def is_marking() -> bool:
    """What a step runs eagerly while it is traced is no part of it."""
    return _is_marking.get() and not tf.executing_eagerly()


def mark_sum(
    gradients: Sequence[tf.Tensor], function: SumGradients, *, only_if_read: bool = False
) -> list[tf.Tensor]:
    """Return the gradients. In the shared step, they are what `function` has made of the ranks' terms."""
    return _mark(Marker(sum=function, only_if_read=only_if_read), gradients) if gradients else []


def mark_update(
    gradients: Sequence[tf.Tensor], variables: Sequence[tf.Variable], function: UpdateWeights
) -> None:
    """Have the shared step call `function` here. It is ordered as an op that writes to the `variables`."""
    _mark(Marker(update=function), [*gradients, *(each.handle for each in variables)])


@contextmanager
def fallback() -> Iterator[None]:
    """The block traces the update that a marker stands for, so that the graph can also run unshared.

    A shared step leaves these ops out.
    """
    graph = tf.compat.v1.get_default_graph()
    count = len(graph.get_operations())
    yield
    _kept(graph, _FALLBACK, set()).update(op.name for op in graph.get_operations()[count:])


def markers_in(graph: tf.Graph) -> Mapping[str, Marker]:
    """By the names of their ops, in program order. A graph that was loaded from a file has none."""
    return getattr(graph, _MARKERS, {})


def fallback_in(graph: tf.Graph) -> Collection[str]:
    return getattr(graph, _FALLBACK, ())


def carry_over(op: tf.Operation, copy: tf.Operation) -> None:
    """Give the copy of an op, in another graph, the same meaning."""
    if marker := markers_in(op.graph).get(op.name):
        _kept(copy.graph, _MARKERS, {})[copy.name] = marker
    if op.name in fallback_in(op.graph):
        _kept(copy.graph, _FALLBACK, set()).add(copy.name)


def _kept(graph: tf.Graph, attribute: str, empty: Any) -> Any:
    """What a graph keeps in an attribute lives for just as long as the graph does."""
    if not hasattr(graph, attribute):
        setattr(graph, attribute, empty)
    return getattr(graph, attribute)


def _mark(marker: Marker, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    results = tf.identity_n(list(tensors), name="hvdtrain_marker")
    _kept(results[0].graph, _MARKERS, {})[results[0].op.name] = marker
    return list(results)
