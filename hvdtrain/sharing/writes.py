"""Notices when the script writes to a variable or a table of which the workers have copies.

Whatever the script calls, from `set_weights` to a loop of its own, ends in an eager op or in a call of a
traced function. So those two are watched, and nothing has to be known of Keras. The exception is a function
in a tf.data pipeline, which runs in TensorFlow's own threads: what it writes counts as written all the time.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

import tensorflow as tf

from hvdtrain.patches import compat, patching
from hvdtrain.sharing.graph import ONLY_READ, read_graph
from hvdtrain.workers import Workers

_written_inputs: WeakKeyDictionary[tf.Graph, Sequence[int]] = WeakKeyDictionary()


def watch_writes(undo: ExitStack, workers: Workers) -> None:
    """Record rank 0's writes until `undo` closes.

    A write within a call that all ranks make is not recorded, because the workers make it too.
    """
    originals, running = workers.originals, list[Any]()

    def is_on_rank_0_only() -> bool:
        """A `tf.py_function` in a shared step is too, and TensorFlow may run it in the main thread."""
        return bool(running) or not workers.is_calling

    def eager_op(original: Callable, context: Any, kind: str, *arguments: Any) -> Any:
        try:
            return original(context, kind, *arguments)
        finally:
            if _may_write(kind) and is_on_rank_0_only():
                originals.note_writes(arguments)

    def slow_eager_op(original: Callable, context: Any, device: str, kind: str, *arguments: Any) -> Any:
        try:
            return original(context, device, kind, *arguments)
        finally:
            if _may_write(kind) and is_on_rank_0_only():
                originals.note_writes(arguments[0])

    def function_call(original: Callable, function: Any, tensor_inputs: Any, captured_inputs: Any) -> Any:
        if not tf.executing_eagerly():
            return original(function, tensor_inputs, captured_inputs)
        is_shared = not is_on_rank_0_only()
        running.extend([function] * is_shared)
        try:
            return original(function, tensor_inputs, captured_inputs)
        finally:
            if is_shared:
                running.pop()
            elif any(map(originals.has_copy, given := [*tensor_inputs, *captured_inputs])):
                originals.note_writes(given[index] for index in inputs_written_by(function.graph))

    def pipeline_function(original: Callable, wrapper: Any, *arguments: Any, **options: Any) -> None:
        original(wrapper, *arguments, **options)
        captured = getattr(wrapper.function, "captured_inputs", ())
        if tf.executing_eagerly() and any(each.dtype == tf.resource for each in captured):
            graph = wrapper.function.graph
            given = [*[None] * (len(graph.inputs) - len(captured)), *captured]
            originals.note_background_writes(given[index] for index in inputs_written_by(graph))

    hooks = {
        compat.EAGER_OP: eager_op,
        compat.SLOW_EAGER_OP: slow_eager_op,
        compat.FUNCTION_CALL: function_call,
        compat.PIPELINE_FUNCTION: pipeline_function,
    }
    for target, hook in hooks.items():
        undo.enter_context(patching.patched([target], hook))  # type: ignore[arg-type]


@functools.lru_cache(4096)
def _may_write(kind: str) -> bool:
    """`kind` may also be the name of a traced function, which `function_call` above deals with."""
    return compat.has_op(kind) and compat.is_stateful(kind) and kind not in ONLY_READ


def inputs_written_by(graph: tf.Graph) -> Sequence[int]:
    if graph not in _written_inputs:
        try:
            block = read_graph(graph, in_xla=True, is_marked=False)
        except KeyError:  # A graph from TensorFlow 1 may have cycles.
            return _written_inputs.setdefault(graph, range(len(graph.inputs)))
        written = {
            x for node in block.nodes for x in node.inputs if x.dtype == tf.resource and node.writes(x)
        }
        _written_inputs[graph] = [index for index, each in enumerate(block.inputs) if each in written]
    return _written_inputs[graph]
