"""Classify image files in batches on all ranks, and hand rank 0 the answers in order."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.cluster import World
from hvdtrain.data import Examples
from hvdtrain.data.pipeline import validation_batches
from hvdtrain.parallel.tensorflow.cpu_kernels import avoiding_slow_kernels
from hvdtrain.recipe_client.evaluation import batch_size
from hvdtrain.recipe_client.models import heads, input_shape
from hvdtrain.recipe_client.recipe import Recipe, Task
from hvdtrain.reporting.answers import Answer


def predict(
    world: World, model: keras.Model, recipe: Recipe, task: Task, images: Examples, top: int
) -> Iterator[Answer]:
    """Yield the answers on rank 0. Collective: every rank must exhaust the iterator.

    The ranks take batches in turn, so that no answers pile up in memory.
    """

    @tf.function(input_signature=[tf.TensorSpec((None, *input_shape(recipe, task)))], autograph=False)
    def classify(inputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        with avoiding_slow_kernels():
            chances, classes = tf.math.top_k(tf.nn.softmax(heads(model, inputs, training=False)[0]), top)
        return classes, chances

    size = min(batch_size(task), -(-len(images) // world.size))
    options: dict[str, Any] = {"rank": world.rank, "size": world.size, "batch": size, "in_turn": True}
    batches = iter(validation_batches(images, lambda image: recipe.preprocess(image, task), **options))
    with world.long_phase("preparing to predict"):
        classify.get_concrete_function()
    for start in range(0, len(images), size * world.size):
        world.heartbeat("prediction")
        own, first = [], start + size * world.rank
        if first < len(images):
            batch = next(batches)
            columns = (np.asarray(each).tolist() for each in (batch.weights, *classify(batch.images)))
            for example, (usable, classes, chances) in enumerate(zip(*columns, strict=True), first):
                error = "" if usable else images.fault(example) or "it cannot be decoded"
                likeliest = list(zip(classes, chances, strict=True)) if usable else []
                own.append(Answer(images.name(example), likeliest, error))
        for answers in world.gather(own):
            yield from answers
