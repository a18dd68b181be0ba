"""Cuts a graph that reads a data set by itself into pieces: those that read, and those that compute.

A data set lives on rank 0, so no worker can run the ops that read it. What lies between those ops is an
ordinary function of a batch, and can be shared.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from hvdtrain.patches import compat, function_internals
from hvdtrain.sharing import markers
from hvdtrain.sharing.graph import IDENTITIES, LOOPS, function_names, in_order
from hvdtrain.sharing.rules import HEAVY

#: AutoGraph turns `for batch in dataset` into these ops, with the loop's body in the scan. The values name
#: the attribute that holds each op's function.
FOLDS = {"ScanDataset": "f", "TakeWhileDataset": "predicate", "ReduceDataset": "f"}


def inner_graphs(op: tf.Operation) -> list[tf.Graph]:
    names = [op.get_attr(FOLDS[op.type]).name] if op.type in FOLDS else function_names(op)
    return [compat.function_graph(op.graph, name) for name in names]


def _has(ops: Iterable[tf.Operation], test: Callable[[str], bool]) -> bool:
    """Whether any op's type passes `test`, among these ops or within their loops, branches and calls."""
    return any(test(op.type) or any(_has(x.get_operations(), test) for x in inner_graphs(op)) for op in ops)


def _is_for_data(kind: str) -> bool:
    return "Dataset" in kind or "Iterator" in kind


def reads_data(graph: tf.Graph) -> bool:
    return _has(graph.get_operations(), _is_for_data)


def is_heavy(ops: Iterable[tf.Operation]) -> bool:
    return _has(ops, HEAVY.__contains__)


class Piece:
    """Ops that run in one call."""

    def __init__(self, ops: list[tf.Operation], *, is_local: bool, is_driven: bool = False) -> None:
        self.ops = ops
        #: Whether only rank 0 can run it.
        self.is_local = is_local
        #: Whether it is a loop, a branch or a call that both reads and computes. Its own graphs are then cut
        #: into pieces too, and its control flow is driven from Python.
        self.is_driven = is_driven
        #: The tensors that it takes from other pieces, and those that it makes for them.
        self.inputs: list[tf.Tensor] = []
        self.outputs: list[tf.Tensor] = []


