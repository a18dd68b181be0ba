"""A few numbers that tell whether an array is the one of an earlier run.

A checksum would not do. Data that a script computes may round differently on another host, and data that it
draws at random can only be compared as two samples of one source.
"""

import math
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

_CHUNK = 1 << 16
#: Each position in a chunk has its own factor, so that a projection depends on the values' order.
_FACTORS = (2 + np.cos(np.arange(_CHUNK) ** 2.0)) * np.where(np.arange(_CHUNK) % 2, 0.5, -0.5)
#: The relative error that another host's rounding may leave in each value.
_ROUNDING = 2e-6


class Summary(NamedTuple):
    #: The number of values.
    size: int
    mean: float
    deviation: float
    #: A weighted sum of all values, in which a change to any one shows. None if it is not known.
    projection: float | None


def of_arrays(data: Any, most: int | None = None) -> list[Summary]:
    """Summarize each array or tensor in a structure. With `most`, sample about that many values of each."""
    present = [each for each in keras.tree.flatten(data) if each is not None]
    return [_of_array(each, most) for each in tf.nest.flatten(present, expand_composites=True)]


def joined(first: Summary, second: Summary) -> Summary:
    """The summary of one array's values followed by the other's."""
    size = first.size + second.size
    mean = (first.size * first.mean + second.size * second.mean) / max(size, 1)
    spread = sum(each.size * (each.deviation**2 + (each.mean - mean) ** 2) for each in (first, second))
    projection = (first.projection or 0.0) + (second.projection or 0.0) * (1 + math.cos(first.size) / 2)
    return Summary(size, mean, math.sqrt(spread / max(size, 1)), projection)


def are_alike(earlier: Any, now: Any, *, exactly: bool, error: float = _ROUNDING) -> bool:
    """Whether two lists of summaries match: `exactly`, up to rounding, or else as samples of one source."""
    pairs = zip(earlier, now, strict=False)
    return len(earlier) == len(now) and all(
        _is_alike(Summary(*a), Summary(*b), exactly, error) for a, b in pairs
    )


def _is_alike(first: Summary, second: Summary, exactly: bool, error: float) -> bool:
    deviation, gap = max(first.deviation, second.deviation), abs(first.mean - second.mean)
    rounding = error * (abs(first.mean) + deviation)
    if exactly and first.projection is not None and second.projection is not None:
        moved = abs(first.projection - second.projection)
        return first.size == second.size and moved <= rounding * (1 + math.sqrt(first.size))
    fewest = min(first.size, second.size)  # A small sample proves nothing: its rows may all have one label.
    return fewest < 8 or not deviation or gap <= 8 * deviation / math.sqrt(fewest) + rounding


def _of_array(array: Any, most: int | None) -> Summary:
    total = Summary(0, 0.0, 0.0, 0.0)
    for chunk in _chunks(array, most):
        values = _as_numbers(chunk)
        mean = float(values.mean())
        deviation = math.sqrt(max(float(values @ values) / values.size - mean**2, 0))
        total = joined(total, Summary(values.size, mean, deviation, float(values @ _FACTORS[: values.size])))
    return total


def _chunks(array: Any, most: int | None) -> Iterator[np.ndarray]:
    """Yield the values in chunks, so that a memory-mapped array is read only a few rows at a time."""
    rows = array if isinstance(array, np.ndarray) else np.asarray(array)
    rows = rows.reshape(1) if rows.ndim == 0 else rows
    if most:
        rows = rows.reshape(-1)[:: rows.size // most | 1]
    step = max(1, _CHUNK * len(rows) // max(rows.size, 1))
    for start in range(0, len(rows), step):
        values = rows[start : start + step].reshape(-1)
        yield from (values[first : first + _CHUNK] for first in range(0, values.size, _CHUNK))


def _as_numbers(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "OSU":
        return np.array([zlib.crc32(repr(each).encode()) / 2**32 for each in values.tolist()])
    numbers = (values.real + values.imag if values.dtype.kind == "c" else values).astype(np.float64)
    return (
        numbers if np.isfinite(numbers.sum()) else np.nan_to_num(numbers, nan=-7.0, posinf=7.0, neginf=-7.0)
    )
