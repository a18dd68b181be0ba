"""Building a recipe's model, and moving weights in and out of it."""

from collections.abc import Mapping
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.checkpoint import RunFolder
from hvdtrain.errors import InputError
from hvdtrain.parallel.replica import refresh_copies
from hvdtrain.patches.compat import layers_of
from hvdtrain.recipe_client.recipe import Recipe, Task


def build_model(recipe: Recipe, task: Task, *, seed: int = 0, precision: str = "float32") -> keras.Model:
    """Build the model. The same seed gives the same weights on every rank."""
    keras.utils.set_random_seed(seed)
    keras.config.set_dtype_policy(precision)
    try:
        model = recipe.build(task)
    finally:
        keras.config.set_dtype_policy("float32")
    if not isinstance(model, keras.Model):
        raise InputError(f"the recipe {recipe.name} must build a keras.Model, not {type(model).__name__}")
    if not model.built:
        model(tf.zeros((1, task.image_size, task.image_size, 3)))
    if isinstance(model, keras.Function):
        widths = [output.shape[-1] for output in model.outputs]
        if widths != [task.num_classes] * len(recipe.loss_weights):
            raise InputError(
                f"the recipe {recipe.name} needs one output of {task.num_classes} logits for each of its "
                f"{len(recipe.loss_weights)} loss_weights, but its model's outputs have the widths {widths}"
            )
    return model


def input_shape(recipe: Recipe, task: Task) -> tuple[int, ...]:
    return tuple(recipe.preprocess(tf.zeros((task.image_size, task.image_size, 3), tf.uint8), task).shape)


def heads(model: keras.Model, images: tf.Tensor, *, training: bool) -> list[tf.Tensor]:
    """The float32 logits of each output, the main one first."""
    return [tf.cast(each, tf.float32) for each in tf.nest.flatten(model(images, training=training))]


def main_output_only(model: keras.Model) -> keras.Model:
    """The model without its auxiliary heads, sharing its layers."""
    if isinstance(model, keras.Function) and len(model.outputs) > 1:
        return keras.Model(model.input, model.outputs[0], name=model.name)
    return model


def freeze(model: keras.Model) -> None:
    """Leave only the main output's last layer trainable. Batch norm then keeps its statistics too."""
    last = main_output_only(model).trainable_weights[-1]
    for layer in layers_of(model):
        if not any(weight is last for weight in layer.weights):
            layer.trainable = False


def weight_names(model: keras.Model) -> list[str]:
    # Weights are named by position, since the names that Keras generates depend on what else was built.
    return [f"model/{index}" for index in range(len(model.weights))]


def load_weights(model: keras.Model, arrays: Mapping[str, np.ndarray]) -> None:
    model.set_weights([arrays[name] for name in weight_names(model)])
    refresh_copies(model)


def weight_shapes(model: keras.Model) -> list[list[int]]:
    return [list(weight.shape) for weight in model.weights]


def initialize_from(model: keras.Model, source: str, task: Task) -> str:
    """Copy in a saved model's weights, except a head of a different width. Return a line for the log."""
    path = RunFolder(source).model if Path(source).is_dir() else Path(source)
    if not path.is_file():
        raise InputError(f"--init-from {source}: there is no file {path}")
    try:
        saved = keras.saving.load_model(path, compile=False)
    except Exception as error:  # Keras, zipfile and h5py each raise their own kinds.
        reason = str(error).strip().partition("\n")[0][:200]
        raise InputError(f"--init-from {source}: Keras cannot load this as a model: {reason}") from error

    ours, theirs = main_output_only(model).weights, main_output_only(saved).weights
    other = f"--init-from {source} is not the model that this recipe builds with these flags"
    if len(ours) != len(theirs):
        raise InputError(f"{other}: it has {len(theirs)} weight tensors, not {len(ours)}")
    new_head = False
    for index, (mine, given) in enumerate(zip(ours, theirs, strict=True)):
        in_head = index >= len(ours) - 2 and mine.shape[-1] == task.num_classes
        if mine.shape == given.shape:
            mine.assign(given)
        elif in_head and mine.shape[:-1] == given.shape[:-1]:
            new_head = True
        else:
            raise InputError(f"{other}: its {given.path} is {tuple(given.shape)}, not {tuple(mine.shape)}")
    refresh_copies(model)
    return f"starting from {path}" + (f", with a new head for {task.num_classes} classes" if new_head else "")
