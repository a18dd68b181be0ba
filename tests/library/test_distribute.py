"""Under `distribute`, `fit`, `evaluate` and `predict` give the numbers of plain Keras."""

import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from numpy.testing import assert_allclose

import hvdtrain.keras as hvd
from hvdtrain.errors import InputError
from hvdtrain.keras_client.state import model_states
from tests.library.models import assert_identical_on_all_ranks, assert_matches
from tests.ranks import Ranks, extra, on, slow

TWO, THREE = Ranks(2, "mpi"), Ranks(3, "mpi")
OTHERS = Ranks(1, "mpi"), Ranks(2, "horovod", one_thread=True)
everywhere, mostly_on_mpi = (on(TWO, *map(tier, (THREE, *OTHERS))) for tier in (extra, slow))

# Batches of 7, 7, 7 and 1, so that the last leaves some ranks without a row.
ROWS, BATCH = 22, 7
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(ROWS, 5)).astype("float32")
Y = (X[:, :1] + RANDOM.normal(size=(ROWS, 1)) > 0).astype("float32")
WEIGHTS = RANDOM.uniform(0, 2, ROWS).astype("float32")
SGD = keras.optimizers.SGD


def classifier(*middle, **options):
    model = keras.Sequential(
        [
            keras.Input((5,)),
            layers.Dense(4, "tanh", kernel_regularizer="l2"),
            *middle,
            layers.Dense(1, "sigmoid"),
        ]
    )
    options = {"loss": "binary_crossentropy", "metrics": ["accuracy"], **options}
    model.compile(keras.optimizers.Adam(0.05), **options)
    return model


def flat(results):
    return np.concatenate([np.ravel(each) for each in tf.nest.flatten(results)])


def compare(build, use, tolerance=2e-5, **options):
    """Each rank builds a model of its own, and all must end with the results of rank 0's alone."""
    keras.utils.set_random_seed(0)
    reference = build()
    keras.utils.set_random_seed(0)
    expected = use(reference)
    keras.utils.set_random_seed(hvd.rank())
    model = hvd.distribute(build(), **options)
    keras.utils.set_random_seed(0)
    results = use(model)
    tf.nest.assert_same_structure(results, expected)
    assert_allclose(flat(results), flat(expected), atol=tolerance, rtol=tolerance)
    assert_identical_on_all_ranks([flat(results)])
    assert_matches(model, reference, tolerance)


def all_three(data, **options):
    """`data` makes the arguments anew for each call."""

    def use(model):
        steps = []
        log = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: steps.append(logs))
        history = model.fit(**data(), verbose=0, callbacks=[log], **{"epochs": 2, **options}).history
        given = data()
        predicted = model.predict(data()["x"], given.get("batch_size"), verbose=0)
        return history, steps, model.evaluate(**given, verbose=0, return_dict=True), predicted

    return use


def arrays(**more):
    return lambda: {"x": X, "y": Y, "batch_size": BATCH, **more}


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        rows = slice(index * BATCH, (index + 1) * BATCH)
        return X[rows], Y[rows]


def dataset():
    return tf.data.Dataset.from_tensor_slices((X, Y, WEIGHTS)).shuffle(ROWS, seed=0).batch(BATCH)


def generator():
    # Keras takes the shapes from the first two batches, and needs them to differ if any do.
    return (Batches()[index] for index in (0, 3, 1, 2))


INPUTS = {
    "arrays": lambda: all_three(arrays(sample_weight=WEIGHTS), validation_split=0.3),
    "class weights": lambda: all_three(arrays(), class_weight={0: 0.5, 1: 3}, validation_data=(X[:9], Y[:9])),
    "tf.data": lambda: all_three(lambda: {"x": dataset()}, validation_data=dataset(), shuffle=False),
    "PyDataset": lambda: all_three(lambda: {"x": Batches()}, validation_data=Batches()),
    "generator": lambda: all_three(lambda: {"x": generator()}, epochs=1, shuffle=False),
}


@pytest.mark.parametrize("kind", [name if name == "arrays" else extra(name) for name in INPUTS])
@mostly_on_mpi
def test_each_kind_of_input(world, kind):
    compare(classifier, lambda model: INPUTS[kind]()(model))


@pytest.mark.extra
@mostly_on_mpi
def test_dicts_sparse_inputs_and_several_outputs(world):
    def build():
        inputs = {
            "dense": keras.Input((5,), name="dense"),
            "sparse": keras.Input((5,), sparse=True, name="sparse"),
        }
        hidden = layers.Dense(3)(inputs["dense"]) + layers.Dense(3, activity_regularizer="l2")(
            inputs["sparse"]
        )
        model = keras.Model(
            inputs, {"a": layers.Dense(1, name="a")(hidden), "b": layers.Dense(5, name="b")(hidden)}
        )
        model.compile(SGD(0.01, 0.9), {"a": "mse", "b": keras.losses.MeanAbsoluteError("sum")})
        return model

    x = {"dense": X, "sparse": tf.sparse.from_dense(X * (X > 0))}
    compare(build, all_three(arrays(x=x, y={"a": Y, "b": X})), 1e-4)


