"""Score a model on validation data, each example once over all ranks."""

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.cluster import World, signals
from hvdtrain.data import Dataset, check_corrupt_share
from hvdtrain.data.pipeline import validation_batches
from hvdtrain.data.sharding import even_slice
from hvdtrain.errors import Interrupted
from hvdtrain.parallel.tensorflow.cpu_kernels import avoiding_slow_kernels
from hvdtrain.recipe_client.models import heads, input_shape
from hvdtrain.recipe_client.position import Scores
from hvdtrain.recipe_client.recipe import Recipe, Task
from hvdtrain.reporting.mistakes import Mistakes

#: The pixels in a batch: about 256 CIFAR images, or 5 of ImageNet's size. Its activations fit in memory
#: wherever training's do.
_BATCH_PIXELS = 2**18


def batch_size(task: Task) -> int:
    return max(1, min(256, _BATCH_PIXELS // task.image_size**2))


class Evaluator:
    def __init__(
        self, world: World, model: keras.Model, recipe: Recipe, task: Task, dataset: Dataset, batch: int = 1
    ) -> None:
        self._world, self._model, self._examples = world, model, len(dataset.val)
        self._top = min(5, task.num_classes)
        self._batches = validation_batches(
            dataset.val,
            lambda image: recipe.preprocess(image, task),
            rank=world.rank,
            size=world.size,
            batch=max(batch, batch_size(task)),
        )
        images = tf.TensorSpec((None, *input_shape(recipe, task)))
        signature = [images, tf.TensorSpec([None], tf.int32), tf.TensorSpec([None])]
        self._sums = tf.function(self._batch_sums, input_signature=signature, autograph=False)

    def __call__(self) -> tuple[Scores, Mistakes]:
        """Return the scores and the mistakes. Only rank 0 gets the mistakes. Collective."""
        world, sums, own, mistakes = self._world, np.zeros(4), Mistakes(), Mistakes()
        first, _ = even_slice(self._examples, world.rank, world.size)
        with world.long_phase("preparing to evaluate"):
            self._sums.get_concrete_function()
        gave_up = False
        for batch in self._batches:
            if gave_up := signals.is_overdue():
                break
            world.heartbeat("evaluation")
            added, predicted, chances = (each.numpy() for each in self._sums(*batch))
            rows = np.flatnonzero(batch.weights)
            own.add(first + rows, batch.labels.numpy()[rows], predicted[rows], chances[rows])
            sums, first = sums + added, first + len(predicted)
        if any(world.allgather(gave_up)):
            raise Interrupted
        for each in world.gather(own):
            mistakes.merge(each)
        count, loss, right, in_top = np.sum(world.allgather(sums), axis=0).tolist()
        with world.raise_together():
            check_corrupt_share(self._examples - round(count), self._examples)
        count = max(count, 1)
        return Scores(round(count), loss / count, right / count, in_top / count), mistakes

    def _batch_sums(self, images: tf.Tensor, labels: tf.Tensor, weights: tf.Tensor) -> list[tf.Tensor]:
        """The sums for `Scores`, and each image's likeliest class with its probability."""
        with avoiding_slow_kernels():
            logits = heads(self._model, images, training=False)[0]
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        likeliest = tf.math.top_k(logits, self._top).indices
        hits = tf.cast(likeliest == labels[:, None], tf.float32)
        columns = tf.stack([tf.ones_like(losses), losses, hits[:, 0], tf.reduce_sum(hits, axis=1)], axis=1)
        sums = tf.reduce_sum(tf.cast(tf.where(weights[:, None] > 0, columns, 0.0), tf.float64), axis=0)
        return [sums, likeliest[:, 0], tf.reduce_max(tf.nn.softmax(logits), axis=1)]
