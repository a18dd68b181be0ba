"""From an index to batches of tensors. Of this package, only this and `orientation.py` load TensorFlow."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from hvdtrain.data.images import CorruptImage, for_tensorflow
from hvdtrain.data.index import Examples
from hvdtrain.data.orientation import Photo, photo_of
from hvdtrain.data.sharding import Share, rows_per_step, shares_in_turn, training_shares, validation_shares
from hvdtrain.data.stores import Files, Pixels
from hvdtrain.data.tones import Tones

log = logging.getLogger(__name__)

_Transform = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]

#: Batches made ahead of the trainer. A fixed number keeps memory flat.
_AHEAD = 2


class Batch(NamedTuple):
    images: tf.Tensor
    labels: tf.Tensor
    #: 1 for a real example, 0 for padding or a corrupt image.
    weights: tf.Tensor


def training_batches(examples: Examples, transform: _Transform, **position: Any) -> Iterator[Batch]:
    """Yield this rank's batches without end. `position` holds the options of `training_shares`.

    Each has `rows_per_step` rows. Padding and corrupt images weigh 0 and repeat real images.
    """
    shares = partial(training_shares, len(examples), **{"epoch_size": len(examples), **position})
    rows = rows_per_step(position["global_batch"], position["rank"], position["size"], position.get("slices"))
    return iter(_Batches(examples, transform, shares, rows=rows, pad=True))


def validation_batches(
    examples: Examples, transform: Callable[[tf.Tensor], tf.Tensor], *, in_turn: bool = False, **share: int
) -> Iterable[Batch]:
    """Return this rank's batches, to be iterated once per pass. `share` has `rank`, `size` and `batch`.

    The last may be short: nothing is padded, so a weight of 0 always means a corrupt image. With `in_turn`
    the ranks take the batches in turn, and it is for the caller to name corrupt images.
    """
    shares = partial(shares_in_turn if in_turn else validation_shares, len(examples), **share)
    rows, warns = share["batch"], not in_turn
    return _Batches(examples, lambda image, _: transform(image), shares, rows=rows, pad=False, warns=warns)


def decode_tensor(content: tf.Tensor) -> tf.Tensor:
    # Despite its name, the op reads PNG and GIF too. Its default DCT is a rougher one than Pillow's.
    return tf.io.decode_jpeg(content, channels=3, dct_method="INTEGER_ACCURATE")


class _Batches:
    """Python reads each step's bytes; tf.data decodes and transforms them in the background.

    Every image carries its slot in the step, so one that fails leaves a gap and never shifts a later step.
    """

    def __init__(
        self,
        examples: Examples,
        transform: _Transform,
        shares: Callable[[], Iterator[Share]],
        *,
        rows: int,
        pad: bool,
        warns: bool = True,
    ) -> None:
        self._examples = examples
        self._rows = rows
        self._pad, self._warns = pad, warns
        self._reported: set[int] = set()
        threads = tf.config.threading.get_intra_op_parallelism_threads() or os.cpu_count() or 1
        steps = partial(_read_steps, examples, shares, threads)
        self._dataset = _transform_steps(examples, steps, transform, rows, threads)

    def __iter__(self) -> Iterator[Batch]:
        for chosen, counted, slots, images in self._dataset:
            yield self._complete(chosen.numpy(), bool(counted), slots.numpy(), images)

    def _complete(self, chosen: np.ndarray, counted: bool, slots: np.ndarray, images: tf.Tensor) -> Batch:
        """Fill the rows that have no image of their own with repeats, at weight 0."""
        rows = self._rows if self._pad else len(chosen)
        good = slots[slots >= 0]
        weights = np.zeros(rows, np.float32)
        weights[good] = counted
        if self._warns and counted and len(good) < len(chosen):
            for example in np.delete(chosen, good).tolist():
                self._report(example)
        source = np.arange(rows) % len(slots)
        source[good] = np.arange(len(good))
        if len(good) < rows:
            with tf.device("CPU"):
                images = tf.gather(images, source)
        return Batch(images, tf.constant(self._examples.labels[chosen[slots[source]]]), tf.constant(weights))

    def _report(self, example: int) -> None:
        if example in self._reported:
            return
        self._reported.add(example)
        reason = self._examples.fault(example) or "it cannot be decoded"
        log.warning("Skipping the corrupt image %s: %s.", self._examples.name(example), reason)


def _read_steps(examples: Examples, shares: Callable[[], Iterator[Share]], threads: int) -> Iterator[tuple]:
    store = examples.store
    with ThreadPoolExecutor(threads, "hvdtrain-read") as pool:
        for share in shares():
            rows = examples.rows[share.examples]
            if isinstance(store, Pixels):
                contents = store.rgb(rows)
            else:
                read = partial(_read, store, examples.tones)
                parts = (map if threads == 1 else pool.map)(read, np.array_split(rows, threads))
                contents = np.array([data for part in parts for data in part], object)
            yield share.examples, share.counted, share.seeds, contents


def _read(files: Files, tones: Tones, rows: np.ndarray) -> list[bytes]:
    contents = []
    for row in rows.tolist():
        try:
            contents.append(for_tensorflow(files.read(row), tones))
        except CorruptImage:
            contents.append(b"")  # Fails in the decoder, so all corrupt images take one route.
    return contents


def _transform_steps(
    examples: Examples, steps: Callable[[], Iterator[tuple]], transform: _Transform, rows: int, threads: int
) -> tf.data.Dataset:
    store, parallel = examples.store, threads if threads > 1 else None
    if isinstance(store, Pixels):
        shape = (*store.images.shape[1:3], 3)
        stored = tf.TensorSpec((None, *shape), tf.uint8)
    else:
        stored, shape = tf.TensorSpec([None], tf.string), (64, 64, 3)

    def decode_one(slot: tf.Tensor, seed: tf.Tensor, content: tf.Tensor) -> tuple:
        image = decode_tensor(content)
        return slot, seed, photo_of(image, content) if examples.tones.turns else image

    def transform_one(slot: tf.Tensor, seed: tf.Tensor, image: Any) -> tuple:
        image = image.upright() if isinstance(image, Photo) else image
        return slot, tf.cast(transform(image, seed), tf.float32)

    def make_batch(
        chosen: tf.Tensor, counted: tf.Tensor, seeds: tf.Tensor, contents: tf.Tensor
    ) -> tf.data.Dataset:
        images = tf.data.Dataset.from_tensor_slices((tf.range(tf.size(chosen)), seeds, contents))
        if isinstance(store, Files):
            images = images.map(decode_one, parallel).ignore_errors()
        batch = images.map(transform_one, parallel).batch(rows)
        return batch.concatenate(stand_in).take(1).map(lambda *made: (chosen, counted, *made))

    # A step whose images all fail still needs a batch: it gets a grey image, in slot -1.
    grey = (-1, np.zeros(2, np.int64), np.full(shape, 128, np.uint8))
    stand_in = tf.data.Dataset.from_tensors(grey).map(transform_one).batch(1)
    signature = (
        tf.TensorSpec([None], tf.int32),
        tf.TensorSpec([], tf.bool),
        tf.TensorSpec([None, 2], tf.int64),
        stored,
    )
    options = tf.data.Options()
    options.autotune.enabled = False
    options.threading.private_threadpool_size = threads
    options.threading.max_intra_op_parallelism = 1
    dataset = tf.data.Dataset.from_generator(steps, output_signature=signature)
    return dataset.prefetch(1).flat_map(make_batch).prefetch(_AHEAD).with_options(options)
