"""A function that was traced on rank 0, in a form that any rank can put into a graph of its own."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from hvdtrain.patches import compat, pipelines


@dataclass(frozen=True, eq=False)
class GraphFunction:
    """A serialized function that takes and returns one element of a data set."""

    definition: bytes
    #: `inputs` names the graph's tensors for the element, followed by those for the `captured` tensors.
    inputs: list[str]
    captured: list[tf.Tensor]
    outputs: list[str]
    input_spec: Any
    output_spec: Any

    @staticmethod
    def trace(function: Callable[[Any], Any], input_spec: Any, output_spec: Any) -> "GraphFunction":
        def flat(*tensors: tf.Tensor) -> list[tf.Tensor]:
            return pipelines.flattened(output_spec, function(pipelines.packed(input_spec, tensors)))

        traced = tf.function(flat, autograph=False).get_concrete_function(*pipelines.flat_specs(input_spec))
        return GraphFunction.of(traced, input_spec, output_spec)

    @staticmethod
    def of(traced: Any, input_spec: Any, output_spec: Any) -> "GraphFunction":
        """`traced` is a concrete function of an element's flat tensors."""
        definition = traced.graph.as_graph_def()
        _rename_functions(definition)
        inputs, outputs = ([each.name for each in tensors] for tensors in (traced.inputs, traced.outputs))
        captured = list(traced.captured_inputs)
        return GraphFunction(
            definition.SerializeToString(), inputs, captured, outputs, input_spec, output_spec
        )

    def __call__(self, element: Any) -> Any:
        captured = map(tf.compat.v1.get_default_graph().capture, self.captured)
        given = [*pipelines.flattened(self.input_spec, element), *captured]
        definition = self.graph_def()
        names = {f"{node.name}:0" for node in definition.node}
        inputs = {name: each for name, each in zip(self.inputs, given, strict=True) if name in names}
        compat.register_functions(definition.library.function)
        results = tf.graph_util.import_graph_def(definition, inputs, self.outputs)
        return pipelines.packed(self.output_spec, results)

    def graph_def(self) -> Any:
        return tf.compat.v1.GraphDef.FromString(self.definition)

    def paths_read(self) -> "GraphFunction | None":
        """Return a function that gives the paths that this one reads, or None if it reads in a branch."""
        definition = self.graph_def()
        if any(node.op == "ReadFile" for each in definition.library.function for node in each.node_def):
            return None
        paths = [node.input[0] for node in definition.node if node.op == "ReadFile"]
        needed = _needed_for(definition, paths)
        del definition.node[:]
        definition.node.extend(needed)
        return replace(
            self,
            definition=definition.SerializeToString(),
            outputs=[each if ":" in each else f"{each}:0" for each in paths],
            output_spec=(tf.TensorSpec([], tf.string),) * len(paths),
        )


def _needed_for(definition: Any, tensors: Sequence[str]) -> list[Any]:
    """The nodes that the tensors are computed from, with no regard to control edges."""
    nodes, needed, pending = {node.name: node for node in definition.node}, set(), list(tensors)
    while pending:
        if (name := pending.pop().partition(":")[0]) not in needed:
            needed.add(name)
            nodes[name].input[:] = [each for each in nodes[name].input if not each.startswith("^")]
            pending += nodes[name].input
    return [node for name, node in nodes.items() if name in needed]


def _rename_functions(definition: Any) -> None:
    """Make the functions' names unique. TensorFlow numbers them by process, so a worker's could clash."""
    functions = definition.library.function
    suffix = "_" + hashlib.sha256(definition.library.SerializeToString(deterministic=True)).hexdigest()[:12]
    names = {each.signature.name for each in functions}
    del definition.library.gradient[:]
    for node in itertools.chain(definition.node, *(each.node_def for each in functions)):
        node.op += suffix * (node.op in names)
        for mention in _functions_in(node):
            mention.name += suffix * (mention.name in names)
    for function in functions:
        function.signature.name += suffix


def _functions_in(node: Any) -> Iterator[Any]:
    for attribute in node.attr.values():
        yield from [attribute.func] if attribute.HasField("func") else attribute.list.func
