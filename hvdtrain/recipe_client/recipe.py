"""What a recipe gives the trainer: a model, two input transforms and defaults."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import keras
    import tensorflow as tf


@dataclass(frozen=True, kw_only=True)
class Task:
    """What the data and the flags ask of a recipe."""

    num_classes: int
    image_size: int
    depth: int | None = None
    dropout: float | None = None
    #: False where a left-right flip changes an image's meaning, as with digits.
    mirror: bool = True


def _is_kernel(variable: keras.Variable) -> bool:
    return len(variable.shape) > 1


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A model and the way to train it."""

    #: Names the run folder, `runs/NAME`.
    name: str
    #: Returns a model from images to logits. Outputs after the first are auxiliary heads.
    build: Callable[[Task], keras.Model]
    #: `(image, task)`: converts one uint8 RGB image of any size to the model's float32 input.
    preprocess: Callable[[tf.Tensor, Task], tf.Tensor]
    #: `(image, seed, task)`: the training form of `preprocess`. `seed` is for `tf.random.stateless_*`.
    augment: Callable[[tf.Tensor, tf.Tensor, Task], tf.Tensor] | None = None
    #: Defaults for the training flags, by their names with underscores.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    #: The global batch at which `learning_rate` applies unscaled.
    reference_batch: int = 128
    #: The weight of each output in the training loss.
    loss_weights: tuple[float, ...] = (1.0,)
    #: Tells which variables weight decay applies to.
    decays: Callable[[keras.Variable], bool] = _is_kernel
    #: Raises `ValueError`, naming the flag, for a task that `build` cannot serve. Needs no TensorFlow.
    check: Callable[[Task], None] | None = None
