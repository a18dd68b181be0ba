"""What makes a script faster with each rank leaves its numbers as they are."""

import json
import math
import os
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import hvdtrain.keras as hvd
from hvdtrain import job as jobs
from hvdtrain.errors import InputError
from hvdtrain.keras_client import tuning
from hvdtrain.keras_client.epochs import take
from hvdtrain.keras_client.own_rows import ShardedDecoder
from hvdtrain.keras_client.resume.ledger import ledgers
from hvdtrain.keras_client.state import model_states
from hvdtrain.patches import compat
from hvdtrain.sharing.batches import edges_of
from tests.library.models import X, Y, assert_identical_on_all_ranks, assert_matches, dense_model, programs_of
from tests.library.test_resuming import At, Crash, crash
from tests.ranks import Ranks, on, slow

pytestmark = [pytest.mark.extra, on(Ranks(2, "mpi"), slow(Ranks(3, "mpi")))]
layers, SGD = keras.layers, keras.optimizers.SGD


def write_images(world):
    def write():
        for n in range(45):
            Path(f"images/{n % 3}").mkdir(parents=True, exist_ok=True)
            pixels = np.random.default_rng(n).integers(0, 256, (8, 8, 3), "uint8")
            Image.fromarray(pixels).save(f"images/{n % 3}/{n}.png")

    world.on_chief(write)


def decode(path):
    return tf.cast(tf.ensure_shape(tf.io.decode_png(tf.io.read_file(path), 3), (8, 8, 3)), tf.float32), 0


def pipeline(name):
    keras.utils.set_random_seed(0)
    paths = tf.data.Dataset.from_tensor_slices(sorted(map(str, Path().glob("images/*/*"))))
    folders = keras.utils.image_dataset_from_directory(
        "images", image_size=(8, 8), batch_size=4, verbose=False
    )
    flip, mix = layers.RandomFlip(), lambda x, y: ((x + x[::-1]) / 2, y)
    noisy = lambda x, y: (x + tf.random.uniform(()), y)  # noqa: E731
    return {
        "folders": lambda: folders.map(lambda x, y: (flip(x), y)).prefetch(1),
        "shuffle, map, batch": lambda: paths.shuffle(45).map(decode, 2).map(noisy).batch(4),
        "map, shuffle, batch": lambda: (
            paths.map(decode).prefetch(2).shuffle(20).batch(4, drop_remainder=True)
        ),
        "mixing": lambda: folders.map(mix),
        "cached": lambda: paths.map(decode).cache().batch(4),
    }[name]()


@pytest.mark.parametrize("name", ["folders", "shuffle, map, batch", "map, shuffle, batch"])
def test_a_rank_decodes_only_its_rows_of_one_machine_s_batches(world, name):
    write_images(world)
    with mock.patch.object(jobs, "is_distributed", return_value=False):
        plain = pipeline(name)
    expected, feed = [list(plain) for _ in range(2)], ShardedDecoder(pipeline(name))
    feed.decode_own_rows()
    for epoch in expected:
        for index, (whole, ours) in enumerate(zip(epoch, feed.dataset, strict=True)):
            rows = slice(*edges_of(len(whole[0]), [1] * world.size)[world.rank :][:2])
            np.testing.assert_array_equal(ours[0][rows], whole[0][rows])
            # Augmented or not, an image keeps the spread of its pixels.
            distinct = len(np.unique(np.std(np.float64(ours[0]), (1, 2, 3)).round(2)))
            assert distinct == len(whole[0][rows] if index and len(whole[0]) >= world.size else whole[0])


def test_what_is_in_the_way_is_named(world):
    write_images(world)
    assert "may mix rows" in ShardedDecoder(pipeline("mixing")).fallback_reason
    assert ShardedDecoder(pipeline("cached")).fallback_reason == "its Cache node"


