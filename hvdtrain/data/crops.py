"""Cuts a box out of an image, or decodes only that box of a JPEG."""

from collections.abc import Callable

import tensorflow as tf

from hvdtrain.data.orientation import Orientation, Photo

#: The top left corner, and the height and width. Each is a pair of int32.
Box = tuple[tf.Tensor, tf.Tensor]

# TensorFlow's default DCT is a rougher one than Pillow's.
_DCT = "INTEGER_ACCURATE"
#: A JPEG may store colour at half the resolution, and the decoder interpolates it between neighbours.
#: With this many more columns on each side, a box gets the pixels that it has in the whole image.
_MARGIN = 4


def decode_tensor(content: tf.Tensor) -> tf.Tensor:
    # Despite its name, the op reads PNG and GIF too.
    return tf.io.decode_jpeg(content, channels=3, dct_method=_DCT)


def sides_of(image: tf.Tensor) -> tf.Tensor:
    """Return the height and width, without turning a photo upright."""
    if hasattr(image, "photo"):
        return image.photo.orientation.swapped(tf.shape(image.photo.pixels)[:2])
    return tf.shape(image)[:2]


def cut(image: tf.Tensor, box: Box) -> tf.Tensor:
    """Return a box of an image. A `Photo` is cut before it is turned, which is faster."""
    if hasattr(image, "photo"):
        pixels, orientation = image.photo
        return Photo(cut(pixels, orientation.locate(sides_of(image), *box)), orientation).upright()
    corner, extent = box
    part = tf.slice(image, tf.concat([corner, [0]], 0), tf.concat([extent, [3]], 0))
    return tf.ensure_shape(part, (None, None, 3))


def decode_box(
    content: tf.Tensor, choose: Callable[[tf.Tensor], Box], orientation: Orientation | None
) -> tf.Tensor:
    """Decode the box that `choose` picks from the upright image's sides. The pixels are not yet turned."""

    def stored_box(stored_sides: tf.Tensor) -> Box:
        if orientation is None:
            return choose(stored_sides)
        sides = orientation.swapped(stored_sides)
        return orientation.locate(sides, *choose(sides))

    def from_jpeg() -> tf.Tensor:
        sides = tf.io.extract_jpeg_shape(content)[:2]
        corner, extent = stored_box(sides)
        start = tf.maximum(corner - [0, _MARGIN], 0)
        stop = tf.minimum(corner + extent + [0, _MARGIN], sides)
        window = tf.concat([start, stop - start], 0)
        wider = tf.io.decode_and_crop_jpeg(content, window, channels=3, dct_method=_DCT)
        return cut(wider, (corner - start, extent))

    def from_png() -> tf.Tensor:
        whole = decode_tensor(content)
        return cut(whole, stored_box(sides_of(whole)))

    return tf.cond(tf.strings.substr(content, 0, 2) == b"\xff\xd8", from_jpeg, from_png)
