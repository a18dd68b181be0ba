"""Under `hvdtrain run`, a script for Keras 2 (`tf_keras`) is shared, and gives plain Keras 2's numbers."""

import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.keras_client.resume.ledger import ledgers
from hvdtrain.keras_client.state import model_states
from tests.launch import HVDTRAIN, run_ranks
from tests.launchers.runs import succeeded
from tests.library.test_distribute import flat
from tests.ranks import extra, on, slow
from tests.scripts.serving import as_a_script, assert_like_plain_keras, ranks
from tests.scripts.test_run import HERE, printed

TWO, THREE = ranks(2), ranks(3)
RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.random((43, 6, 6, 2), "float32")
LABELS = (IMAGES[:, :3].mean((1, 2, 3)) > IMAGES[:, 3:].mean((1, 2, 3))).astype("int64")


def keras_2(seed=0):
    import tf_keras

    tf_keras.backend.clear_session()
    tf_keras.utils.set_random_seed(seed)
    return tf_keras


def network(keras, optimizer, **options):
    """It has no input layer, so its first step builds it."""
    layers = keras.layers
    model = keras.Sequential(
        [
            layers.Conv2D(4, 3, use_bias=False),
            layers.BatchNormalization(),
            layers.Dropout(0.3),
            layers.Flatten(),
            layers.Dense(2, dtype="float32"),
        ]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, ["accuracy"], **options)
    return model


def use(model, **data):
    history = model.fit(**data, epochs=2, verbose=0).history
    results = model.evaluate(IMAGES, LABELS, 16, verbose=0), model.predict(IMAGES, 16, verbose=0)
    if jobs.current().workers:
        assert min(each.work for each in model_states()[model].summaries) > 0.8
    return history, results, model.get_weights()


def on_arrays():
    keras = keras_2()

    schedule = keras.optimizers.schedules.CosineDecay(0.01, 5)
    model = network(keras, keras.optimizers.AdamW(schedule, global_clipnorm=1.0))
    callbacks = [keras.callbacks.TensorBoard("board", update_freq=2), keras.callbacks.ModelCheckpoint("m.h5")]
    options = {"validation_split": 0.2, "class_weight": {0: 1.0, 1: 2.0}, "callbacks": callbacks}
    results = use(model, x=IMAGES, y=LABELS, batch_size=12, **options)
    return results, model.train_on_batch(IMAGES[:9], LABELS[:9]), model.predict_on_batch(IMAGES[:9])


def on_a_sequence():
    keras, ends = keras_2(), []

    class Batches(keras.utils.Sequence):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            rows = slice(9 * index + len(ends), 9 * index + 9 + len(ends))
            return IMAGES[rows], LABELS[rows]

        def on_epoch_end(self):
            ends.append(1)

    model = network(keras, keras.optimizers.legacy.SGD(0.05, 0.9, decay=0.1), steps_per_execution=3)
    model.layers[0].trainable = False  # Keras 2 goes by what was trainable at `compile`.
    return use(model, x=Batches(), max_queue_size=1), len(ends)


def on_data_that_run_out():
    keras = keras_2()
    data = tf.data.Dataset.from_tensor_slices((IMAGES, LABELS)).shuffle(50).batch(9).repeat(2)
    model = network(keras, "rmsprop")
    return model.fit(data, steps_per_epoch=4, epochs=5, verbose=0).history, model.get_weights()


def with_mixed_precision():
    keras = keras_2()
    keras.mixed_precision.set_global_policy("mixed_float16")

    class Clipping(keras.optimizers.legacy.SGD):
        def apply_gradients(self, pairs, *args, **kwargs):
            return super().apply_gradients([(tf.clip_by_norm(g, 1), v) for g, v in pairs], *args, **kwargs)

    try:
        models = [network(keras, each(0.01)) for each in (keras.optimizers.SGD, Clipping)]
        return [use(each, x=IMAGES, y=LABELS, batch_size=12) for each in models]
    finally:
        keras.mixed_precision.set_global_policy("float32")


def with_an_adapted_vocabulary():
    keras, words = keras_2(), np.array(list("abcde"))[np.arange(43) % 5, None]
    layers, lookup = keras.layers, keras.layers.StringLookup(output_mode="one_hot")
    lookup.adapt(words)
    bins = layers.Discretization(num_bins=2, output_mode="count")  # It has a weight of no fixed shape.
    bins.adapt(lookup(words))
    codes = lookup(inputs := keras.Input((1,), dtype="string"))
    model = keras.Model(inputs, layers.Dense(1)(layers.concatenate([layers.Dense(64)(codes), bins(codes)])))
    model.compile("sgd", "mse")
    return model.fit(words, LABELS, 12, verbose=0).history, model.predict(words, 43, verbose=0)


def with_its_own_step():
    keras = keras_2()

    class Autoencoder(keras.Model):
        def __init__(self):
            super().__init__()
            self.encode, self.decode = keras.layers.LSTM(5), keras.layers.Dense(12)
            self.optimizers = [keras.optimizers.legacy.Adam(0.01), keras.optimizers.Adam(0.02)]
            self.tracker = keras.metrics.Mean("error")

        def call(self, images):
            code = self.encode(tf.reshape(images, [-1, 6, 12]))
            if tf.reduce_mean(code) > 0:  # Only AutoGraph can trace this.
                code *= 2.0
            return code

        def train_step(self, images):
            lines = tf.reshape(images, [-1, 6, 12])
            with tf.GradientTape(persistent=True) as tape:
                code = self(images)
                code += tf.random.normal(tf.shape(code), stddev=0.1)
                error = tf.reduce_mean(tf.square(self.decode(code) - lines[:, 0]))
            for optimizer, layer in zip(self.optimizers, (self.encode, self.decode), strict=True):
                optimizer.minimize(error, layer.trainable_weights, tape=tape)
            self.tracker.update_state(error)
            return {"error": self.tracker.result()}

    model = Autoencoder()
    model.compile()
    generator = (IMAGES[start : start + 8] for start in range(30))
    return model.fit(generator, steps_per_epoch=3, epochs=2, verbose=0).history, model.get_weights()


