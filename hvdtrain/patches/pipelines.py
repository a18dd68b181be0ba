"""The private names of tf.data: a pipeline's nodes, and how to put them on another input."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

import tensorflow as tf
from tensorflow.python.data.ops import structured_function
from tensorflow.python.data.util import structure

from hvdtrain.patches import compat, patching

Dataset: TypeAlias = tf.data.Dataset
MAPS, BATCHES = ("Map", "ParallelMap"), ("Batch", "ParallelBatch")
#: These kinds of node pass their elements on unchanged.
RELAYS = ("Prefetch", "Options", "AssertCardinality")


def kind(node: Dataset) -> str:
    return type(node).__name__.strip("_").removesuffix("Dataset")


def input_of(node: Dataset) -> Dataset:
    return node._input_dataset


def nodes(dataset: Dataset) -> Iterator[Dataset]:
    yield dataset
    for each in dataset._inputs():
        yield from nodes(each)


def graphs(node: Dataset) -> list[tf.Graph]:
    """Return the graphs of this node's functions, without those of its inputs."""
    return [each.function.graph for each in node._functions()]


def batch_size(node: Dataset) -> int:
    return int(node._batch_size)


def drops_remainder(node: Dataset) -> bool:
    return bool(node._drop_remainder)


def parallel_calls(node: Dataset) -> int | None:
    return int(node._num_parallel_calls) if kind(node).startswith("Parallel") else None


def function_of(node: Dataset) -> Callable[[Any], Any]:
    """Return a map's traced function. Tracing it again would see changed closures, and draw new seeds."""

    def call(element: Any) -> Any:
        flat = traced_function(node)(*flattened(input_of(node).element_spec, element))
        return packed(node.element_spec, tf.nest.flatten(flat))

    return call


def traced_function(node: Dataset) -> Any:
    """A map's concrete function, which takes and returns an element's flat tensors."""
    return node._map_func.function


def flat_specs(spec: Any) -> list[tf.TensorSpec]:
    return structure.get_flat_tensor_specs(spec)


def flattened(spec: Any, element: Any) -> list[tf.Tensor]:
    return structure.to_tensor_list(spec, element)


def packed(spec: Any, tensors: Sequence[tf.Tensor]) -> Any:
    return structure.from_compatible_tensor_list(spec, list(tensors))


def moved(node: Dataset, onto: Dataset) -> Dataset:
    """The same node, on another input with the same kind of elements."""
    if kind(node) in MAPS:
        wrapper = [(structured_function, "StructuredFunctionWrapper")]
        with patching.patched(wrapper, lambda *args, **kwargs: node._map_func):
            return onto.map(None, parallel_calls(node))
    if kind(node) in BATCHES:
        return onto.batch(node._batch_size, drops_remainder(node), parallel_calls(node))
    if kind(node) == "Prefetch":
        return onto.prefetch(node._buffer_size)
    if kind(node) == "AssertCardinality":
        return onto.apply(tf.data.experimental.assert_cardinality(node._expected_cardinality))
    return onto.with_options(node.options())


def may_be_random(dataset: Dataset) -> bool:
    """Whether any function in the pipeline has stateful ops, as a random augmentation does."""
    return any(compat.stateful_ops(graph) for node in nodes(dataset) for graph in graphs(node))


def runs_python(dataset: Dataset) -> bool:
    return any(calls_python(graph) for node in nodes(dataset) for graph in graphs(node))


def calls_python(graph: tf.Graph) -> bool:
    return any("PyFunc" in name for name in compat.ops_in(graph))


def is_unordered(dataset: Dataset) -> bool:
    return any(
        str(getattr(node, "_deterministic", "")).lower() == "false" or node.options().deterministic is False
        for node in nodes(dataset)
    )


def is_sharded(dataset: Dataset) -> bool:
    return "Shard" in map(kind, nodes(dataset))


def order_of(dataset: Dataset) -> tuple[list[tuple[int, int]], list[tf.Tensor]]:
    """The seeds of a data set's shuffles, which are zeros where none was set, and the tensors it slices."""
    found = list(nodes(dataset))
    seeds = [(int(node._seed), int(node._seed2)) for node in found if kind(node) == "Shuffle"]
    return seeds, [each for node in found if kind(node) == "TensorSlice" for each in node._tensors]


@contextmanager
def starting_batch_threads() -> Iterator[None]:
    """Threads that are started within the block get Linux's batch policy, so they preempt no other thread.

    If tf.data's autotuning thread preempts the thread that wakes it (seen on 2.22), it misses that its
    iterator is being deleted, and goes back to sleep. The end of the epoch then waits for it, for up to a
    minute.
    """
    is_batch = False
    with suppress(OSError):  # Some sandboxes, such as older versions of gVisor, refuse these calls.
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            is_batch = True
    try:
        yield
    finally:
        if is_batch:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
