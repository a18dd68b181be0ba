"""How tensors are cut into buckets, and where each value lies in one flat array of all buckets.

The position of a value is the same on every rank.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from hvdtrain.exchange.formats import BLOCK

# All sizes are numbers of values, not of bytes.
SMALL = 1024  # a smaller tensor is never compressed
LARGE = 1 << 18  # from here up, a tensor is sent from where it lies instead of being packed
# A large tensor is split into buckets of at most this size. The size grows by as much again for each further
# `_RANKS_PER_BUCKET` ranks.
BUCKET = 1 << 19
# Each rank sums a part of each bucket, so with many ranks a bucket must be larger to keep the messages from
# becoming tiny.
_RANKS_PER_BUCKET = 16
_MOST_BUCKETS_IN_ONE = 16
FEWEST = 1 << 15  # below this, a bucket's fixed costs outweigh its overlap
ALIGNMENT = 16  # TensorFlow slices a buffer without copying only at multiples of 64 bytes


@dataclass(frozen=True)
class Piece:
    """A range of one flattened tensor."""

    tensor: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Bucket:
    """Pieces that travel together, and their place in a flat array of all buckets."""

    index: int
    pieces: tuple[Piece, ...]
    offset: int
    size: int
    coded: bool
    checked: int  # How many of the first values must be finite. That is all of them except the controls.

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + self.size)


def divide(count: int, parts: int) -> list[slice]:
    """Cut `range(count)` into consecutive parts whose sizes differ by at most one."""
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def ring_share(count: int, rank: int, ranks: int) -> int:
    """How many values a rank sends in a ring's allreduce of `count` values."""
    own = divide(count, ranks)[rank]
    return count + (ranks - 2) * (own.stop - own.start)


def aligned_zeros(size: int) -> np.ndarray:
    padded = np.zeros(size + ALIGNMENT, np.float32)
    skip = -(padded.ctypes.data // padded.itemsize) % ALIGNMENT
    return padded[skip : skip + size]


class Layout:
    """The buckets, in the order in which they are sent.

    The controls are a few extra numbers that are summed with the gradients, such as the loss and a stop flag.
    They count as one more tensor, the last.

    When compressing, only a tensor's whole blocks are coded, so that no block spans two tensors or holds
    padding. What is left over travels in fp32 in the last bucket, with the small tensors.

    `scale` multiplies `LARGE` and `BUCKET`. If `overlaps` is false, nothing is gained by sending early, so
    small tensors are packed into full-sized buckets.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        controls: int,
        *,
        compress: bool,
        ranks: int = 1,
        scale: int = 1,
        overlaps: bool = True,
    ) -> None:
        self._large, self._bucket = scale * LARGE, scale * BUCKET
        self.sizes = [*sizes, controls]
        self.buckets: list[Bucket] = []
        self.size = 0
        merged = max(min(math.ceil(ranks / _RANKS_PER_BUCKET), _MOST_BUCKETS_IN_ONE), scale)
        # A small model still gets a few buckets, so that most of it leaves under backprop.
        full = min(max(sum(sizes) // 4, FEWEST), self._bucket) if overlaps else self._bucket
        self._cut(compress, full, BUCKET * merged)

        # A large tensor's buckets are adjacent, so that its sum can be read where it was decoded.
        # `copies` lists the (source, target) ranges to copy before each tensor lies whole at its offset.
        self.offsets = [0] * len(self.sizes)
        self.copies: list[tuple[slice, slice]] = []
        for piece, at in self.placed():
            size = self.sizes[piece.tensor]
            if piece.start == 0:
                in_place = piece.stop == size or size >= self._large
                self.offsets[piece.tensor] = at.start if in_place else self._reserve(size)
            target = self.offsets[piece.tensor] + piece.start
            if target != at.start:
                self.copies.append((at, slice(target, target + piece.size)))

    def placed(self, *, only_coded: bool = False) -> Iterator[tuple[Piece, slice]]:
        """Every piece with its range in the flat array. A tensor's pieces come in their own order."""
        for bucket in self.buckets:
            at = bucket.offset
            for piece in bucket.pieces if bucket.coded or not only_coded else ():
                yield piece, slice(at, at + piece.size)
                at += piece.size

    def stages(self) -> list[list[Bucket]]:
        """The buckets, grouped by the moment of backprop at which they can leave."""
        last = max((index for index, size in enumerate(self.sizes[:-1]) if size), default=0)
        groups = groupby(self.buckets, lambda bucket: min(bucket.pieces[-1].tensor, last))
        return [list(stage) for _, stage in groups]

    def split(self, residual: np.ndarray) -> list[np.ndarray]:
        """Turn a flat residual into one array per tensor, a form that any other layout can load."""
        arrays = [np.zeros(size, np.float32) for size in self.sizes[:-1]]
        for piece, at in self.placed(only_coded=True):
            arrays[piece.tensor][piece.start : piece.stop] = residual[at]
        return arrays

    def join(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """The reverse of `split`."""
        residual = np.zeros(self.size, np.float32)
        for piece, at in self.placed(only_coded=True):
            residual[at] = arrays[piece.tensor].ravel()[piece.start : piece.stop]
        return residual

    def _cut(self, compress: bool, full: int, longest: int) -> None:
        packed: list[Piece] = []
        rest: list[Piece] = []
        for tensor, size in enumerate(self.sizes[:-1]):
            body = size if not compress else size - size % BLOCK if size >= SMALL else 0
            if body < size:
                rest.append(Piece(tensor, body, size))
            if size >= self._large:
                offset = self._reserve(size)
                for part in divide(math.ceil(body / BLOCK), math.ceil(body / longest)):
                    piece = Piece(tensor, part.start * BLOCK, min(part.stop * BLOCK, body))
                    self._add([piece], compress, offset + piece.start)
            elif body:
                packed.append(Piece(tensor, 0, body))
                if sum(piece.size for piece in packed) >= full:
                    self._add(packed, compress)
                    packed = []
        if compress:
            self._add(packed, True)
        else:
            rest = packed
        controls = Piece(len(self.sizes) - 1, 0, self.sizes[-1])
        self._add([*rest, controls] if controls.size else rest, False, unchecked=controls.size)

    def _add(self, pieces: list[Piece], coded: bool, offset: int | None = None, unchecked: int = 0) -> None:
        if size := sum(piece.size for piece in pieces):
            offset = self._reserve(size) if offset is None else offset
            self.buckets.append(
                Bucket(len(self.buckets), tuple(pieces), offset, size, coded, size - unchecked)
            )

    def _reserve(self, size: int) -> int:
        offset = self.size
        self.size += math.ceil(size / ALIGNMENT) * ALIGNMENT
        return offset