class Worst(keras.metrics.Metric):
    """Its state is no sum over the examples."""

    def __init__(self):
        super().__init__(name="worst")
        self.error = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.error.assign(keras.ops.maximum(self.error, keras.ops.max(abs(y_true - y_pred))))

    def result(self):
        return self.error


def spread(y_true, y_pred):
    return keras.ops.std(y_pred)


@pytest.mark.extra
@everywhere
def test_metrics_are_exact(world):
    def build():
        metrics = keras.metrics
        counted = [
            metrics.AUC(name="auc"),
            metrics.F1Score(threshold=0.5),
            metrics.TruePositives(name="found"),
        ]
        return classifier(
            metrics=[*counted, Worst(), spread], weighted_metrics=[metrics.Precision(name="precision")]
        )

    compare(build, all_three(arrays(sample_weight=WEIGHTS)))


@pytest.mark.extra
@pytest.mark.parametrize("loss", ["dice", "mean_with_sample_weight"])
@mostly_on_mpi
def test_losses_that_are_no_mean_of_the_rows(world, loss):
    loss = loss if loss == "dice" else keras.losses.BinaryCrossentropy(reduction=loss)
    compare(lambda: classifier(loss=loss), all_three(arrays(sample_weight=WEIGHTS)))


@pytest.mark.extra
@mostly_on_mpi
def test_masked_sequences_and_an_unbuilt_model(world):
    def build():
        model = keras.Sequential([layers.Embedding(9, 4, mask_zero=True), layers.Dense(9, "softmax")])
        model.compile(SGD(0.5), "sparse_categorical_crossentropy", metrics=["accuracy"])
        return model

    tokens = np.random.default_rng(0).integers(1, 9, (ROWS, 6)) * (
        np.arange(6) <= np.arange(ROWS)[:, None] % 6
    )
    compare(build, all_three(arrays(x=tokens, y=tokens[:, ::-1])))


@pytest.mark.extra
@mostly_on_mpi
def test_synchronized_batch_norm_on_uneven_slices(world):
    data = arrays(x=X[:16], y=Y[:16])
    compare(lambda: classifier(hvd.SyncBatchNormalization()), all_three(data), 1e-3)


@pytest.mark.extra
@pytest.mark.parametrize("options", [{"steps_per_execution": 3}, {"run_eagerly": True}], ids=str)
@mostly_on_mpi
def test_ways_to_run_a_step(world, options):
    def use(model):
        return (
            all_three(arrays())(model),
            model.train_on_batch(X[:5], Y[:5]),
            model.test_on_batch(X[:1], Y[:1]),
        )

    compare(lambda: classifier(**options), use)


class Pair(keras.Model):
    def __init__(self):
        super().__init__()
        self.parts = [keras.Sequential([keras.Input((5,)), layers.Dense(1)]) for _ in range(2)]
        self.steppers, self.tracker = (
            [SGD(0.1, 0.5), keras.optimizers.RMSprop(0.01)],
            keras.metrics.Mean("mean"),
        )
        self.compile()

    @tf.function
    def train_step(self, data):
        x, y = data
        for part, optimizer in zip(self.parts, self.steppers, strict=False):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(self.parts[0](x) * self.parts[1](x) - y))
            optimizer.apply(tape.gradient(loss, part.weights), part.weights)
        self.tracker.update_state(loss)
        return {"tracked": self.tracker.result(), "latest": loss}


@pytest.mark.extra
@mostly_on_mpi
def test_a_custom_step_with_two_optimizers(world):
    compare(Pair, lambda model: model.fit(X[:15], Y[:15], 8, 2, verbose=0).history)


@pytest.mark.extra
@mostly_on_mpi
def test_a_second_compile_and_mixed_precision(world):
    def build():
        keras.config.set_dtype_policy("mixed_float16")
        model = classifier()
        keras.config.set_dtype_policy("float32")
        return model

    def use(model):
        model.layers[0].trainable = False
        model.compile(SGD(0.1), "mse")
        first = model.fit(X, Y, 11, verbose=0).history
        model.layers[0].trainable = True
        model.compile(keras.optimizers.LossScaleOptimizer(SGD(0.01), initial_scale=2.0**20), "mse")
        return first, model.fit(X, Y, 11, 5, verbose=0).history, model.optimizer.dynamic_scale.numpy() < 2**20

    compare(build, use, 0.02)


