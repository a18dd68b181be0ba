"""A rerun gives what a fresh folder would, or is refused. No good checkpoint or file is lost."""

import contextlib
import json
import os
import sys
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtrain.keras as hvd
from hvdtrain.checkpoint import Store
from hvdtrain.errors import InputError
from hvdtrain.keras_client.resume.ledger import ledgers
from hvdtrain.keras_client.state import model_states
from hvdtrain.reporting.tables import read_rows
from hvdtrain.trainer import run
from tests.library.models import X, Y
from tests.library.test_resuming import At, Crash, crash
from tests.ranks import Ranks, on
from tests.scripts.serving import warnings

pytestmark = [pytest.mark.extra, on(Ranks(2, "mpi"))]
layers = keras.layers


def script(*callbacks, folder="run", options=None, again=True, **edits):
    """Four steps an epoch. `edits` replace parts of the script, and stand for its arguments too."""
    if again:
        ledgers().clear()  # as in a new process
    keras.utils.set_random_seed(0)
    given = {"activation": "tanh", "rate": 0.01, "loss": "mse", "x": X, "batch_size": 12, "epochs": 2} | edits
    first = layers.Dense(given.get("width", 8), given["activation"], dtype=given.get("dtype"), name="first")
    first.trainable = not given.get("frozen")
    model = keras.Sequential([keras.Input((40,)), first, layers.Dense(2)])
    model.compile(keras.optimizers.SGD(given["rate"], 0.5), given["loss"])
    hvd.distribute(model, output_dir=folder, **options or {})
    arguments = {"validation_data": (X, given.get("val_y", Y)), "callbacks": list(callbacks), "verbose": 0}
    with mock.patch.object(sys, "argv", [*sys.argv, repr(edits)]):
        history = model.fit(given["x"], Y, given["batch_size"], given["epochs"], **arguments)
    return history.history, model.get_weights()


def files(folder="run"):
    hvd.barrier()
    found = {
        path: path.read_bytes()
        for path in Path(folder).rglob("*.*")
        if path.is_file() and path.name != ".lock"
    }
    hvd.barrier()
    return {path: content for path, content in found.items() if path.suffix != ".log"}


def own_loss(power):
    return lambda y, predicted: keras.ops.mean(keras.ops.abs(y - predicted) ** power, axis=-1)


def test_an_edited_script_is_refused_and_an_unchanged_one_is_not(world):
    first, stored = script(), files()
    for case in [
        ({"rate": 0.1}, "learning_rate was 0.01"),
        ({"loss": "mae"}, "the loss"),
        ({"activation": "relu"}, "activation"),
        ({"width": 9}, "units"),
        ({"batch_size": 24}, "batch_size was 12"),
        ({"x": X[::-1]}, "the data have changed"),
        ({"epochs": 1}, "epochs is now 1"),
    ]:
        with pytest.raises(InputError, match=f"(?s){case[1]}.*another output_dir, or restart=True"):
            script(**case[0])
    assert files() == stored
    np.testing.assert_equal(script(), first)
    longer, fresh = script(epochs=3, options={"compression": "fp16"}), script(epochs=3, folder="fresh")
    np.testing.assert_allclose(longer[0]["loss"], fresh[0]["loss"], rtol=1e-3)


def test_an_edit_that_no_config_shows_is_refused(world):
    first = script(loss=own_loss(2))
    with pytest.raises(InputError, match="the code has changed"):
        script(loss=own_loss(3))
    np.testing.assert_equal(script(loss=own_loss(2)), first)


def test_a_sweep_that_gains_a_value_in_front_trains_only_that_and_restart_acts_once(world):
    def sweep(*rates, **options):
        return [script(rate=rate, again=rate == rates[0], options=options, epochs=1) for rate in rates]

    first = sweep(0.01, 0.02)
    longer = sweep(0.005, 0.01, 0.02)
    np.testing.assert_equal(longer[1:], first)
    assert len(list(read_rows(Path("run/epochs.csv")))) == 3
    np.testing.assert_equal(sweep(0.005, 0.01, 0.02, restart=True), longer)
    assert [each.name for each in Path().glob("run.old-*")] == ["run.old-1"]


