"""Horovod's own allreduce and MultiWorkerMirroredStrategy, on the recipe's Keras model.

Both use a compiled custom loop, since neither works with Keras 3's `fit`.
"""

import json
import os
from collections.abc import Callable
from typing import Any

from benchmarks.peers import MODELS, Steps
from hvdtrain import Task
from hvdtrain.recipes import load_recipe

# The kernels that hvdtrain turns on for itself. A longer cycle keeps Horovod's thread off the one core.
os.environ.update(TF_ENABLE_ONEDNN_OPTS="1", TF_CPP_MIN_LOG_LEVEL="2", HOROVOD_CYCLE_TIME="5")


def training_step(name: str, wrap: Callable[[Any], Any] = lambda tape: tape) -> Callable[[], Any]:
    import keras
    import tensorflow as tf

    spec = MODELS[name]
    keras.utils.set_random_seed(0)
    model = load_recipe(name).build(Task(num_classes=spec.classes, image_size=spec.image_size))
    optimizer = keras.optimizers.get({"class_name": spec.optimizer, "config": {"learning_rate": spec.rate}})
    optimizer.build(model.trainable_weights)
    images = tf.random.normal((spec.batch, spec.image_size, spec.image_size, 3))
    labels = tf.random.uniform((spec.batch,), 0, spec.classes, tf.int32)

    def step() -> Any:
        with tf.GradientTape() as tape:
            logits = model(images, training=True)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        gradients = wrap(tape).gradient(loss, [each.value for each in model.trainable_weights])
        optimizer.apply(gradients, model.trainable_weights)
        return loss

    return step


def compiled(step: Callable[[], Any]) -> Callable[[], object]:
    import tensorflow as tf

    graph = tf.function(step)
    return lambda: float(graph())


def horovod(name: str, compression: str) -> Steps:
    yield compiled(training_step(name))
    import horovod.tensorflow as hvd

    hvd.init()
    chosen = getattr(hvd.Compression, compression)
    yield compiled(training_step(name, lambda tape: hvd.DistributedGradientTape(tape, compression=chosen)))
    hvd.shutdown()


def mirrored(name: str, _: str) -> Steps:
    import tensorflow as tf

    task = {"type": "worker", "index": int(os.environ["OMPI_COMM_WORLD_RANK"])}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": ["a:23456", "b:23456"]}, "task": task})
    # Packs let the ring start under backprop.
    options = tf.distribute.experimental.CommunicationOptions(
        bytes_per_pack=8 << 20, implementation=tf.distribute.experimental.CommunicationImplementation.RING
    )
    strategy = tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
    yield compiled(training_step(name))
    with strategy.scope():
        step = training_step(name)
    yield compiled(lambda: strategy.experimental_local_results(strategy.run(step))[0])
