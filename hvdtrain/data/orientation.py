"""Turns photos upright in TensorFlow, as their EXIF orientation says."""

from typing import NamedTuple

import tensorflow as tf

from hvdtrain.data.images import TURN_BYTES, TURN_MARKS


class Orientation(NamedTuple):
    """How to make stored pixels upright: whether to swap their axes, and which axes to flip."""

    swaps: tf.Tensor
    flips: tf.Tensor

    def turned(self, image: tf.Tensor) -> tf.Tensor:
        swapped = tf.cond(self.swaps, lambda: tf.transpose(image, (1, 0, 2)), lambda: image)
        return tf.ensure_shape(tf.reverse(swapped, tf.boolean_mask([0, 1], self.flips)), (None, None, 3))

    def swapped(self, pair: tf.Tensor) -> tf.Tensor:
        """Turn a stored height and width into the upright ones, or back."""
        return tf.where(self.swaps, tf.reverse(pair, [0]), pair)

    def locate(self, sides: tf.Tensor, corner: tf.Tensor, extent: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Find where a box in an upright image with these `sides` lies among the stored pixels."""
        return self.swapped(tf.where(self.flips, sides - extent - corner, corner)), self.swapped(extent)


class Photo(NamedTuple):
    """Pixels as they are stored, and the way to turn them."""

    pixels: tf.Tensor
    orientation: Orientation

    def upright(self) -> tf.Tensor:
        """Return the upright pixels, with this object attached as their attribute `photo`.

        Turning takes longer than decoding. A transform that shrinks the image can therefore use `photo`,
        and turn the small result. The full-size upright pixels are then never computed.
        """
        image = self.orientation.turned(self.pixels)
        image.photo = self
        return image


def photo_of(pixels: tf.Tensor, content: tf.Tensor) -> Photo:
    return Photo(pixels, orientation_of(content))


def orientation_of(content: tf.Tensor) -> Orientation:
    """Find the orientation in the head of a file's `content`."""
    head, turn = tf.strings.substr(content, 0, TURN_BYTES), 1
    for mark in TURN_MARKS:
        after = tf.strings.split(head, mark, maxsplit=1)[1:]
        found = tf.cast(tf.io.decode_raw(after, tf.uint8, fixed_length=1), tf.int32)[:, 0]
        turn = tf.reduce_max(tf.concat([[turn], found], 0))
    turn = tf.where(turn < 9, turn, 1)
    flips = tf.gather([[False, False], [False, True], [True, True], [True, False]], (turn - 1) % 4)
    return Orientation(turn > 4, flips)
