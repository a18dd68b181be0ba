"""A traced function as plain Python objects, with its calls inlined and its unused ops dropped."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from hvdtrain.patches import compat
from hvdtrain.sharing import sizes
from hvdtrain.sharing.layouts import REPLICATED, Layout, Opaque, Split, Want
from hvdtrain.sharing.markers import OWN_ROWS_SCOPE, WHOLE_BATCH_SCOPE, Marker, fallback_in, markers_in
from hvdtrain.sharing.rank import Rank
from hvdtrain.sharing.sizes import Dims

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
LOOPS = ("While", "StatelessWhile")
BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
#: These ops only pass their inputs on. That includes `StopGradient`, since the gradients are already built.
IDENTITIES = frozenset({"Identity", "IdentityN", "PreventGradient", "Snapshot", "StopGradient"})
#: TensorFlow calls these stateful. They change nothing, so they may be dropped if their results are unused.
ONLY_READ = frozenset(
    """
    CudnnRNN CudnnRNNV2 CudnnRNNV3 CudnnRNNBackprop CudnnRNNBackpropV2 CudnnRNNBackpropV3 LookupTableExportV2
    LookupTableFindV2 LookupTableSizeV2 ReadVariableOp ResourceGather ResourceGatherNd VarIsInitializedOp
    VariableShape
    """.split()
)
#: Each of these ops has a stream of random numbers of its own.
STATEFUL_DRAWS = frozenset({"RandomStandardNormal", "RandomUniform", "RandomUniformInt", "TruncatedNormal"})

#: Makes a rank's ops for a node, from its inputs in the layouts that were chosen.
Emit: TypeAlias = Callable[[Rank, list[tf.Tensor]], Sequence[tf.Tensor]]


class NoRule(Exception):
    """A rule needs something that is not known until the step runs. The op then gets replicated inputs."""


class Choice(NamedTuple):
    """How a node runs: the layouts of its inputs and outputs."""

    inputs: Sequence[Want]
    outputs: Sequence[Layout]
    #: By default the op is copied as it is.
    emit: Emit | None = None
    #: Computes one tensor from the split inputs. Its sum over the ranks becomes the last input of `emit`.
    statistics: Emit | None = None
    #: If not empty, the values that the op reads instead of the node's inputs, each with its layout.
    reads: Sequence[tuple["Value", Want]] = ()


class Facts(NamedTuple):
    """What is known of a tensor. For a TensorList or an Optional, it is what is known of the elements."""

    #: The whole tensor's sizes. None if not even the number of axes is known.
    dims: Dims | None = None
    layout: Layout = REPLICATED
    #: The values of a small integer tensor, as an array of sizes.
    constant: np.ndarray | None = None
    #: Whether it has values for each example, so that work on it is worth sharing.
    has_rows: bool = False
    #: Whether it is computed from gradients that the ranks have summed already.
    is_summed: bool = False
    #: Whether it is a list that nothing has been put into.
    is_empty: bool = False


class Value:
    """A tensor in the trace of the step on the whole batch."""

    __slots__ = ("dtype", "facts", "producer", "static_shape")

    def __init__(self, tensor: tf.Tensor, producer: "Node | None" = None) -> None:
        self.dtype, self.producer, self.facts = tensor.dtype, producer, Facts()
        #: What TensorFlow has inferred, with None for each size that it does not know.
        self.static_shape = compat.shape_tuple(tensor)

    @property
    def layout(self) -> Layout:
        return self.facts.layout

    @property
    def is_list(self) -> bool:
        return self.dtype == tf.variant

    @property
    def dims(self) -> Dims:
        if self.facts.dims is None:
            raise NoRule
        return self.facts.dims

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def sizes(self) -> list[Any]:
        """The flattened values of a tensor that holds sizes. An entry is None if it is unknown."""
        if self.facts.constant is None:
            raise NoRule
        return self.facts.constant.ravel().tolist()

    @property
    def integers(self) -> list[int]:
        if not all(isinstance(each, int) for each in self.sizes):
            raise NoRule
        return self.sizes

    def own_shape(self, rank: Rank, layout: Want) -> list[int | None] | None:
        """Return the static shape of a rank's tensor, if the rank holds the value in this layout."""
        if self.is_list or self.dtype == tf.resource:
            return []
        if self.facts.dims is None or isinstance(layout, Opaque):
            return None
        dims = list(self.dims)
        if isinstance(layout, Split):
            dims[layout.axis] = rank.own_size(dims[layout.axis])
        return [int(each) if isinstance(each, int) else None for each in dims]

    def estimate(self) -> int:
        """About how many values the whole tensor has."""
        return math.prod(map(sizes.estimate, self.facts.dims or ()))


