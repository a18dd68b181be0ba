"""Takes a batch's rows straight from the script's arrays, of which Keras would first make a copy."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.patches import fit_internals

#: Below this size, Keras's copy costs less than our call into Python for each batch would.
_LEAST_BYTES = 1 << 26


def dataset_of(adapter: Any) -> tf.data.Dataset:
    """The batches that Keras's adapter gives, in the same order."""
    given = fit_internals.arrays_of(adapter)
    arrays = keras.tree.flatten(given)
    is_plain = all(isinstance(each, np.ndarray) and each.dtype.kind in "biuf" for each in arrays)
    if not is_plain or sum(each.nbytes for each in arrays) < _LEAST_BYTES:
        return adapter.get_tf_dataset()
    empty = fit_internals.as_sliced(keras.tree.map_structure(lambda each: each[:0], given))
    types = [tf.as_dtype(each.dtype) for each in keras.tree.flatten(empty)]

    def rows(indices: np.ndarray) -> list[np.ndarray]:
        return [np.asarray(x[indices], dtype.as_numpy_dtype) for x, dtype in zip(arrays, types, strict=True)]

    @tf.autograph.experimental.do_not_convert
    def batch(indices: tf.Tensor) -> Any:
        parts = tf.nest.flatten(tf.numpy_function(rows, [indices], types, stateful=False))
        shapes = (indices.shape.concatenate(each.shape[1:]) for each in arrays)
        return keras.tree.pack_sequence_as(empty, list(map(tf.ensure_shape, parts, shapes)))

    indices = fit_internals.dataset_with_arrays(adapter, np.arange(len(arrays[0])))
    return indices.map(batch).prefetch(2)
