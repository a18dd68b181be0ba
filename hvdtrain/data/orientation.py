"""Turns photos upright in TensorFlow, as their EXIF orientation says."""

from typing import NamedTuple

import tensorflow as tf

from hvdtrain.data.images import TURN_BYTES, TURN_MARKS


class Photo(NamedTuple):
    """Pixels as they are stored. They are upright once their axes are swapped, if need be, and flipped."""

    pixels: tf.Tensor
    swaps: tf.Tensor
    flips: tf.Tensor

    def upright(self) -> tf.Tensor:
        """The result has this as its `photo`. Turning takes longer than decoding, so a transform that
        shrinks the image can work on that instead, and leave the result uncomputed.
        """
        image = self.turned(self.pixels)
        image.photo = self
        return image

    def turned(self, image: tf.Tensor) -> tf.Tensor:
        swapped = tf.cond(self.swaps, lambda: tf.transpose(image, (1, 0, 2)), lambda: image)
        return tf.ensure_shape(tf.reverse(swapped, tf.boolean_mask([0, 1], self.flips)), (None, None, 3))

    def sides(self) -> tf.Tensor:
        """Of the upright image."""
        return self._swapped(tf.shape(self.pixels)[:2])

    def locate(self, corner: tf.Tensor, box: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Where a box in the upright image lies among the pixels."""
        return self._swapped(tf.where(self.flips, self.sides() - box - corner, corner)), self._swapped(box)

    def _swapped(self, pair: tf.Tensor) -> tf.Tensor:
        return tf.where(self.swaps, tf.reverse(pair, [0]), pair)


def photo_of(pixels: tf.Tensor, content: tf.Tensor) -> Photo:
    """The orientation is in the head of the file's `content`."""
    head, turn = tf.strings.substr(content, 0, TURN_BYTES), 1
    for mark in TURN_MARKS:
        after = tf.strings.split(head, mark, maxsplit=1)[1:]
        found = tf.cast(tf.io.decode_raw(after, tf.uint8, fixed_length=1), tf.int32)[:, 0]
        turn = tf.reduce_max(tf.concat([[turn], found], 0))
    turn = tf.where(turn < 9, turn, 1)
    flips = tf.gather([[False, False], [False, True], [True, True], [True, False]], (turn - 1) % 4)
    return Photo(pixels, turn > 4, flips)
