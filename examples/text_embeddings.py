"""A text classifier whose embedding has sparse gradients: only the rows that a step used are sent.

It learns to tell which module of Python's own library a line of source comes from.

horovodrun -np 2 python examples/text_embeddings.py
"""

import argparse
import inspect
import logging
import random
import re
import tarfile
import zlib

import keras
import numpy as np
from keras import layers

import hvdtrain.keras as hvd

MODULES = [argparse, logging, random, tarfile]
VOCABULARY, LENGTH = 20_000, 12


def tokens(line):
    """Hash words to numbers, the same on every rank. 0 is padding."""
    words = re.findall(r"[a-z]+", line.lower())[:LENGTH]
    return [1 + zlib.crc32(word.encode()) % (VOCABULARY - 1) for word in words]


hvd.init()

lines = [
    (tokens(line), label)
    for label, module in enumerate(MODULES)
    for line in dict.fromkeys(map(str.strip, inspect.getsource(module).splitlines()))
    if len(tokens(line)) >= 4
]
random.Random(0).shuffle(lines)
texts = keras.utils.pad_sequences([words for words, _ in lines], LENGTH, padding="post")
labels = np.array([label for _, label in lines])
train, validation = hvd.shard((texts[500:], labels[500:])), hvd.shard((texts[:500], labels[:500]))

model = keras.Sequential(
    [
        keras.Input((LENGTH,), dtype="int32"),
        layers.Embedding(VOCABULARY, 32, mask_zero=True),
        layers.GlobalAveragePooling1D(),
        layers.Dense(len(MODULES), activation="softmax"),
    ]
)
optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(0.01, global_clipnorm=1.0))
model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"], steps_per_execution=4)

history = model.fit(
    *train,
    validation_data=validation,
    batch_size=32,
    epochs=3,
    verbose=2 if hvd.rank() == 0 else 0,
    callbacks=[
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.MetricAverageCallback(),
    ],
)
if hvd.rank() == 0:
    print(f"validation accuracy {history.history['val_accuracy'][-1]:.3f}")
