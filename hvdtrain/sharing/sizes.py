"""Sizes that may be unknown until the step runs, such as the number of rows or the length of a text.

A size is a number, or a number times some symbols. That is enough to follow the rows through a reshape from
[rows, length, 64] to [rows * length, 64] and back. None stands for a result that has no such form.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

#: What a size is taken to be, for estimates of work and bytes, when nothing is known about it.
_USUAL_SIZE = 16


@dataclass(frozen=True, eq=False)
class Symbol:
    #: The size in the first batch, or a guess. It affects only speed, and never a result.
    estimate: int
    is_rows: bool = False


@dataclass(frozen=True)
class Product:
    factor: int
    #: In a fixed order, so that equal products compare as equal.
    symbols: tuple[Symbol, ...]


class RowCount(int):
    """The batch's number of rows, when it is static.

    The type tells it apart from a size that is equal by chance, such as a layer's width.
    """


Size: TypeAlias = int | Product
#: The sizes of a tensor's axes.
Dims: TypeAlias = tuple[Size | None, ...]


def symbol(estimate: int = _USUAL_SIZE, *, is_rows: bool = False) -> Product:
    """Return a new unknown size, which equals no other."""
    return Product(1, (Symbol(estimate, is_rows),))


def multiply(first: Size | None, second: Size | None) -> Size | None:
    if first is None or second is None:
        return None
    if first == 1 or second == 1:
        return second if first == 1 else first
    (a, ours), (b, theirs) = _parts(first), _parts(second)
    return _product(a * b, (*ours, *theirs))


def product(sizes: Iterable[Size | None]) -> Size | None:
    start: Size | None = 1
    return reduce(multiply, sizes, start)


def divide(first: Size | None, second: Size | None) -> Size | None:
    """The quotient, if the division is known to leave no remainder."""
    if first is None or second is None or second == 0:
        return None
    (a, ours), (b, theirs) = _parts(first), _parts(second)
    left = list(ours)
    for each in theirs:
        if each not in left:
            return None
        left.remove(each)
    return None if a % b else _product(a // b, left)


def add(first: Size | None, second: Size | None) -> Size | None:
    if first is None or second is None:
        return None
    if first == 0 or second == 0:
        return second if first == 0 else first
    (a, ours), (b, theirs) = _parts(first), _parts(second)
    return _product(a + b, ours) if ours == theirs else None


def subtract(first: Size | None, second: Size | None) -> Size | None:
    return add(first, multiply(second, -1))


def counts_rows(size: Size | None) -> bool:
    """Whether this size is known to come from the number of rows."""
    if isinstance(size, Product):
        return any(each.is_rows for each in size.symbols)
    return isinstance(size, RowCount)


def estimate(size: Size | None) -> int:
    if size is None:
        return _USUAL_SIZE
    factor, symbols = _parts(size)
    return factor * math.prod(each.estimate for each in symbols)


def _parts(size: Size) -> tuple[int, tuple[Symbol, ...]]:
    return (size.factor, size.symbols) if isinstance(size, Product) else (size, ())


def _product(factor: int, symbols: Iterable[Symbol]) -> Size:
    ordered = tuple(sorted(symbols, key=id))
    return Product(factor, ordered) if ordered and factor else factor
