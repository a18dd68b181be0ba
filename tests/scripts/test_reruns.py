"""A script that is run again with its output folder ends as an unbroken one does, whatever it has kept."""

import json
import os
import sqlite3
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import h5py
import keras
import numpy as np
import tensorflow as tf

from hvdtrain.errors import InputError
from hvdtrain.keras_client.resume.ledger import ledgers
from tests.library.test_distribute import flat
from tests.library.test_resuming import At, Crash, crash, edited
from tests.ranks import extra, on, slow
from tests.scripts.serving import as_a_script, assert_like_plain_keras, ranks, warnings

pytestmark = on(extra(ranks(2)), slow(ranks(2, "nccl")))
X = np.random.default_rng(0).normal(size=(32, 4)).astype("float32")
Y = X @ np.arange(1.0, 5.0, dtype="float32")
Lambda = keras.callbacks.LambdaCallback


def line(rate=0.05, *layers):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(rate), "mse")
    return model


def run(script, folder="run", **flags):
    """One process's worth. Return the script's result, or the error that ends it, and the warnings."""

    def caught():
        try:
            return script()
        except (Crash, InputError) as error:
            return error

    ledgers().clear()
    with warnings() as said:
        result = as_a_script(caught, output_dir=folder, **flags)
        for ledger in ledgers().values():
            ledger.files.close()
    return result, said


class Tracker:
    def __init__(self):
        self.best, self.by_name = np.inf, defaultdict(list)


class Remembering(keras.callbacks.Callback):
    """It has no methods for its state."""

    def __init__(self):
        self.tracker, self.steps, self.total = Tracker(), tf.Variable(0), np.zeros(2)

    def on_epoch_begin(self, epoch, logs=None):
        self.in_this_epoch = []

    def on_train_batch_end(self, batch, logs=None):
        self.in_this_epoch.append(np.float32(logs["loss"]))
        self.steps.assign_add(1)

    def on_epoch_end(self, epoch, logs=None):
        self.tracker.best = min(self.tracker.best, logs["loss"])
        self.tracker.by_name["batches"].append(tuple(self.in_this_epoch))
        self.total += logs["loss"]


class Noise(keras.layers.Layer):
    def call(self, x, training=False):
        return x + tf.random.normal(tf.shape(x), stddev=0.1) if training else x


def test_callbacks_logs_and_draws_come_back_after_a_crash_and_after_the_end(world):
    def script(folder, *others):
        os.makedirs(folder, exist_ok=True)
        model, losses, memory = line(0.05, Noise()), [], Remembering()
        data = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(32).batch(8)
        with open(f"{folder}/open.csv", "w") as log:
            print("epoch,loss", file=log)

            def note(epoch, logs):
                losses.append(logs["val_loss"])
                print(epoch, logs["loss"], file=log)
                with open(f"{folder}/appended.txt", "a") as file:
                    print(epoch, file=file)

            decay = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.8)
            callbacks = [Lambda(on_epoch_end=note), memory, decay, *others]
            model.fit(data, epochs=3, validation_data=data, shuffle=False, verbose=0, callbacks=callbacks)
        with open(f"{folder}/results.txt", "a") as file:
            print(losses[-1], np.random.rand(), file=file)
        files = {each.name: each.read_text() for each in Path(folder).iterdir()}
        return files, losses, vars(memory.tracker), int(memory.steps), memory.total, model.get_weights()

    unbroken, _ = run(lambda: script("whole"), "whole-run")
    after_logging = Lambda(on_epoch_end=lambda epoch, logs: crash())
    run(lambda: script("broken", after_logging))
    run(lambda: script("broken", At(1, 3, crash)), checkpoint_every=2)
    for _ in ("resumed", "finished"):
        result, said = run(lambda: script("broken"))
        np.testing.assert_equal(result, unbroken)
        assert not said


