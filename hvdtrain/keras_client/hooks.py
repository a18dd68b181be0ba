"""The hooks on `fit`, `evaluate` and `predict`, which send each call to our version or on to Keras's."""

import inspect
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.errors import HvdtrainError
from hvdtrain.job.sync import SyncPriority
from hvdtrain.keras_client import inference, running_fit
from hvdtrain.keras_client.callbacks import own_callbacks
from hvdtrain.keras_client.checkpoint_callback import CheckpointCallback
from hvdtrain.keras_client.fit import fit
from hvdtrain.keras_client.state import ModelState, average, is_any_stepping, is_left_to_keras, state_of
from hvdtrain.parallel.tensorflow.cpu_kernels import avoiding_slow_kernels
from hvdtrain.patches import fit_internals, patching
from hvdtrain.patches.weights import only_variables
from hvdtrain.workers.script_code import script_line

Arguments = dict[str, Any]


def _hook(hook: Callable) -> Callable:
    """The hook gets a function that calls Keras's method, the model, its state and the arguments by name."""

    def dispatch(original: Callable, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        if is_left_to_keras(model) or not tf.executing_eagerly():
            return original(model, *args, **kwargs)
        call = inspect.signature(original).bind(model, *args, **kwargs)
        with fit_internals.calling(model, original.__name__):
            return hook(lambda: original(*call.args, **call.kwargs), model, state_of(model), call.arguments)

    return dispatch


def _ours(function: Callable, arguments: Arguments, *first: Any) -> Any:
    """Call our version of a method. Refuse unknown arguments, which a newer Keras may have added."""
    given = {name: value for name, value in arguments.items() if name not in ("self", "kwargs")}
    loading = {name: given.pop(name) for name in fit_internals.LOADING if name in given}
    given |= arguments.get("kwargs", {})
    if unknown := given.keys() - inspect.signature(function).parameters.keys():
        raise HvdtrainError(f"hvdtrain does not support {function.__name__}({min(unknown)}=...)")
    try:
        return function(*first, loading, **given)
    finally:
        jobs.current().world.pause_watchdog()


@avoiding_slow_kernels()
def _fit(proceed: Callable, model: keras.Model, state: ModelState | None, arguments: Arguments) -> Any:
    if state:
        state.wrap_optimizers(model)
    with (
        own_callbacks(arguments, chief_writes=bool(state), shares_attributes=True) as callbacks,
        running_fit.running(model, callbacks) as checks,
    ):
        savers = [each for each in callbacks if isinstance(each, CheckpointCallback)]
        options = [each.options for each in savers]
        options += [state.options.run] if state and state.options.run else []
        if len(options) > 1:
            raise ValueError("a fit saves to one folder: give one output_dir or CheckpointCallback")
        if state or savers:
            for saver in savers:
                saver.set_model(model)
                callbacks.remove(saver)
            return _ours(fit, arguments, model, state, options[0] if options else None, checks)
        if checks:  # In Keras's own loop the ranks may take different numbers of steps, and then `join`.
            callbacks.append(check := running_fit.ReplicaCheck())
            check.set_model(model)
        return proceed()


@avoiding_slow_kernels()
def _evaluate(proceed: Callable, model: keras.Model, state: ModelState | None, arguments: Arguments) -> Any:
    if not (state and jobs.is_distributed()):
        return proceed()
    if (running := jobs.current().fit_of(model)) and running.validating:
        running.validating = False
    # With sharded data all ranks must take part, since no rank can evaluate the others' data.
    elif not _all_ranks_begin("evaluate", model, state, SyncPriority(not state.options.sharded)):
        return _alone(state, proceed)
    with own_callbacks(arguments, chief_writes=True):
        cached = arguments.get("kwargs", {}).pop(fit_internals.CACHED_VALIDATION, False)
        return _ours(inference.evaluate, arguments, model, state, cached)


@avoiding_slow_kernels()
def _predict(proceed: Callable, model: keras.Model, state: ModelState | None, arguments: Arguments) -> Any:
    if not (state and jobs.is_distributed()):
        return proceed()
    if not _all_ranks_begin("predict", model, state, SyncPriority.EXPECTED):
        return _alone(state, proceed)
    if state.options.sharded:  # Each rank predicts its own rows.
        state.equalize(model)
        return _alone(state, proceed)
    with own_callbacks(arguments, chief_writes=True):
        return _ours(inference.predict, arguments, model, state)


def _alone(state: ModelState, proceed: Callable) -> Any:
    """Run Keras's own method, with a step that is not shared."""
    with patching.replaced(state, "runs_alone", True):
        return proceed()


fit_hook = _hook(_fit)
evaluate_hook = _hook(_evaluate)
predict_hook = _hook(_predict)


def _all_ranks_begin(what: str, model: keras.Model, state: ModelState, priority: SyncPriority) -> bool:
    """Return whether all ranks are making this call. If so, make sure that they use the same weights."""
    if is_any_stepping():
        return False
    if not jobs.current().synchronizer.sync(f"{what}, at {script_line()}", priority=priority).full:
        return False
    if jobs.current().fit_of(model):
        average(only_variables(model.non_trainable_weights))
    else:  # Rank 0 may have loaded other weights.
        state.unchecked = True
    return True
