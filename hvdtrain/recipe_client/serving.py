"""A trained model together with its preprocessing and its class names."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import keras
import tensorflow as tf

from hvdtrain.data.pipeline import decode_tensor
from hvdtrain.errors import InputError
from hvdtrain.parallel.tensorflow.cpu_kernels import on_two_rows_or_more
from hvdtrain.recipe_client.models import heads
from hvdtrain.recipe_client.recipe import Recipe, Task


class Classifier(tf.Module):
    """What `hvdtrain predict` runs and `hvdtrain export` saves."""

    def __init__(self, model: keras.Model, recipe: Recipe, task: Task, classes: Sequence[str]) -> None:
        super().__init__()
        self.weights = [variable.value for variable in model.variables]

        def classify(inputs: tf.Tensor) -> dict[str, tf.Tensor]:
            logits = on_two_rows_or_more(lambda rows: heads(model, rows, training=False)[0], inputs)
            probabilities = tf.nn.softmax(logits)
            ids = tf.argmax(probabilities, axis=-1)
            return {"probabilities": probabilities, "class_ids": ids, "class_names": tf.gather(classes, ids)}

        def prepare(image: tf.Tensor) -> tf.Tensor:
            return recipe.preprocess(image, task)

        @tf.function(input_signature=[tf.TensorSpec((None, None, None, 3), tf.uint8, "images")])
        def from_pixels(images: tf.Tensor) -> dict[str, tf.Tensor]:
            return classify(tf.map_fn(prepare, images, fn_output_signature=tf.float32))

        @tf.function(input_signature=[tf.TensorSpec((None,), tf.string, "files")])
        def from_files(files: tf.Tensor) -> dict[str, tf.Tensor]:
            return classify(
                tf.map_fn(lambda file: prepare(decode_tensor(file)), files, fn_output_signature=tf.float32)
            )

        self.from_pixels, self.from_files = from_pixels, from_files

    def export(self, folder: Path) -> None:
        """Write a SavedModel, in place of an earlier one if there is one."""
        scratch = folder.with_name(f".partial-{folder.name}")
        signatures = {"serving_default": self.from_files, "from_pixels": self.from_pixels}
        try:
            tf.saved_model.save(self, str(scratch), signatures=signatures)
            shutil.copytree(scratch, folder, dirs_exist_ok=True)
        except (OSError, tf.errors.OpError) as error:
            raise InputError(f"cannot write {folder}: {getattr(error, 'message', error)}") from None
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
