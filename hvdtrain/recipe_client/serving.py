"""A trained model together with its preprocessing and its class names."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import keras
import tensorflow as tf

from hvdtrain.data.conversion import PixelConversion
from hvdtrain.data.crops import decode_tensor
from hvdtrain.data.orientation import photo_of
from hvdtrain.errors import InputError
from hvdtrain.parallel.tensorflow.cpu_kernels import on_two_rows_or_more
from hvdtrain.recipe_client.models import heads
from hvdtrain.recipe_client.recipe import Recipe, Task


class Classifier(tf.Module):
    """What `hvdtrain predict` runs and `hvdtrain export` saves."""

    def __init__(
        self,
        model: keras.Model,
        recipe: Recipe,
        task: Task,
        classes: Sequence[str],
        conversion: PixelConversion,
    ) -> None:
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
                tf.map_fn(
                    lambda file: prepare(_decode(file, conversion)), files, fn_output_signature=tf.float32
                )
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


def _decode(file: tf.Tensor, conversion: PixelConversion) -> tf.Tensor:
    """Decode an image as `data.images.decode` does, for the formats that TensorFlow reads."""

    def deep() -> tf.Tensor:
        values = tf.cast(tf.io.decode_png(file, 3, tf.uint16), tf.float32)
        return tf.cast(
            tf.clip_by_value((values - conversion.low) * (256 / (conversion.high - conversion.low)), 0, 255),
            tf.uint8,
        )

    def on_its_background() -> tf.Tensor:
        colour, alpha = tf.split(tf.cast(tf.io.decode_png(file, 4), tf.float32), [3, 1], axis=-1)
        shown = (
            colour
            if conversion.background is None
            else (colour * alpha + conversion.background * (255 - alpha)) / 255
        )
        return tf.cast(tf.round(shown), tf.uint8)

    def png() -> tf.Tensor:
        return tf.cond(tf.strings.substr(file, 24, 1) == b"\x10", deep, on_its_background)

    is_png = tf.strings.substr(file, 0, 4) == b"\x89PNG"
    return photo_of(tf.cond(is_png, png, lambda: decode_tensor(file)), file).upright()
