"""`shard`, which gives each rank an equal share of a data set."""

import math
import threading
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.cluster.world import agreed
from hvdtrain.errors import InputError
from hvdtrain.job.sync import SyncPriority
from hvdtrain.patches import pipelines, probes
from hvdtrain.patches.keras_classes import classes, package_of

#: A row's checksum covers at most this many of its values, evenly spaced.
_SAMPLED_COLUMNS = 16
#: A memory map is read in full only if the ranks differ in a sample of about this many rows.
_SAMPLED_ROWS = 64
_UNEQUAL_ORDER = (
    "shard needs its data in the same order on every rank, but {}, so some examples would be seen twice and "
    "others never. Shuffle after shard, or with one seed on all ranks, as in dataset.shuffle(n, seed=0), "
    "image_dataset_from_directory(..., seed=0) or np.random.default_rng(0)"
)


def shard(data: Any) -> Any:
    """Return this rank's share: every `size()`th element, and equally many on every rank.

    `data` is a `tf.data.Dataset`, a `PyDataset` or `Sequence`, an array, a list of examples, or a tuple or
    dict of arrays. It must have the same order on all ranks, so shuffle afterwards, or with a seed. The last
    elements, fewer than `size()`, are left out.
    """
    rank, size = jobs.rank(), jobs.size()
    if isinstance(data, keras.utils.PyDataset):
        return _SharedBatches(data, rank, size)
    if isinstance(data, classes("utils.Sequence")):  # Keras 2 takes only a subclass of its own class.
        base = package_of(data, "utils.Sequence").utils.Sequence
        return type("SharedBatches", (_SharedSequence, base), {})(data, rank, size)
    if isinstance(data, tf.data.Dataset):
        if _can_compare():
            probes.check(probes.SCRIPT_PROBES)
            seeds, arrays = pipelines.order_of(data)
            _check_order(seeds, {"rows": arrays})
        return _shard_dataset(data, rank, size)
    parts = []

    def cut(part: Any) -> Any:
        if isinstance(part, Mapping):
            return {key: cut(value) for key, value in part.items()}
        if isinstance(part, tuple):
            return tuple(map(cut, part))
        if isinstance(part, list) and part and getattr(part[0], "shape", ()) != ():
            raise TypeError(
                "shard cannot tell a list of inputs from a list of examples: pass a tuple, or stack them"
            )
        parts.append(part)
        return part[rank : _kept(len(part), size) : size]

    share = cut(data)
    if len(lengths := set(map(len, parts))) > 1:
        raise ValueError(f"shard needs arrays of one length, and got {sorted(lengths)}")
    if _can_compare():
        _check_order([], {"rows": parts})
    return share


class _SharedSequence:
    def __init__(self, whole: Any, rank: int, size: int) -> None:
        self._whole, self._rank, self._size = whole, rank, size
        self.num_batches  # noqa: B018  This raises at once if there are fewer batches than ranks.
        self._order: list[int] | None = None
        self._check_new_order()

    def on_epoch_end(self) -> None:
        self._whole.on_epoch_end()
        self._check_new_order()

    def _check_new_order(self) -> None:
        """Compare the arrays and lists that the data set holds, if they have changed, as after a shuffle."""
        if _can_compare():
            held = dict(_held_by(self._whole, type(self._whole).__name__))
            if (order := list(map(_order_checksum, held.values()))) != self._order:
                self._order = order
                _check_order([], {f"rows of {name}": [rows] for name, rows in held.items()})

    @property
    def num_batches(self) -> int | None:
        return len(self)

    def __len__(self) -> int:
        return _kept(len(self._whole), self._size) // self._size

    def __getitem__(self, index: int) -> Any:
        if index >= (self.num_batches or math.inf):
            raise IndexError(index)
        return self._whole[index * self._size + self._rank]


class _SharedBatches(_SharedSequence, keras.utils.PyDataset):
    def __init__(self, whole: keras.utils.PyDataset, rank: int, size: int) -> None:
        keras.utils.PyDataset.__init__(self, whole.workers, whole.use_multiprocessing, whole.max_queue_size)
        super().__init__(whole, rank, size)

    def on_epoch_begin(self) -> None:
        self._whole.on_epoch_begin()
        self._check_new_order()

    @property
    def num_batches(self) -> int | None:
        count = self._whole.num_batches
        return None if count is None else _kept(count, self._size) // self._size


