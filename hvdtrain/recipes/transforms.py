"""Transforms that the recipes share.

Most run inside tf.data once per image, where each op has a fixed cost. So a random transform takes all its
numbers from one call of `draw`, instead of calling a generator of its own. A photo that must be rotated to be
upright has a `photo` attribute (see `data/orientation.py`). It is rotated only after it has been shrunk,
which is cheaper.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from hvdtrain.recipe_client.recipe import Task
from hvdtrain.recipes.lazy import tf

if TYPE_CHECKING:
    from hvdtrain.data.crops import Box

IMAGENET_MEAN = (123.68, 116.78, 103.94)
IMAGENET_STD = (58.395, 57.12, 57.375)
#: The share of the short side that evaluation keeps: 224 of 256.
CENTRAL_SHARE = 0.875


def draw(seed: tf.Tensor, count: int) -> tf.Tensor:
    """Return `count` numbers in [0, 1) that depend on `seed` alone."""
    return tf.random.stateless_uniform([count], seed, alg="philox")


def resize(image: tf.Tensor, size: int) -> tf.Tensor:
    """Stretch an image to a float32 square."""
    if hasattr(image, "photo"):
        return _turn_after(resize, image, size)
    return tf.ensure_shape(tf.image.resize(image, (size, size)), (size, size, 3))


def resize_to_bytes(image: tf.Tensor, size: int) -> tf.Tensor:
    """Stretch an image to a uint8 square, rounding each value to the nearest."""
    if hasattr(image, "photo"):
        return _turn_after(resize_to_bytes, image, size)
    # TensorFlow resizes floats faster than bytes, which pays for converting an image that is not large.
    resized = tf.cond(
        _is_large(image, size), lambda: resize(image, size), lambda: resize(tf.cast(image, tf.float32), size)
    )
    return tf.cast(resized + 0.5, tf.uint8)


def thumbnail(image: tf.Tensor, size: int) -> tf.Tensor:
    """As `resize`, but average the pixels of an image over twice the size, where sampling would alias."""
    if hasattr(image, "photo"):
        return _turn_after(thumbnail, image, size)
    large = _is_large(image, size)
    result = tf.cond(large, lambda: tf.image.resize(image, (size, size), "area"), lambda: resize(image, size))
    return tf.ensure_shape(result, (size, size, 3))


def _is_large(image: tf.Tensor, size: int) -> tf.Tensor:
    return tf.size(image) > 3 * (2 * size) ** 2


def _turn_after(shrink: Callable[[tf.Tensor, int], tf.Tensor], image: tf.Tensor, size: int) -> tf.Tensor:
    pixels, orientation = image.photo
    return tf.ensure_shape(orientation.turned(shrink(pixels, size)), (size, size, 3))


def mirror(image: tf.Tensor, chance: tf.Tensor, task: Task) -> tf.Tensor:
    """Flip left to right if `chance` is at least a half and the task allows it."""
    if not task.mirror:
        return image
    if (image.shape[0] or 0) > 64:
        return tf.cond(chance >= 0.5, lambda: tf.reverse(image, [1]), lambda: image)
    # Reversing along an empty list of axes flips nothing. It still copies the image, but for a small image
    # that costs less than a conditional.
    axes = tf.range(1, tf.cast(1.5 + chance, tf.int32))
    return tf.ensure_shape(tf.reverse(image, axes), image.shape)


def square_box(sides: tf.Tensor, place: tf.Tensor | float = 0.5) -> Box:
    """Choose a square of 87.5% of the short side.

    `place` positions it, from 0 (top left) to 1 (bottom right).
    """
    sides = tf.cast(sides, tf.float32)
    side = tf.math.ceil(tf.reduce_min(sides) * CENTRAL_SHARE)
    return _placed(tf.stack([side, side]), sides, place)


def central_box(sides: tf.Tensor) -> Box:
    """Choose the central 87.5% of each side."""
    sides = tf.cast(sides, tf.float32)
    return _placed(tf.math.ceil(sides * CENTRAL_SHARE), sides, 0.5)


def area_box(sides: tf.Tensor, draws: tf.Tensor, *, least_area: float) -> Box:
    """Choose a random share of the area, at an aspect from 3/4 to 4/3. Takes four draws."""
    sides = tf.cast(sides, tf.float32)
    area = tf.reduce_prod(sides) * (least_area + (1 - least_area) * draws[0])
    aspect = tf.exp((2 * draws[1] - 1) * [-math.log(4 / 3), math.log(4 / 3)])
    return _placed(tf.minimum(tf.math.ceil(tf.sqrt(area * aspect)), sides), sides, draws[2:4])


def _placed(extent: tf.Tensor, sides: tf.Tensor, place: tf.Tensor | float) -> Box:
    return tf.cast(tf.round((sides - extent) * place), tf.int32), tf.cast(extent, tf.int32)


def square_crop(image: tf.Tensor, size: int, place: tf.Tensor | float = 0.5) -> tf.Tensor:
    """Cut a `square_box` and resize it."""
    return _crop(image, size, lambda sides: square_box(sides, place))


def central_crop(image: tf.Tensor, size: int) -> tf.Tensor:
    """Cut the `central_box` and stretch it to a square."""
    return _crop(image, size, central_box)


def area_crop(image: tf.Tensor, size: int, draws: tf.Tensor, *, least_area: float) -> tf.Tensor:
    """Cut an `area_box` and stretch it to a square."""
    return _crop(image, size, lambda sides: area_box(sides, draws, least_area=least_area))


def _crop(image: tf.Tensor, size: int, choose: Callable[[tf.Tensor], Box]) -> tf.Tensor:
    from hvdtrain.data.crops import cut, sides_of

    return resize(cut(image, choose(sides_of(image))), size)


def normalize(images: tf.Tensor, mean: Sequence[float], std: Sequence[float] | None = None) -> tf.Tensor:
    """Subtract each channel's `mean` and divide by its `std`, in float32."""
    # A row of pixels is taken as one axis, because a CPU is slow to broadcast along a last axis of three.
    width = images.shape[-2]
    rows = tf.cast(tf.reshape(images, (-1, 3 * width)), tf.float32) - list(mean) * width
    return tf.reshape(rows / (list(std) * width) if std else rows, tf.shape(images))


