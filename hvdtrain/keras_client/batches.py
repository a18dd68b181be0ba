"""The items that an epoch's iterator yields, and the fingerprints by which ranks compare their batches."""

import zlib
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.sharing.batches import Shard, rows_of
from hvdtrain.sharing.delivery import whole_batch

#: At most about this many values of a tensor go into a batch's fingerprint.
_SAMPLED = 1 << 14


@dataclass(frozen=True)
class Turns:
    """Under `scale_up`, one step's batches: one for each rank, or fewer at the end of the data."""

    batches: list[Any]


@dataclass(frozen=True)
class Filler:
    """Under `sharded`, a filler batch with a weight of zero, for a rank whose own data have ended."""

    batch: Any


@dataclass(frozen=True)
class Held:
    """Under `hvdtrain run`, a batch of which each rank has decoded its own rows."""

    shard: Shard


def gathered(item: Any) -> Any:
    """Return the item with all its rows on this rank. Call it soon, as decoders drop old batches."""
    return whole_batch(jobs.current(), item.shard) if isinstance(item, Held) else item


def first_batch(item: Any) -> Any:
    """Return the plain batch inside an item, or the first one if the item has several."""
    return item.batches[0] if isinstance(item, Turns) else item.batch if isinstance(item, Filler) else item


def as_tensors(batch: Any) -> Any:
    """Convert the arrays that `train_on_batch` passes to tensors, and an absent optional input to None."""

    def convert(part: Any) -> Any:
        if part is None or isinstance(part, tf.experimental.Optional):
            return None
        return part if tf.is_tensor(part) else tf.convert_to_tensor(part)

    is_ready = all(isinstance(each, tf.Tensor) for each in tf.nest.flatten(batch))
    return batch if is_ready else tf.nest.map_structure(convert, batch)


def tensors_in(structure: Any) -> list[Any]:
    return list(filter(tf.is_tensor, tf.nest.flatten(structure)))


def fingerprint(parts: Any, most: int = _SAMPLED) -> tuple[int, ...]:
    """Return a checksum for each array and eager tensor, from a sample of about `most` of its values."""

    def sample(array: np.ndarray) -> int:
        values = (array.reshape(-1) if array.flags.c_contiguous else array.flat)[:: array.size // most | 1]
        return zlib.crc32(b"\0".join(values) if array.dtype == object else values.tobytes(), array.size)

    found = [each for each in tf.nest.flatten(parts) if isinstance(each, np.ndarray) or tf.is_tensor(each)]
    flat = tf.nest.flatten(found, expand_composites=True)
    return tuple(
        sample(np.asarray(v)) for v in flat if isinstance(v, np.ndarray) or v.dtype.is_numpy_compatible
    )


def without_pixels(batch: Any) -> list[Any] | None:
    """Return the parts that random augmentation does not change, or None if the batch has no labels."""
    # A script's own step may take a batch of more than three parts.
    if isinstance(batch, tuple | list) and len(batch) > 3:
        return None
    inputs, labels, weights = keras.utils.unpack_x_y_sample_weight(batch)
    exact = [each for each in tensors_in(inputs) if not (each.dtype.is_floating or each.dtype == tf.uint8)]
    shapes = [np.array([size or 0 for size in each.shape]) for each in tensors_in(inputs)]
    return None if labels is None else [labels, weights, exact, shapes]


def row_shapes(batch: Any) -> str | None:
    """Describe the shapes of one row. Batches with equal descriptions can be concatenated.

    Return None if the batch's tensors differ in their number of rows, as a graph's nodes and edges do.
    """
    tensors = [each for each in tensors_in(batch) if each.shape.rank]
    return str([each.shape[1:] for each in tensors]) if len(set(map(rows_of, tensors))) == 1 else None