@dataclass(eq=False)
class Node:
    op: tf.Operation
    type: str
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    #: The condition and body of a loop, the branches of a conditional, or a function that XLA must compile.
    blocks: list["Block"] = field(default_factory=list)
    marker: Marker | None = None
    #: Whether it must run even if its results are unused.
    has_effect: bool = False
    #: The nodes that must run first although it reads none of their results.
    after: list["Node"] = field(default_factory=list)
    #: The nodes in `after` that are there only because of `tf.control_dependencies`.
    asked_after: list["Node"] = field(default_factory=list)
    #: Whether it is in another node's `asked_after`.
    is_awaited: bool = False
    #: Whether it estimates a sum from this rank's rows, instead of waiting for the other ranks.
    is_local: bool = False
    #: Whether it adds to a variable that each rank accumulates locally, until the copies are averaged.
    accumulates: bool = False
    #: Whether it must run outside XLA, because each rank's compilation might round it differently, and the
    #: replicas would drift apart.
    avoids_xla: bool = False
    #: For a loop, about how often its body runs.
    repeats: int = 1
    choice: Choice = field(default_factory=lambda: Choice((), ()))

    def attr(self, name: str) -> Any:
        value = self.op.get_attr(name)
        return value.decode() if isinstance(value, bytes) else value

    @property
    def needs_whole_batch(self) -> bool:
        """Whether it needs the whole batch's statistics, even in a step that estimates its other ones."""
        return WHOLE_BATCH_SCOPE in self.op.name

    def copy(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Add the op to the graph that is being built."""
        return compat.copy_op(self.op, inputs)

    def reads(self) -> Sequence[tuple[Value, Want]]:
        """The values that the node needs in order to run as chosen, each with its layout."""
        return self.choice.reads or list(zip(self.inputs, self.choice.inputs, strict=True))

    @cached_property
    def is_assertion(self) -> bool:
        effects = [each for block in self.blocks for each in block.nodes if each.has_effect]
        return self.type == "Assert" or (bool(effects) and all(each.is_assertion for each in effects))

    def writes(self, resource: Value) -> bool:
        if not self.blocks:
            return self.has_effect
        given = self.inputs[self.type in BRANCHES :]
        return any(
            node.has_effect and inner in node.inputs and node.writes(inner)
            for block in self.blocks
            for outer, inner in zip(given, block.inputs, strict=False)
            if outer is resource
            for node in block.nodes
        )


@dataclass(eq=False)
class Block:
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]

    def all_nodes(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for block in node.blocks:
                yield from block.all_nodes()

    def consumers(self) -> dict[Value, list[Node]]:
        found: dict[Value, list[Node]] = {}
        for node in self.nodes:
            for value in node.inputs:
                found.setdefault(value, []).append(node)
        return found

    def prune(self) -> None:
        """Drop the nodes that neither an output nor an effect needs, and put the rest in order."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if node.has_effect or not needed.isdisjoint(node.outputs):
                kept.append(node)
                needed.update(node.inputs)
        self.nodes = kept[::-1]
        _order_effects(self.nodes)


def read_graph(graph: tf.Graph, *, in_xla: bool, is_marked: bool = True) -> Block:
    """Read a traced graph into a `Block`.

    `in_xla` says that XLA will compile all of it, so that a function which asks for XLA can be inlined.
    Without `is_marked`, markers are ignored, and the graph is read as TensorFlow would run it.
    """
    return _Reader(in_xla, is_marked).block(graph, len(graph.outputs))


class _Reader:
    def __init__(self, in_xla: bool, is_marked: bool) -> None:
        self._in_xla, self._is_marked = in_xla, is_marked

    def block(self, graph: tf.Graph, outputs: int) -> Block:
        """Read a graph with only its first `outputs`, since taking a gradient may have added more."""
        block = Block(list(map(Value, graph.inputs)), [], [])
        block.outputs = self._read(graph, block.inputs, block.nodes)[:outputs]
        block.prune()
        return block

    def _read(self, graph: tf.Graph, inputs: Sequence[Value], nodes: list[Node]) -> list[Value]:
        values = {tensor.name: value for tensor, value in zip(graph.inputs, inputs, strict=False)}
        effects: dict[str, Node] = {}
        markers, fallback = (markers_in(graph), fallback_in(graph)) if self._is_marked else ({}, ())
        for op, names in in_order(graph):
            kind, given, count = op.type, [values[name] for name in names], len(nodes)
            if kind == "NoOp" or (kind == "Placeholder" and op.outputs[0].name in values):
                continue
            marker = markers.get(op.name)
            if kind in IDENTITIES and not marker:
                results = given
            elif kind in CALLS and (self._in_xla or not compat.must_compile(op)):
                results = self._read(compat.function_graph(graph, op.get_attr("f").name), given, nodes)
            else:
                nodes.append(node := self._node(graph, op, given, marker))
                results = _passed_through(node)
                if node.has_effect or kind in ONLY_READ:
                    _note_control_inputs(
                        node, [effects[x.name] for x in op.control_inputs if x.name in effects]
                    )
                if node.has_effect and op.name not in fallback:
                    effects[op.name] = node
            for node in nodes[count:] if op.name in fallback else ():
                node.has_effect = False
            for tensor, value in zip(op.outputs, results, strict=False):
                values[tensor.name] = value
                if value.producer is None or value.producer.op is not op:
                    value.static_shape = _merged(value.static_shape, compat.shape_tuple(tensor))
        return [values[tensor.name] for tensor in graph.outputs]

    def _node(self, graph: tf.Graph, op: tf.Operation, inputs: list[Value], marker: Marker | None) -> Node:
        node = Node(op, op.type, inputs, marker=marker, is_local=OWN_ROWS_SCOPE in op.name)
        node.outputs = [] if marker and marker.update else [Value(each, node) for each in op.outputs]
        for index, name in enumerate(function_names(op)):
            outputs = 1 if node.type in LOOPS and index == 0 else len(node.outputs)
            node.blocks.append(self.block(compat.function_graph(graph, name), outputs))
        if node.blocks:
            node.has_effect = any(each.has_effect for block in node.blocks for each in block.nodes)
        elif marker:
            node.has_effect = bool(marker.update)
        elif node.type not in ONLY_READ and node.type not in STATEFUL_DRAWS:
            node.has_effect = compat.is_stateful(node.type)
        return node


def function_names(op: tf.Operation) -> list[str]:
    """Name the functions of a loop's condition and body, of a conditional's branches, or of a call."""
    if op.type in LOOPS:
        functions = [op.get_attr("cond"), op.get_attr("body")]
    elif op.type in ("If", "StatelessIf"):
        functions = [op.get_attr("then_branch"), op.get_attr("else_branch")]
    elif op.type in BRANCHES:
        functions = op.get_attr("branches")
    else:
        functions = [op.get_attr("f")] if op.type in CALLS else []
    return [each.name for each in functions]


def in_order(graph: tf.Graph) -> Iterator[tuple[tf.Operation, list[str]]]:
    """Yield each op with its inputs' names, in program order.

    The exception is an input that a gradient has added to a loop later, which is yielded before the loop.
    """
    seen: set[str] = set()

    def visit(op: tf.Operation) -> Iterator[tuple[tf.Operation, list[str]]]:
        seen.add(op.name)
        names = [tensor.name for tensor in op.inputs]
        for index, name in enumerate(names):
            if name.rpartition(":")[0] not in seen:
                yield from visit(op.inputs[index].op)
        yield op, names

    for op in graph.get_operations():
        if op.name not in seen:
            yield from visit(op)


def _note_control_inputs(node: Node, earlier: list[Node]) -> None:
    """Record the step's explicit control dependencies.

    Those that `tf.function` adds by itself are left out, because `_order_effects` works them out again.
    """

    def resources(node: Node) -> set[Value | None]:
        return {each for each in node.inputs if each.dtype == tf.resource} or {None}

    for other in earlier:
        # Nothing but the error depends on an assertion, so no op need wait for one.
        if resources(other).isdisjoint(resources(node)) and not other.is_assertion:
            node.asked_after.append(other)
            other.is_awaited = True


def _passed_through(node: Node) -> list[Value]:
    """Return the node's results, with the input itself for a variable that a loop leaves unchanged."""
    if node.type not in LOOPS:
        return node.outputs
    body = node.blocks[1]
    rows = zip(node.inputs, node.outputs, body.inputs, body.outputs, strict=True)
    return [given if before is after else result for given, result, before, after in rows]


def _merged(first: tuple | None, second: tuple | None) -> tuple | None:
    if first is None or second is None or len(first) != len(second):
        return second if first is None else first
    return tuple(b if a is None else a for a, b in zip(first, second, strict=True))


def _order_effects(nodes: list[Node]) -> None:
    """Keep program order among the users of each variable, and among the effects outside TensorFlow."""
    written: dict[Value | None, Node] = {}
    read_since: dict[Value | None, list[Node]] = {}
    for node in nodes:
        resources: list[Value | None] = [each for each in node.inputs if each.dtype == tf.resource]
        if node.has_effect and not resources and not node.is_assertion:
            resources = [None]
        after = list(node.asked_after)
        for resource in dict.fromkeys(resources):
            after += [written[resource]] if resource in written else []
            if resource is None or node.writes(resource):
                after += read_since.pop(resource, [])
                written[resource] = node
            else:
                read_since.setdefault(resource, []).append(node)
        node.after = list(dict.fromkeys(after))
