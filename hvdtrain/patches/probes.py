"""Probes, which check that the names in `compat.py` and the rows of `table.py` still take effect.

Most of them would fail in silence: Keras would simply stop calling a method that we have replaced.
"""

import functools
import inspect
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import h5py
import keras
import tensorflow as tf

from hvdtrain.errors import HvdtrainError
from hvdtrain.patches import compat, fit_internals, optimizer_internals, patching, pipelines


def _calls(owner: Any, method: str, action: Callable[[], object]) -> bool:
    original, calls = getattr(owner, method), []

    def counted(*args: Any, **kwargs: Any) -> Any:
        calls.append(method)
        return original(*args, **kwargs)

    with patching.replaced(owner, method, counted):
        action()
    return bool(calls)


class _Reached(Exception):
    pass


def _reaches(owner: Any, method: str, action: Callable[[], object]) -> bool:
    """Like `_calls`, but the action is stopped at the method, so that it has none of its effects."""

    def stop(*args: Any, **kwargs: Any) -> None:
        raise _Reached

    with patching.replaced(owner, method, stop), suppress(_Reached):
        action()
        return False
    return True


def _parameters(function: Callable) -> list[str]:
    return list(inspect.signature(function).parameters)


def probe_graph() -> bool:
    seen = []

    def note(value: Any) -> Any:
        seen.append(value)
        return value

    def function(x: tf.Tensor) -> tf.Tensor:
        result, unused = tf.identity(x), tf.numpy_function(note, [x], x.dtype, stateful=False)
        compat.run_after(result.op, compat.keep(unused).op)
        return result + 1

    tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec([]))(0.0)
    return bool(seen)


def probe_variable_id() -> bool:
    return compat.variable_id(tf.Variable(0.0)) != compat.variable_id(tf.Variable(0.0))


def probe_batch_norm() -> bool:
    layer = keras.layers.BatchNormalization(center=False, scale=False, dtype="float32")
    called = _calls(layer, compat.BATCH_NORM_MOMENTS[1], lambda: layer(tf.ones([2, 1]), training=True))
    return (
        called
        and list(compat.reduction_axes(layer)) == [0]
        and layer in compat.layers_of(keras.Sequential([layer]))
    )


def probe_kernels() -> bool:
    one, taped = tf.ones([1, 1, 1, 1]), [compat.is_taped()]
    with tf.GradientTape():
        taped.append(compat.is_taped())

    def traced(work: Callable[[], object]) -> Callable[[], object]:
        return tf.function(work, autograph=False).get_concrete_function

    convolves = _calls(*compat.CONVOLUTION, traced(lambda: keras.ops.conv(one, one)))
    multiplies = _calls(*compat.PRODUCTS[0], traced(lambda: keras.ops.matmul(one[0, 0], one[0, 0])))
    return convolves and multiplies and taped == [False, True]


def probe_filter_gradients() -> bool:
    found = []

    def note(original: Callable, *args: Any, **options: Any) -> Any:
        found.append("strides" in options and "padding" in options)
        return original(*args, **options)

    def differentiate(flat: tf.Tensor, deep: tf.Tensor) -> None:
        tf.gradients(tf.nn.conv2d(flat, flat, 1, "VALID"), flat)
        tf.gradients(tf.nn.depthwise_conv2d(flat, flat, [1] * 4, "VALID"), flat)
        tf.gradients(tf.nn.conv3d(deep, deep, [1] * 5, "VALID"), deep)

    with patching.patched(compat.FILTER_GRADIENTS, note), tf.Graph().as_default():
        differentiate(tf.ones([1] * 4), tf.ones([1] * 5))
    return found == [True] * len(compat.FILTER_GRADIENTS)


def probe_xla() -> bool:
    seen, model = [compat.in_xla()], keras.Model()
    tf.function(
        lambda: seen.append(compat.in_xla()), jit_compile=True, autograph=False
    ).get_concrete_function()
    model.jit_compile = True
    with compat.without_xla(model):
        return seen == [False, True] and model.jit_compile is False


def probe_apply() -> bool:
    weight, optimizer = keras.Variable([1.0]), keras.optimizers.SGD()
    scaled = keras.optimizers.LossScaleOptimizer(optimizer)
    scaled.build([weight])

    def step() -> None:
        scaled.apply_gradients([(tf.ones([1]), weight)])

    hooked = [(scaled, "apply"), (optimizer, "apply"), (optimizer, "assign_sub")]
    return (
        all(_calls(*method, step) for method in hooked)
        and optimizer_internals.updated_variables(optimizer)[0] is weight
    )