def test_what_cannot_come_back_is_named_and_the_earlier_file_is_kept(world):
    def script():
        seen = []
        line().fit(X, Y, verbose=0, callbacks=[Lambda(on_epoch_end=lambda *_: seen.append(object()))])
        Path("count.txt").write_text(str(len(seen)))

    run(script)
    _, said = run(script)
    if world.is_chief:
        assert "cannot hold seen in" in said[0] and "changed count.txt" in said[1]
        assert [each.read_text() for each in Path("run/kept").rglob("count.txt")] == ["1"]


def test_files_that_c_code_writes_come_back_or_are_kept(world):
    def execute(name, statements):
        with closing(sqlite3.connect(name)) as database:
            database.executescript(statements)

    def note(epoch, logs):
        with h5py.File("log.h5", "a") as file:
            file[f"epoch {epoch}"] = logs["loss"]
        with tf.io.gfile.GFile("log.txt", "a") as file:
            file.write(f"{epoch}\n")
        tf.io.write_file("latest.txt", str(epoch))
        for name in ("emptied.db", "growing.db"):
            execute(name, f"insert into epochs values ({epoch})")

    def script(*others):
        h5py.File("log.h5", "w").close()
        with tf.io.gfile.GFile("log.txt", "w") as file:
            file.write("epoch\n")
        tf.io.write_file("latest.txt", "none")
        execute("emptied.db", "drop table if exists epochs; create table epochs (number)")
        execute("growing.db", "create table if not exists epochs (number)")
        model = line()
        model.fit(X, Y, 8, epochs=3, verbose=0, callbacks=[Lambda(on_epoch_end=note), *others])
        with h5py.File("log.h5") as file:
            return len(file), Path("log.txt").read_text(), Path("latest.txt").read_text()

    run(lambda: script(At(2, 1, crash)))
    for _ in ("resumed", "finished"):
        result, said = run(script)
        if world.is_chief:
            assert result == (3, "epoch\n0\n1\n2\n", "2")
            assert len(said) == 1 and "has changed emptied.db. " in said[0], said
    if world.is_chief:
        rows = []
        for copy in sorted(Path("run/kept").rglob("*.db")):
            with closing(sqlite3.connect(copy)) as database:
                rows += database.execute("select * from epochs")
        assert rows == [(0,), (1,), (2,)]


