"""A `fit` that is stopped and run again must end where an unbroken one does."""

import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import keras
import pytest

import hvdtrain.keras as hvd
from hvdtrain.checkpoint import RunFolder
from hvdtrain.cluster import signals
from hvdtrain.errors import InputError
from hvdtrain.keras_client.resume.ledger import ledgers
from tests.library.models import X, Y, dense_model
from tests.ranks import Ranks, on, slow

pytestmark = on(Ranks(2, "mpi"), slow(Ranks(2, "horovod")))


class Crash(Exception):
    pass


class At(keras.callbacks.Callback):
    """Acts just before a given step."""

    def __init__(self, epoch, batch, action):
        super().__init__()
        self.place, self.action = (epoch, batch), action

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_begin(self, batch, logs=None):
        if (self.epoch, batch) == self.place:
            self.action()


def crash():
    raise Crash


def edited():
    """Within the block, the script has other arguments than before."""
    return mock.patch.object(sys, "argv", [*sys.argv, "--edited"])


def noisy_model():
    return dense_model(
        hvd.rank(), keras.layers.BatchNormalization(), keras.layers.Dropout(0.2, seed=hvd.rank())
    )


def unbuilt_model():
    keras.utils.set_random_seed(hvd.rank())
    return keras.Sequential([keras.layers.Dense(64), keras.layers.Dense(2)])


def fit(directory, *others, build=noisy_model, passes=1, together=1, optimizer=None, **options):
    """Only rank 0 is given a real directory. Each epoch has 6 steps."""
    ledgers().clear()  # as in a new process
    model = build()
    optimizer = optimizer or keras.optimizers.SGD(0.05, momentum=0.9)
    hvd.DistributedOptimizer(
        optimizer, compression=hvd.Compression.quantized(1), backward_passes_per_step=passes
    )
    model.compile(optimizer, "mse", metrics=["mae"], steps_per_execution=together)
    checkpoints = hvd.callbacks.CheckpointCallback(directory if hvd.rank() == 0 else "untouched", **options)
    callbacks = [
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.LearningRateWarmupCallback(0.05, warmup_epochs=3),
        *others,
        checkpoints,
    ]
    history = model.fit(*hvd.shard((X, Y)), 8 // hvd.size(), 3, 0, callbacks, shuffle=False).history
    return [weight.tobytes() for weight in model.get_weights()], history.get("loss", [])


@pytest.mark.extra
def test_epoch_ends_periodic_saves_finished_runs_and_refusals(world):
    weights, losses = fit("unbroken")
    with pytest.raises(Crash):
        fit("broken", At(1, 2, crash))
    with pytest.raises(Crash):
        fit("broken", At(2, 5, crash), every=4)
    assert fit("broken") == (weights, losses)
    assert fit("broken") == (weights, losses)
    assert not Path("untouched").exists()
    assert sorted(path.name for path in Path("broken/checkpoints").glob("step-*")) == [
        f"step-{step:08d}" for step in (12, 16, 18)
    ]

    # Another model is refused, and so is a file.
    if world.is_chief:
        shutil.rmtree("unbroken/checkpoints/step-00000018")
        Path("file").touch()
    with edited(), pytest.raises(InputError, match="optimizer was SGD, and is now Adam"):
        fit("unbroken", optimizer=keras.optimizers.Adam())
    with edited(), pytest.raises(InputError, match="layer 2 was BatchNormalization, and is now Dense"):
        fit("unbroken", build=dense_model)
    with pytest.raises(InputError, match=r"cannot write to directory .*file: it is a file"):
        fit("file")


def test_a_caught_exception_frees_the_folder_and_the_signals(world):
    with pytest.raises(Crash):
        fit("crashed", At(0, 0, crash))
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert not world.on_chief(RunFolder("crashed").in_use)


def test_a_signal_to_one_rank_saves_on_all(world):
    def signal_one():
        if world.size - 1 == world.rank:
            signal.raise_signal(signal.SIGUSR1)

    class SavingInTheBackground(keras.callbacks.Callback):
        """`OrbaxCheckpoint` has this method."""

        def wait_until_finished(self):
            self.has_finished = True

    options, saver = {"build": unbuilt_model, "passes": 3, "together": 2}, SavingInTheBackground()
    weights, losses = fit("unsignalled", **options)
    with pytest.raises(SystemExit) as stop:
        fit("signalled", At(1, 2, signal_one), saver, **options)
    assert stop.value.code == 75 and saver.has_finished
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    signals._received = False  # as in a new process
    assert fit("signalled", **options) == (weights, losses)


def test_a_loop_of_the_scripts_own_saves_and_restores(world):
    def loop(steps):
        ledgers().clear()
        model = dense_model()
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.05, 0.9)), "mse", run_eagerly=True)
        saver = hvd.callbacks.CheckpointCallback("run")
        callbacks = keras.callbacks.CallbackList([saver], model=model, epochs=9)
        callbacks.on_train_begin()
        callbacks.on_epoch_begin(0)
        for step in range(steps):
            callbacks.on_train_batch_end(step, model.train_on_batch(X, Y, return_dict=True))
        callbacks.on_epoch_end(0, {})
        callbacks.on_train_end()
        return int(model.optimizer.iterations)

    assert loop(3) == 3 and loop(2) == 5


def test_a_resume_shows_callbacks_only_the_steps_that_it_takes(world):
    seen = []
    log = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: seen.append(batch))
    with pytest.raises(Crash):
        fit("run", At(2, 5, crash), every=4)
    fit("run", log)
    assert seen == [4, 5]
