"""The workers run a script's steps with none of its code, and give plain Keras's numbers."""

import gc
import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import hvdtrain.keras as hvd
from hvdtrain import job as jobs
from hvdtrain.keras_client.resume.ledger import ledgers
from hvdtrain.keras_client.state import model_states
from hvdtrain.workers import copies
from tests.library.models import X as WIDE
from tests.library.models import dense_model
from tests.library.steps import BATCH, KINDS, Calling, X, Y, compiled, network
from tests.library.test_distribute import flat
from tests.ranks import extra, on, slow
from tests.scripts.serving import as_a_script, assert_like_plain_keras, ranks, warnings

TWO, THREE = ranks(2, "mpi"), ranks(3, "mpi")
IN_CI = ("contrastive", "mixed precision", "adversaries", "TensorFlow's own draws", "a masked RNN")
IN_CI += ("a large table under Adam", "an optimizer of optimizers", "sparse rows under Adam")


def use(model, **data):
    data = {"x": X, "y": Y, "batch_size": BATCH, **data}
    history = model.fit(**data, epochs=2, verbose=0).history
    scores = model.evaluate(**data, verbose=0, return_dict=True)
    return [history, scores, model.predict(data["x"], data["batch_size"], verbose=0), model.get_weights()]


def compare_kind(kind):
    build, _, data = KINDS[kind]
    tolerance = 0.02 if kind in ("mixed precision", "float8") else 1e-4
    said = assert_like_plain_keras(lambda: use(build(), **data), tolerance)
    assert not [each for each in said if "alone" in each]


@on(extra(TWO))
def test_a_step_with_statistics_and_draws(world):
    compare_kind("batch norm and dropout")


@on(THREE, slow(ranks(2, "nccl")))
@pytest.mark.parametrize("kind", [(extra if each in IN_CI else slow)(each) for each in KINDS])
def test_each_kind_of_step(world, kind):
    compare_kind(kind)


@on(extra(TWO))
def test_whatever_the_script_writes_between_steps_reaches_the_workers(world):
    def script():
        factor = tf.Variable(1.0, trainable=False)
        table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 1.0)
        looked_up = Calling(
            lambda _, x: x * factor * tf.ensure_shape(table[tf.argmax(x, 1)], [None])[:, None]
        )
        model, losses = compiled(network(looked_up)), []
        weight = model.weights[0].value

        @tf.function
        def in_a_branch():
            if factor < 1:
                weight.assign_add(weight / 3)

        writes = [
            lambda: model.save_weights("first.weights.h5"),
            lambda: model.set_weights([each / 2 for each in model.get_weights()]),
            lambda: model.load_weights("first.weights.h5"),
            lambda: setattr(model.optimizer, "learning_rate", 0.01),
            lambda: factor.assign(0.5),
            lambda: weight[0].assign(tf.ones(4)),
            in_a_branch,
            lambda: table.insert(tf.constant([0, 1], tf.int64), [2.0, -1.0]),
            lambda: model.optimizer.apply([tf.ones_like(each) for each in model.trainable_weights]),
            lambda: model.compile(keras.optimizers.Adam(0.1), "mae"),
        ]
        for write in [list, *writes]:
            write()
            losses.append(model.train_on_batch(X[:8], Y[:8]))
        return losses, model.get_weights()

    assert not assert_like_plain_keras(script)


@on(extra(TWO))
def test_variables_that_the_script_only_reads_do_not_travel_again_and_copies_end_with_their_model(world):
    def script():
        job, model = jobs.current(), compiled(network())
        model.train_on_batch(X, Y)
        model.get_weights(), model(X), tf.function(model)(X), model.predict(X[:1], verbose=0)
        model.save("model.keras")
        changes = job.workers.originals.take_changes(has_new_graph=False)
        assert not changes
        before = job.everywhere(_count_copies, world)
        del model
        keras.backend.clear_session()
        gc.collect()
        assert job.everywhere(_count_copies, world) < before / 4

    as_a_script(script)


