"""`evaluate` and `predict`, with each batch shared among the ranks."""

import itertools
from typing import Any

import keras
import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.cluster import signals
from hvdtrain.errors import Interrupted
from hvdtrain.job.sync import Request
from hvdtrain.keras_client.callbacks import callback_list
from hvdtrain.keras_client.epochs import Epochs, iterator_for
from hvdtrain.keras_client.passes import Pass, is_read_by
from hvdtrain.keras_client.state import ModelState
from hvdtrain.patches import fit_internals
from hvdtrain.sharing import OwnRows
from hvdtrain.sharing.step import join_rows

#: How many tensors of predictions are gathered in one collective.
_JOINED = 64
#: How often a validation checks whether a signal has been pending for too long.
_BATCHES_PER_SYNC = 16


def evaluate(
    model: keras.Model,
    state: ModelState,
    cached: bool,
    loading: dict[str, Any],
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    verbose: Any = "auto",
    sample_weight: Any = None,
    steps: int | None = None,
    callbacks: Any = None,
    return_dict: bool = False,
) -> Any:
    fit_internals.require_compiled(model, "evaluate")
    data = dict(x=x, y=y, sample_weight=sample_weight, batch_size=batch_size, steps_per_epoch=steps)
    iterator = (
        fit_internals.validation_epochs(model)
        if cached
        else iterator_for(model, state, "test", **data, **loading)
    )
    epochs = Epochs(model, state, iterator, "test")
    callbacks = callback_list(model, callbacks, verbose, epochs=1, steps=epochs.length)
    fit_internals.begin_call(model, "test")
    callbacks.on_test_begin()
    model.reset_metrics()
    results = _steps(model, state, "test", epochs, callbacks)
    logs = fit_internals.plain_logs(model, fit_internals.final_logs(model, results[-1] if results else {}))
    callbacks.on_test_end(logs)
    return logs if return_dict else fit_internals.as_results(model, logs)


def predict(
    model: keras.Model,
    state: ModelState,
    loading: dict[str, Any],
    x: Any,
    batch_size: int | None = None,
    verbose: Any = "auto",
    steps: int | None = None,
    callbacks: Any = None,
) -> Any:
    iterator = iterator_for(
        model, state, "predict", x=x, batch_size=batch_size, steps_per_epoch=steps, **loading
    )
    epochs = Epochs(model, state, iterator, "predict")
    callbacks = callback_list(model, callbacks, verbose, epochs=1, steps=epochs.length)
    fit_internals.begin_call(model, "predict")
    callbacks.on_predict_begin()
    outputs = _steps(model, state, "predict", epochs, callbacks)
    leaves = tf.nest.flatten(outputs)
    kept = [index for index, each in enumerate(leaves) if isinstance(each, OwnRows)]
    for chunk in (kept[start : start + _JOINED] for start in range(0, len(kept), _JOINED)):
        for index, whole in zip(chunk, join_rows(state.job, [leaves[i] for i in chunk]), strict=True):
            leaves[index] = whole
    outputs = tf.nest.pack_sequence_as(outputs, leaves)
    callbacks.on_predict_end()
    return fit_internals.join_predictions(model, outputs)


def _steps(model: keras.Model, state: ModelState, kind: str, epochs: Epochs, callbacks: Any) -> list[Any]:
    """Return each prediction, or the last logs."""
    results: list[Any] = []
    running, batches = jobs.current().fit_of(model), itertools.count(1)
    is_read = is_read_by(callbacks.callbacks, kind)
    with Pass(model, state, kind, epochs.source, is_read=is_read) as one_pass, epochs.reading():
        for call in epochs.calls():
            if running and running.is_interruptible and next(batches) % _BATCHES_PER_SYNC == 0:
                request = Request.INTERRUPT if signals.is_overdue() else Request.NONE
                if jobs.current().synchronizer.sync("validating", request=request).requests:
                    raise Interrupted
            jobs.current().world.heartbeat(kind)
            getattr(callbacks, f"on_{kind}_batch_begin")(call.first)
            result = one_pass.step(call).result
            results[0 if kind == "test" else len(results) :] = [result]
            logs = result if kind == "test" else {"outputs": result}
            getattr(callbacks, f"on_{kind}_batch_end")(call.last, logs)
            if getattr(model, fit_internals.STOP_FLAGS[kind], False):
                break
    epochs.end_epoch()
    epochs.end()
    return results
