"""Adds up the rows that share an index, with the same result on every rank.

Threads add repeated rows in any order, and floating-point sums depend on their order.
"""

import tensorflow as tf

from hvdtrain.patches import compat

#: Each term is stored with 40 bits of precision, relative to the largest term of its sum. That leaves room in
#: 64 bits for 4 million terms.
_FIXED_POINT = 2.0**40


def sum_in_any_order(rows: tf.Tensor, segments: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """Compute `unsorted_segment_sum` in fixed point, where the order of the terms does not matter.

    Unlike the CPU's kernel, this stays on a GPU, and XLA can compile it.
    """
    wide = tf.cast(rows, tf.float64)
    largest = tf.maximum(tf.math.unsorted_segment_max(tf.abs(wide), segments, count), 0)
    scale = tf.gather(largest, tf.maximum(segments, 0))
    terms = tf.cast(tf.math.divide_no_nan(wide, scale) * _FIXED_POINT, tf.int64)
    exact = tf.cast(tf.math.unsorted_segment_sum(terms, segments, count), tf.float64) / _FIXED_POINT * largest
    plain = tf.math.unsorted_segment_sum(rows, segments, count)
    return tf.where(tf.math.is_finite(plain), tf.cast(exact, rows.dtype), plain)


def merged(slices: tf.IndexedSlices, *, on_gpu: bool) -> tf.IndexedSlices:
    """Return the same gradient with repeated rows added up. Any repeats that remain are zeros."""
    if not (on_gpu or compat.in_xla()):
        indices, places = tf.unique(slices.indices)
        values = tf.math.unsorted_segment_sum(slices.values, places, tf.size(indices))
        return tf.IndexedSlices(values, indices, slices.dense_shape)
    # Keep the number of rows, so that XLA need not compile again and the host need not wait for a count.
    ordered = tf.sort(slices.indices)
    places = tf.searchsorted(ordered, slices.indices)
    return tf.IndexedSlices(
        sum_in_any_order(slices.values, places, tf.size(ordered)), ordered, slices.dense_shape
    )
