"""Our loop tells callbacks what Keras's `fit` does: the same events, in order, with the same logs."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtrain.keras as hvd
from tests.library.models import assert_matches
from tests.ranks import Ranks, extra, on

pytestmark = on(Ranks(2, "mpi"))

X = np.random.default_rng(0).normal(size=(22, 3)).astype("float32")
Y = X.sum(1, keepdims=True)
EVENTS = [
    f"on_{part}_{edge}"
    for part in ("train", "test", "predict", "epoch", "train_batch", "test_batch", "predict_batch")
    for edge in ("begin", "end")
]


class Recorder(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.events, self.numbers = [], []
        for name in EVENTS:
            setattr(self, name, lambda *args, name=name, **kwargs: self.note(name, *args, *kwargs.values()))

    def note(self, name, *args):
        *place, logs = args
        self.events.append((name, *place, sorted(logs or ()), self.params["epochs"], self.params["steps"]))
        self.numbers += [float(np.sum(value)) for _, value in sorted((logs or {}).items())]


class Preprocessing(keras.Sequential):
    """As keras-hub's tasks do, it prepares the data itself, and so cannot use `fit`'s validation iterator."""

    def fit(self, x, y, **options):
        return super().fit(2 * x, y, **options)

    def evaluate(self, x, y, **options):
        options.pop("_use_cached_eval_dataset", None)
        return super().evaluate(2 * x, y, **options)


class OwnFunction(keras.Sequential):
    def make_train_function(self, force=False):
        super().make_train_function(force=True)
        inner = self.train_function
        self.train_function = lambda iterator: {**inner(iterator), "own": 1.0}


def batches():
    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(22, seed=0).batch(5)


def on_arrays(**options):
    return lambda model, given: model.fit(
        X, Y, **{"batch_size": 6, "epochs": 3, "shuffle": False, "verbose": 0, "callbacks": given, **options}
    )


def on_a_stream(model, given):
    options = {"steps_per_epoch": 3, "validation_data": batches().repeat(), "validation_steps": 2}
    return model.fit(batches().repeat(), epochs=3, shuffle=False, verbose=0, callbacks=given, **options)


def of_unknown_length(model, given):
    return model.fit(batches().filter(lambda x, y: True), epochs=2, shuffle=False, verbose=0, callbacks=given)


def with_a_list(model, given):
    whole = keras.callbacks.CallbackList(given, add_history=True, model=model, epochs=3, steps=4)
    history = on_arrays(validation_split=0.2)(model, whole)
    assert whole.callbacks == [*given, history]
    return history


def stopped_in_an_epoch(model, given):
    def stop(batch, logs):
        model.stop_training = int(model.optimizer.iterations) == 6

    stopper = keras.callbacks.LambdaCallback(on_train_batch_end=stop)
    return on_arrays(validation_data=(X, Y))(model, [stopper, *given])


def from_a_backup(model, given):
    def crash(epoch, logs):
        if epoch == 2:
            raise KeyError

    backup = f"backup-{hvd.rank()}"
    crasher = keras.callbacks.LambdaCallback(on_epoch_begin=crash)
    with pytest.raises(KeyError):
        on_arrays()(model, [keras.callbacks.BackupAndRestore(backup), crasher])
    model.set_weights([0 * weight for weight in model.get_weights()])
    return on_arrays(epochs=4)(model, [keras.callbacks.BackupAndRestore(backup), *given])


def then_evaluate_and_predict(model, given):
    history = on_arrays(validation_data=(X, Y), validation_freq=2, validation_batch_size=9)(model, given)
    model.evaluate(X, Y, 5, verbose=0, steps=3, callbacks=given)
    model.predict(X, 8, verbose=0, callbacks=given)
    return history


#: How to fit, and how the model differs.
CASES = {
    "all three": (then_evaluate_and_predict, {}),
    "a stream": (on_a_stream, {}),
    "listed validations from a later epoch": (
        on_arrays(validation_split=0.3, validation_freq=[2, 5], initial_epoch=1, epochs=5),
        {},
    ),
    "several steps a call": (then_evaluate_and_predict, {"steps_per_execution": 3}),
    "unknown length": (of_unknown_length, {}),
    "a CallbackList": (with_a_list, {}),
    "stopped": (stopped_in_an_epoch, {"ema": True}),
    "BackupAndRestore": (from_a_backup, {}),
    "overridden fit and evaluate": (on_arrays(validation_data=(X, Y)), {"kind": Preprocessing}),
    "overridden make_train_function": (on_arrays(), {"kind": OwnFunction}),
}


def outcome(use, prepare, kind=keras.Sequential, ema=False, **options):
    keras.utils.set_random_seed(0)
    model, recorder = kind([keras.Input((3,)), keras.layers.Dense(1)]), Recorder()
    model.compile(keras.optimizers.SGD(0.1, use_ema=ema, ema_momentum=0.5), "mse", metrics=["mae"], **options)
    history = use(prepare(model), [recorder])
    return model, recorder, history


@pytest.mark.parametrize("case", [name if name == "all three" else extra(name) for name in CASES])
def test_the_events_and_their_logs(world, case):
    use, options = CASES[case]
    reference, expected, theirs = outcome(use, lambda model: model, **options)
    model, heard, ours = outcome(use, hvd.distribute, **options)
    assert heard.events == expected.events and ours.epoch == theirs.epoch
    np.testing.assert_allclose(heard.numbers, expected.numbers, rtol=1e-4, atol=1e-5)
    assert ours.history == {name: pytest.approx(each, rel=1e-4) for name, each in theirs.history.items()}
    assert_matches(model, reference)


@pytest.mark.parametrize("case", [extra("a stream"), extra("several steps a call"), extra("stopped")])
def test_a_checkpoint_callback_changes_none_of_them(world, case):
    use, options = CASES[case]
    _, expected, _ = outcome(use, lambda model: model, **options)

    def saving(model, given):
        fit = model.fit
        saver = hvd.callbacks.CheckpointCallback("run", every=2)
        model.fit = lambda *args, callbacks, **more: fit(*args, callbacks=[saver, *callbacks], **more)
        return use(model, given)

    _, heard, _ = outcome(saving, lambda model: model, **options)
    assert heard.events == expected.events
    np.testing.assert_allclose(heard.numbers, expected.numbers, rtol=1e-4, atol=1e-5)
