"""A script with no seed, whose data come in every unrepeatable way. It ends with a loop of its own."""

import os

import keras
import numpy as np
import tensorflow as tf

x = np.random.default_rng().normal(size=(24, 4)).astype("float32")
y = x[:, :1] * 2


class Logging(keras.layers.Layer):
    """It writes a file whenever it runs eagerly."""

    def call(self, x):
        if tf.executing_eagerly():
            with open("calls.txt", "a") as file:
                file.write("called\n")
        return x


model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3), Logging(), keras.layers.Dense(1)])
model.compile(keras.optimizers.SGD(0.05), "mse")


class Drawn(keras.utils.PyDataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        rows = np.frombuffer(os.urandom(6), np.uint8) % len(x)
        return x[rows], y[rows]


def predict_noise(epoch, logs):
    model.predict(np.random.normal(size=(2, 4)), verbose=0)


print("ORDER", *tf.data.Dataset.range(9).shuffle(9, seed=1).as_numpy_iterator())
before = model.evaluate(tf.data.Dataset.from_tensor_slices((x, y)).shuffle(24).batch(5), verbose=0)
model.fit(
    Drawn(workers=2),
    epochs=8,
    verbose=0,
    callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=predict_noise)],
)
parts = tf.data.Dataset.range(4).interleave(
    lambda part: tf.data.Dataset.from_tensor_slices((x, y)).shard(4, part),
    cycle_length=4,
    num_parallel_calls=4,
    deterministic=False,
)
model.fit(parts.batch(6), epochs=4, verbose=0, shuffle=False)
print("SHARE OF THE LOSS", model.evaluate(x, y, verbose=0) / before)

with tf.GradientTape() as tape:
    loss = tf.reduce_sum(model(x))
model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