@everywhere
def test_validation_scores_the_saved_model_and_only_rank_0_writes(world):
    model = hvd.distribute(classifier(layers.BatchNormalization(momentum=0.5), layers.Dropout(0.5, seed=0)))
    callbacks = [
        keras.callbacks.ModelCheckpoint(f"{world.rank}.keras"),
        keras.callbacks.CSVLogger(f"{world.rank}.csv"),
    ]
    history = model.fit(X, Y, BATCH, callbacks=callbacks, validation_data=(X, Y), verbose=0).history
    model.save("last.keras")
    assert sorted(tf.io.gfile.listdir(".")) == ["0.csv", "0.keras", "last.keras"]
    saved = keras.saving.load_model("0.keras")
    loss = keras.losses.BinaryCrossentropy()(Y, saved(X)) + sum(saved.losses)
    assert_allclose(history["val_loss"], loss, rtol=1e-5)
    masks = hvd.allgather_object(model.layers[2](tf.ones(99), training=True).numpy().tobytes())
    assert len(set(masks)) == 1


@pytest.mark.extra
@everywhere
@pytest.mark.parametrize("every", ["epoch", 1])
def test_a_callback_can_read_what_the_one_before_it_has_just_saved(world, every):
    class SlowDisk(keras.callbacks.ModelCheckpoint):
        def _save_model(self, *arguments, **options):
            time.sleep(0.2)
            super()._save_model(*arguments, **options)

    def read(*_, **__):
        saved = keras.saving.load_model("last.keras")
        seen.append(int(saved.optimizer.iterations) - int(model.optimizer.iterations))

    model, seen = hvd.distribute(classifier()), []
    reader = keras.callbacks.LambdaCallback(
        **{"on_epoch_end" if every == "epoch" else "on_train_batch_end": read}
    )
    model.fit(X, Y, ROWS, 2, verbose=0, callbacks=[SlowDisk("last.keras", save_freq=every), reader])
    assert seen == [0, 0]


@pytest.mark.extra
@everywhere
def test_what_one_rank_does_alone(world):
    class Sample(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training |= (
                world.rank == world.size - 1 and int(self.model.optimizer.iterations) == 5
            )

        def on_epoch_end(self, epoch, logs=None):
            if world.is_chief:
                assert self.model.predict(X, verbose=0).shape == (ROWS, 1)

    model = hvd.distribute(classifier())
    assert len(model.fit(X, Y, BATCH, 9, verbose=0, callbacks=[Sample()]).epoch) == 2
    assert len(set(hvd.allgather_object(int(model.optimizer.iterations)))) == 1
    alone = None
    if world.is_chief:
        model.set_weights([2 * weight for weight in model.get_weights()])
        model.save("alone.keras")
        alone = model.evaluate(X, Y, verbose=0)
    assert_allclose(model.evaluate(X, Y, verbose=0), hvd.broadcast_object(alone), rtol=1e-5)


@mostly_on_mpi
def test_another_order_on_each_rank_is_refused(world):
    if world.size > 1:
        data = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(ROWS, seed=world.rank).batch(BATCH)
        model = hvd.distribute(classifier(run_eagerly=True))
        for call in (model.fit, model.evaluate, model.predict):
            with pytest.raises(InputError, match=r"set_random_seed.*sharded=True"):
                call(data, verbose=0)


@pytest.mark.extra
@pytest.mark.parametrize("lengths", [(11, 4, 6), (9, 0, 0)], ids=str)
@mostly_on_mpi
def test_sharded_data_of_unequal_lengths(world, lengths):
    starts = np.cumsum([0, *lengths])
    shards = [np.arange(starts[rank], starts[rank + 1]) for rank in range(world.size)]
    steps = [np.concatenate([shard[at : at + 3] for shard in shards]) for at in range(0, max(lengths), 3)]

    def use(model):
        if model not in model_states():
            data = tf.data.Dataset.from_generator(
                lambda: ((X[rows], Y[rows]) for rows in steps),
                output_signature=(tf.TensorSpec([None, 5]), tf.TensorSpec([None, 1])),
            )
        else:
            data = tf.data.Dataset.from_tensor_slices((X[shards[world.rank]], Y[shards[world.rank]])).batch(3)
        history = model.fit(data, epochs=2, verbose=0, validation_data=data, shuffle=False).history
        return history, model.evaluate(data, verbose=0)

    compare(lambda: classifier(metrics=[keras.metrics.AUC(name="auc")]), use, sharded=True)


@mostly_on_mpi
def test_bad_options(world):
    for options, message in [
        ({"staleness": 2}, 'staleness needs strategy="partial"'),
        ({"strategy": "ring"}, "strategy='ring'"),
        ({"strategy": "partial", "partitions": 0}, "partitions=0"),
        ({"checkpoint_every": 5}, "needs an output_dir"),
    ]:
        with pytest.raises(ValueError, match=message):
            hvd.distribute(keras.Sequential(), **options)
