"""Decoding every image of a data set, to find the bad ones before a run does."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from tqdm import tqdm

from hvdtrain.data.index import Examples
from hvdtrain.data.stores import Files

_CHUNK = 1024


def bad_images(examples: Examples) -> Iterator[tuple[str, str]]:
    """Yield the name of each image that training would skip, and the reason."""
    if not isinstance(examples.store, Files):
        return
    bar = tqdm(desc="Decoding", total=len(examples), unit="image", leave=False, disable=None)
    with bar, ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        for start in range(0, len(examples), _CHUNK):
            rows = range(start, min(start + _CHUNK, len(examples)))
            for row, reason in zip(rows, pool.map(examples.fault, rows), strict=True):
                if reason:
                    bar.clear()
                    yield examples.name(row), reason
            bar.update(len(rows))