def _held_by(value: Any, name: str, depth: int = 3) -> Iterator[tuple[str, Any]]:
    """Yield the arrays, lists and tables among a data set's attributes, with their names."""
    if isinstance(value, list) or (_is_array(value) and len(value.shape)):
        yield name, value
    elif depth:
        if isinstance(value, (keras.utils.PyDataset, *classes("utils.Sequence"))):
            value = vars(value)
        members = enumerate(value if isinstance(value, tuple) else ())
        for key, member in list(value.items() if isinstance(value, dict) else members):
            yield from _held_by(member, f"{name}.{key}", depth - 1)


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | tf.Tensor) or hasattr(type(value), "iloc")  # pandas has `iloc`.


def _can_compare() -> bool:
    in_script = tf.executing_eagerly() and threading.current_thread() is threading.main_thread()
    return in_script and jobs.current().checks_replicas


def _check_order(seeds: list[tuple[int, int]], groups: dict[str, list[Any]]) -> None:
    """Raise on all ranks if the shuffle seeds, or any group of arrays, show that the ranks' orders differ.

    A data set's elements are not compared, because reading them can have side effects, and because random
    augmentation would make them differ anyway.
    """
    job = jobs.current()
    if not job.synchronizer.sync("hvd.shard()", priority=SyncPriority.OPTIONAL).full:
        return
    own = {name: list(map(_order_checksum, arrays)) for name, arrays in groups.items()}
    all_seeds, orders = zip(*job.world.allgather((tuple(seeds), own)), strict=True)
    if any((0, 0) in each for each in all_seeds):
        raise agreed(InputError(_UNEQUAL_ORDER.format("it is shuffled with no seed")))
    if len(set(all_seeds)) > 1:
        raise agreed(InputError(_UNEQUAL_ORDER.format("each rank has shuffled it with another seed")))
    for name, first in orders[0].items():
        if all(name in each for each in orders) and any(each[name] != first for each in orders):
            contents = tuple(zlib.crc32(np.sort(_row_checksums(each)).data) for each in groups[name])
            if len(set(job.world.allgather(contents))) == 1:
                cause = f"each rank has the same {name} in another order"
                raise agreed(InputError(_UNEQUAL_ORDER.format(cause)))


def _order_checksum(part: Any) -> int:
    if isinstance(part, np.memmap):
        part = part[:: len(part) // _SAMPLED_ROWS or 1]
    return zlib.crc32(_row_checksums(part).data)


def _brief(example: Any) -> Any:
    """Return an example with a few values in place of each array, whose text would be slow to make."""
    if isinstance(example, np.ndarray | tf.Tensor):
        array = np.asarray(example)
        return array.flat[:: array.size // _SAMPLED_COLUMNS or 1].tolist()
    if isinstance(example, dict):
        return {key: _brief(value) for key, value in example.items()}
    return list(map(_brief, example)) if isinstance(example, tuple) else example


def _row_checksums(part: Any) -> np.ndarray:
    """Return a checksum for each row, or none if `part` is neither an array nor a list."""
    if isinstance(part, list):
        return np.array([zlib.crc32(repr(_brief(each)).encode()) for each in part], np.uint64)
    if not _is_array(part):
        return np.empty(0, np.uint64)
    array = np.asarray(part)
    if array.dtype.kind not in "biuf":
        return _row_checksums(array.tolist())
    width = math.prod(array.shape[1:])
    places = np.arange(0, width, -(-width // _SAMPLED_COLUMNS) or 1)
    columns = np.unravel_index(places, array.shape[1:] or (1,))
    index: Any = (slice(None), *columns)
    sample = (array if array.ndim > 1 else array[:, None])[index].astype(np.float64)
    return np.ascontiguousarray(
        sample.view(np.uint64) @ np.arange(1, 2 * sample.shape[1], 2, dtype=np.uint64)
    )


def _shard_dataset(data: tf.data.Dataset, rank: int, size: int) -> tf.data.Dataset:
    length = int(data.cardinality())
    if length >= 0:
        return data.take(_kept(length, size)).shard(size, rank)
    if length == tf.data.INFINITE_CARDINALITY:
        return data.shard(size, rank)

    # The length is unknown. Read windows of one element for each rank, and drop an incomplete last window, so
    # that all ranks get equally many.
    def own(*group: Any) -> tf.data.Dataset:
        parts = group if isinstance(data.element_spec, tuple) else group[0]
        return tf.data.Dataset.zip(parts).skip(rank).take(1)

    return data.window(size, drop_remainder=True).flat_map(tf.autograph.experimental.do_not_convert(own))


def _kept(length: int, size: int) -> int:
    if length < size:
        raise ValueError(f"cannot shard {length} elements over {size} ranks")
    return length - length % size
