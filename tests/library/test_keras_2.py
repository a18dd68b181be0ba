"""Horovod's names and `distribute` serve a script for Keras 2 (`tf_keras`) as they do one for Keras 3."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import hvdtrain.tensorflow.keras as hvd
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.keras_client.resume.ledger import ledgers
from hvdtrain.keras_client.state import model_states
from tests.library.models import (
    PER_RANK,
    X,
    Y,
    assert_identical_on_all_ranks,
    assert_matches,
    fit_alone,
    fit_together,
)
from tests.library.test_distribute import flat
from tests.ranks import Ranks, extra, on, slow

pytestmark = on(Ranks(2, "mpi"))


def keras_2():
    import tf_keras

    return tf_keras


def dense_model(seed=0, *middle):
    keras = keras_2()
    keras.utils.set_random_seed(seed)
    return keras.Sequential(
        [keras.Input((40,)), keras.layers.Dense(64, "tanh"), *middle, keras.layers.Dense(2)]
    )


def optimizer_from(text):
    return eval(text, vars(keras_2().optimizers).copy())


def sequence(x, y, rows):
    class Batches(keras_2().utils.Sequence):
        def __len__(self):
            return len(x) // rows

        def __getitem__(self, index):
            return x[index * rows :][:rows], y[index * rows :][:rows]

    return Batches()


@pytest.mark.extra
def test_a_loop_trains(world):
    import tf_keras

    tf_keras.utils.set_random_seed(world.rank)
    model = tf_keras.Sequential([tf_keras.layers.Dense(2, input_shape=(40,))])
    optimizer, (x, y) = tf_keras.optimizers.Adam(0.1), hvd.shard((X, Y))

    @tf.function
    def step(first):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - y))
        gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        if first:
            hvd.broadcast_variables([*model.variables, *optimizer.variables], 0)
        return hvd.allreduce(loss)

    losses = [step(index == 0) for index in range(40)]
    assert losses[-1] < losses[0] / 10
    assert_identical_on_all_ranks(model.variables)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        extra("legacy.SGD(0.05, 0.9, clipnorm=0.5)", {}),
        slow("Adam(0.01, global_clipnorm=0.5)", {"steps_per_execution": 2}),
        slow("legacy.Adam(0.01)", {"jit_compile": True}),
        slow("SGD(0.05)", {"run_eagerly": True}),
    ],
)
def test_a_wrapped_optimizer_and_synchronized_batch_norm_train_as_one_process(world, optimizer, options):
    tf_keras = keras_2()
    model = dense_model(world.rank, hvd.SyncBatchNormalization())
    reference = dense_model(0, tf_keras.layers.BatchNormalization())
    wrapped, callbacks = (
        hvd.DistributedOptimizer(optimizer_from(optimizer)),
        [hvd.callbacks.MetricAverageCallback()],
    )
    history = fit_together(model, wrapped, callbacks=callbacks, **options).history
    expected = fit_alone(reference, optimizer_from(optimizer)).history
    assert_matches(model, reference, 1e-4)
    np.testing.assert_allclose(history["loss"], expected["loss"], rtol=1e-4)
    np.testing.assert_allclose(model.predict(X, verbose=0), reference(X), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["legacy.SGD(0.05)", "Adam(0.01)"])
def test_passes_add_up_and_sparse_rows_travel(world, optimizer):
    keras, ids = keras_2(), np.arange(48 * 5).reshape(48, 5) % 7

    def build(seed):
        keras.utils.set_random_seed(seed)
        return keras.Sequential(
            [keras.layers.Embedding(7, 2, input_length=5), keras.layers.GlobalAvgPool1D()]
        )

    for passes in (1, 2):
        model, reference = build(world.rank), build(0)
        options = {"backward_passes_per_step": passes, "average_aggregated_gradients": True}
        fit_together(model, hvd.DistributedOptimizer(optimizer_from(optimizer), **options), (ids, Y))
        fit_alone(reference, optimizer_from(optimizer), (ids, Y), batch=PER_RANK * passes)
        assert_matches(model, reference)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["legacy.Adam(0.02)", "SGD(0.01, 0.9)"])
@pytest.mark.parametrize("bits", [1, 4])
def test_codes_train_under_loss_scaling(world, optimizer, bits):
    wrapped = hvd.DistributedOptimizer(optimizer_from(optimizer), compression=hvd.Compression.quantized(bits))
    model = dense_model(world.rank)
    scaled = keras_2().mixed_precision.LossScaleOptimizer(wrapped)
    losses = fit_together(model, scaled, epochs=10).history["loss"]
    assert losses[-1] < losses[0] / 4, losses
    assert_identical_on_all_ranks(model.weights)


@pytest.mark.parametrize("optimizer", [extra("legacy.SGD(0.1, 0.9)"), slow("SGD(0.1, 0.9)")])
def test_the_rate_warms_up_on_a_sharded_sequence_and_the_best_model_is_kept(world, optimizer):
    model, wrapped = dense_model(world.rank), hvd.DistributedOptimizer(optimizer_from(optimizer))
    model.compile(wrapped, "mse", ["accuracy"])
    best = hvd.callbacks.BestModelCheckpoint("accuracy", save_weights_only=True)
    best.filepath = "best.ckpt"
    callbacks = [
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.LearningRateWarmupCallback(0.02, warmup_epochs=2),
        *([best] if world.is_chief else []),
    ]
    data = hvd.shard(sequence(X, Y, PER_RANK))
    history = model.fit(data, epochs=2, verbose=0, shuffle=False, callbacks=callbacks).history
    np.testing.assert_allclose(history["lr"], [0.015, 0.02], rtol=1e-5)
    assert not world.is_chief or (best.best == max(history["accuracy"]) and Path("best.ckpt.index").exists())

    # With its velocity corrected, Keras's SGD takes the steps of one whose velocity has no rate in it.
    reference = dense_model(0)
    velocities = [0.0] * len(reference.weights)
    for step in range(12):
        rows = slice(step % 6 * 8, step % 6 * 8 + 8)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(reference(X[rows]) - Y[rows]))
        for index, gradient in enumerate(tape.gradient(loss, reference.weights)):
            velocities[index] = 0.9 * velocities[index] + gradient
            reference.weights[index].assign_sub(0.01 * (1 + (step + 1) / 12) * velocities[index])
    assert_matches(model, reference)


@pytest.mark.parametrize(
    ("path", "optimizer"),
    [
        slow("model.h5", "legacy.Adam(0.01)"),
        slow("model.h5", "Adam(0.01)"),
        slow("model.keras", "Adam(0.01)"),
        slow("folder", "Adam(0.01)"),
        slow("weights.ckpt", "legacy.Adam(0.01)"),
        slow("weights.ckpt", "Adam(0.01)"),
    ],
)
def test_what_only_rank_0_loads_trains_on_with_its_state(world, path, optimizer):
    tf_keras = keras_2()
    reference = dense_model(0, tf_keras.layers.BatchNormalization(synchronized=True))
    fit_together(reference, hvd.DistributedOptimizer(optimizer_from(optimizer)), epochs=1)
    model = dense_model(1, hvd.SyncBatchNormalization())
    model.compile(hvd.DistributedOptimizer(optimizer_from(optimizer)), "mse")
    if world.is_chief and path.endswith(".ckpt"):
        reference.save_weights(path)
        model.load_weights(path)
    elif world.is_chief:
        reference.save(path)
        model = hvd.load_model(path, legacy_opts="legacy" in optimizer)
    if path == "folder":  # Keras 2 loads a SavedModel with a fresh optimizer.
        reference.compile(hvd.DistributedOptimizer(optimizer_from(optimizer)), "mse")
    for each in (model, reference):
        callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
        each.fit(*hvd.shard((X, Y)), PER_RANK, verbose=0, shuffle=False, callbacks=callbacks)
    assert_matches(model, reference)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["legacy.Adam(0.01)", "Adam(0.01)"])
def test_a_rank_that_joins_early_catches_up_but_for_its_local_layers(world, optimizer):
    model, rows = dense_model(world.rank), 8 + 8 * world.rank
    own = model.layers[-1]
    wrapped = hvd.PartialDistributedOptimizer(optimizer_from(optimizer), local_layers=[own])
    model.compile(wrapped, "mse")
    callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0, local_variables=own.weights)]
    model.fit(X[:rows], Y[:rows], PER_RANK, verbose=0, callbacks=callbacks)
    hvd.join()
    for variable in [*model.weights, *wrapped.variables()]:
        is_local = variable.shape[-1:] == [2]
        assert len(set(hvd.allgather_object(variable.numpy().tobytes()))) == 1 + is_local, variable.name


@pytest.mark.slow
def test_mistakes_are_errors(world):
    model = dense_model(world.rank)
    model.compile(hvd.DistributedOptimizer(optimizer_from("SGD()")), "mse")
    with pytest.raises(HvdtrainError, match="kernel"):
        model.fit(X, Y, verbose=0, epochs=2)
    with hvd.DistributedGradientTape(tf.GradientTape(), compression=hvd.Compression.quantized(1)) as tape:
        loss = tf.reduce_sum(model(X))
    pairs = zip(tape.gradient(loss, model.weights), model.weights, strict=True)
    with pytest.raises(InputError, match="1 or 2-bit codes"):
        optimizer_from("Adam()").apply_gradients(pairs)
    model.compile(optimizer_from("legacy.SGD(schedules.CosineDecay(0.1, 9))"), "mse")
    with pytest.raises(ValueError, match="not a schedule"):
        model.fit(X, Y, verbose=0, callbacks=[hvd.callbacks.LearningRateWarmupCallback(0.1)])


@pytest.mark.extra
def test_graph_mode_is_refused(world):
    model, callback = dense_model(), hvd.callbacks.BroadcastGlobalVariablesCallback(0)
    calls = [
        (hvd.distribute, model),
        (callback.set_model, model),
        (hvd.DistributedOptimizer, optimizer_from("legacy.SGD()")),
    ]
    for function, argument in calls:
        with tf.Graph().as_default(), pytest.raises(NotImplementedError, match="graph mode"):
            function(argument)


class Killed(Exception):
    pass


def killed_at(step):
    class Kill(keras_2().callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if int(self.model.optimizer.iterations) == step:
                raise Killed

    return Kill()


@pytest.mark.slow
@pytest.mark.parametrize("way", ["CheckpointCallback", "output_dir", "BackupAndRestore"])
def test_a_killed_fit_goes_on(world, way):
    def script(folder, *callbacks):
        ledgers().clear()
        model, optimizer = dense_model(world.rank), optimizer_from("legacy.Adam(0.01)")
        if way == "CheckpointCallback":
            saver = hvd.callbacks.CheckpointCallback(folder, every=2)
            fit_together(model, hvd.DistributedOptimizer(optimizer), callbacks=[saver, *callbacks])
            return model
        if way == "BackupAndRestore":
            callbacks = [keras_2().callbacks.BackupAndRestore(folder, save_freq=2), *callbacks]
        hvd.distribute(model, **{"output_dir": folder, "checkpoint_every": 2} if way == "output_dir" else {})
        model.compile(optimizer, "mse")
        # Keras 2 goes on from a backup at the right step, but with the epoch's first batch.
        x, y = (np.tile(each[:8], (6, 1)) if way == "BackupAndRestore" else each for each in (X, Y))
        model.fit(x, y, 8, 2, 0, list(callbacks), shuffle=False)
        return model

    with pytest.raises(Killed):
        script("run", killed_at(9))
    assert_matches(script("run", killed_at(3)), script("unbroken"))


@pytest.mark.extra
def test_distribute_gives_one_machines_numbers_and_writes_once(world):
    keras, words = keras_2(), np.array(list("abcdef") * 8)[:, None]

    def build(rank):
        keras.utils.set_random_seed(rank)
        layers, lookup = keras.layers, keras.layers.StringLookup()
        lookup.set_vocabulary(list("abcdef")[:: 1 - 2 * rank])
        middle = [layers.Embedding(7, 16), layers.Flatten(), layers.Dense(32), layers.BatchNormalization()]
        model = keras.Sequential([keras.Input((1,), dtype="string"), lookup, *middle, layers.Dense(2)])
        model.compile(optimizer_from("SGD(0.1, 0.9)"), "mse")
        return model

    def use(model, *callbacks):
        fit = model.fit(sequence(words, Y, 12), epochs=2, verbose=0, shuffle=False, callbacks=list(callbacks))
        return flat([fit.history, model.predict(words, verbose=0)])

    expected, model = use(build(0)), hvd.distribute(build(world.rank))
    reads = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: Path("log.csv").read_text())
    np.testing.assert_allclose(
        use(model, keras.callbacks.CSVLogger("log.csv", append=True), reads), expected, atol=1e-4
    )
    assert model_states()[model].summaries[0].work > 0.8
    assert len(Path("log.csv").read_text().splitlines()) == 3


@pytest.mark.parametrize(
    "save",
    [
        extra("model.save('saved.h5')"),
        extra("model.save_weights('saved.h5')"),
        extra("model.save_weights('saved.weights.h5')"),
        extra("keras.models.save_model(model, 'saved.keras')"),
        slow("model.save_weights('saved.ckpt')"),
        slow("model.save('saved')"),
        slow("model.export('saved')"),
    ],
)
def test_a_save_on_all_ranks_happens_once(world, save):
    model = hvd.distribute(dense_model())
    path = save.split("'")[1]
    with mock.patch.object(world, "long_phase", wraps=world.long_phase) as phase:
        exec(save, {"model": model, "keras": keras_2()})
    assert list(Path().glob(f"{path}*"))
    assert world.allgather(phase.call_args_list.count(mock.call("saving"))) == [1, 0]


@pytest.mark.slow
def test_an_unseeded_script_with_dropout_and_shuffles_keeps_its_replicas_equal(world):
    keras = keras_2()
    for data in ((X, Y, 8), (sequence(X, Y, 8),)):
        model = hvd.distribute(dense_model(world.rank, keras.layers.Dropout(0.2)))
        tf.random.set_seed(None)
        model.compile("adam", "mse")
        losses = model.fit(*data, epochs=8, verbose=0, validation_data=(X, Y)).history["val_loss"]
        assert losses[-1] < losses[0] and len(set(world.allgather(losses[-1]))) == 1
        assert_identical_on_all_ranks(model.weights)


@pytest.mark.extra
def test_the_callers_imports_choose_the_version(world):
    import keras

    def made_with(**imports):
        return type(eval("hvd.SyncBatchNormalization()", {"hvd": hvd, **imports})).__module__.split(".")[0]

    assert (made_with(), made_with(layers=keras_2().layers)) == ("keras", "tf_keras")
    with mock.patch.dict("os.environ", TF_USE_LEGACY_KERAS="1"):
        assert (made_with(data=keras.datasets), made_with(keras=keras)) == ("tf_keras", "keras")