def _count_copies(world):
    return world.allgather(len(copies._copies))[1]


@on(extra(THREE))
def test_vocabularies_travel_and_python_in_a_step_runs_once_on_the_whole_batch(world):
    def script():
        texts, seen = tf.constant([f"w{n % 5} w{n % 3} and" for n in range(20)]), []

        def note(rows):
            seen.append(len(rows))
            return np.float32(rows.mean())

        def centered(_, x):
            mean = tf.numpy_function(note, [tf.stop_gradient(x)], tf.float32)
            return x - tf.reshape(mean, [])

        words = layers.TextVectorization(output_sequence_length=3)
        words.adapt(texts)
        parts = [words, layers.Embedding(9, 4), layers.Flatten(), layers.Dense(3)]
        model = compiled(keras.Sequential([keras.Input((), dtype="string"), *parts, Calling(centered)]))
        results = use(model, x=texts)
        words.adapt(texts[:2])
        return results, use(compiled(model), x=texts), seen

    assert not [each for each in assert_like_plain_keras(script) if "alone" in each]


@on(extra(TWO))
@pytest.mark.parametrize("cause", ["eagerly", "only rank 0 can run its op"])
def test_a_step_that_the_workers_cannot_run_stays_on_rank_0(world, cause):
    def summed(_, x):
        return x + tf.data.Dataset.from_tensor_slices(tf.stop_gradient(x)).reduce(tf.zeros(4), tf.add) / 9

    def script():
        is_eager = cause == "eagerly"
        return use(compiled(network(*[Calling(summed)][is_eager:]), run_eagerly=is_eager))

    assert cause in assert_like_plain_keras(script)[0]


def train(callbacks=(), prepare=lambda model: model, optimizer=keras.optimizers.Adam):
    keras.utils.set_random_seed(0)
    model = prepare(dense_model(0, layers.BatchNormalization(), layers.Dropout(0.1)))
    model.compile(optimizer(keras.optimizers.schedules.CosineDecay(0.01, 30)), "mse", metrics=["mae"])
    data = tf.data.Dataset.from_tensor_slices((WIDE, WIDE[:, :2] * 2)).shuffle(48).batch(10)
    validation = WIDE, WIDE[:, :2]
    model.fit(data, epochs=3, validation_data=validation, verbose=0, callbacks=list(callbacks), shuffle=False)
    return flat([model.history.history["val_loss"], model.get_weights()])


OPTIONS = {
    "2 bits": {"compression": "q2"},
    "partial": {"strategy": "partial", "partitions": 2, "staleness": 1},
    "local": {"strategy": "local", "local_steps": 2, "compression": "rotated"},
    "scale up": {"scale_up": True},
}


