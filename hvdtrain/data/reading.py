"""Reads the images of each step from their store, ready for TensorFlow."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import numpy as np

from hvdtrain.data.conversion import PixelConversion
from hvdtrain.data.images import CorruptImage, for_tensorflow
from hvdtrain.data.index import Examples
from hvdtrain.data.sharding import Share
from hvdtrain.data.stores import Files, Pixels

T = TypeVar("T")

#: One thread keeps reading while it needs no more than the first time for each image, plus the second.
_QUICK_SECONDS, _GRACE_SECONDS = 50e-6, 1e-3


def read_steps(examples: Examples, shares: Callable[[], Iterator[Share]], threads: int) -> Iterator[tuple]:
    """Yield each share's examples, whether they count, their seeds, and their pixels or encoded bytes."""
    store = examples.store
    with ThreadPoolExecutor(threads, "hvdtrain-read") as pool:
        for share in shares():
            rows = examples.rows[share.examples]
            if isinstance(store, Pixels):
                contents = store.rgb(rows)
            else:
                read = partial(_read, store, examples.conversion)
                contents = np.array(map_rows(read, rows, pool, threads), object)
            yield share.examples, share.counted, share.seeds, contents


def map_rows(read: Callable[[int], T], rows: np.ndarray, pool: Executor, threads: int) -> list[T]:
    """Call `read` for each row: in this thread while that is quick, and in the pool's from then on.

    Threads that read cached files do little but pass the GIL around, at every system call. They gain
    where they wait for a disk or a network, or where Pillow must decode the images.
    """
    contents, deadline = [], time.perf_counter() + _GRACE_SECONDS
    for row in rows.tolist():
        contents.append(read(row))
        deadline += _QUICK_SECONDS
        if threads > 1 and time.perf_counter() > deadline:
            parts = np.array_split(rows[len(contents) :], threads)
            for part in pool.map(lambda some: [read(each) for each in some.tolist()], parts):
                contents += part
            break
    return contents


def _read(files: Files, conversion: PixelConversion, row: int) -> bytes:
    try:
        return for_tensorflow(files.read(row), conversion)
    except CorruptImage:
        return b""  # This fails in the decoder, so all corrupt images are handled in one place.
