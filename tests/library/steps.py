"""Models whose steps are no mean over rows, each of another kind. `KINDS` has the way that each must take."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

RANDOM = np.random.default_rng(0)
# Batches of 9, 9 and 2, so that the last leaves one of three ranks without a row.
ROWS, BATCH = 20, 9
X = RANDOM.normal(size=(ROWS, 5)).astype("float32")
Y = RANDOM.normal(size=(ROWS, 3)).astype("float32")
TOKENS = RANDOM.integers(1, 9, (ROWS, 6)) * (np.arange(6) <= RANDOM.integers(0, 6, (ROWS, 1)))
IMAGES = RANDOM.normal(size=(ROWS, 4, 4, 2)).astype("float32")
SGD, Adam = keras.optimizers.SGD, keras.optimizers.Adam


def network(*middle, kind=keras.Sequential, shape=(5,)):
    return kind([keras.Input(shape), layers.Dense(4, "tanh"), *middle, layers.Dense(3)])


def compiled(model, loss="mse", optimizer=None, **options):
    model.compile(optimizer or SGD(0.05, 0.5), loss, **options)
    return model


def with_step(objective, *middle, treat=lambda gradients: gradients, traced=lambda step: step):
    """`objective(model, x, y)` gives what to differentiate."""

    class Net(keras.Sequential):
        @traced
        def train_step(self, batch):
            with tf.GradientTape() as tape:
                loss = objective(self, *batch)
                scaled = self.optimizer.scale_loss(loss)
            gradients = treat(tape.gradient(scaled, self.trainable_weights))
            self.optimizer.apply(gradients, self.trainable_weights)
            return {"total": tf.reduce_sum(loss)}

    return compiled(network(*middle, kind=Net))


def contrast(model, x, y):
    scores = tf.matmul(model(x, training=True), model(x + 0.1, training=True), transpose_b=True)
    return tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(tf.range(len_of(x)), scores, True))


def len_of(x):
    return tf.shape(x)[0]


def squared(model, x, y):
    return tf.square(tf.cast(model(x, training=True), tf.float32) - y)


def penalty(model, x, y):
    with tf.GradientTape() as tape:
        tape.watch(x)
        outputs = model(x, training=True)
    return tf.reduce_mean(tf.square(tape.gradient(outputs, x))) + tf.math.reduce_std(outputs - y)


class Calling(layers.Layer):
    def __init__(self, function):
        super().__init__()
        self.function, self.seeds = function, keras.random.SeedGenerator(7)

    def call(self, x):
        return self.function(self, x)


def add_each_rows_loss(layer, x):
    layer.add_loss(ops.sum(x**2, 1) / 9)
    return x


def noise(layer, x):
    per_row = keras.random.normal(ops.shape(x), seed=layer.seeds) * keras.random.truncated_normal(
        (len_of(x), 1), seed=layer.seeds
    )
    # Three ranks have three rows each, so this shape could pass for theirs.
    return x + per_row + ops.sum(keras.random.uniform((3,), seed=layer.seeds))


class Positions(layers.Layer):
    def __init__(self):
        super().__init__()
        self.table = layers.Embedding(3, 4)

    def call(self, x):
        return x + self.table(ops.arange(6) % 3)


class TokenMean(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        real = ops.cast(y > 0, "float32")
        return ops.sum(keras.losses.sparse_categorical_crossentropy(y, y_pred, True) * real) / ops.sum(real)


class MaskedHits(keras.metrics.SparseCategoricalAccuracy):
    pass


class Spread(keras.metrics.Mean):
    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(ops.var(y_pred))


def tagger(*middle, kind=keras.Sequential, masks=False, **options):
    parts = [
        keras.Input((6,), dtype="int32"),
        layers.Embedding(9, 4, mask_zero=masks),
        *middle,
        layers.Dense(9),
    ]
    return compiled(kind(parts), keras.losses.SparseCategoricalCrossentropy(True), Adam(0.02), **options)


class Adversaries(keras.Model):
    """One optimizer belongs to a sub-model, and a tracker sums a number about the whole batch."""

    def __init__(self):
        super().__init__()
        self.maker, self.critic = network(layers.BatchNormalization()), compiled(network(shape=(3,)))
        self.seeds, self.total = keras.random.SeedGenerator(3), keras.metrics.Sum(name="total")
        self.compile(SGD(0.05))

    def call(self, x):
        return self.maker(x)

    def train_step(self, batch):
        latent = keras.random.normal(tf.shape(batch[0]), seed=self.seeds)
        for player, optimizer, sign in [
            (self.critic, self.critic.optimizer, 1),
            (self.maker, self.optimizer, -1),
        ]:
            with tf.GradientTape() as tape:
                scores = self.critic(tf.concat([self.maker(latent, training=True), batch[1]], 0))
                fake, real = tf.split(scores, 2)
                loss = sign * tf.reduce_mean(tf.nn.softplus(fake - tf.reduce_mean(real)))
            optimizer.apply(tape.gradient(loss, player.trainable_weights), player.trainable_weights)
        self.total.update_state(loss)
        return {"total": self.total.result()}

    def test_step(self, batch):
        scores = self(batch[0])[:, 0]
        return {"scores": scores, "hits": tf.reduce_sum(tf.cast(scores > 0, tf.int32))}


def in_float8():
    model = network()
    model.layers[0].quantize("float8")
    return compiled(model)


def mixed():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        return with_step(lambda *given: tf.math.reduce_std(squared(*given)))
    finally:
        keras.config.set_dtype_policy("float32")


def stateful():
    parts = [keras.Input((5,), batch_size=4), layers.Reshape((1, 5)), layers.SimpleRNN(3, stateful=True)]
    return compiled(keras.Sequential(parts))


def convolutional():
    parts = [layers.Conv2D(4, 2), layers.BatchNormalization(), layers.SpatialDropout2D(0.3), layers.Flatten()]
    return compiled(keras.Sequential([keras.Input((4, 4, 2)), *parts, layers.Dropout(0.3), layers.Dense(3)]))


def clipped(gradients):
    return tf.clip_by_global_norm(gradients, 0.1)[0]


WORDS, FOURS = {"x": TOKENS, "y": TOKENS}, {"batch_size": 4}
#: How to build the model, the way of its training step, and how its data differ.
KINDS = {
    "batch norm and dropout": (convolutional, "sliced", {"x": IMAGES}),
    "contrastive": (lambda: with_step(contrast, layers.Dropout(0.2)), "gathered", {}),
    "a vector loss in a tf.function": (lambda: with_step(squared, traced=tf.function), "gathered", {}),
    "a gradient penalty": (
        lambda: with_step(penalty, layers.BatchNormalization(), layers.Dense(4, "tanh")),
        "gathered",
        {},
    ),
    "clipping by hand": (lambda: with_step(squared, treat=clipped), "gathered", {}),
    "a constant batch size": (
        lambda: with_step(lambda model, x, y: tf.reduce_sum(squared(model, x + tf.ones((4, 5)), y)) / 4),
        "gathered",
        FOURS,
    ),
    "mixed precision": (mixed, "gathered", {}),
    "adversaries": (Adversaries, "gathered", {}),
    "Keras's Circle loss": (
        lambda: compiled(network(), keras.losses.Circle(gamma=2.0), SGD(0.001)),
        "gathered",
        {"y": np.arange(ROWS) % 2},
    ),
    "a call that mixes rows": (
        lambda: compiled(network(layers.Dense(4), Calling(lambda _, x: x - ops.mean(x, 0)))),
        "gathered",
        {},
    ),
    "add_loss of a vector": (lambda: compiled(network(Calling(add_each_rows_loss))), "gathered", {}),
    "an activity regularizer": (lambda: compiled(network(layers.ActivityRegularization(l2=0.1))), None, {}),
    "noise": (lambda: compiled(network(Calling(noise))), "sliced", {}),
    "a metric over pairs": (lambda: compiled(network(), metrics=[Spread(name="spread")]), "gathered", {}),
    "a mean over tokens": (lambda: tagger(Positions(), kind=TokenMean), "gathered", WORDS),
    "a masked metric of one's own": (lambda: tagger(masks=True, metrics=[MaskedHits()]), "gathered", WORDS),
    "positions under Adam": (lambda: tagger(Positions()), "sliced", WORDS),
    "a stateful RNN": (stateful, "whole", FOURS),
    "float8": (in_float8, None, {}),
}
