"""Wrappers for the private names of TensorFlow, and of Keras's layers and savers.

`probes.py` checks the fragile ones at start-up.
"""

import functools
import random
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.legacy.saving import legacy_h5_format
from keras.src.saving import saving_lib
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python import pywrap_tfe
from tensorflow.python.client import device_lib, pywrap_tf_session
from tensorflow.python.data.ops import structured_function
from tensorflow.python.eager import context as eager
from tensorflow.python.eager import record
from tensorflow.python.eager.polymorphic_function import concrete_function, function_context
from tensorflow.python.framework import config, op_def_registry, ops
from tensorflow.python.ops import (
    gen_array_ops,
    gen_linalg_ops,
    gen_math_ops,
    gen_nn_ops,
)
from tensorflow.python.util import _pywrap_util_port

from hvdtrain.patches.patching import replaced

#: Targets for `table.py` and `patched`, each at a place where Keras offers no hook.
BATCH_NORM_MOMENTS = (keras.layers.BatchNormalization, "_moments")
GRAPH_CALL = (eager.Context, "call_function")
#: Every two-dimensional convolution and matrix product goes through one of these.
CONVOLUTION = (gen_nn_ops, "conv2d")
PRODUCTS = ((gen_math_ops, "mat_mul"), (gen_math_ops, "batch_mat_mul_v2"))
EINSUM = (gen_linalg_ops, "einsum")
FILTER_GRADIENTS = tuple(
    (gen_nn_ops, f"{name}_backprop_filter{version}")
    for name, version in (("conv2d", ""), ("depthwise_conv2d_native", ""), ("conv3d", "_v2"))
)
#: Every sum or mean over a tensor's values goes through one of these.
SUMS = ((gen_math_ops, "_sum"), (gen_math_ops, "mean"))
#: A tf.function keeps a separate trace for each value that this function returns.
TRACE_CONTEXT = (function_context, "make_function_context")
#: Keras's saving functions end in these, whatever name a script has imported them by.
SAVERS = (
    (saving_lib, "save_model"),
    (saving_lib, "save_weights_only"),
    (legacy_h5_format, "save_model_to_hdf5"),
    (tf.train.Checkpoint, "_write"),
)
#: Every eager op runs through one of the first two, and every traced function through the third.
EAGER_OP, SLOW_EAGER_OP = (pywrap_tfe, "TFE_Py_FastPathExecute"), (pywrap_tfe, "TFE_Py_Execute")
FUNCTION_CALL = (concrete_function.ConcreteFunction, "_call_flat")
#: tf.data traces each function of a pipeline in this, and leaves the trace in `function`.
PIPELINE_FUNCTION = (structured_function.StructuredFunctionWrapper, "__init__")
#: `tf.load_op_library` ends in this, whatever name a package has imported it by.
LOAD_OP_LIBRARY = (pywrap_tf_session, "TF_LoadLibrary")
#: The attribute in which a Keras variable keeps its regularizer.
REGULARIZER = "_regularizer"
#: For `replaced`: the methods of `current_context()` that `tf.config` calls, under all of its spellings.
CHOOSE_DEVICES, SET_MEMORY_GROWTH = "set_visible_devices", "set_memory_growth"
LOGICAL_DEVICES = "get_logical_device_configuration"
DEVICE_SETTINGS = ("get_memory_growth", LOGICAL_DEVICES, "set_logical_device_configuration")
#: The context calls this before every op. The first call fixes the choice of devices.
START_RUNTIME = "ensure_initialized"
#: `tf.test.is_gpu_available` and `gpu_device_name` call this, which opens devices without the context.
LIST_LOCAL_DEVICES = (device_lib, "list_local_devices")


def uses_onednn() -> bool:
    return bool(_pywrap_util_port.IsMklEnabled())


def is_taped() -> bool:
    return bool(record.could_possibly_record())


def unwrapped(variable: Any) -> Any:
    """Return the tf.Variable inside a Keras variable."""
    return variable.value if isinstance(variable, keras.Variable) else variable


def variable_id(variable: Any) -> str:
    """A key that no other variable of this process has had or will have."""
    return unwrapped(variable)._unique_id


def is_seed(variable: Any) -> bool:
    """Whether this is the state of a layer's random numbers."""
    return "seed_generator_state" in variable.name


def global_seed() -> int | None:
    """What `tf.random.set_seed` was given."""
    return eager.global_seed()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Give the ops that are made in the block a global seed. Unlike `set_seed`, this resets no other op."""
    with replaced(eager.context(), "_seed", seed), replaced(eager.context(), "_rng", random.Random(seed)):
        yield


def global_seed_states() -> list[keras.Variable]:
    """Return the state of the generator that `keras.random` uses without a seed, if it has been used."""
    generator = global_state.get_global_attribute("global_seed_generator")
    return [] if generator is None else [generator.state]


def compiled_with(model: keras.Model) -> dict[str, Any]:
    """The `loss`, `metrics` and other arguments of `compile`, as they were given."""
    return dict(getattr(getattr(model, "_compile_config", None), "config", {}))


def inputs_of_operations(model: keras.Function) -> list[tuple[Any, list[Any]]]:
    """Each layer or op of a functional model, with the symbolic tensors that it is called on."""
    return [
        (node.operation, node.input_tensors) for nodes in model._nodes_by_depth.values() for node in nodes
    ]


def producer_of(tensor: keras.KerasTensor) -> Any:
    return tensor._keras_history.operation


def ops_in(graph: tf.Graph) -> set[str]:
    """The types of a graph's ops, and of those in the functions that it calls."""
    definition = graph.as_graph_def()
    inner = (node for function in definition.library.function for node in function.node_def)
    return {node.op for node in (*definition.node, *inner)}


