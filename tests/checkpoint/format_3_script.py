"""The script that wrote format-3/script. It must keep describing that model.

mpirun -np 2 python format_3_script.py FOLDER, where the last rank is killed in the fourth fit.
"""

import os
import signal
import sys
import time

import keras
import numpy as np

import hvdtrain.keras as hvd

X = np.sin(np.arange(31 * 32, dtype="float32") ** 2).reshape(31, 32)


class Counting(keras.callbacks.Callback):
    def __init__(self, on_step):
        self.steps, self._on_step = np.zeros((), "int64"), on_step

    def on_train_batch_begin(self, batch, logs=None):
        self._on_step(self.model, int(self.steps))

    def on_train_batch_end(self, batch, logs=None):
        self.steps = self.steps + 1

    def get_state(self):
        return {"steps": self.steps}

    def set_state(self, state):
        self.steps = state["steps"]


def fit(folder, on_step=lambda model, steps: None):
    """Four fits of eight steps. The sample was killed after 31, and last saved after 30."""
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(520, trainable=False), keras.layers.Dense(2), keras.layers.Dropout(0.2)]
    model = keras.Sequential([keras.Input((32,)), *layers, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.01), "mse")
    codes = hvd.Compression.quantized(2)
    hvd.distribute(model, compression=codes, output_dir=folder, checkpoint_every=2, keep_checkpoints=2)
    options = {"verbose": 0, "callbacks": [Counting(on_step)], "shuffle": False}
    return model, [model.fit(X, X[:, :1], 8, 2, **options).history for _ in range(4)]


def kill(model, steps):
    if steps == 31 and hvd.rank() == hvd.size() - 1:
        time.sleep(1)  # so that the last save is whole
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    hvd.init()
    fit(sys.argv[1], kill)
