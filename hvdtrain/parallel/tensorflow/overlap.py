"""Makes TensorFlow start sending buckets while backprop is still running.

TensorFlow runs ready ops in no useful order. With few threads it tends to follow the chain of activation
gradients to the first layer, and to leave the weight gradients, and so every bucket, for last. Control edges
from each op that starts a bucket to the rest of backprop take that choice away.
"""

from collections.abc import Sequence

import tensorflow as tf

from hvdtrain.patches import compat

# These ops cost nothing, and a control edge into them would keep Grappler from folding them.
_FREE = frozenset({"Const", "Placeholder", "ReadVariableOp", "Shape", "ShapeN", "Size", "Rank"})


def send_early(starts: Sequence[tf.Operation]) -> None:
    """Hold back the work that only later buckets need until each earlier one has been started."""
    if len(starts) < 2:
        return
    implied = _program_order(starts[0].graph)
    done: set[tf.Operation] = set()
    previous = None
    for start in starts:
        stage = _ancestors(start, done, implied)
        if previous is not None:
            for op in stage:
                if op.type not in _FREE and any(_is_computed(x) and x.op in done for x in op.inputs):
                    compat.run_after(op, previous)
        done |= stage
        previous = start


def _is_computed(tensor: tf.Tensor) -> bool:
    return tensor.dtype.is_floating and tensor.op.type not in _FREE


def _program_order(graph: tf.Graph) -> dict[tf.Operation, list[tf.Operation]]:
    """Return the control edges that tf.function may add after tracing.

    Ours must not form a cycle with them.
    """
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
    """Return `root` and all the ops that must run before it, leaving out `known`."""
    found: set[tf.Operation] = set()
    frontier = [root]
    while frontier:
        op = frontier.pop()
        if op not in found and op not in known:
            found.add(op)
            frontier += [*(x.op for x in op.inputs), *op.control_inputs, *implied.get(op, ())]
    return found
