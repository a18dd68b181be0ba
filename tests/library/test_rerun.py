"""A script with several fits, stopped anywhere and run again, ends as the unbroken one does."""

import json
import signal
import time
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtrain.keras as hvd
from hvdtrain.checkpoint import Store
from hvdtrain.cluster import signals
from hvdtrain.errors import InputError
from hvdtrain.keras_client.resume.ledger import ledgers
from hvdtrain.keras_client.state import model_states
from hvdtrain.parallel import balance
from hvdtrain.reporting.report import comparison, page
from hvdtrain.reporting.report.history import read_history
from hvdtrain.reporting.tables import read_rows
from tests.library.models import X, Y, dense_model
from tests.library.test_resuming import At, Crash, crash, edited
from tests.ranks import Ranks, extra, on, slow
from tests.training.tiny import slow_on_rank_1

pytestmark = on(Ranks(2, "mpi"), slow(Ranks(3, "mpi")))
Adam, callbacks = keras.optimizers.Adam, keras.callbacks


def script(name, way, *stoppers, **options):
    """Two stages. The validation labels are such that the loss soon rises, which stops each stage early."""
    ledgers().clear()  # as in a new process
    signals._received = False
    Path(name).mkdir(exist_ok=True)
    keras.utils.set_random_seed(0)  # Dropout draws its seed as it is made.
    model = dense_model(0, keras.layers.BatchNormalization(), keras.layers.Dropout(0.1))
    data = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(48, seed=0).batch(12)
    ours, results = [], []
    if way == "distribute":
        hvd.distribute(model, output_dir=f"{name}/run", **options)
    else:
        ours = [hvd.callbacks.MetricAverageCallback(), hvd.callbacks.CheckpointCallback(f"{name}/run")]
    best = callbacks.ModelCheckpoint(f"{name}/best.weights.h5", save_best_only=True, save_weights_only=True)
    for stage, rate in enumerate([0.02, 0.004]):
        model.layers[0].trainable = stage == 1
        optimizer = Adam(rate) if way == "distribute" else hvd.DistributedOptimizer(Adam(rate))
        model.compile(optimizer, "mse", metrics=[["mae"], ["mape"]][stage])
        given = [
            *ours,
            *stoppers,
            callbacks.ReduceLROnPlateau(patience=2, factor=0.5),
            callbacks.EarlyStopping(patience=3, restore_best_weights=True),
        ]
        if way == "distribute" or hvd.rank() == 0:
            given += [best, callbacks.CSVLogger(f"{name}/log.csv", append=stage == 1)]
        first = results[-1][0][-1] + 1 if results else 0
        history = model.fit(
            data,
            epochs=30,
            initial_epoch=first,
            validation_data=(X, -Y),
            verbose=0,
            callbacks=given,
            shuffle=False,
        )
        results.append((history.epoch, history.history, model.get_weights()))
    hvd.join()
    model.load_weights(f"{name}/best.weights.h5")
    files = [Path(name, "log.csv").read_text(), model.get_weights()]
    for table in ("metrics", "epochs"):
        rows = read_rows(Path(name, f"run/{table}.csv"))
        files.append(
            [{k: v for k, v in row.items() if "second" not in k and k != "bytes_sent"} for row in rows]
        )
    return results, files


def interrupt():
    if hvd.rank() == 1:
        signal.raise_signal(signal.SIGUSR1)


@pytest.mark.parametrize(
    ("way", "options"),
    [
        extra("distribute", {"compression": hvd.Compression.quantized(1), "checkpoint_every": 3}),
        slow("distribute", {"strategy": "partial", "staleness": 1, "stand_in": True, "checkpoint_every": 3}),
        slow("distribute", {"strategy": "local", "local_steps": 3, "checkpoint_every": 3}),
        extra("callback", {}),
    ],
    ids=["codes", "partial", "local", "callback"],
)
def test_two_stages_with_early_stopping_and_a_best_model(world, way, options):
    unbroken = script("unbroken", way, **options)
    (first, _, _), (second, history, _) = unbroken[0]
    assert len(first) >= 4 and second[-1] < 29 and history["learning_rate"][0] == np.float32(0.004)
    with pytest.raises(Crash):
        script("broken", way, At(first[-1], 2, crash), **options)
    with pytest.raises(Crash if "strategy" in options else SystemExit):
        script("broken", way, At(second[-2], 3, crash if "strategy" in options else interrupt), **options)
    np.testing.assert_equal(script("broken", way, **options), unbroken)

    written = {path: path.stat().st_mtime_ns for path in Path("broken").rglob("*.*") if path.name != ".lock"}
    np.testing.assert_equal(
        script("broken", way, callbacks.LambdaCallback(on_epoch_begin=crash), **options), unbroken
    )
    assert written == {path: path.stat().st_mtime_ns for path in written}