def probe_rate() -> bool:
    weight = keras.Variable([0.0])
    optimizer = keras.optimizers.RMSprop(
        keras.optimizers.schedules.PolynomialDecay(1.0, 9, 0.0), momentum=0.5
    )
    late = optimizer_internals.updates_of(optimizer) + 9  # The schedule's rate is 0 at this step.
    optimizer_internals.take_rate_from(optimizer, lambda: optimizer_internals.rate_at(optimizer, late))
    optimizer.apply([tf.ones([1])], [weight])
    return weight.numpy()[0] == 0 and len(optimizer_internals.velocities(optimizer)) == 1


def probe_fit() -> bool:
    model = keras.Sequential([keras.Input([1]), keras.layers.Identity()])
    model.compile(None, run_eagerly=True)
    fit_internals.require_compiled(model, "fit")
    epochs = fit_internals.epochs_of(model, x=tf.data.Dataset.from_tensors([[2.0]]).repeat(2))
    step = fit_internals.step_function(model, lambda batch: {"sum": tf.reduce_sum(batch)})
    logs = [fit_internals.final_logs(model, step(batches)) for *_, batches in epochs]
    results = [fit_internals.as_results(model, fit_internals.plain_logs(model, each)) for each in logs]
    due = [fit_internals.is_validation_due(model, epoch, 2) for epoch in range(2)]
    joined = fit_internals.join_predictions(model, [tf.ones(1), tf.ones(2)])
    return (
        results == [2, 2]
        and due == [False, True]
        and len(joined) == 3
        and not fit_internals.restored_epoch(model, epochs, list)
    )


def probe_writes() -> bool:
    variable, weight = tf.Variable([0.0]), keras.Variable(0.0, name="probe")
    add = tf.function(lambda: variable.assign_add([1.0]), autograph=False)
    seen: list[Any] = []

    def noted(original: Callable, *args: Any, **kwargs: Any) -> Any:
        seen.extend(args)
        return original(*args, **kwargs)

    with patching.patched([compat.EAGER_OP, compat.FUNCTION_CALL], noted):
        variable.assign([2.0])
        add()
    is_seen = any(each is variable.handle for each in seen)
    is_seen &= any(each is add.get_concrete_function() for each in seen)
    is_seen &= compat.array_of(compat.host_tensor(variable.numpy())).tolist() == [3.0]
    has_names = all(hasattr(*each) for each in (compat.SLOW_EAGER_OP, compat.LOAD_OP_LIBRARY))
    return (
        is_seen
        and has_names
        and compat.variable_spec(variable.handle) == tf.TensorSpec([1])
        and hasattr(weight, compat.REGULARIZER)
    )


def probe_adapters() -> bool:
    class Batches(keras.utils.PyDataset):
        num_batches = 2

        def __getitem__(self, index: int) -> tuple:
            return (tf.zeros(1),)

    def built_elsewhere(adapter: Any) -> Any:
        fit_internals.build_batches_with(adapter, lambda order: ((tf.ones(1) + each,) for each in order))
        # Avoid a data set made from a generator, which would permanently slow down the allocation of memory.
        return list(adapter.get_numpy_iterator())

    def with_other_arrays(adapter: Any) -> Any:
        return fit_internals.dataset_with_arrays(adapter, 2 * fit_internals.arrays_of(adapter))

    model, sums = keras.Model(), []
    for feed, data in ((built_elsewhere, Batches()), (with_other_arrays, tf.ones(2))):
        epochs = fit_internals.epochs_fed_by(model, feed, x=data)
        sums += [float(tf.reduce_sum(next(batches))) for *_, batches in epochs]
    return sums == [1, 2, 4] and fit_internals.batches_in(epochs) == 1


def probe_model_methods() -> bool:
    """Check the arguments that the hooks read by name."""
    methods = (keras.Model.fit, keras.Model.evaluate, keras.Model.predict)
    return all({"x", "callbacks"} <= set(_parameters(method)) for method in methods)


def probe_step_functions() -> bool:
    model = keras.Model()
    model.compile(None)
    methods = {
        kind: inspect.unwrap(getattr(keras.Model, f"{kind}_on_batch"))
        for kind in ("train", "test", "predict")
    }
    return all(
        _reaches(model, f"make_{kind}_function", partial(method, model, tf.ones([1, 1])))
        and _parameters(getattr(model, f"make_{kind}_function")) == ["force"]
        for kind, method in methods.items()
    )


