"""Each rank's slice of a batch that all ranks hold, and the check that they do hold the same one."""

from typing import Any

import keras
import tensorflow as tf

from hvdtrain.cluster.world import agreed
from hvdtrain.data.sharding import slice_of
from hvdtrain.errors import InputError
from hvdtrain.horovod_api import session as sessions
from hvdtrain.parallel import balance

#: At most about this many values of a tensor go into a batch's fingerprint.
_SAMPLED = 1 << 14
#: Only the slices' proportions count, and their product with a batch's size must fit 32 bits.
_FINEST = 4096
_MISMATCH = (
    "the ranks have different batches, so they cannot share them. Under distribute every rank passes all of "
    "the data, in the same order: call keras.utils.set_random_seed(0) before making the data, or give each "
    "shuffle and random label one seed, as in dataset.shuffle(n, seed=0). If each rank is meant to have its "
    "own data, pass sharded=True to distribute"
)


def as_tensors(batch: Any) -> Any:
    """`train_on_batch` passes arrays, and an optional input that is absent comes as an empty Optional."""

    def convert(part: Any) -> Any:
        if part is None or isinstance(part, tf.experimental.Optional):
            return None
        return part if tf.is_tensor(part) else tf.convert_to_tensor(part)

    return tf.nest.map_structure(convert, batch)


def rows_in(batch: Any) -> Any:
    """A number if it is known now, and else a tensor."""
    first = next(each for each in _tensors(batch) if each.shape.rank != 0)
    return _rows(first) if first.shape[0] is None else first.shape[0]


def own_slice(batch: Any, slices: list[int] | None = None) -> tuple[Any, Any]:
    """Return this rank's slice, and how many rows of it count. A rank with none borrows one."""
    total = rows_in(batch)
    if slices and sum(slices) > _FINEST:
        slices = balance.in_proportion(slices, _FINEST, 1)
    start, end = slice_of(total, sessions.rank(), slices or [1] * sessions.size())
    counted = end - start
    stop = start + (tf.maximum if tf.is_tensor(counted) else max)(counted, 1)

    def cut(part: Any) -> Any:
        if not tf.is_tensor(part) or part.shape.rank == 0:
            return part
        if isinstance(total, int) and part.shape[0] not in (None, total):
            return part  # It does not have a row for each example.
        if not isinstance(part, tf.SparseTensor):
            return (
                part[start:stop] if isinstance(total, int) else _rows_if_per_example(part, start, stop, total)
            )
        corner = tf.one_hot(0, part.shape.rank, tf.cast(start, tf.int64))
        sliced = tf.sparse.slice(
            part, corner, tf.concat([[tf.cast(stop - start, tf.int64)], part.dense_shape[1:]], 0)
        )
        sliced.set_shape([None, *part.shape[1:]])
        return sliced

    return tf.nest.map_structure(cut, batch), counted


def fingerprinted(batch: Any) -> list[tf.Tensor]:
    """What must be the same on all ranks. Inputs may be augmented, so they count only without labels."""
    inputs, labels, _ = keras.utils.unpack_x_y_sample_weight(batch)
    parts = tf.nest.flatten(_tensors(labels) or _tensors(inputs), expand_composites=True)
    flat = (tf.reshape(part, [-1]) for part in parts)
    return [part[:: tf.size(part) // _SAMPLED + 1] for part in flat]


def batch_mismatch_error() -> Exception:
    return agreed(InputError(_MISMATCH))


def _rows_if_per_example(part: Any, start: Any, stop: Any, total: Any) -> Any:
    fits = _rows(part) == total
    return part[tf.where(fits, start, 0) : tf.where(fits, stop, _rows(part))]


def _rows(tensor: Any) -> tf.Tensor:
    return tensor.nrows(tf.int32) if isinstance(tensor, tf.RaggedTensor) else tf.shape(tensor)[0]


def _tensors(structure: Any) -> list[Any]:
    return list(filter(tf.is_tensor, tf.nest.flatten(structure)))
