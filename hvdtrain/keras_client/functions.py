"""The hooks on `make_train_function` and its like, which give a distributed model our step function."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import tensorflow as tf
import wrapt

from hvdtrain.job.sync import SyncPriority
from hvdtrain.keras_client import running_fit, xla
from hvdtrain.keras_client.batches import as_tensors, fingerprint
from hvdtrain.keras_client.epochs import Source, take
from hvdtrain.keras_client.passes import Pass
from hvdtrain.keras_client.state import ModelState, is_any_stepping, is_left_to_keras, state_of
from hvdtrain.keras_client.steps import Prepared, StepFunction, functions_of
from hvdtrain.parallel.tensorflow.cpu_kernels import avoiding_slow_kernels
from hvdtrain.patches import fit_internals


def _make_function(kind: str, original: Callable, model: keras.Model, force: bool = False) -> Any:
    if is_left_to_keras(model):
        return original(model, force)
    name, state = f"{kind}_function", state_of(model)
    if kind == "train":
        if state:
            state.wrap_optimizers(model)
        running_fit.retrace_if_rewrapped(model)
    if getattr(model, name) is not None and not force:
        return getattr(model, name)
    if state and state.shares_steps_of(model):
        original(model, force)
        plain: Callable = _with_fast_kernels(getattr(model, name))
        function = functions_of(state)[kind] = StepFunction(model, state, kind)
        setattr(model, name, partial(_call, model, state, kind, function, plain))
    else:
        xla.make_function(kind, original, model)
        setattr(
            model, name, _with_fast_kernels(fit_internals.taking_any_iterator(model, getattr(model, name)))
        )
    return getattr(model, name)


make_train_function = partial(_make_function, "train")
make_test_function = partial(_make_function, "test")
make_predict_function = partial(_make_function, "predict")


@wrapt.decorator
def _with_fast_kernels(function: Callable, instance: Any, args: Any, kwargs: Any) -> Any:
    with avoiding_slow_kernels():
        return function(*args, **kwargs)


def _call(
    model: keras.Model, state: ModelState, kind: str, function: StepFunction, plain: Callable, data: Any
) -> Any:
    """Run our step in place of Keras's function, `plain`, unless this call cannot be shared.

    `data` has the batches that a `Pass` has prepared, or else the batch of `train_on_batch` or a similar
    method. Keras 3 passes a list for `predict`, and an iterator otherwise.
    """
    is_main = threading.current_thread() is threading.main_thread()
    is_ours = is_main and tf.executing_eagerly() and not is_left_to_keras(model)
    if state.runs_alone or state.is_stepping or not is_ours:
        return plain(data)
    is_prepared = isinstance(data, list) and isinstance(data[0], Prepared)
    if kind == "predict" and not is_prepared and (state.options.sharded or is_any_stepping()):
        return plain(data)
    items = data if isinstance(data, list) else take(data, fit_internals.steps_per_call(model))
    if isinstance(items[0], Prepared):
        return function.run(items)
    if kind == "predict" and not _all_ranks_predict(state, items):
        return plain(data)
    single = Pass(model, state, kind, Source(may_augment=True), is_read=True)
    with fit_internals.calling(model, f"{kind}_on_batch"):
        return single.step_on(function, items)


def _all_ranks_predict(state: ModelState, batches: list[Any]) -> bool:
    """Whether all ranks are here with the same rows. A script may call `predict_on_batch` on only one."""
    marks = () if state.job.workers else fingerprint(as_tensors(batches))
    synced = state.job.synchronizer.sync("predict_on_batch", value=marks, priority=SyncPriority.EXPECTED)
    return synced.full and synced.same
