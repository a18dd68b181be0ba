"""One rank's forward and backward passes over its slice of a global batch."""

from collections.abc import Callable
from typing import NamedTuple

import keras
import tensorflow as tf

from hvdtrain.data import staged
from hvdtrain.data.pipeline import Batch
from hvdtrain.parallel.sync_batch_norm import counting_only
from hvdtrain.parallel.tensorflow.accumulation import Accumulator
from hvdtrain.recipe_client.models import heads
from hvdtrain.recipe_client.plan import RunPlan
from hvdtrain.recipe_client.recipe import Recipe, Task


def training_transform(recipe: Recipe, task: Task) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
    """Return the function from an image and a seed to the model's input.

    Its last stage may run in the step.
    """
    if recipe.augment:
        return staged.bound(recipe.augment, task)
    return lambda image, seed: recipe.preprocess(image, task)


def example_batch(plan: RunPlan, rows: int) -> Batch:
    """Return a batch of noise, in the form in which the input pipeline gives this recipe's images."""
    transform, side = training_transform(plan.recipe, plan.task), plan.task.image_size
    noise = tf.cast(tf.random.stateless_uniform((side, side, 3), (0, 0), 0, 256), tf.uint8)
    seed = tf.zeros(2, tf.int64)
    if isinstance(transform, staged.Staged):
        one = transform.on_host(noise, seed)
    else:
        one = tf.cast(transform(noise, seed), tf.float32)
    images = tf.nest.map_structure(lambda part: tf.stack([part] * rows), one)
    return Batch(images, tf.zeros(rows, tf.int64), tf.ones(rows))


class Counts(NamedTuple):
    """Sums over the examples, without padding: their number, their loss, and the correct predictions."""

    examples: tf.Tensor
    loss: tf.Tensor
    right: tf.Tensor


class Passed(NamedTuple):
    gradients: list[tf.Tensor]
    counts: Counts


class Backprop:
    def __init__(self, model: keras.Model, plan: RunPlan) -> None:
        self._model, self._plan = model, plan
        #: The trainable variables, in the order in which backprop reaches them.
        self.variables = model.trainable_weights[::-1]
        self.weights = [variable.value for variable in self.variables]
        self._accumulator, self._transform = Accumulator(), training_transform(plan.recipe, plan.task)
        self._one_pass = tf.function(self.one_pass, jit_compile=True) if plan.settings.xla else self.one_pass

    def __call__(self, batch: Batch, examples: tf.Tensor, loss_scale: tf.Tensor) -> Passed:
        """Differentiate this rank's summed loss, divided by the global batch's `examples`."""
        passes = self._plan.settings.accumulate
        if passes == 1:
            return self._one_pass(batch, examples, loss_scale)

        def add_pass(index: tf.Tensor | int, counts: Counts) -> tuple[tf.Tensor, Counts]:
            rows = tf.nest.map_structure(lambda each: each[index::passes], batch)
            passed = self._one_pass(rows, examples, loss_scale)
            self._accumulator.add(self.weights, passed.gradients)
            return index + 1, tf.nest.map_structure(tf.add, counts, passed.counts)

        zero = Counts(*tf.unstack(tf.zeros(3)))
        _, counts = tf.while_loop(lambda i, _: i < passes - 1, add_pass, (0, zero), parallel_iterations=1)
        # The last pass is outside the loop, so that each bucket can be sent as soon as it is ready. It waits
        # for the loop, or both would hold their activations at once.
        with tf.control_dependencies([counts.loss]):
            _, counts = add_pass(passes - 1, counts)
        return Passed([self._accumulator.take(weight) for weight in self.weights], counts)

    def one_pass(self, batch: Batch, examples: tf.Tensor, loss_scale: tf.Tensor) -> Passed:
        plan, count = self._plan, tf.reduce_sum(batch.weights)
        smoothing, classes = plan.settings.label_smoothing, plan.task.num_classes
        targets = tf.one_hot(batch.labels, classes, 1 - smoothing + smoothing / classes, smoothing / classes)
        images = staged.finish(self._transform, batch.images)
        with tf.GradientTape() as tape, counting_only(batch.weights):
            outputs = heads(self._model, images, training=True)
            used = list(zip(plan.recipe.loss_weights, outputs, strict=True))
            if plan.settings.freeze:  # An auxiliary head is only there to train the layers below it.
                used = used[:1]
            losses = sum(
                share * tf.nn.softmax_cross_entropy_with_logits(targets, logits) for share, logits in used
            )
            loss = tf.reduce_sum(losses * batch.weights)
            for penalty in self._model.losses:
                loss += count * tf.cast(penalty, tf.float32)
            objective = loss * (loss_scale / examples)
        gradients = tape.gradient(objective, self.weights, unconnected_gradients="zero")
        gradients = [tf.convert_to_tensor(gradient) for gradient in gradients]
        if plan.settings.precision == "mixed_float16":
            gradients = [gradient / loss_scale for gradient in gradients]
        right = tf.cast(tf.argmax(outputs[0], axis=-1) == batch.labels, tf.float32)
        return Passed(gradients, Counts(count, loss, tf.reduce_sum(right * batch.weights)))
