"""The private parts of Keras 2's `fit`, `evaluate` and `predict`."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import tensorflow as tf
import tf_keras
import wrapt
from tf_keras import Model
from tf_keras.src.engine import data_adapter, training, training_utils
from tf_keras.src.utils import tf_utils

from hvdtrain.patches import fit_internals, patching
from hvdtrain.patches.keras_2.data import Epochs

#: These methods raise if a model's weights are read before its first step has built them.
_CHECKS_OF_WEIGHTS = [(each, "_assert_weights_created") for each in (Model, tf_keras.Sequential)]


@fit_internals.calling.register
@contextmanager
def _calling(model: Model, method: str) -> Iterator[None]:
    with ExitStack() as stack:
        if method in ("fit", "evaluate", "predict"):
            model._check_call_args(method)
            stack.enter_context(model.distribute_strategy.scope())
        if method == "fit":
            stack.enter_context(training_utils.RespectCompiledTrainableState(model))
        stack.enter_context(patching.patched(_CHECKS_OF_WEIGHTS, lambda original, model: None))
        yield


def config_of_batch_norm(original: Callable, layer: Any) -> dict[str, Any]:
    """Add `synchronized` to the config, except for a subclass, which may not take that argument."""
    is_synchronized = type(layer) is tf_keras.layers.BatchNormalization and layer.synchronized
    return original(layer) | ({"synchronized": True} if is_synchronized else {})


@fit_internals.require_compiled.register
def _require_compiled(model: Model, method: str) -> None:
    model._assert_compile_was_called()


@fit_internals.begin_call.register
def _begin_call(model: Model, kind: str) -> None:
    getattr(model, f"_{kind}_counter").assign(0)
    if kind == "train":
        model.stop_training = False
        # The TensorBoard callback would draw this function's graph, and fail because it was never traced.
        if getattr(model.train_tf_function, "_concrete_variable_creation_fn", None) is None:
            model.train_tf_function = None


@fit_internals.keras_step.register
def _keras_step(model: Model, kind: str) -> Callable[[Any], Any]:
    """Return the step, with the counter that callbacks read. AutoGraph stays on for what the step calls."""
    step, counter = getattr(model, f"{kind}_step"), getattr(model, f"_{kind}_counter")

    @patching.as_library_code
    def counted_step(data: Any) -> Any:
        outputs = step(data)
        counter.assign_add(1)
        return outputs

    def run_step(data: Any) -> Any:
        return model.distribute_strategy.run(counted_step, (data,))

    return run_step


@fit_internals.traces_specs.register
def _traces_specs(model: Model, kind: str) -> bool:
    return True


@fit_internals.reads_in_its_graph.register
def _reads_in_its_graph(model: Model) -> bool:
    return True


@fit_internals.taking_any_iterator.register
def _taking_any_iterator(model: Model, function: Callable) -> Callable:
    @wrapt.decorator
    def from_a_dataset(function: Callable, instance: Any, args: Any, kwargs: Any) -> Any:
        if args and isinstance(args[0], type(iter([]))):
            parts = map(tf.data.Dataset.from_tensors, args[0])
            return function(iter(functools.reduce(tf.data.Dataset.concatenate, parts)))
        return function(*args, **kwargs)

    return from_a_dataset(function)


@fit_internals.steps_per_call.register
def _steps_per_call(model: Model) -> int:
    """Read the variable each time, as Keras lowers it for an epoch's last call. `compile` creates it."""
    steps = model.steps_per_execution
    return 1 if steps is None else int(steps.numpy())


@fit_internals.metric_variables.register
def _metric_variables(model: Model) -> list[tf.Variable]:
    return list({id(each): each for metric in model.metrics for each in metric.variables}.values())


@fit_internals.seed_variables.register
def _seed_variables(model: Model) -> list[tf.Variable]:
    sources = (getattr(layer, "_random_generator", None) for layer in model._flatten_layers())
    return [generator.state for each in sources if (generator := getattr(each, "_generator", None))]


@fit_internals.tracked_variables.register
def _tracked_variables(model: Model) -> list[Any]:
    return [*model.weights, *_metric_variables(model), model.steps_per_execution]


@fit_internals.split_off_validation.register
def _split_off_validation(model: Model, arrays: Any, share: float) -> Any:
    return data_adapter.train_validation_split(arrays, share)


@fit_internals.new_callback_list.register
def _new_callback_list(model: Model, callbacks: Any, verbose: Any, **params: Any) -> Any:
    verbose = training._get_verbosity(verbose, model.distribute_strategy)
    params |= {"add_history": True, "add_progbar": verbose != 0, "verbose": verbose}
    return tf_keras.callbacks.CallbackList(callbacks, model=model, **params)


@fit_internals.set_validation_epochs.register
def _set_validation_epochs(model: Model, epochs: Epochs | None) -> None:
    vars(model).update(_eval_epoch_iterator=epochs, _eval_data_handler=epochs and epochs.handler)


@fit_internals.restored_epoch.register
def _restored_epoch(model: Model, epochs: Epochs, from_chief: Callable[[Any], Any]) -> int:
    handler = epochs.handler
    restored = model._maybe_load_initial_counters_from_ckpt(epochs.num_batches, handler._initial_epoch)
    handler._initial_epoch, handler._initial_step = from_chief([int(each) for each in restored])
    return handler._initial_epoch


@fit_internals.final_logs.register
def _final_logs(model: Model, latest: Any) -> Any:
    return model._validate_and_get_metrics_result(_plain_logs(model, latest))


@fit_internals.plain_logs.register
def _plain_logs(model: Model, logs: Any) -> Any:
    return tf_utils.sync_to_numpy_or_python_type(logs)


@fit_internals.as_results.register
def _as_results(model: Model, logs: dict[str, Any]) -> Any:
    return training.flatten_metrics_in_order(logs, model.metrics_names)


@fit_internals.join_predictions.register
def _join_predictions(model: Model, outputs: list[Any]) -> Any:
    joined = tf.nest.map_structure(lambda *parts: training.potentially_ragged_concat(list(parts)), *outputs)
    return tf_utils.sync_to_numpy_or_python_type(joined)
