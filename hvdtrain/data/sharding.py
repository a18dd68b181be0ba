"""Which examples a rank takes at each step: a pure function of the seed and the position in the data."""

import itertools
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np


class Share(NamedTuple):
    """One rank's part of a step."""

    examples: np.ndarray
    #: Two integers per example, for its augmentation.
    seeds: np.ndarray
    #: False if the batch has no example for this rank. It then gets other ranks' examples as padding.
    counted: bool


def training_shares(
    count: int,
    *,
    rank: int,
    size: int,
    global_batch: int,
    seed: int,
    epoch: int,
    consumed: int,
    epoch_size: int,
    slices: Sequence[int] | None = None,
) -> Iterator[Share]:
    """Yield a rank's share of every step from `(epoch, consumed)` on, without end.

    The data is an endless chain of permutations, or sweeps, which epochs cut into lengths of `epoch_size`.
    The ranks share a step equally, or in proportion to `slices`.
    """

    @lru_cache(maxsize=2)
    def sweep(number: int) -> tuple[np.ndarray, int]:
        # RandomState's stream is frozen, so hosts and later runs agree whatever their NumPy.
        random = np.random.RandomState([seed & 0xFFFFFFFF, (seed >> 32) & 0xFFFFFFFF, number])
        order = np.arange(count, dtype=np.int32)
        random.shuffle(order)
        return order, int(random.randint(2**31))

    def take(start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        examples = np.empty(stop - start, np.int32)
        seeds = np.empty((stop - start, 2), np.int64)
        for number in range(start // count, (stop - 1) // count + 1):
            order, key = sweep(number)
            first, last = max(start, number * count), min(stop, (number + 1) * count)
            examples[first - start : last - start] = order[first - number * count : last - number * count]
            seeds[first - start : last - start, 0] = key
        # Spread out, so that a transform's `seed + 1` is not the next example's seed.
        seeds[:, 1] = examples.astype(np.int64) * 0x9E3779B1 % 2**31
        return examples, seeds

    for current in itertools.count(epoch):
        end = (current + 1) * epoch_size
        for start in range(current * epoch_size + (consumed if current == epoch else 0), end, global_batch):
            length = min(global_batch, end - start)
            first, last = slice_of(length, rank, slices) if slices else even_slice(length, rank, size)
            if not (counted := first < last):
                first, last = 0, min(length, rows_per_step(global_batch, rank, size, slices))
            yield Share(*take(start + first, start + last), counted)


def validation_shares(count: int, *, rank: int, size: int, batch: int) -> Iterator[Share]:
    """Yield a rank's batches of one pass. Over the ranks, each example comes exactly once."""
    first, last = even_slice(count, rank, size)
    return _in_order(range(first, last, batch), batch)


def shares_in_turn(count: int, *, rank: int, size: int, batch: int) -> Iterator[Share]:
    """Yield a rank's batches of one pass, where consecutive batches go to consecutive ranks."""
    return _in_order(range(rank * batch, count, size * batch), batch)


def _in_order(starts: range, batch: int) -> Iterator[Share]:
    for start in starts:
        examples = np.arange(start, min(start + batch, starts.stop), dtype=np.int32)
        yield Share(examples, np.zeros((len(examples), 2), np.int64), True)


def rows_per_step(global_batch: int, rank: int, size: int, slices: Sequence[int] | None) -> int:
    return max(slices[rank], 1) if slices else -(-global_batch // size)


def slice_of(length: Any, rank: int, slices: Sequence[int]) -> tuple[Any, Any]:
    """Where a rank's rows start and stop, in a batch of any length. That may be a tensor."""
    return length * sum(slices[:rank]) // sum(slices), length * sum(slices[: rank + 1]) // sum(slices)


def even_slice(length: int, rank: int, size: int) -> tuple[int, int]:
    each, extra = divmod(length, size)
    first = rank * each + min(rank, extra)
    return first, first + each + (rank < extra)
