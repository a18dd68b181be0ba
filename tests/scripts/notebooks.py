"""Writes notebooks for the tests."""

import json

MODEL = """
import keras, numpy as np
keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2)])
model.compile("sgd", "mse")
x = np.arange(8.0)[:, None] / 8
y = np.hstack([x, -x])
"""
#: Builds its batches on the workers too, from a class that they can get only by value.
#: Only slow batches are worth that, and only if they write no file, so each leaves a named pipe.
OWN_LOOP = """import tensorflow as tf
with tf.GradientTape() as tape: loss = model(x)
gradients = tape.gradient(loss, model.weights)"""
DATASET = """
import os, time
class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 8
    def __getitem__(self, index):
        time.sleep(0.03)
        os.mkfifo(f"built-{os.getpid()}-{os.urandom(4).hex()}")
        return x, y
"""


def write_notebook(path, *cells, **metadata):
    """A cell is its code, or a pair of its code and a tag. A cell of text comes first."""
    tagged = [(each,) if isinstance(each, str) else each for each in cells]
    blank = {"cell_type": "code", "execution_count": None, "outputs": []}
    code = [blank | {"source": text.splitlines(True), "metadata": {"tags": tags}} for text, *tags in tagged]
    title = {"cell_type": "markdown", "source": "# Not Python", "metadata": {}}
    path.write_text(
        json.dumps({"nbformat": 4, "nbformat_minor": 4, "metadata": metadata, "cells": [title, *code]})
    )
    return path


def builders(folder):
    """The number of processes that have built a batch of `DATASET`."""
    return len({each.name.split("-")[1] for each in folder.glob("built-*")})