@on(extra(TWO), slow(THREE))
@pytest.mark.parametrize("name", OPTIONS)
def test_formats_and_strategies_give_what_distribute_does_and_resume_exactly(world, name):
    class Stop(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if int(self.model.optimizer.iterations) == 4:
                raise ZeroDivisionError

    def broken_off():
        with pytest.raises(ZeroDivisionError):
            train(callbacks=[Stop()])

    expected = train(prepare=lambda model: hvd.distribute(model, **OPTIONS[name]))
    stored = OPTIONS[name] | {"output_dir": "run", "checkpoint_every": 2}
    unbroken = as_a_script(train, **OPTIONS[name])
    as_a_script(broken_off, **stored)
    ledgers().clear()
    resumed = as_a_script(train, **stored)
    if world.is_chief:
        np.testing.assert_allclose(unbroken, expected, atol=1e-5)
        np.testing.assert_array_equal(resumed, unbroken)
        assert "Resuming from step" in Path("run/logs/rank-0.log").read_text()
        config = json.loads(Path("run/config.json").read_text())
        assert len(config["hosts"]) == len(config["devices"]) == config["world_size"] == world.size


@on(extra(TWO))
def test_auto_and_balance_measure_on_the_workers(world):
    def script():
        model = compiled(network(layers.BatchNormalization()))
        results, state = use(model), model_states().get(model)
        assert state is None or (sum(state.slices) == BATCH and state.wire is not None)
        return results

    assert_like_plain_keras(script, 0.02, compression="auto", balance=True, sync_batch_norm=True)


@on(extra(TWO))
def test_scaled_up_batches_that_cannot_be_joined_are_averaged(world):
    def script(prepare=lambda model: model):
        keras.utils.set_random_seed(0)
        parts = [keras.Input((None, 1)), layers.Dense(4), layers.GlobalAveragePooling1D(), layers.Dense(3)]
        model = prepare(compiled(keras.Sequential(parts)))
        batches = ((X[n : n + 4, : 2 + n % 3, None], Y[n : n + 4]) for n in range(7))
        model.fit(batches, verbose=0, shuffle=False)
        return flat(model.get_weights())

    expected = script(lambda model: hvd.distribute(model, scale_up=True))
    with warnings():
        results = as_a_script(script, scale_up=True)
    if world.is_chief:
        np.testing.assert_allclose(results, expected, atol=1e-5)


@on(extra(TWO))
def test_several_steps_in_a_call(world):
    assert_like_plain_keras(lambda: use(compiled(network(), steps_per_execution=3), batch_size=3))


@on(extra(TWO))
def test_an_optimizer_with_loss_scaling_runs_before_the_codes_on_the_workers(world):
    def scaling(rate):
        return keras.optimizers.LossScaleOptimizer(keras.optimizers.RMSprop(rate, clipnorm=1.0))

    expected = train(prepare=lambda model: hvd.distribute(model, compression="q1"), optimizer=scaling)
    results = as_a_script(lambda: train(optimizer=scaling), compression="q1")
    if world.is_chief:
        np.testing.assert_allclose(results, expected, atol=1e-5)


def _activities(world):
    return world.allgather(world.progress.slow_work[-1:])


@on(extra(TWO))
def test_work_that_may_take_long_on_rank_0_is_no_stall_on_a_worker(world):
    def script():
        with world.long_phase("the first step"):
            assert jobs.current().everywhere(_activities, world) == [["the first step"]] * 2
        assert jobs.current().everywhere(_activities, world) == [[], []]

    as_a_script(script)


@on(extra(TWO))
def test_batches_of_one_row_get_a_line_that_names_the_cure(world):
    jobs.current()._warnings.discard("too few rows")
    (said,) = assert_like_plain_keras(lambda: use(compiled(network()), batch_size=1))
    assert "nothing to share" in said and "--scale-up" in said


@on(extra(TWO))
def test_what_python_writes_within_a_step_reaches_the_workers(world):
    def script():
        factor = tf.Variable(1.0, trainable=False)

        def shrinking(_, x):
            scaled = x * factor
            tf.py_function(lambda _: factor.assign(factor * 0.9), [tf.stop_gradient(scaled)], tf.float32)
            return scaled

        return use(compiled(network(Calling(shrinking))))

    assert_like_plain_keras(script)


@on(extra(TWO))
def test_what_a_pipeline_s_map_writes_reaches_the_workers(world):
    def script():
        factor, losses = tf.Variable(1.0, trainable=False), []
        model = compiled(network(Calling(lambda _, x: x * factor)))

        def halving(x, y):
            factor.assign(factor / 2)
            return x, y

        for _ in range(3):
            (batch,) = tf.data.Dataset.from_tensors((X, Y)).map(halving)
            losses.append(model.train_on_batch(*batch))
        return losses, model.get_weights()

    assert not assert_like_plain_keras(script)


@on(slow(ranks(2, "horovod", one_thread=True)))
def test_a_compiled_step_on_the_horovod_engine(world):
    def script():
        return use(compiled(network(layers.BatchNormalization(), layers.Dropout(0.2)), jit_compile=True))

    assert not assert_like_plain_keras(script)
