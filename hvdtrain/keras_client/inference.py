"""`evaluate` and `predict`, with each batch shared among the ranks."""

from typing import Any

import keras

from hvdtrain.horovod_api import session as sessions
from hvdtrain.keras_client.callbacks import callback_list
from hvdtrain.keras_client.epochs import Epochs, iterator_for
from hvdtrain.keras_client.state import ModelState
from hvdtrain.keras_client.steps import shared_function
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
        model, state, compat.validation_epochs(model) if cached else iterator_for(model, state, **data)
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
    epochs = Epochs(
        model, state, iterator_for(model, state, x=x, batch_size=batch_size, steps_per_epoch=steps)
    )
    callbacks = callback_list(model, callbacks, verbose, epochs=1, steps=epochs.length)
    model.stop_predicting, outputs = False, []
    callbacks.on_predict_begin()
    with epochs.reading():
        for call in epochs.calls():
            sessions.current().world.heartbeat("predict")
            callbacks.on_predict_batch_begin(call.first)
            outputs.append(shared_function(model, state, "predict")(call.batches))
            callbacks.on_predict_batch_end(call.last, {"outputs": outputs[-1]})
            if model.stop_predicting:
                break
    sessions.current().world.pause_watchdog()
    callbacks.on_predict_end()
    return keras.tree.map_structure(lambda *parts: compat.join_predictions(list(parts)), *outputs)