def test_a_second_model_that_a_callback_updates_comes_back_and_an_unbuilt_one_stays_a_model(world):
    def script():
        average, model = line(), keras.Sequential([keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        follow = Lambda(on_epoch_end=lambda epoch, logs: average.set_weights(model.get_weights()))
        model.fit(X, Y, verbose=0, callbacks=[follow])
        np.testing.assert_equal(average.get_weights(), model.get_weights())

    assert run(script) == run(script) == (None, [])


def test_a_restored_optimizer_s_variables_have_the_names_that_an_h5_file_stores(world):
    def script():
        model = line()
        model.compile("adam", "mse")
        model.fit(X, Y, verbose=0)
        return [each.path.count("/") for each in model.optimizer.variables]

    expected = world.on_chief(script)
    for _ in ("trained", "restored"):
        assert run(script)[0] == (expected if world.is_chief else None)


def test_a_fit_whose_weights_were_dropped_is_trained_again(world):
    def script():
        model = line()
        return [(model.fit(X, Y, verbose=0), model.get_weights())[1] for _ in range(4)]

    first, _ = run(script, keep_checkpoints=2)
    np.testing.assert_equal(run(script, keep_checkpoints=2), (first, []))


def test_no_edit_returns_the_old_result(world):
    def script(labels=Y, validation=Y, start=0.1, factor=0.9, stream=Y, patience=5):
        model = line()
        model.set_weights([each * 0 + start for each in model.get_weights()])
        batches = ((X[i : i + 8], stream[i : i + 8]) for _ in range(9) for i in range(0, 32, 8))
        data = tf.data.Dataset.from_tensor_slices((X, validation)).batch(8)
        callbacks = [
            keras.callbacks.ReduceLROnPlateau(factor=factor),
            keras.callbacks.EarlyStopping(patience=patience),
        ]
        model.fit(
            batches,
            epochs=2,
            steps_per_epoch=4,
            validation_data=data,
            shuffle=False,
            verbose=0,
            callbacks=callbacks,
        )
        return model.fit(X, labels, verbose=0).history

    def assert_refused(cause, **edit):
        with edited():
            result, _ = run(lambda: script(**edit))
        assert not world.is_chief or (isinstance(result, InputError) and cause in str(result)), result

    first, _ = run(script)
    late = Y + (np.arange(32) == 29) * np.float32(0.01)
    assert_refused("the labels are not", labels=late)
    assert_refused("validation inputs are not", validation=late)
    assert_refused("starts from other weights", start=-3.0)
    assert_refused("factor of callback 1", factor=0.1)
    assert_refused("the batches are not", stream=late)
    assert_refused("EarlyStopping is new, or may stop", patience=1)
    with edited():
        assert run(lambda: script(patience=6)) == (first, [])
    # The same script, whose data have changed on the disk, gets a new result.
    changed, said = run(lambda: script(labels=-Y))
    assert not world.is_chief or (changed["loss"] > first["loss"] and "trained as fit 3" in said[0])


def test_a_search_with_a_pruned_and_a_diverged_trial_and_a_fit_in_a_callback(world):
    def search():
        def prune(epoch, logs):
            if epoch == 1 and logs["loss"] > 15:
                raise TimeoutError

        def probe(epoch, logs):
            inner = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, kernel_initializer="zeros")])
            inner.compile("sgd", "mse")
            results.append(inner.fit(X, Y, shuffle=False, verbose=0).history["loss"])

        results = []
        for rate, callback in [(0.001, prune), (1e6, None), (0.1, probe)]:
            try:
                history = line(rate).fit(X, Y, 8, 2, 0, [Lambda(on_epoch_end=callback)], shuffle=False)
                results.append(np.nan_to_num(history.history["loss"][-1], nan=-1.0, posinf=-1.0))
            except TimeoutError:
                results.append(-2.0)
        assert results[:2] == [-2, -1] and len(results) == 5
        return results

    for _ in range(2):
        ledgers().clear()
        said = assert_like_plain_keras(search, output_dir="run")
        assert len(said) == 1 and "diverged" in said[0]
    summary = world.on_chief(lambda: json.loads(Path("run/summary.json").read_text()))
    assert [each["stop_reason"] for each in summary["fits"]] == ["error", "diverged", "epochs"]


def test_a_script_that_skips_its_finished_trials_resumes_the_one_that_was_cut_short(world):
    def search(folder, crashing=None):
        steps = []
        for rate in (0.01, 0.02, 0.03):
            if not (result := Path(f"{folder}-{rate}.json")).exists():
                counter = Lambda(on_train_batch_end=lambda batch, logs: os.write(count, b"."))
                callbacks = [counter, At(1, 1, crash if rate == crashing else list)]
                result.write_text(json.dumps(line(rate).fit(X, Y, 8, 2, 0, callbacks).history))
            steps.append(json.loads(result.read_text()))
        return steps

    count = os.open(f"steps-{world.rank}", os.O_CREAT | os.O_WRONLY)
    unbroken, _ = run(lambda: search("whole"), "whole-run")
    run(lambda: search("broken", 0.02))
    before = os.lseek(count, 0, os.SEEK_CUR)
    result, said = run(lambda: search("broken"))
    if world.is_chief:
        np.testing.assert_allclose(flat(result), flat(unbroken), rtol=1e-6)
        assert os.lseek(count, 0, os.SEEK_CUR) - before == 4 + 8 and not said
    os.close(count)


def test_under_scale_up_callbacks_count_the_scripts_batches(world):
    def script():
        seen = []
        line().fit(X, Y, 5, 2, 0, [Lambda(on_train_batch_end=lambda batch, logs: seen.append(batch))])
        assert seen == [*range(7)] * 2

    as_a_script(script, scale_up=True)