@pytest.mark.extra
@pytest.mark.parametrize("way", ["distribute", "callback"])
def test_saves_follow_rank_0s_clock(world, way):
    model, pause = dense_model(), At(0, 1, lambda: time.sleep(4 * world.is_chief))
    if way == "distribute":
        hvd.distribute(model, output_dir="run", checkpoint_every="4s", keep_checkpoints=99).compile(
            "sgd", "mse"
        )
        given = [pause]
    else:
        model.compile(hvd.DistributedOptimizer(Adam()), "mse")
        given = [pause, hvd.callbacks.CheckpointCallback("run", every="4s", keep=99)]
    model.fit(X, Y, 4, 1, 0, given)
    steps = world.on_chief(Store(Path("run/checkpoints")).steps)
    assert steps[0] == 12 and {2, 3} & set(steps) and len(steps) <= 4


@pytest.mark.extra
def test_balance_keeps_one_machines_result_and_its_slices(world):
    def run(epochs, **options):
        ledgers().clear()
        model = dense_model(0, slow_on_rank_1())
        hvd.distribute(model, **options).compile("sgd", "mse")
        losses = model.fit(X, Y, 20, epochs, 0, shuffle=False).history["loss"]
        return losses, model_states()[model].slices

    _, slices = run(1, balance=True, output_dir="run")
    assert sum(slices) == 20 and slices[0] > 2 * slices[1]
    with mock.patch.object(balance, "measure_slices", side_effect=AssertionError):
        losses, resumed = run(2, balance=True, output_dir="run")
    assert resumed == slices and losses == pytest.approx(run(2)[0], rel=1e-5)


def test_each_fit_trains_for_its_own_epochs_and_the_last_can_be_extended(world):
    def run(*epochs):
        ledgers().clear()
        model = dense_model()
        model.compile(hvd.DistributedOptimizer(Adam()), "mse", run_eagerly=True)
        for number in range(len(epochs)):
            model.fit(X, Y, 48, epochs[number], 0, [hvd.callbacks.CheckpointCallback("run")])
        return int(model.optimizer.iterations)

    assert run(3, 2) == run(3, 2) == 5 and run(3, 3) == 6
    with edited(), pytest.raises(InputError, match=r"(?s)fit 1 would now train on.*another directory"):
        run(4, 3)


@pytest.mark.extra
def test_the_run_folder_and_its_report(world):
    ledgers().clear()
    model = hvd.distribute(dense_model(), output_dir="run")
    for metrics, validation in [([], None), ([keras.metrics.MeanAbsoluteError(name="=step")], (X, Y))]:
        model.compile("sgd", "mse", metrics=metrics)
        history = model.fit(X, Y, 20, 2, 0, validation_data=validation).history
    if not world.is_chief:
        return
    summary = json.loads(Path("run/summary.json").read_text())
    assert (summary["status"], summary["steps"], summary["epochs"]) == ("complete", 12, 2)
    assert [(each["fit"], each["steps"], each["epochs"]) for each in summary["fits"]] == [
        (1, 6, 2),
        (2, 6, 2),
    ]
    assert "val_loss" not in summary["fits"][0] and summary["fits"][1]["val_loss"] == history["val_loss"][-1]
    assert summary["val_=step"] == history["val_=step"][-1] and summary["global_batch_size"] == 20
    # A few values for the loss and the metric travel with each gradient.
    values_in_a_step = summary["bytes_sent"] / (12 * 8 * (1 - 1 / world.size))
    assert 0 <= values_in_a_step - model.count_params() <= 2
    assert summary["examples_per_second"] * summary["seconds"] == pytest.approx(4 * 48)
    rows = list(read_rows(Path("run/metrics.csv")))
    assert [row["step"] for row in rows] == list(map(str, range(1, 13))) and rows[0]["'=step"] == ""
    assert [(row["fit"], row["epoch"]) for row in rows[::3]] == [
        ("1", "1"),
        ("1", "2"),
        ("2", "1"),
        ("2", "2"),
    ]
    header, *outcomes = comparison.outcomes([read_history("run")])
    assert [(each[0], each[header.index("steps")]) for each in outcomes] == [
        ("run, fit 1", "6"),
        ("run, fit 2", "6"),
    ]
    assert "examples/s" in header and "fit 2" in page.render([read_history("run")])
    assert len(list(read_rows(Path("run/times.csv")))) == 4 * world.size
    np.testing.assert_equal(keras.saving.load_model("run/model.keras").get_weights(), model.get_weights())


@pytest.mark.extra
def test_folders_of_others_are_refused(world):
    if world.is_chief:
        Path("theirs").mkdir()
        Path("theirs/metrics.csv").write_text("mine")
    model = hvd.distribute(dense_model(), output_dir="theirs")
    model.compile("sgd", "mse")
    with pytest.raises(InputError, match=r"output_dir .*theirs holds results that hvdtrain did not write"):
        model.fit(X, Y)
    assert Path("theirs/metrics.csv").read_text() == "mine"
