"""Transforms of one image, shared by the recipes.

They run inside tf.data once per image, where each op has a fixed cost. So a random transform takes
its numbers from one `draw` instead of calling a generator of its own. An image with a `photo`
(see `data/orientation.py`) is turned upright only once it is small.
"""

from __future__ import annotations

import math

from hvdtrain.recipe_client.recipe import Task
from hvdtrain.recipes.lazy import tf

IMAGENET_MEAN = (123.68, 116.78, 103.94)
IMAGENET_STD = (58.395, 57.12, 57.375)
#: The share of the short side that evaluation keeps: 224 of 256.
CENTRAL_SHARE = 0.875


def draw(seed: tf.Tensor, count: int) -> tf.Tensor:
    """Return `count` numbers in [0, 1) that depend on `seed` alone."""
    return tf.random.stateless_uniform([count], seed, alg="philox")


def resize(image: tf.Tensor, size: int) -> tf.Tensor:
    """Stretch an image to a float32 square."""
    return tf.ensure_shape(tf.image.resize(image, (size, size)), (size, size, 3))


def thumbnail(image: tf.Tensor, size: int) -> tf.Tensor:
    """As `resize`, but average the pixels of an image over twice the size, where sampling would alias."""
    if hasattr(image, "photo"):
        return tf.ensure_shape(image.photo.turned(thumbnail(image.photo.pixels, size)), (size, size, 3))
    large = tf.size(image) > 3 * (2 * size) ** 2
    result = tf.cond(large, lambda: tf.image.resize(image, (size, size), "area"), lambda: resize(image, size))
    return tf.ensure_shape(result, (size, size, 3))


def mirror(image: tf.Tensor, chance: tf.Tensor, task: Task) -> tf.Tensor:
    """Flip left to right if `chance` is at least a half and the task allows it."""
    if not task.mirror:
        return image
    # An empty list of axes flips nothing, at less cost than a conditional.
    axes = tf.range(1, tf.cast(1.5 + chance, tf.int32))
    return tf.ensure_shape(tf.reverse(image, axes), image.shape)


def square_crop(image: tf.Tensor, size: int, place: tf.Tensor | float = 0.5) -> tf.Tensor:
    """Cut a square of 87.5% of the short side and resize it. `place` is from 0 to 1, down and across."""
    sides = _sides(image)
    side = tf.math.ceil(tf.reduce_min(sides) * CENTRAL_SHARE)
    return _cut(image, tf.stack([side, side]), sides, place, size)


def central_crop(image: tf.Tensor, size: int) -> tf.Tensor:
    """Cut the central 87.5% of each side and stretch it to a square."""
    sides = _sides(image)
    return _cut(image, tf.math.ceil(sides * CENTRAL_SHARE), sides, 0.5, size)


def area_crop(image: tf.Tensor, size: int, draws: tf.Tensor, *, least_area: float) -> tf.Tensor:
    """Cut a random share of the area at an aspect from 3/4 to 4/3, and resize it. Takes four draws."""
    sides = _sides(image)
    area = tf.reduce_prod(sides) * (least_area + (1 - least_area) * draws[0])
    aspect = tf.exp((2 * draws[1] - 1) * [-math.log(4 / 3), math.log(4 / 3)])
    box = tf.minimum(tf.math.ceil(tf.sqrt(area * aspect)), sides)
    return _cut(image, box, sides, draws[2:4], size)


def _sides(image: tf.Tensor) -> tf.Tensor:
    return tf.cast(image.photo.sides() if hasattr(image, "photo") else tf.shape(image)[:2], tf.float32)


def _cut(
    image: tf.Tensor, box: tf.Tensor, sides: tf.Tensor, place: tf.Tensor | float, size: int
) -> tf.Tensor:
    def part(pixels: tf.Tensor, corner: tf.Tensor, extent: tf.Tensor) -> tf.Tensor:
        return resize(tf.slice(pixels, tf.concat([corner, [0]], 0), tf.concat([extent, [3]], 0)), size)

    where = tf.cast(tf.round((sides - box) * place), tf.int32), tf.cast(box, tf.int32)
    if not hasattr(image, "photo"):
        return part(image, *where)
    small = part(image.photo.pixels, *image.photo.locate(*where))
    return tf.ensure_shape(image.photo.turned(small), (size, size, 3))


def jitter(
    image: tf.Tensor, draws: tf.Tensor, *, brightness: float, contrast: float, saturation: float
) -> tf.Tensor:
    """Vary the colours of a float32 image by up to the given shares. Takes three draws."""
    shift, stretch, colour = tf.unstack((2 * draws - 1) * [brightness, contrast, saturation], 3)
    # All three are linear in the pixel, so they make one 3x3 matrix and an offset.
    to_grey = tf.constant([[0.299] * 3, [0.587] * 3, [0.114] * 3])
    mix = (1 + stretch) * ((1 + colour) * tf.eye(3) - colour * to_grey)
    pixels = tf.reshape(image, (-1, 3)) @ mix + (shift - stretch) * tf.reduce_mean(image)
    return tf.reshape(tf.clip_by_value(pixels, 0.0, 255.0), image.shape)


def shift_and_mirror(image: tf.Tensor, draws: tf.Tensor, task: Task) -> tf.Tensor:
    """Pad a float32 square by an eighth (4 of 32), crop at random and flip. Takes three draws."""
    size, pad = task.image_size, task.image_size // 8
    corner = tf.cast(draws[:2] * (2 * pad + 1), tf.int32) * [1, 3]
    # As a matrix, because padding and slicing are slow along a last axis of three.
    padded = tf.pad(tf.reshape(image, (size, 3 * size)), [[pad, pad], [3 * pad, 3 * pad]])
    crop = tf.reshape(tf.slice(padded, corner, (size, 3 * size)), (size, size, 3))
    return mirror(crop, draws[2], task)


def standardize(image: tf.Tensor) -> tf.Tensor:
    """`tf.image.per_image_standardization`, in half as many ops."""
    centred = image - tf.reduce_mean(image)
    variance = tf.reduce_mean(tf.square(centred))
    return centred * tf.math.rsqrt(tf.maximum(variance, 1 / image.shape.num_elements()))


def standardized(image: tf.Tensor, task: Task) -> tf.Tensor:
    """The usual CIFAR input."""
    return standardize(thumbnail(image, task.image_size))


def shifted_and_standardized(image: tf.Tensor, seed: tf.Tensor, task: Task) -> tf.Tensor:
    """The usual CIFAR augmentation."""
    return standardize(shift_and_mirror(thumbnail(image, task.image_size), draw(seed, 3), task))
