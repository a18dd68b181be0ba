"""Passes that rewrite a step's nodes before they are planned."""

from collections.abc import Collection

import tensorflow as tf

from hvdtrain.sharing.graph import Block, Node, Value


def drop_idle_markers(block: Block, *, waits: bool) -> None:
    """A tape's gradients that go straight to an optimizer are exchanged there, and so need no marker."""
    consumers, kept = block.consumers(), []
    renamed: dict[Value, Value] = {}
    for node in block.nodes:
        node.inputs = [renamed.get(each, each) for each in node.inputs]
        for inner in node.blocks:
            drop_idle_markers(inner, waits=waits)
        readers = (reader for each in node.outputs for reader in consumers.get(each, ()))
        if node.marker and node.marker.only_if_read:
            is_read = not all(each.marker for each in readers) or not set(node.outputs).isdisjoint(
                block.outputs
            )
            if not (is_read and waits):
                renamed.update(zip(node.outputs, node.inputs, strict=True))
                continue
        kept.append(node)
    block.nodes, block.outputs = kept, [renamed.get(each, each) for each in block.outputs]
    block.prune()


def normalize_over_own_rows(block: Block) -> None:
    """Make fused batch norms use only this rank's rows.

    They compute their statistics inside one op, so there is no separate sum that an estimate could replace.
    """
    for node in block.all_nodes():
        node.is_local |= node.type == "FusedBatchNormV3" and not node.needs_whole_batch


def find_accumulators(block: Block, candidates: Collection[Value]) -> list[Value]:
    """Return the variables that the step only adds to, as it does to most metrics, and mark those writes.

    Such a variable need not be summed over the ranks at every step. It still qualifies if the step reads it
    only to compute what it returns.
    """
    for node in block.nodes:
        if node.type == "AssignVariableOp" and node.inputs[0] in candidates:
            _rewrite_as_addition(node)
    block.prune()
    needed = _needing_exact_inputs(block)
    others = {
        value
        for node in needed
        for value in (node.inputs[1:] if node.type == "AssignAddVariableOp" else node.inputs)
    }
    additions = [x for x in block.nodes if x.type == "AssignAddVariableOp" and x.inputs[0] in candidates]
    for node in additions:
        node.accumulates = node.inputs[0] not in others
    return list(dict.fromkeys(node.inputs[0] for node in additions if node.accumulates))


def _rewrite_as_addition(write: Node) -> None:
    """Recognize Keras's way to add to a variable (read, add, assign), and make it one addition."""
    variable, total = write.inputs
    if not total.producer or total.producer.type != "AddV2":
        return
    for old, change in (total.producer.inputs, total.producer.inputs[::-1]):
        read = old.producer
        is_read = read and read.type == "ReadVariableOp" and read.inputs[0] is variable
        # A read is in `write.after` only if no other write to the variable lies between the two.
        if is_read and read in write.after and old.static_shape == total.static_shape:
            write.type, write.inputs = "AssignAddVariableOp", [variable, change]
            return


def _needing_exact_inputs(block: Block) -> list[Node]:
    """Return the nodes that lead to an effect, or to a loop or branch, where all ranks must take one path."""
    values: set[Value] = set()
    nodes = []
    for node in reversed(block.nodes):
        if node.has_effect or node.blocks or not values.isdisjoint(node.outputs):
            nodes.append(node)
            values.update(node.inputs)
    return nodes


def estimate_the_outputs(block: Block) -> None:
    """Let the nodes that only compute return values use estimates from this rank's rows."""
    needed = set(_needing_exact_inputs(block))
    for node in block.nodes:
        node.is_local |= node not in needed


def keep_only_the_gradients(block: Block) -> None:
    """Make the step return its marked gradients, and drop all its effects, including the update."""
    marked = (value for node in block.nodes if node.marker for value in node.inputs)
    block.outputs = [each for each in marked if each.dtype != tf.resource]
    for node in block.nodes:
        node.has_effect = False
    block.prune()