def jitter(
    images: tf.Tensor, draws: tf.Tensor, *, brightness: float, contrast: float, saturation: float
) -> tf.Tensor:
    """Vary the colours by up to the given shares, in float32. Takes three draws for each image."""
    changes = (2 * tf.reshape(draws, (-1, 1, 1, 3)) - 1) * [brightness, contrast, saturation]
    shift, stretch, colour = tf.unstack(changes, axis=-1)
    # All three are linear in the pixel, so they make one 3x3 matrix and an offset.
    to_grey = tf.constant([[0.299] * 3, [0.587] * 3, [0.114] * 3])
    mix = (1 + stretch) * ((1 + colour) * tf.eye(3) - colour * to_grey)
    pixels = tf.cast(tf.reshape(images, (-1, images.shape[-3] * images.shape[-2], 3)), tf.float32)
    pixels = pixels @ mix + (shift - stretch) * tf.reduce_mean(pixels, (1, 2), keepdims=True)
    return tf.reshape(tf.clip_by_value(pixels, 0.0, 255.0), tf.shape(images))


def shift_and_mirror(image: tf.Tensor, draws: tf.Tensor, task: Task) -> tf.Tensor:
    """Pad a float32 square by an eighth (4 of 32), crop at random and flip. Takes three draws."""
    size, pad = task.image_size, task.image_size // 8
    corner = tf.cast(draws[:2] * (2 * pad + 1), tf.int32) * [1, 3]
    # Treat the image as a matrix, because padding and slicing are slow with a last axis of three.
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
