"""Makes buckets leave while backprop is still running.

TensorFlow runs ready ops in no useful order. With few threads it tends to follow the chain of
activation gradients to the first layer, and to leave the weight gradients, and so every bucket, for
last. Control edges from each departure to the rest of backprop take that choice away.

This is the one place that edits a traced graph. It needs two private calls of TensorFlow 2.22, of
which `_add_control_input` is the one that tf.function itself uses to order stateful ops.
"""

from collections.abc import Sequence

import tensorflow as tf

# These cost nothing, and an edge into them would keep Grappler from folding them.
_FREE = frozenset({"Const", "Placeholder", "ReadVariableOp", "Shape", "ShapeN", "Size", "Rank"})


def send_early(departures: Sequence[tf.Operation]) -> None:
    """Hold back the work that only later departures need until each earlier one has run."""
    if len(departures) < 2:
        return
    implied = _program_order(departures[0].graph)
    done: set[tf.Operation] = set()
    previous = None
    for departure in departures:
        stage = _ancestors(departure, done, implied)
        if previous is not None:
            for op in stage:
                if op.type not in _FREE and any(_is_computed(x) and x.op in done for x in op.inputs):
                    op._add_control_input(previous)
        done |= stage
        previous = departure


def keep(tensor: tf.Tensor) -> tf.Tensor:
    """Stop Grappler from dropping a stateless op whose result is unused or empty on this rank."""
    if tf.is_symbolic_tensor(tensor):
        tensor.op._set_attr("_grappler_do_not_remove", tf.compat.v1.AttrValue(b=True))
    return tensor


def _is_computed(tensor: tf.Tensor) -> bool:
    return tensor.dtype.is_floating and tensor.op.type not in _FREE


def _program_order(graph: tf.Graph) -> dict[tf.Operation, list[tf.Operation]]:
    """The edges that tf.function may add when tracing ends. Ignoring them could close a cycle."""
    latest: dict[str | None, tf.Operation] = {}
    edges = {}
    for op in graph.get_operations():
        resources: list[str | None] = [x.name for x in op.inputs if x.dtype == tf.resource]
        if resources or op.op_def.is_stateful:
            keys = resources or [None]
            edges[op] = [latest[key] for key in keys if key in latest]
            latest.update(dict.fromkeys(keys, op))
    return edges


def _ancestors(
    root: tf.Operation, known: set[tf.Operation], implied: dict[tf.Operation, list[tf.Operation]]
) -> set[tf.Operation]:
    """`root` and all that must run before it, leaving out `known`."""
    found: set[tf.Operation] = set()
    frontier = [root]
    while frontier:
        op = frontier.pop()
        if op not in found and op not in known:
            found.add(op)
            frontier += [*(x.op for x in op.inputs), *op.control_inputs, *implied.get(op, ())]
    return found
