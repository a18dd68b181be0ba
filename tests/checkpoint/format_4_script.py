"""The script that wrote format-4/script. It must keep describing that model.

mpirun -np 2 python format_4_script.py FOLDER, where the last rank is killed in the second fit.
"""

import os
import signal
import sys
import time

import keras
import numpy as np
import tensorflow as tf

import hvdtrain.keras as hvd

X = np.sin(np.arange(32 * 8, dtype="float32") ** 2).reshape(32, 8)


class Noise(keras.layers.Layer):
    def call(self, x, training=False):
        return x + tf.random.normal(tf.shape(x), stddev=0.1) if training else x


def fit(folder, on_step=lambda model: None):
    """Two fits of eight steps. The sample was killed after 15, and last saved after 14."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(4), Noise(), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.01), "mse")
    hvd.distribute(model, output_dir=folder, checkpoint_every=2, keep_checkpoints=2)
    losses, data = [], tf.data.Dataset.from_tensor_slices((X, X[:, :1])).shuffle(32).batch(8)
    callback = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: on_step(model),
        on_train_batch_end=lambda batch, logs: losses.append(np.float32(logs["loss"])),
    )
    for _ in range(2):
        model.fit(data, epochs=2, verbose=0, callbacks=[callback], shuffle=False)
    return losses, model.get_weights()


def kill(model):
    if int(model.optimizer.iterations) == 15 and hvd.rank() == hvd.size() - 1:
        time.sleep(1)  # so that the last save is whole
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    hvd.init()
    fit(sys.argv[1], kill)