def test_a_nan_is_never_saved_and_mended_data_go_on(world):
    class Poison(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 2:
                self.model.weights[0].assign(self.model.weights[0] * np.nan)

    options = {"checkpoint_every": 1, "keep_checkpoints": 2}
    with warnings() as said:
        history, _ = script(Poison(), epochs=4, options=options)
    assert (
        len(history["loss"]) == 4 and np.isnan(history["loss"][-1]) and not Path("run/model.keras").exists()
    )
    assert ["at step 9, in epoch 3" in each for each in said] == [True] * world.is_chief
    assert json.loads(Path("run/summary.json").read_text())["status"] == "failed"
    assert all(
        np.isfinite(each).all() for each in Store(Path("run/checkpoints")).last().read("shared").values()
    )
    history, _ = script(epochs=4, rate=0.005, x=X * 1.01, options=options)
    assert (
        history["loss"][:2] == script(folder="fresh")[0]["loss"] and history["loss"][3] < history["loss"][1]
    )


def test_a_long_epoch_is_saved_by_the_clock_and_a_callback_keeps_its_state(world):
    class Counting(keras.callbacks.Callback):
        def __init__(self):
            self.losses = []

        def on_train_batch_end(self, batch, logs=None):
            self.losses.append(float(logs["loss"]))

        def get_state(self):
            return {"losses": np.array(self.losses)}

        def set_state(self, state):
            self.losses = state["losses"].tolist()

    unbroken = script(whole := Counting(), folder="unbroken")
    with mock.patch.multiple(run, DEFAULT_SECONDS=1e-9, _MOST_SHARE=1e9), pytest.raises(Crash):
        script(Counting(), At(0, 3, crash))
    hvd.barrier()
    assert 0 < Store(Path("run/checkpoints")).last().step < 4
    np.testing.assert_equal(script(resumed := Counting()), unbroken)
    assert resumed.losses == whole.losses


def test_the_user_s_best_model_stays_and_an_early_stop_can_be_lifted(world):
    best = keras.callbacks.ModelCheckpoint("run/model.keras", save_best_only=True)
    history, _ = script(best, keras.callbacks.EarlyStopping(patience=1), epochs=5, val_y=-Y)
    assert len(history["loss"]) == 2
    kept = keras.saving.load_model("run/model.keras").evaluate(X, -Y, verbose=0)
    assert kept == pytest.approx(min(history["val_loss"]), rel=1e-4)
    assert Path("run/model-final.keras").exists()
    np.testing.assert_equal(script(epochs=5, val_y=-Y), script(epochs=5, val_y=-Y, folder="fresh"))


def test_frozen_weights_are_stored_once_and_a_loop_of_fits_is_bounded(world):
    def loop():
        ledgers().clear()
        keras.utils.set_random_seed(0)
        stack = [layers.Dense(2000, trainable=False), layers.Dense(40), layers.Dense(2)]
        model = hvd.distribute(
            keras.Sequential([keras.Input((40,)), *stack]), output_dir="run", keep_checkpoints=2
        )
        model.compile(keras.optimizers.SGD(1e-3), "mse")
        return [model.fit(X, Y, 24, verbose=0).history for _ in range(6)], model.get_weights()

    first = loop()
    sizes = [len(content) for path, content in files().items() if path.suffix == ".safetensors"]
    assert len([size for size in sizes if size > 40 * 2000 * 4]) == 1 + 2
    np.testing.assert_equal(loop(), first)


def test_bfloat16_weights(world):
    unbroken = script(dtype="bfloat16", folder="unbroken")
    with pytest.raises(Crash):
        script(At(1, 1, crash), dtype="bfloat16")
    np.testing.assert_equal(script(dtype="bfloat16")[0], unbroken[0])


def test_the_folder_is_as_full_as_a_command_s_and_holds_no_secret(world):
    with mock.patch.object(
        sys, "argv", ["train.py", "--hf-token", "s3cr3t", "--db=https://me:s3cr3t@host/x"]
    ):
        history, _ = script(val_y=-Y, epochs=5, options={"keep_checkpoints": 2})
    assert not any(b"s3cr3t" in content for content in files().values())
    config = json.loads(Path("run/config.json").read_text())
    assert config["hyperparameters"]["batch_size"] == 12 and config["shared"][0]["work"] == 1
    assert tf.io.gfile.glob("run/*/*tfevents*")
    assert sorted(Store(Path("run/checkpoints")).steps()) == [4, 16, 20]  # The first is the best.
    losses = [float(row["loss"]) for row in read_rows(Path("run/metrics.csv"))]
    np.testing.assert_allclose(np.reshape(losses, (5, 4)).mean(1), history["loss"], rtol=1e-4)


def test_a_stream_goes_on_from_its_place_however_slowly_it_reads(world):
    def fit(folder, *callbacks):
        ledgers().clear()
        keras.utils.set_random_seed(0)
        model = hvd.distribute(keras.Sequential([keras.Input((1,)), layers.Dense(1)]), output_dir=folder)
        model.compile("sgd", "mse")
        stream = tf.data.Dataset.counter().map(lambda n: ([tf.cast(n, tf.float32) / 500], [1.0])).batch(2)
        return model.fit(stream, epochs=2, steps_per_epoch=60, callbacks=list(callbacks), verbose=0).history

    with pytest.raises(Crash):
        fit("run", At(1, 3, crash))
    with mock.patch("hvdtrain.keras_client.resume.replay.REPLAY_SECONDS", 0):
        assert fit("run") == fit("unbroken")


def test_a_save_is_written_once_whichever_ranks_still_hold_a_distributed_model(world):
    kept = hvd.distribute(keras.Sequential([keras.Input((1,)), layers.Dense(1)]))
    if world.rank == 1:
        model_states().clear()  # as its garbage collector may
    plain = keras.Sequential([keras.Input((1,)), layers.Dense(1)])
    with mock.patch.object(plain, "get_config", wraps=plain.get_config) as serialized:
        plain.save("plain.keras")
    hvd.barrier()
    assert kept.built and world.allgather(serialized.called) == [True, False]


def test_a_script_that_changes_its_directory_has_one_run_folder(world):
    start = Path.cwd()
    (start / "work").mkdir(exist_ok=True)
    with contextlib.chdir(start):
        script(At(0, 1, lambda *_: os.chdir(start / "work")))
    assert not any((start / "work").iterdir())
    assert json.loads((start / "run/summary.json").read_text())["model_file"] == "model.keras"


def test_no_file_holds_a_script_s_secret_and_an_unsaveable_model_leaves_its_weights(world):
    class Remote(layers.Dense):
        def get_config(self):
            return {**super().get_config(), "login": "S3CRET"}

    class Unsaveable(keras.Sequential):
        def save(self, *args, **kwargs):
            raise NotImplementedError("It has no get_config. Write one.")

    def build():
        return Unsaveable([keras.Input((40,)), Remote(2)])

    ledgers().clear()
    (model := hvd.distribute(build(), output_dir="run")).compile("sgd", "mse")
    with mock.patch.object(sys, "argv", ["train.py", "--login", "S3CRET", "--rate", "0.1"]):
        model.fit(X, Y, verbose=0)
    hvd.barrier()
    assert json.loads(Path("run/config.json").read_text())["command"][2:] == [
        "--login",
        "***",
        "--rate",
        "0.1",
    ]
    assert not [each for each in Path("run").rglob("*") if each.is_file() and b"S3CRET" in each.read_bytes()]
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary["model_error"] == "It has no get_config"
    (loaded := build()).load_weights(Path("run", summary["model_file"]))
    np.testing.assert_equal(loaded.get_weights(), model.get_weights())