def probe_savers() -> bool:
    """Every way of saving must reach one of `SAVERS`, whose second argument is the path.

    No file is written.
    """
    model, checkpoint = keras.Model(), tf.train.Checkpoint()
    actions = [
        partial(keras.saving.save_model, model, "probe.keras"),
        partial(keras.saving.save_weights, model, "probe.weights.h5"),
        partial(keras.saving.save_model, model, "probe.h5"),
    ]
    with patching.replaced(logging.getLogger("absl"), "disabled", True):  # Keras warns of the old format.
        reached = [_reaches(*saver, action) for saver, action in zip(compat.SAVERS[:3], actions, strict=True)]
    reached.append(_reaches(checkpoint, compat.SAVERS[3][1], partial(checkpoint.write, "probe")))
    savers = [getattr(*saver) for saver in compat.SAVERS]
    savers += [keras.Model.export, tf.saved_model.save]
    paths = {_parameters(saver)[1] for saver in savers}
    return all(reached) and paths <= {"filepath", "file_prefix", "export_dir"}


def probe_tape() -> bool:
    return _parameters(tf.GradientTape.gradient)[1:3] == ["target", "sources"]


def probe_shuffle() -> bool:
    """The data sets that a script makes must inherit `shuffle` from the class in which it is replaced."""
    mapped = tf.data.Dataset.range(1).map(tf.identity)
    return type(mapped).shuffle is tf.data.Dataset.shuffle


def probe_file_openers() -> bool:
    """The hooks take the first arguments by these names."""
    leading = [
        (h5py.File.__init__, ["self", "name", "mode"]),
        (tf.io.gfile.GFile.__init__, ["self", "name", "mode"]),
        (tf.io.read_file, ["filename"]),
        (tf.io.write_file, ["filename"]),
    ]
    return all(list(inspect.signature(each).parameters)[: len(names)] == names for each, names in leading)


def probe_names() -> bool:
    weight, optimizer = keras.Variable([0.0]), keras.optimizers.Adam()
    optimizer.build([weight])
    return (
        compat.is_seed(keras.random.SeedGenerator(1).state)
        and len(optimizer_internals.slots_of(optimizer, weight)) == 2
    )


def probe_order() -> bool:
    seeds, tensors = pipelines.order_of(tf.data.Dataset.from_tensor_slices([0]).shuffle(1, seed=7).batch(1))
    return [seed for _, seed in seeds] == [7] and len(tensors) == 1


def probe_graph_call() -> bool:
    return _calls(
        compat.current_context(), compat.GRAPH_CALL[1], tf.function(lambda: tf.ones(1), autograph=False)
    )


def probe_move() -> bool:
    weight, optimizer = keras.Variable([0.0]), keras.optimizers.Adam()
    given: list[Any] = []
    with optimizer_internals.moving_with(optimizer, lambda *arguments: given.extend(arguments)):
        optimizer.apply([tf.ones([1])], [weight])
    return (
        len(given) == 4
        and weight.numpy()[0] == 0
        and len(optimizer_internals.slots_at(optimizer, [weight])) == 2
    )


def probe_reductions() -> bool:
    loss, model = keras.losses.MeanSquaredError(), keras.Model()
    model.compile(None, loss)
    summed = _calls(*compat.SUMS[0], lambda: keras.ops.sum(tf.ones([1, 1])))
    return summed and compat.compiled_with(model)["loss"] is loss


def probe_trace_cache() -> bool:
    return _calls(*compat.TRACE_CONTEXT, tf.function(lambda: tf.ones(1), autograph=False))


def probe_graph_copy() -> bool:
    inner = tf.function(lambda x: -x, jit_compile=True, autograph=False)
    graph = (
        tf.function(lambda x: inner(x), autograph=False).get_concrete_function(tf.TensorSpec([None])).graph
    )
    (call,) = (each for each in graph.get_operations() if each.type.endswith("PartitionedCall"))
    negation = compat.function_graph(graph, call.get_attr("f").name).outputs[0].op.inputs[0].op
    copy = tf.function(lambda x: compat.copy_op(negation, [x]), autograph=False)
    (result,) = compat.call_flat(copy.get_concrete_function(tf.TensorSpec([1])), [tf.ones(1)])
    is_read = compat.must_compile(call) and compat.shape_tuple(graph.inputs[0]) == (None,)
    return (
        is_read and result.numpy() == -1 and compat.is_stateful("PrintV2") and not compat.is_stateful("Neg")
    )


def probe_seeds() -> bool:
    with compat.seeded(7):
        is_seeded = tf.compat.v1.random.get_seed(1) == (7, 1)
        return is_seeded and compat.latest_seeding() is not None