class Pieces:
    """A graph's pieces, in the order in which they run. A constant is copied into each that uses it."""

    def __init__(self, graph: tf.Graph, outputs: int) -> None:
        self.inputs, self._ops = graph.inputs, [op for op, _ in in_order(graph)]
        self._aliases: dict[str, tf.Tensor] = {}
        self._waiting = {op.name for op in self._ops} - {each.op.name for each in graph.inputs}
        #: The data sets, optionals and lists that exist on rank 0 only, and the ops that use them.
        self._local_tensors = {each.name for each in graph.inputs if each.dtype == tf.variant}
        self._local_ops: set[str] = set()
        self.pieces: list[Piece] = []
        for op in self._ops:
            self._classify(op)
        self._cut()
        self.outputs = list(map(self.origin, graph.outputs[:outputs]))
        self._connect()

    def origin(self, tensor: tf.Tensor) -> tf.Tensor:
        """Look through identities, so that each piece gets a variable's own handle and not a copy of it."""
        return self._aliases.get(tensor.name, tensor)

    def function_of(self, ops: Sequence[tf.Operation], inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
        """Return a concrete function with copies of these ops. `tf.function` orders their effects again."""

        def copy(*given: tf.Tensor) -> list[tf.Tensor]:
            graph = tf.compat.v1.get_default_graph()
            copies = {tensor.name: each for tensor, each in zip(inputs, given, strict=True)}
            for tensor, each in zip(inputs, given, strict=True):
                function_internals.copy_contents_type(tensor, each)

            def add(op: tf.Operation) -> None:
                arguments = list(map(copy_of, op.inputs))
                function_internals.add_branches_of(op)
                with tf.device(op.device):
                    results = compat.copy_op(op, arguments)
                markers.carry_over(op, results[0].op if results else graph.get_operations()[-1])
                for tensor, result in zip(op.outputs, results, strict=True):
                    result.set_shape(tensor.shape)
                    function_internals.copy_contents_type(tensor, result)
                    copies[tensor.name] = result

            def copy_of(tensor: tf.Tensor) -> tf.Tensor:
                if (tensor := self.origin(tensor)).name not in copies:
                    add(tensor.op)
                return copies[tensor.name]

            for op in ops:
                add(op)
            return list(map(copy_of, outputs))

        specs = [tf.TensorSpec(each.shape, each.dtype) for each in inputs]
        return tf.function(copy, autograph=False).get_concrete_function(*specs)

    def _classify(self, op: tf.Operation) -> None:
        given = list(map(self.origin, op.inputs))
        if _is_alias(op) or op.type in LOOPS:
            pairs = zip(op.outputs, given, strict=True)
            self._aliases |= {x.name: y for x, y in pairs if op.type not in LOOPS or x.dtype == tf.resource}
        uses_data = any(each.name in self._local_tensors for each in given) or _has([op], _is_for_data)
        if uses_data and not _is_alias(op):
            self._local_ops.add(op.name)
            self._local_tensors.update(each.name for each in op.outputs if each.dtype == tf.variant)

    def _cut(self) -> None:
        """Cut the graph into pieces.

        Before each op that reads data, only the ops that it needs are run, so that a step is not cut in the
        middle.
        """
        for op in self._ops:
            if op.name not in self._local_ops or _only_stores(op) or op.type in list(FOLDS)[:-1]:
                continue
            driven = self._driven_with(op)
            earlier = [each for each in self._take([op]) if each not in driven]
            self._add(earlier)
            if driven:
                self.pieces.append(Piece(driven, is_local=True, is_driven=True))
        self._add(self._take(self._ops))

    def _driven_with(self, op: tf.Operation) -> list[tf.Operation]:
        """Return the chain of ops, ending in `op`, that must be driven from Python.

        It is empty if none must.
        """
        chain = [op]
        for kind in ("TakeWhileDataset", "ScanDataset") if op.type == "ReduceDataset" else ():
            source = self.origin(chain[0].inputs[0])
            if source.op.type == kind and len(source.consumers()) == 1 and source.op.name in self._waiting:
                chain.insert(0, source.op)
        is_possible = op.type not in LOOPS or _has([op], _is_for_data)
        return chain if is_possible and not compat.must_compile(op) and is_heavy(chain) else []

    def _take(self, ops: Sequence[tf.Operation]) -> list[tf.Operation]:
        """Take these ops and all that must run before them, except those that are in a piece already."""
        taken, pending = set(), list(ops)
        while pending:
            if (op := pending.pop()).name in self._waiting:
                self._waiting.remove(op.name)
                taken.add(op.name)
                pending += [*(each.op for each in op.inputs), *op.control_inputs]
        return [op for op in self._ops if op.name in taken and op.type not in ("Const", "NoOp")]

    def _add(self, ops: list[tf.Operation]) -> None:
        for is_local in (False, True):
            chosen = [op for op in ops if (op.name in self._local_ops) == is_local and not _is_alias(op)]
            last = self.pieces[-1] if self.pieces else None
            if is_local and last and last.is_local and not last.is_driven:
                last.ops += chosen
            elif chosen:
                self.pieces.append(Piece(chosen, is_local=is_local))

    def _connect(self) -> None:
        needed = {each.name for each in self.outputs}
        for piece in reversed(self.pieces):
            own = {op.name for op in piece.ops}
            given = {x.name: x for x in self._inputs_of(piece) if x.op.name not in own}
            piece.inputs = [each for each in given.values() if piece.is_driven or each.op.type != "Const"]
            piece.outputs = [each for op in piece.ops for each in op.outputs if each.name in needed]
            needed.update(given)

    def _inputs_of(self, piece: Piece) -> Iterator[tf.Tensor]:
        return (self.origin(each) for op in piece.ops for each in op.inputs)


def _is_alias(op: tf.Operation) -> bool:
    return op.type in IDENTITIES and op.name not in markers.markers_in(op.graph)


def _only_stores(op: tf.Operation) -> bool:
    """Whether the op puts a value into a list or an optional, and so can wait until the step has ended."""
    return op.type.startswith(("TensorList", "Optional")) and all(x.dtype == tf.variant for x in op.outputs)