@pytest.mark.parametrize("mixes", [False, True])
def test_a_fit_on_folders_gives_plain_numbers_and_decodes_only_its_rows(world, mixes):
    """A step that mixes rows needs the other ranks' images, of which this rank has only placeholders."""
    middle = (lambda: layers.Lambda(lambda x: x + x[::-1])) if mixes else layers.Identity
    write_images(world)

    def fit(share):
        data = pipeline("folders")
        stack = [layers.Rescaling(1 / 255), layers.Flatten(), middle(), layers.Dense(3, "softmax")]
        model = share(keras.Sequential([keras.Input((8, 8, 3)), *stack]))
        model.compile(SGD(0.01), "sparse_categorical_crossentropy")
        model.fit(data, epochs=2, verbose=0, shuffle=False)
        return model, model.evaluate(data, verbose=0), model.predict(data, verbose=0)

    real = ShardedDecoder.decode_own_rows
    with mock.patch.object(ShardedDecoder, "decode_own_rows", autospec=True, side_effect=real) as narrowing:
        ours, theirs = fit(hvd.distribute), fit(lambda model: model)
    assert {each.args[0].decodes_own_rows for each in narrowing.call_args_list} == {True}
    assert_matches(ours[0], theirs[0])
    np.testing.assert_allclose(np.append(ours[2], ours[1]), np.append(theirs[2], theirs[1]), atol=1e-5)


def test_evaluation_and_prediction_batches_wait_for_no_rank(world):
    model, synchronizer, seen = hvd.distribute(dense_model()), jobs.current().synchronizer, []
    plain = dense_model()
    for each in (model, plain):
        each.compile("sgd", "mse", metrics=["mae"])

    def syncs(batch):
        with mock.patch.object(synchronizer, "sync", wraps=synchronizer.sync) as sync:
            results = model.evaluate(X, Y, batch, verbose=0), model.predict(X, batch, verbose=0)
        np.testing.assert_allclose(results[0], plain.evaluate(X, Y, batch, verbose=0), rtol=1e-5)
        np.testing.assert_allclose(results[1], plain.predict(X, verbose=0), atol=1e-5)
        return sync.call_count

    syncs(47)
    assert syncs(1) == syncs(47)

    class Reader(keras.callbacks.Callback):
        def on_test_batch_end(self, batch, logs=None):
            seen.append(float(logs["mae"]))

    for each in (model, plain):
        each.evaluate(X, Y, 16, verbose=0, callbacks=[Reader()])
    np.testing.assert_allclose(seen[:3], seen[3:], rtol=1e-5)


@pytest.mark.parametrize("watched", [False, True])
def test_a_training_step_waits_for_no_sync_before_it(world, watched):
    model, plain, synchronizer = hvd.distribute(dense_model()), dense_model(), jobs.current().synchronizer
    seen = []
    reader = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: seen.append(logs["mae"]))
    for each in (model, plain):
        each.compile(SGD(0.01), "mse", metrics=["mae"])

    def syncs(batch):
        seen.clear()
        with mock.patch.object(synchronizer, "sync", wraps=synchronizer.sync) as sync:
            ours, theirs = (
                each.fit(X, Y, batch, verbose=0, shuffle=False, callbacks=[reader] * watched).history
                for each in (model, plain)
            )
        np.testing.assert_allclose(list(ours.values()), list(theirs.values()), rtol=1e-4)
        np.testing.assert_allclose(*np.split(np.array(seen), 2), rtol=1e-4)
        return sync.call_count

    syncs(23)
    assert syncs(1) == syncs(23)
    assert_matches(model, plain)


@pytest.mark.parametrize("method", ["fit", "evaluate"])
def test_data_that_differ_only_after_the_first_batch_are_refused(world, method):
    model, labels = hvd.distribute(dense_model()), Y + np.float32(np.arange(48) == 40)[:, None] * world.rank
    model.compile(SGD(0.01), "mse")
    hidden = tf.data.Dataset.range(48).map(lambda row: (tf.gather(X, row), tf.gather(labels, row))).batch(23)
    with pytest.raises(InputError, match="differ further on"):
        getattr(model, method)(hidden, verbose=0)
    with pytest.raises(InputError, match="the ranks have different batches"):
        getattr(model, method)(X, labels, 23, verbose=0)


def test_float_inputs_that_differ_after_the_first_batch_are_refused(world):
    model, stale = (
        hvd.distribute(dense_model()),
        np.where(np.arange(48)[:, None] < 16, X, X * (1 + world.rank)),
    )
    model.compile(SGD(0.01), "mse")
    with pytest.raises(InputError, match="the ranks have different batches"):
        model.fit(stale, Y, 16, verbose=0, shuffle=False)