def probe_devices() -> bool:
    context, cpu = compat.current_context(), tf.config.list_physical_devices("CPU")[0]
    # This starts the runtime, which removes any hook that waits for the start.
    tf.config.list_logical_devices()
    return (
        _calls(context, compat.CHOOSE_DEVICES, lambda: tf.config.set_visible_devices([], "NO_SUCH_TYPE"))
        and _calls(context, compat.LOGICAL_DEVICES, lambda: tf.config.get_logical_device_configuration(cpu))
        and _calls(context, compat.START_RUNTIME, lambda: tf.constant(0))
        and "GPU" in compat.runtime_config().device_count
    )


#: Each probe's key says what breaks if it fails. Every training step needs `STEP_PROBES`, and a user's script
#: also needs `SCRIPT_PROBES`.
STEP_PROBES = {
    "the order of ops (`_add_control_input`, `_grappler_do_not_remove`)": probe_graph,
    "telling variables apart (`_unique_id`)": probe_variable_id,
    "synchronized batch norm (`_moments`, `_reduction_axes`, `_flatten_layers`)": probe_batch_norm,
    "avoiding slow kernels (`conv2d`, `mat_mul`, `could_possibly_record`)": probe_kernels,
    "avoiding a faulty kernel (`conv2d_backprop_filter` and its like)": probe_filter_gradients,
}
SCRIPT_PROBES = {
    "choosing what XLA compiles (`get_enclosing_xla_context`, `_jit_compile`)": probe_xla,
    "the exchange of gradients (the optimizer's `apply`, `assign_sub`, `_trainable_variables`)": probe_apply,
    "rates (`_get_current_learning_rate`, `_learning_rate`, `_iterations`, `_momentums`)": probe_rate,
    "the parts of fit (`TFEpochIterator`, `_make_function`, `_should_eval`, `_initial_epoch`)": probe_fit,
    "optimizers before the codes (`_backend_update_step`, `_velocities`, `_get_variable_index`)": probe_move,
    "an optimizer's sums, and the arguments of `compile` (`_sum`, `_compile_config`)": probe_reductions,
    "marking the gradients in a script's own tf.function (`make_function_context`)": probe_trace_cache,
    "rewriting a step's graph (`_create_op_internal`, `_get_function`, `_call_flat`)": probe_graph_copy,
    "one order of shuffles and draws on all ranks (the context's `_seed` and `_rng`)": probe_seeds,
    "the arguments of `fit`, `evaluate` and `predict`": probe_model_methods,
    "tracing a model's steps (`make_train_function` and its like)": probe_step_functions,
    "saving a model once (`save_model`, `save_weights_only`, `save_model_to_hdf5`, `_write`)": probe_savers,
    "the arguments of a tape's `gradient`": probe_tape,
    "shuffling before decoding (`Dataset.shuffle`)": probe_shuffle,
    "seeing the files that C code opens (`h5py.File`, `GFile`, `write_file`)": probe_file_openers,
    "finding seeds and an optimizer's slots by their names": probe_names,
    "checking a data set's order (`_inputs`, `_seed`, `_seed2`, `_tensors`)": probe_order,
    "keeping a rank on its GPU (the context's `set_visible_devices`, `ensure_initialized`)": probe_devices,
    "errors from inside a graph (`call_function`)": probe_graph_call,
}
#: The probes that only rank 0 needs, under `hvdtrain run`.
WORKER_PROBES = {
    "noticing writes to variables (`TFE_Py_FastPathExecute`, `_call_flat`, `_handle_data`)": probe_writes,
    "reading the data for all ranks (the adapters' `_inputs` and `_finite_generator`)": probe_adapters,
}


def check(probes: dict[str, Callable[[], bool]]) -> None:
    """Raise unless every probe passes. Each runs once in a process, and starts TensorFlow's runtime."""
    if broken := [what for what, probe in probes.items() if not _passes(probe)]:
        raise HvdtrainError(
            f"TensorFlow {tf.__version__} with Keras {keras.__version__} has changed what hvdtrain needs for "
            f"{', and for '.join(broken)}. Upgrade hvdtrain, or install the versions in its constraints.txt"
        )


@functools.cache
def _passes(probe: Callable[[], bool]) -> bool:
    # A new thread is outside the caller's graph, tape and scopes, and does not advance the counters from
    # which Keras names its layers.
    with ThreadPoolExecutor(1) as thread:
        outcome = thread.submit(probe)
        return outcome.exception() is None and outcome.result()
