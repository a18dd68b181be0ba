"""Uses the rules to tell whether each row of a function's results depends only on that row of its inputs."""

import tensorflow as tf

from hvdtrain.sharing import sizes
from hvdtrain.sharing.graph import Facts, read_graph
from hvdtrain.sharing.layouts import AS_HELD, REPLICATED, Partial, Split
from hvdtrain.sharing.planner import Planner


def goes_row_by_row(graph: tf.Graph, arguments: int) -> bool:
    """The graph's first `arguments` inputs must be the batch, and the rest its captured tensors."""
    block = read_graph(graph, in_xla=True)
    batch = block.inputs[:arguments]
    if not all(each.static_shape for each in batch):
        return False
    rows = batch[0].static_shape[0] or sizes.symbol(is_rows=True)  # type: ignore[index]
    planner = Planner(rows, in_xla=False)
    for value in block.inputs:
        dims = (rows, *value.static_shape[1:]) if value in batch and value.static_shape else None
        planner.assume(value, Facts(dims, Split(0), has_rows=True) if dims else Facts())
    planner.plan(block)
    for node in block.all_nodes():
        pairs = zip(node.inputs, node.choice.inputs, strict=True)
        if any(isinstance(each.layout, Partial) for each in node.outputs) or node.choice.statistics:
            return False
        if any(value.layout != REPLICATED and want not in (value.layout, AS_HELD) for value, want in pairs):
            return False
    return all(each.layout == Split(0) and each.dims[0] == rows for each in block.outputs)