def test_each_rank_may_augment_in_its_own_way(world):
    model, noise = hvd.distribute(dense_model()), np.random.default_rng(world.rank)
    model.compile(SGD(0.01), "mse")
    batches = ((X[:12] + noise.normal(size=(12, 40)), Y[:12]) for _ in range(5))
    with mock.patch.object(world, "broadcast", wraps=world.broadcast) as broadcast:
        model.fit(batches, steps_per_epoch=4, verbose=0, shuffle=False)
    assert not any(
        isinstance(each, tf.Tensor)
        for call in broadcast.call_args_list
        for each in tf.nest.flatten(call.args)
    )
    assert_identical_on_all_ranks(model.weights)


@pytest.mark.parametrize("compression", ["none", "q1"])
def test_a_step_s_metrics_travel_with_its_gradients(world, compression):
    model, engine = hvd.distribute(dense_model(), compression=compression), jobs.current().replica.engine
    metrics = [
        keras.metrics.AUC(from_logits=True),
        keras.metrics.Precision(0),
        keras.metrics.R2Score(),
        "mae",
    ]
    model.compile("adam", "mse", metrics=metrics)
    reader = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)
    with mock.patch.object(engine, "_run", wraps=engine._run) as other_collectives:
        model.fit(X, np.float32(Y > 0), 12, verbose=0, callbacks=[reader])
    assert [each.round_trips for each in model_states()[model].summaries] == [1]
    assert not other_collectives.called


@pytest.mark.parametrize("latency", [0.0, 0.03])
def test_auto_keeps_the_whole_batch_s_statistics_unless_the_link_cannot_bear_them(world, latency):
    model = hvd.distribute(dense_model(0, layers.BatchNormalization()), compression="auto", output_dir="run")
    model.compile(SGD(0.01), "mse")
    with (
        mock.patch.object(tuning, "_latency", return_value=latency),
        mock.patch.object(tuning, "_MOST_SYNC_SHARE", 0),
        mock.patch.object(tuning, "log") as log,
    ):
        model.fit(X, Y, 48, verbose=0)
    config = world.on_chief(lambda: json.loads(Path("run/config.json").read_text()))
    assert config["settings"]["sync_batch_norm"] == (not latency) == (not log.info.called)
    assert config["shared"][-1]["round_trips"] == (1 if latency else 3)


def test_one_rank_can_stop_a_fit_that_no_callback_watches(world):
    """As a script's signal handler would."""
    model = hvd.distribute(dense_model())
    model.compile(SGD(0.01), "mse")

    def stop(*_, **__):
        model.stop_training = world.rank == 1

    model.fit(X, Y, 4, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_epoch_begin=stop)])
    assert int(model.optimizer.iterations) == 2


def test_an_evaluation_whose_rows_mix_only_in_later_batches(world):
    inputs = np.abs(X) * np.where(np.arange(48) < 8, 1, -1)[:, None].astype("float32")

    def results(share):
        mixing = layers.Lambda(lambda x: x + tf.reduce_min(tf.minimum(x, 0.0)), output_shape=X.shape[1:])
        keras.utils.set_random_seed(0)
        stack = [keras.Input(X.shape[1:]), mixing, layers.Dense(512, "tanh"), layers.Dense(Y.shape[1])]
        model = share(keras.Sequential(stack))
        model.compile("sgd", "mse", metrics=["mae"])
        return np.append(model.evaluate(inputs, Y, 8, verbose=0), model.predict(inputs, 8, verbose=0))

    np.testing.assert_allclose(results(hvd.distribute), results(lambda model: model), atol=1e-5)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_a_small_table_travels_as_its_sums(world, optimizer):
    ids, engine = np.random.default_rng(0).integers(0, 5, (48, 6)), jobs.current().replica.engine

    def fit(share):
        keras.utils.set_random_seed(0)
        stack = [keras.Input((6,), dtype="int32"), layers.Embedding(5, 4), layers.Flatten()]
        model = share(keras.Sequential([*stack, layers.Dense(Y.shape[1])]))
        model.compile(optimizer, "mse")
        model.fit(ids, Y, 13, 3, verbose=0, shuffle=False)
        return model

    with mock.patch.object(engine, "allgather", wraps=engine.allgather) as allgather:
        assert_matches(fit(hvd.distribute), fit(lambda model: model))
    assert not allgather.called


def test_batch_norm_of_images_of_any_size_takes_the_whole_batch_s_statistics(world):
    images = np.random.default_rng(0).normal(3, size=(14, 3, 5, 2)).astype("float32")

    def fit(share):
        keras.utils.set_random_seed(0)
        stack = [keras.Input((None, None, 2)), layers.Conv2D(3, 1), layers.BatchNormalization(momentum=0.5)]
        model = share(keras.Sequential([*stack, layers.ReLU(), layers.GlobalMaxPooling2D(), layers.Dense(2)]))
        model.compile(SGD(0.05), "mse")
        for width in (5, 4, 3):
            model.fit(images[:, :, :width], Y[:14], 13, verbose=0, shuffle=False)
        return model

    assert_matches(fit(hvd.distribute), fit(lambda model: model))


