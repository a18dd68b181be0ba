"""Runs a graph that reads a data set by itself, piece by piece, with its loops and branches in Python."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import tensorflow as tf

from hvdtrain.loop_client.pieces import FOLDS, Piece, Pieces, inner_graphs, is_heavy
from hvdtrain.loop_client.steps import Loop, Step
from hvdtrain.patches import compat, function_internals
from hvdtrain.sharing import divisions
from hvdtrain.sharing.function import TOO_SMALL
from hvdtrain.sharing.graph import CALLS, LOOPS, read_graph
from hvdtrain.sharing.summary import Summary

Tensors: TypeAlias = list[tf.Tensor]
#: Says whether a tensor has the same value in every call, so that it has to be sent only once.
_IsConstant: TypeAlias = Callable[[tf.Tensor], bool]
#: Before any batch has been read, a size that the graph leaves open is taken to be this.
_USUAL_SIZE = 128


class Driver:
    """Runs a function that reads a data set by itself.

    `Step` runs one that takes its batch as an argument.
    """

    def __init__(self, loop: Loop, function: Any, is_constant: Sequence[bool]) -> None:
        outputs = function_internals.output_count(function)
        self._graph = _Graph(loop, Pieces(function.graph, outputs), is_constant, restarts=False)
        surveys = [each.survey() for each in self._graph.calls() if is_heavy(each.piece.ops)]
        least = divisions.least_work(loop.job.devices)
        #: Whether to leave the function to TensorFlow, whose own loop runs small steps faster.
        self.is_negligible = not any(each.effort >= least for each in surveys)
        if self.is_negligible and (trained := [each for each in surveys if each.has_a_tape]):
            loop.reports.before_lone_call(loop.report, TOO_SMALL, Summary(0.0, 0, list(trained[0].work), ""))

    def __call__(self, function: Any, tensors: Sequence[tf.Tensor], plain: Callable[[], Any]) -> Any:
        return function_internals.packed_outputs(function, self._graph(tensors))


class _Graph:
    def __init__(self, loop: Loop, pieces: Pieces, is_constant: Sequence[bool], *, restarts: bool) -> None:
        self._pieces, self._names = pieces, [each.name for each in pieces.inputs]
        constants = set(itertools.compress(self._names, is_constant))

        def stays(tensor: tf.Tensor) -> bool:
            return pieces.origin(tensor).name in constants or pieces.origin(tensor).op.type == "Const"

        self._stages = [
            (_Driven if each.is_driven else _Call)(loop, pieces, each, stays, restarts)
            for each in pieces.pieces
        ]

    def __call__(self, tensors: Sequence[tf.Tensor]) -> Tensors:
        values = dict(zip(self._names, tensors, strict=False)) | self._constants
        for stage in self._stages:
            results = stage([values[each.name] for each in stage.piece.inputs])
            values.update(zip((each.name for each in stage.piece.outputs), results, strict=True))
        return [values[each.name] for each in self._pieces.outputs]

    def calls(self) -> Iterator["_Call"]:
        for stage in self._stages:
            yield from [stage] if isinstance(stage, _Call) else stage.calls()

    @cached_property
    def _constants(self) -> dict[str, tf.Tensor]:
        """The values of the constants that go into a loop or a branch, or are returned."""
        used = [*self._pieces.outputs, *(each for stage in self._stages for each in stage.piece.inputs)]
        tensors = {each.name: each for each in used if each.op.type == "Const"}
        if not tensors:
            return {}
        return dict(zip(tensors, self._pieces.function_of([], [], list(tensors.values()))(), strict=True))


class _Call:
    """A piece that runs as one function."""

    def __init__(self, loop: Loop, pieces: Pieces, piece: Piece, stays: _IsConstant, restarts: bool) -> None:
        self._loop, self._pieces, self.piece, self._restarts = loop, pieces, piece, restarts
        self._is_constant = list(map(stays, piece.inputs))
        self.step: Step | None = None

    @cached_property
    def _function(self) -> Any:
        return self._pieces.function_of(self.piece.ops, self.piece.inputs, self.piece.outputs)

    def __call__(self, tensors: Tensors) -> Tensors:
        def plain() -> Tensors:
            return compat.call_flat(self._function, tensors)

        if self.step is None:
            self.step = Step(self._loop, self._function, tensors, self._is_constant, restarts=self._restarts)
        return plain() if self.step.is_negligible else self.step(self._function, tensors, plain)

    def survey(self) -> divisions.Survey:
        declared = (compat.shape_tuple(each) or () for each in self.piece.inputs)
        shapes = tuple(tuple(_USUAL_SIZE if size is None else size for size in each) for each in declared)
        return divisions.survey(read_graph(self._function.graph, in_xla=False), shapes)


class _Driven:
    """A loop, a branch or a call, whose own graphs are run piece by piece."""

    def __init__(self, loop: Loop, pieces: Pieces, piece: Piece, stays: _IsConstant, restarts: bool) -> None:
        self._pieces, self.piece, self._op = pieces, piece, piece.ops[-1]
        self._is_fold = self._op.type == "ReduceDataset"
        self._graphs = [
            _Graph(loop, inner, is_constant, restarts=restarts or self._is_fold)
            for op in piece.ops
            for inner, is_constant in _inner_pieces(op, list(map(stays, op.inputs)))
        ]

    def calls(self) -> Iterator[_Call]:
        return itertools.chain.from_iterable(each.calls() for each in self._graphs)

    def __call__(self, tensors: Tensors) -> Tensors:
        values = {tensor.name: each for tensor, each in zip(self.piece.inputs, tensors, strict=True)}
        inputs = [[values.get(self._pieces.origin(x).name) for x in op.inputs] for op in self.piece.ops]
        if self._is_fold:
            results = self._fold(inputs)
        elif self._op.type in LOOPS:
            results = self._repeat(inputs[0])
        elif self._op.type in CALLS:
            results = self._graphs[0](inputs[0])
        else:
            results = self._branch(inputs[0][0])(inputs[0][1:])
        return [results[each.value_index] for each in self.piece.outputs]

    def _repeat(self, state: Tensors) -> Tensors:
        condition, body = self._graphs
        while _is_true(condition(state)[0]):
            state = body(state)
        return state

    def _branch(self, choice: tf.Tensor) -> _Graph:
        if self._op.type.endswith("If"):
            return self._graphs[not _is_true(choice)]
        return self._graphs[int(choice) if 0 <= int(choice) < len(self._graphs) else -1]

    def _fold(self, inputs: list[Tensors]) -> Tensors:
        """Run a loop over a data set, which AutoGraph has made into a chain of the ops in `FOLDS`.

        Each op's inputs are a data set, its initial state, and what its function has captured.
        """
        # TensorFlow makes new kernels for each pass over a data set, so their random numbers begin again.
        for call in self.calls():
            if call.step:
                call.step.restart_draws()
        ops = self.piece.ops
        counts = list(map(_state_size, ops))
        states = [given[1 : 1 + count] for given, count in zip(inputs, counts, strict=True)]
        captures = [given[1 + count :] for given, count in zip(inputs, counts, strict=True)]
        parameters = inner_graphs(ops[0])[0].inputs
        parts = parameters[counts[0] : len(parameters) - len(captures[0])]
        specs = tuple(tf.TensorSpec(None, each.dtype) for each in parts)
        options = tf.data.Options()
        # Prefetching past a `break` would use up the shuffle orders that belong to later passes.
        options.experimental_optimization.inject_prefetch = False
        for element in tf.data.experimental.from_variant(inputs[0][0], specs).with_options(options):
            for index, (op, graph) in enumerate(zip(ops, self._graphs, strict=True)):
                results = graph([*states[index], *element, *captures[index]])
                if op.type != "TakeWhileDataset":
                    states[index], element = results[: counts[index]], results[counts[index] :]
                elif not _is_true(results[0]):
                    return states[-1]
        return states[-1]


def _inner_pieces(op: tf.Operation, is_constant: list[bool]) -> Iterator[tuple[Pieces, list[bool]]]:
    """Yield each of the op's graphs, with which of its inputs are constant.

    `is_constant` says the same of the op's own inputs.
    """
    graphs = inner_graphs(op)
    if op.type in LOOPS:
        condition, body = Pieces(graphs[0], 1), Pieces(graphs[1], len(op.outputs))
        rows = zip(is_constant, body.inputs, body.outputs, strict=True)
        invariant = [stays and before is after for stays, before, after in rows]
        yield from ((condition, invariant), (body, invariant))
    elif op.type in FOLDS:
        captures, (graph,) = is_constant[1 + _state_size(op) :], graphs
        yield Pieces(graph, len(graph.outputs)), [False] * (len(graph.inputs) - len(captures)) + captures
    else:
        yield from ((Pieces(each, len(op.outputs)), is_constant[op.type not in CALLS :]) for each in graphs)


def _state_size(fold: tf.Operation) -> int:
    return 0 if fold.type == "TakeWhileDataset" else len(fold.get_attr("Tstate"))


def _is_true(condition: tf.Tensor) -> bool:
    """Judge a condition as the ops `If` and `While` do: a tensor with axes is true unless it is empty."""
    return bool(condition.shape.num_elements() if condition.shape.rank else condition.numpy())
