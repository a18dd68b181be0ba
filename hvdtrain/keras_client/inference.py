"""`evaluate` and `predict`, with each batch shared among the ranks."""

from typing import Any

import keras
import tensorflow as tf

from hvdtrain.horovod_api import session as sessions
from hvdtrain.keras_client import slices
from hvdtrain.keras_client.callbacks import callback_list
from hvdtrain.keras_client.epochs import Epochs, take
from hvdtrain.keras_client.state import ModelState
from hvdtrain.keras_client.steps import build, overrides, shared_function
from hvdtrain.parallel.replica import checksum
from hvdtrain.parallel.tensorflow import compat


def evaluate(
    model: keras.Model,
    state: ModelState,
    cached: bool,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    verbose: Any = "auto",
    sample_weight: Any = None,
    steps: int | None = None,
    callbacks: Any = None,
    return_dict: bool = False,
) -> Any:
    compat.require_compiled(model, "evaluate")
    data = {
        "x": x,
        "y": y,
        "sample_weight": sample_weight,
        "batch_size": batch_size,
        "steps_per_epoch": steps,
    }
    epochs = Epochs(
        model, state, compat.validation_epochs(model) if cached else compat.epochs_of(model, **data)
    )
    callbacks = callback_list(model, callbacks, verbose, epochs=1, steps=epochs.length)
    model.stop_evaluating, logs = False, {}
    callbacks.on_test_begin()
    model.reset_metrics()
    with epochs.reading():
        for call in epochs.calls():
            sessions.current().world.heartbeat("evaluate")
            callbacks.on_test_batch_begin(call.first)
            logs = shared_function(model, state, "test")(call.batches)
            callbacks.on_test_batch_end(call.last, logs)
            if model.stop_evaluating:
                break
    sessions.current().world.pause_watchdog()
    logs = compat.plain_logs(compat.final_logs(model, logs))
    callbacks.on_test_end(logs)
    return logs if return_dict else compat.as_results(model, logs)


def predict(
    model: keras.Model,
    state: ModelState,
    x: Any,
    batch_size: int | None = None,
    verbose: Any = "auto",
    steps: int | None = None,
    callbacks: Any = None,
) -> Any:
    epochs = Epochs(model, state, compat.epochs_of(model, x=x, batch_size=batch_size, steps_per_epoch=steps))
    callbacks = callback_list(model, callbacks, verbose, epochs=1, steps=epochs.length)
    model.make_predict_function()
    model.stop_predicting, outputs = False, []
    callbacks.on_predict_begin()
    with epochs.reading():
        for call in epochs.calls():
            sessions.current().world.heartbeat("predict")
            callbacks.on_predict_batch_begin(call.first)
            outputs.append(_predict_together(model, state, take(call.batches, model.steps_per_execution)))
            callbacks.on_predict_batch_end(call.last, {"outputs": outputs[-1]})
            if model.stop_predicting:
                break
    sessions.current().world.pause_watchdog()
    callbacks.on_predict_end()
    return keras.tree.map_structure(lambda *parts: compat.join_predictions(list(parts)), *outputs)


def _predict_together(model: keras.Model, state: ModelState, batches: list[Any]) -> Any:
    session, parts = sessions.current(), []
    if state.unchecked:
        if not overrides(model, "predict_step"):
            build(model, batches[0])
        state.equalize(model)
    for batch in batches:
        value = int(slices.rows_in(batch)), list(map(checksum, slices.fingerprinted(batch)))
        if not session.lockstep.meet("a predict step", value=value).same:
            raise slices.batch_mismatch_error()
        own, rows = slices.own_slice(batch)
        gathered = session.world.allgather(model.predict_function([own]) if rows else None)
        parts += [each for each in gathered if each is not None]
    return tf.nest.map_structure(_concatenated, *parts)


def _concatenated(*parts: Any) -> Any:
    return tf.sparse.concat(0, list(parts)) if isinstance(parts[0], tf.SparseTensor) else tf.concat(parts, 0)
