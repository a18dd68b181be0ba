"""The private names behind `tf.function` and `tf.distribute`, for sharing a script's own loop.

`tests/scripts/test_own_loops.py` tries each of them.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.autograph.operators import control_flow
from tensorflow.python.eager.polymorphic_function import tracing_compilation
from tensorflow.python.ops import handle_data_util
from tensorflow.python.saved_model import save_context

#: A tf.function calls this whenever it has no trace for its arguments. It returns the concrete function.
NEW_TRACE = (tracing_compilation, "_create_concrete_function")
#: The names of TensorFlow's own functions that initialize the variables which a first call has created.
INITIALIZERS = ("fn_with_cond", "initialize_variables")
_IS_DISTRIBUTED = "hvdtrain_is_distributed"


@contextmanager
def hooked(target: tuple[Any, str], hook: Callable) -> Iterator[None]:
    """As `patching.patched`, but AutoGraph goes on converting the script's code beneath the hook."""
    original, is_inherited = getattr(*target), target[1] not in vars(target[0])

    @functools.wraps(original, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(*target, autograph.autograph_artifact(wrapper))
    try:
        yield
    finally:
        if is_inherited:
            delattr(*target)
        else:
            setattr(*target, original)


def is_exporting() -> bool:
    return bool(save_context.in_save_context())


def is_compiled(function: Any) -> bool:
    """Whether a concrete function was traced with `jit_compile=True`."""
    attribute = function._attrs.get("_XlaMustCompile")
    return bool(attribute and attribute.b)


@contextmanager
def outside_xla() -> Iterator[None]:
    """Leave the XLA context, in which TensorFlow treats any new graph as part of the compiled function."""
    graph = tf.compat.v1.get_default_graph()
    context = graph._get_control_flow_context()
    graph._set_control_flow_context(None)
    try:
        yield
    finally:
        graph._set_control_flow_context(context)


def graphs_within(graph: tf.Graph) -> list[tf.Graph]:
    """Return a graph, and those of the functions, branches and loops that it calls at any depth."""
    return [graph, *(each.graph for each in graph._functions.values())]


def output_count(function: Any) -> int:
    """Count a function's own outputs, without those that taking a gradient adds to its graph."""
    return len(function._output_shapes)


def packed_outputs(function: Any, outputs: Sequence[tf.Tensor]) -> Any:
    """What a concrete function returns, given the outputs of its graph."""
    return function.function_type.pack_output(outputs)


def copy_contents_type(source: tf.Tensor, target: tf.Tensor) -> None:
    """Pass on what is known of the contents of a variable or a TensorList."""
    handle_data_util.copy_handle_data(source, target)


def add_branches_of(op: tf.Operation) -> None:
    """Make the branches of a `Case` known to the graph that is being built, before the op is copied there."""
    for function in op.get_attr("branches") if op.type.endswith("Case") else ():
        tf.compat.v1.get_default_graph()._add_function_recursive(op.graph._get_function(function.name))


class _DistributedSpec(tf.data.DatasetSpec):
    """Within a tf.function, an argument of this type is a distributed data set again."""

    def _from_components(self, components: Any) -> tf.data.Dataset:
        return as_distributed(super()._from_components(components))


def as_distributed(dataset: Any) -> Any:
    """A copy of a data set that AutoGraph loops over as it would over a strategy's distributed one."""
    if not isinstance(dataset, tf.data.Dataset):
        return dataset
    marked, spec = copy.copy(dataset), _DistributedSpec(dataset.element_spec)
    vars(marked).update({_IS_DISTRIBUTED: True, "__tf_tracing_type__": lambda context: spec})
    return marked


@contextmanager
def looping_over_distributed_datasets() -> Iterator[None]:
    """Make AutoGraph loop over a distributed data set with an iterator.

    Its loop over a plain data set would repeat the same random numbers in each pass.
    """
    loops = control_flow.for_loop_registry._registry
    plain = loops[tf.data.Dataset]

    def loop(dataset: tf.data.Dataset, *rest: Any) -> Any:
        if getattr(dataset, _IS_DISTRIBUTED, False):
            return control_flow.for_stmt(iter(dataset), *rest)
        return plain(dataset, *rest)

    loops[tf.data.Dataset] = loop
    try:
        yield
    finally:
        loops[tf.data.Dataset] = plain