def stateful_ops(graph: tf.Graph) -> set[str]:
    """Return the types of a graph's stateful ops, except control flow, assertions and read-only ops."""
    harmless = ("StatefulPartitionedCall", "If", "While", "Case", "Assert", "ReadFile", "LookupTableFindV2")
    found = ops_in(graph) - set(harmless)
    return {name for name in found if getattr(op_def_registry.get(name), "is_stateful", False)}


def without_xla(model: keras.Model) -> AbstractContextManager:
    return replaced(model, "_jit_compile", False)


def run_after(op: tf.Operation, earlier: tf.Operation) -> None:
    """Add a control edge to a traced graph, as tf.function itself does to order stateful ops."""
    op._add_control_input(earlier)


def keep(tensor: tf.Tensor) -> tf.Tensor:
    """Stop Grappler from dropping a stateless op whose result is unused or empty on this rank."""
    if tf.is_symbolic_tensor(tensor):
        tensor.op._set_attr("_grappler_do_not_remove", tf.compat.v1.AttrValue(b=True))
    return tensor


def in_xla() -> bool:
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def shape_tuple(tensor: tf.Tensor) -> tuple[Any, ...] | None:
    """`tensor.shape`, without the cost of a `TensorShape`. It is None if the rank is unknown."""
    return tensor._shape_tuple()


def array_of(tensor: tf.Tensor) -> Any:
    """An eager tensor's values, with no copy if it is on the host. They must not be changed."""
    return tensor._numpy()


def host_tensor(array: Any) -> tf.Tensor:
    """`tf.constant` on the CPU, at a fifth of the cost in Python."""
    return ops.EagerTensor(array, "/job:localhost/replica:0/task:0/device:CPU:0")


def slice_eagerly(tensor: tf.Tensor, begin: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """`tf.slice`, at a third of the cost in Python."""
    return gen_array_ops._slice(tensor, begin, size)


@functools.cache
def is_stateful(kind: str) -> bool:
    return bool(getattr(op_def_registry.get(kind), "is_stateful", True))


def must_compile(call: tf.Operation) -> bool:
    """Whether this op calls a function with `jit_compile=True`."""
    attributes = call.node_def.attr
    return "_XlaMustCompile" in attributes and attributes["_XlaMustCompile"].b


def calls_a_function(op: tf.Operation) -> bool:
    return _has_function_attributes(op.type)


@functools.cache
def _has_function_attributes(kind: str) -> bool:
    definition = op_def_registry.get(kind)
    return definition is None or any("func" in each.type for each in definition.attr)


def function_graph(graph: tf.Graph, name: str) -> tf.Graph:
    """The graph of a function that one of this graph's ops calls."""
    while (function := graph._get_function(name)) is None:
        graph = graph.outer_graph
    return function.graph


def register_functions(definitions: Sequence[Any]) -> None:
    """Importing a graph does not make its functions known to the eager runtime, where tf.data looks."""
    for definition in definitions:
        if not eager.context().has_function(definition.signature.name):
            eager.context().add_function_def(definition)


def copy_op(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Add an op of another graph to the one that is being built, with other inputs. Return its outputs."""
    graph, attributes = tf.compat.v1.get_default_graph(), dict(op.node_def.attr)
    for name in ("_class", "_output_shapes"):  # These attributes refer to the other graph's ops and shapes.
        attributes.pop(name, None)
    for value in attributes.values():
        if value.HasField("func"):
            graph._add_function_recursive(op.graph._get_function(value.func.name))
    types = [each.dtype for each in op.outputs]
    return list(
        graph._create_op_internal(op.type, list(inputs), types, name=op.name, attrs=attributes).outputs
    )


def call_flat(function: Any, tensors: list[tf.Tensor]) -> Any:
    """Call a concrete function without binding its arguments anew, which costs more than a small step."""
    return function._call_flat(tensors, function.captured_inputs)


def latest_seeding() -> object:
    """Return an object that each `tf.random.set_seed` replaces, so that a caller can detect such a call."""
    return getattr(eager.context(), "_rng", None)


def custom_call(target: str, operands: list[tf.Tensor], result: tf.TensorSpec, text: str) -> tf.Tensor:
    """Within XLA, call the C function that is registered as `target`. `text` is its opaque argument."""
    return xla.custom_call_v2(target, operands, [result], text, has_side_effect=True)[0]


def fusion_barrier(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    """Make XLA on a GPU compute these tensors once, and not fuse them into the ops that use them."""
    return list(xla.optimization_barrier(*tensors)) if in_xla() else tensors


def layers_of(model: keras.Layer) -> list[keras.Layer]:
    """The model and all layers in it, at any depth."""
    return list(model._flatten_layers())


def reduction_axes(layer: keras.layers.BatchNormalization) -> tuple[int, ...]:
    return layer._reduction_axes


def current_context() -> Any:
    return eager.context()


def runtime_config() -> Any:
    """The `ConfigProto` that holds what `tf.config` has been told."""
    return eager.context().config


def set_variable_id(variable: tf.Variable, key: str) -> None:
    """Keras's optimizers find a weight's state by this key, so a worker's copy needs rank 0's."""
    variable._unique_id = key


def variable_spec(handle: tf.Tensor) -> tf.TensorSpec | None:
    """The shape and type of the variable behind an eager handle. None for any other kind of resource."""
    if (data := handle._handle_data) is None or not data.shape_and_type:
        return None
    return tf.TensorSpec(tf.TensorShape(data.shape_and_type[0].shape), data.shape_and_type[0].dtype)


def has_op(kind: str) -> bool:
    return op_def_registry.get(kind) is not None


def is_deterministic() -> bool:
    """Whether `enable_op_determinism` has been called."""
    return bool(config.is_op_determinism_enabled())
