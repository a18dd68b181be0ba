"""Builds a rank's ops for loops, conditionals and calls that XLA compiles."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.patches import compat
from hvdtrain.sharing.graph import BRANCHES, LOOPS, Block, Node, function_names
from hvdtrain.sharing.layouts import REPLICATED, Want
from hvdtrain.sharing.rank import Rank
from hvdtrain.sharing.schedule import Schedule


def wanted_outputs(node: Node) -> Iterator[tuple[Block, Sequence[Want]]]:
    """Yield each of the node's blocks, with the layouts that its results must have."""
    for index, block in enumerate(node.blocks):
        yield block, [REPLICATED] if node.type in LOOPS and index == 0 else node.choice.outputs


def emit(node: Node, schedules: list[Schedule], rank: Rank, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
    """Build the node's ops. `schedules` has one schedule for each of the node's blocks."""
    with _in_turn() if any(each.communicates for each in schedules) else nullcontext():
        return (_emit_loop if node.type in LOOPS else _emit_branches)(node, schedules, rank, inputs)


@contextmanager
def _in_turn() -> Iterator[None]:
    """Keep the collectives within a loop or a branch in order with those around it.

    `tf.function` orders the stateful ops that take no variable, which include the mpi engine's, in one chain.
    It leaves a loop that takes a variable out of that chain. So the loop is tied between two dummy ops that
    are in the chain.
    """
    if compat.in_xla():
        yield
        return
    graph, before = tf.compat.v1.get_default_graph(), tf.numpy_function(np.bool_, [], tf.bool)
    count = len(graph.get_operations())
    with tf.control_dependencies([before]):
        yield
    with tf.control_dependencies([op for op in graph.get_operations()[count:] if function_names(op)]):
        tf.numpy_function(np.bool_, [], tf.bool)


def _emit_branches(
    node: Node, schedules: list[Schedule], rank: Rank, inputs: list[tf.Tensor]
) -> list[tf.Tensor]:
    before, round_trips = rank.round_trips, []

    def branch(schedule: Schedule) -> Callable[[], list[tf.Tensor]]:
        def run() -> list[tf.Tensor]:
            rank.round_trips = before
            results = schedule.emit(rank, inputs[node.type in BRANCHES :])
            round_trips.append(rank.round_trips)
            return [*results, tf.constant(0)]  # TensorFlow requires a branch to have a result.

        return run

    branches = list(map(branch, schedules))
    if node.type not in BRANCHES:
        results = tf.function(branches[0], jit_compile=True, autograph=False)()
    elif node.type.endswith("If"):
        results = tf.cond(inputs[0], *branches)
    else:
        results = tf.switch_case(inputs[0], branches)
    rank.round_trips = min(round_trips)
    return results[:-1]


def _emit_loop(node: Node, schedules: list[Schedule], rank: Rank, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    condition, body = schedules
    block, before = node.blocks[1], rank.round_trips
    changing = [index for index, value in enumerate(block.inputs) if value is not block.outputs[index]]
    shapes = [tf.TensorShape(block.inputs[i].own_shape(rank, node.choice.inputs[i])) for i in changing]

    def with_the_rest(variables: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        given = dict(zip(changing, variables, strict=False))
        return [given.get(index, each) for index, each in enumerate(inputs)]

    def shaped(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        variables = [tensors[index] for index in changing]
        for variable, shape in zip(variables, shapes, strict=True):
            variable.set_shape(shape)
        # XLA allows no collective in a loop's condition, so the body then computes it for the next iteration.
        return [
            *variables,
            *(condition.emit(rank, with_the_rest(variables)) if condition.communicates else []),
        ]

    def goes_on(*variables: tf.Tensor) -> Any:
        return variables[-1] if condition.communicates else condition.emit(rank, with_the_rest(variables))[0]

    # Iterations that overlapped could reach their collectives in another order on each rank.
    overlap = 1 if condition.communicates or body.communicates else node.attr("parallel_iterations")
    results = tf.while_loop(
        goes_on,
        lambda *variables: shaped(body.emit(rank, with_the_rest(variables))),
        shaped(inputs),
        [*shapes, *[tf.TensorShape(None)] * condition.communicates],
        parallel_iterations=overlap,
    )
    rank.round_trips = before + (rank.round_trips - before) * node.repeats
    return with_the_rest(results)