def test_a_data_set_of_ragged_rows(world):
    rows = tf.data.Dataset.from_tensor_slices((tf.RaggedTensor.from_tensor(X), Y)).batch(13)
    data, models = rows.map(lambda x, y: (x.to_tensor(shape=(None, 40)), y)), (dense_model(), dense_model())
    for model in (hvd.distribute(models[0]), models[1]):
        model.compile(SGD(0.01), "mse")
        model.fit(data, verbose=0, shuffle=False)
    assert_matches(*models)


def test_a_pipeline_s_threads_do_not_push_the_step_off_its_core(world):
    earlier, batches = set(os.listdir("/proc/self/task")), iter(tf.data.Dataset.range(9).prefetch(1))
    take(batches, 1)
    started = set(os.listdir("/proc/self/task")) - earlier
    assert os.SCHED_BATCH in {os.sched_getscheduler(int(each)) for each in started}
    assert os.sched_getscheduler(0) == os.SCHED_OTHER


class Batches(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.built = []

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.built.append(index)
        return X[index * 6 :][:6], Y[index * 6 :][:6]


@pytest.mark.parametrize("kind", ["arrays", "dataset", "py"])
def test_scale_up_is_one_machine_with_a_larger_batch_and_a_warmed_up_rate(world, kind):
    ranks, steps = world.size, math.ceil(8 / world.size)
    decay = keras.optimizers.schedules.ExponentialDecay(0.01, 8, 0.9)

    class Scaled(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return decay(step * ranks) * tf.minimum(
                1 + (ranks - 1) * tf.cast(step, "float32") / (5 * steps), ranks
            )

    model, reference = hvd.distribute(dense_model(), scale_up=True), dense_model()
    model.compile(SGD(decay), "mse")
    reference.compile(SGD(Scaled()), "mse")
    data = {
        "arrays": (X, Y, 6),
        "dataset": [tf.data.Dataset.from_tensor_slices((X, Y)).batch(6)],
        "py": [Batches()],
    }[kind]
    options = {"epochs": 7, "verbose": 0, "shuffle": False, "validation_data": (X, Y)}
    ours, theirs = model.fit(*data, **options).history, reference.fit(X, Y, 6 * ranks, **options).history
    assert_matches(model, reference)
    np.testing.assert_allclose(
        [ours["loss"], ours["val_loss"]], [theirs["loss"], theirs["val_loss"]], rtol=1e-4
    )
    assert kind != "py" or {index % ranks for index in data[0].built} == {world.rank}


def test_scale_up_resumes_and_callbacks_see_the_script_s_own_rate(world):
    def script(folder, *callbacks):
        ledgers().clear()
        model = hvd.distribute(dense_model(), scale_up=True, output_dir=folder, checkpoint_every=1)
        model.compile(keras.optimizers.Adam(0.01), "mse")
        halve = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        return model.fit(X, Y, 4, 3, verbose=0, callbacks=[halve, *callbacks]).history

    unbroken = script("unbroken")
    np.testing.assert_allclose(unbroken["learning_rate"], [0.005, 0.0025, 0.00125])
    with pytest.raises(Crash):
        script("run", At(1, 0, crash))
    assert script("run") == unbroken


def test_xla_compiles_the_work_between_the_exchanges(world):
    def fit(share):
        model = share(dense_model(0, layers.BatchNormalization(), layers.Dropout(0.2, seed=1)))
        model.compile(SGD(0.02, 0.5), "mse", metrics=["mae"], jit_compile=True)
        return model, model.fit(X, Y, 12, 2, verbose=0, validation_data=(X, Y), shuffle=False).history

    (reference, theirs), (model, ours) = fit(lambda model: model), fit(hvd.distribute)
    (program,) = programs_of(model, "train")
    outside = {op.type for op in program.function.graph.get_operations()}
    assert "MatMul" in compat.ops_in(program.function.graph) - outside
    assert_matches(model, reference)
    np.testing.assert_allclose([ours[key] for key in theirs], list(theirs.values()), rtol=1e-4)
