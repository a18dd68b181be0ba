"""A script for Horovod, with the lines that its guide prescribes, and every form of import."""

import importlib
import json
import random
import sys

import horovod
import horovod.keras
import horovod.tensorflow.keras as hvd
import keras
import numpy as np
import tensorflow as tf
from horovod import tensorflow as hvd_tf
from horovod.keras.callbacks import MetricAverageCallback
from horovod.tensorflow import *  # noqa: F403
from horovod.tensorflow.compression import Compression

early = np.random.rand()
random.seed(7)
hvd.init()
drawn = [early, np.random.rand(), np.random.default_rng().random(), float(tf.random.uniform([]))]

model = keras.Sequential(
    [keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")]
)
optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.25), compression=Compression.none)
model.compile(optimizer, "mse", experimental_run_tf_function=False)
model.fit(np.ones((4, 1)), np.full(4, 1.0 + hvd.rank()), callbacks=[MetricAverageCallback()], verbose=0)
hvd_tf.broadcast_variables(optimizer.variables(), root_rank=0)

lacks = []
for line in ("import horovod.torch", "from horovod import spark", "from horovod.tensorflow import elastic"):
    try:
        exec(line)
    except ImportError as error:
        lacks.append(str(error).partition(". ")[0])

functions = importlib.import_module("horovod.tensorflow.functions")
homes = {each.__module__.partition(".")[0] for each in (horovod.keras.init, functions.broadcast_object, size)}  # noqa: F405
with open("/proc/self/maps") as maps:
    has_real_one = "horovod/tensorflow/mpi_lib" in maps.read()
result = {
    "arguments": sys.argv[1:],
    "hash": hash("text"),
    "drawn": drawn,
    "own_seed": random.random(),
    "weight": float(model.weights[0].numpy().item()),
    "lacks": lacks,
    "homes": sorted(homes),
    "has_real_one": has_real_one,
}
print("RESULT", json.dumps(result))
