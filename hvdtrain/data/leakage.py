"""Leaves out the validation images that are copies of training images, as they make the scores too good.

A copy has the same class and the same bytes, under any name. Reading a whole data set would be slow, so
cheap keys come first, and each key is computed only for the images that the one before could not tell apart.
"""

import hashlib
import os
import zlib
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from hvdtrain.data.images import CorruptImage, opened
from hvdtrain.data.index import Dataset, Examples
from hvdtrain.data.reading import map_rows
from hvdtrain.data.stores import Files, Pixels

#: For a store, a function from a row to a number that copies share. It is 0 if the image cannot be read.
Key = Callable[[Any], Callable[[int], int]]

_THREADS, _ROWS_AT_ONCE, _MIDDLE_BYTES = 16, 20_000, 1024
#: An odd number, whose multiples spread the labels over the range of the keys.
_LABEL_FACTOR = np.uint64(0x9E3779B97F4A7C15)


def without_copies(data: Dataset) -> Dataset:
    """Return the data set without the copies in its validation set, and with a note that counts them."""
    if not len(copies := _find_copies(data.train, data.val)):
        return data
    note = (
        f"{len(copies):,} of {len(data.val):,} validation images, such as {data.val.name(copies[0])}, are "
        "copies of training images, and are left out of validation."
    )
    val = data.val.select(np.delete(np.arange(len(data.val)), copies))
    return replace(data, val=val, val_with_copies=data.val, notes=(note, *data.notes))


def _find_copies(train: Examples, val: Examples) -> np.ndarray:
    """Return the numbers of the validation examples that are copies."""
    keys = _KEYS_OF_FILES if isinstance(val.store, Files) else _KEYS_OF_PIXELS
    class_sizes, suspects = np.bincount(train.labels), np.arange(len(val))
    with ThreadPoolExecutor(_THREADS, "hvdtrain-compare") as pool:
        for key in keys:
            of_val = _keys(key, val.select(suspects), pool)
            if not of_val.any():
                return suspects[:0]
            of_train = _keys(key, train, pool)
            matches = np.isin(of_train, of_val[of_val != 0])
            train, of_train = train.select(matches), of_train[matches]
            suspects, of_val = suspects[found := np.isin(of_val, of_train)], of_val[found]
    # A class that is one picture throughout, such as a blank frame, has no other picture to validate on.
    distinct, first, counts = np.unique(of_train, return_index=True, return_counts=True)
    is_whole_class = (counts > 1) & (counts == class_sizes[train.labels[first]])
    return suspects[~np.isin(of_val, distinct[is_whole_class])]


def _keys(key: Key, examples: Examples, pool: Executor) -> np.ndarray:
    """Return each example's key combined with its label, or 0 for an image that cannot be read."""
    keys, of_row = np.zeros(len(examples), np.uint64), key(examples.store)
    starts = range(0, len(keys), _ROWS_AT_ONCE)
    for start in tqdm(starts, "Looking for copies", unit="block", delay=2, leave=False, disable=None):
        block = slice(start, start + _ROWS_AT_ONCE)
        keys[block] = map_rows(of_row, examples.rows[block], pool, _THREADS)
    return np.where(keys != 0, keys + examples.labels.astype(np.uint64) * _LABEL_FACTOR, keys)


def _sizes(files: Files) -> Callable[[int], int]:
    size = files.size_finder()
    return lambda row: max(size(row), 0)


def _middle(files: Files, row: int) -> int:
    """Uncompressed images often all have one size. A piece from the middle tells most of them apart."""
    try:
        if files.is_packed(row):
            data = files.read(row)
            return 1 + zlib.crc32(data[len(data) // 2 :][:_MIDDLE_BYTES])
        descriptor = os.open(files.name(row), os.O_RDONLY | os.O_NONBLOCK)
        try:
            return 1 + zlib.crc32(os.pread(descriptor, _MIDDLE_BYTES, os.fstat(descriptor).st_size // 2))
        finally:
            os.close(descriptor)
    except (OSError, CorruptImage):
        return 0


def _contents(files: Files, row: int) -> int:
    try:
        opened(data := files.read(row))
    except Exception:  # A file that is not an image stays in the set, to be reported as corrupt.
        return 0
    return _hash(data)


def _pixels(pixels: Pixels, row: int) -> int:
    return _hash(pixels.images[row].tobytes())


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8]) | 1


_KEYS_OF_FILES: list[Key] = [
    _sizes,
    lambda files: partial(_middle, files),
    lambda files: partial(_contents, files),
]
_KEYS_OF_PIXELS: list[Key] = [lambda pixels: partial(_pixels, pixels)]