@on(THREE)
@pytest.mark.parametrize(
    "script",
    [
        extra(on_arrays),
        extra(on_a_sequence),
        extra(with_its_own_step),
        slow(on_data_that_run_out),
        slow(with_mixed_precision),
    ],
)
def test_the_numbers_are_plain_keras_2s(world, script):
    said = assert_like_plain_keras(script, 0.02 if script is with_mixed_precision else 1e-4)
    assert not said, said


@on(TWO)
@pytest.mark.extra
def test_an_adapted_vocabulary_is_not_taken_for_a_variable(world):
    assert not assert_like_plain_keras(with_an_adapted_vocabulary, output_dir="run")


@on(TWO)
@pytest.mark.slow
def test_a_model_that_keras_2_cannot_save_leaves_its_weights(world):
    def script():
        keras, words = keras_2(), np.array(list("abcdef"))
        lookup = keras.layers.StringLookup(vocabulary=words, output_mode="one_hot")  # Only a list is saved.
        model = keras.Sequential([keras.Input((1,), dtype="string"), lookup, keras.layers.Dense(8)])
        model.compile("sgd", "mse")
        model.fit(words, np.ones((6, 8)), verbose=0)
        model.load_weights(Path("run", json.loads(Path("run/summary.json").read_text())["model_file"]))
        assert not Path("run/model.keras").exists()

    as_a_script(script, output_dir="run")


@pytest.mark.parametrize(
    ("when", "expected"), [extra("before", ["tf_keras", "tf_keras"]), slow("after", ["keras", "keras"])]
)
def test_a_script_that_sets_the_variable_gets_the_keras_that_python_gives_it(when, expected, tmp_path):
    done = run_ranks(1, HVDTRAIN, "run", HERE / "chooses_keras.py", when, cwd=tmp_path)
    succeeded(done)
    assert printed(done) == expected


def regression(keras, optimizer):
    model = keras.Sequential([keras.layers.Flatten(input_shape=(6, 6, 2)), keras.layers.Dense(64)])
    model.compile(optimizer, "mse")
    return model, IMAGES - 0.5, (IMAGES - 0.5).reshape(43, -1)[:, :64]


@on(TWO)
@pytest.mark.parametrize(
    ("optimizer", "flags"),
    [
        extra("Adam(0.02)", {"compression": "rotated"}),
        extra("legacy.SGD(2.0, 0.9)", {"compression": "q4"}),
        slow("SGD(2.0, 0.9)", {"compression": "q2"}),
        slow("legacy.Adam(0.02)", {"compression": "q1"}),
        slow("RMSprop(0.01)", {"compression": "fp16"}),
        slow("Adam(0.02)", {"compression": "auto"}),
        slow("Adam(0.02)", {"strategy": "local"}),
        slow("legacy.SGD(2.0, 0.9)", {"strategy": "partial"}),
        slow("Adam(0.02)", {"scale_up": True}),
        slow("legacy.SGD(2.0, 0.9)", {"scale_up": True}),
        slow("Adam(0.02)", {"balance": True}),
    ],
)
def test_the_wire_formats_and_strategies_train(world, optimizer, flags):
    def script():
        keras = keras_2()
        model, x, y = regression(keras, eval(optimizer, vars(keras.optimizers).copy()))
        losses = model.fit(x, y, batch_size=10, epochs=20, verbose=0).history["loss"]
        assert losses[-1] < losses[0] / 5, losses
        if flags.get("compression", "auto") != "auto":
            (used,) = jobs.current().replica.strategies_of(model.weights)
            assert used.wire.name == flags["compression"] and used.meter.bytes_sent

    as_a_script(script, **flags)


@on(TWO)
@pytest.mark.parametrize("optimizer", [extra("Adam(0.01)"), slow("legacy.Nadam(0.01)")])
def test_a_resumed_fit_ends_as_an_unbroken_one(world, optimizer):
    class Killed(Exception):
        pass

    def script(killed_at=None):
        keras = keras_2()

        def kill(batch, logs):
            if int(model.optimizer.iterations) == killed_at:
                raise Killed

        model = network(keras, eval(optimizer, vars(keras.optimizers).copy()))
        callbacks = [
            keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=10),
            keras.callbacks.LambdaCallback(on_batch_end=kill),
        ]
        ledgers().clear()
        try:
            fit = model.fit(IMAGES, LABELS, 12, 4, 0, callbacks, validation_data=(IMAGES, LABELS))
        except Killed:
            return None
        return flat([fit.history, model.get_weights()])

    expected = world.on_chief(script)
    options = {"output_dir": "run", "checkpoint_every": 1}
    as_a_script(lambda: script(killed_at=11), **options)
    for _ in ("resumed", "finished"):
        results = as_a_script(script, **options)
        if world.is_chief:
            np.testing.assert_allclose(results, expected, rtol=1e-3, atol=1e-4)
    if world.is_chief:
        assert json.loads(Path("run/config.json").read_text())["shared"][0]["work"] > 0.8
        assert keras_2().models.load_model("run/model.keras").layers
