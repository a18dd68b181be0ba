"""A batch as one rank holds it: which of its tensors have rows, and which rows are this rank's."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from hvdtrain.cluster import World
from hvdtrain.patches import compat


class Supply(NamedTuple):
    """Says how the workers get their rows under `hvdtrain run`.

    By default, rank 0 cuts each worker's rows out of the whole batch and sends them.
    """

    #: Whether later batches will have the same rows, so that the workers' hosts should cache them.
    are_cacheable: bool = False
    #: Each rank's own batch, under `scale_up`. If there are more ranks than batches, the rest get the last
    #: one.
    batches: Sequence[Any] = ()
    #: Set if each rank has loaded its own rows. It returns the batch, of which only the calling rank's rows
    #: are used.
    held: Callable[[], Any] | None = None
    #: A `workers.rows.SentAhead`, if the rows were already sent during the previous step.
    ahead: Any = None


class Shard(NamedTuple):
    """A batch, or this rank's part of it."""

    #: The first row of each rank, followed by the total number of rows.
    edges: tuple[int, ...]
    #: For each leaf of the batch, its number of rows divided by the batch's. 0 means that it is not split.
    multiples: tuple[int, ...]
    #: The batch with only this rank's rows in the leaves that are split.
    own: Any
    #: The whole batch, unless this rank has only its own rows.
    whole: Any = None
    #: Whether `own` is a batch by itself, which cannot be joined to the other ranks'.
    is_unjoined: bool = False
    supply: Supply = Supply()


def tensors_of(batch: Any) -> list[tf.Tensor]:
    """Flatten a batch as a traced function does, with ragged and sparse tensors as their components."""
    leaves = tf.nest.flatten(batch)
    if all(isinstance(each, tf.Tensor) for each in leaves):  # Looking for composites is slow.
        return leaves
    return [each for each in tf.nest.flatten(batch, expand_composites=True) if each is not None]


def rows_of(leaf: Any) -> int | None:
    """Count the rows of a dense, ragged or sparse eager tensor. Return None for a scalar or a non-tensor."""
    if isinstance(leaf, tf.RaggedTensor):
        return int(leaf.nrows())
    if isinstance(leaf, tf.SparseTensor):
        return int(leaf.dense_shape[0])
    return leaf.shape[0] if isinstance(leaf, tf.Tensor) and leaf.shape.rank else None


def rows_in(batch: Any) -> int:
    return next((rows for rows in map(rows_of, tf.nest.flatten(batch)) if rows is not None), 1)


def edges_of(rows: Any, shares: Sequence[int]) -> list[Any]:
    """Return each rank's first row, followed by `rows`, which may be a tensor.

    The rows are divided in proportion to `shares`. If `rows` is a number, each rank gets at least one.
    """
    ends = [0, *itertools.accumulate(shares)]
    if len(set(shares)) == 1 or tf.is_tensor(rows):
        return [rows * end // ends[-1] for end in ends]
    edges = [0]
    for rank, end in enumerate(ends[1:], 1):
        edges.append(min(max(rows * end // ends[-1], edges[-1] + 1), rows - len(shares) + rank))
    return edges


class BatchSharder:
    """Cuts this rank's rows out of whole batches. It runs on the host, so that a GPU gets only those rows.

    Inputs may differ in their number of rows, as with 500 unlabelled images and 25 labelled ones. Such a
    batch counts as 25 rows, and the first input has a "multiple" of 20.
    """

    def __init__(self, world: World, shares: Sequence[int] | None) -> None:
        self._world, self._shares = world, shares or [1] * world.size
        #: The rules assume that a split axis is longer than 1.
        self._fewest = max(world.size, 2)
        #: The first batch's multiples. A later batch may have others, because its inputs' row counts have a
        #: common factor by chance, and that is not worth a new program.
        self._multiples: tuple[int, ...] | None = None

    def __call__(self, batch: Any) -> Shard:
        leaves = tf.nest.flatten(batch)
        counts = [(isinstance(each, tf.Tensor) and rows_of(each)) or 0 for each in leaves]
        rows = math.gcd(*counts) or 1
        multiples = tuple(each // rows for each in counts)
        if self._multiples is None:
            self._multiples = multiples
        if multiples != self._multiples or rows < self._fewest:
            rows = rows_in(batch)
            multiples = tuple(int(each == rows) for each in counts)
        if rows < self._fewest or not any(multiples):
            return whole_shard(self._world, batch)
        edges = tuple(edges_of(rows, self._shares))
        return Shard(edges, multiples, own_rows_of(batch, edges, multiples, self._world.rank), batch)


def own_rows_of(batch: Any, edges: Sequence[int], multiples: Sequence[int], rank: int) -> Any:
    (start, end), leaves = edges[rank : rank + 2], zip(tf.nest.flatten(batch), multiples, strict=True)
    with tf.device("CPU:0"):
        return tf.nest.pack_sequence_as(batch, [_cut(x, k * start, k * end) if k else x for x, k in leaves])


def whole_shard(world: World, batch: Any) -> Shard:
    """Return the shard of a batch that is not split, so that every rank computes all of it."""
    return Shard(tuple(range(world.size + 1)), (0,) * len(tf.nest.flatten(batch)), batch, batch)


def _cut(tensor: tf.Tensor, start: int, end: int) -> tf.Tensor:
    return compat.slice_eagerly(tensor, *_bounds(start, end, tensor.shape.rank))


@functools.lru_cache(1024)
def _bounds(start: int, end: int, axes: int) -> tuple[tf.Tensor, tf.Tensor]:
    return tf.constant([start] + [0] * (axes - 1)), tf.constant([end - start] + [-1] * (axes - 1))


def concatenate(parts: Sequence[Any]) -> Any:
    """Concatenate batches of one structure along their rows. A scalar is taken from the first batch."""

    def join(*leaves: Any) -> Any:
        if rows_of(leaves[0]) is None:
            return leaves[0]
        if isinstance(leaves[0], tf.SparseTensor):
            return tf.sparse.concat(0, list(leaves))
        return tf.concat(leaves, 0)

    with tf.device("CPU:0"):
        return tf.nest.map_structure(join, *parts)


def joined(world: World, own: Any) -> Any:
    """Gather all ranks' rows in host memory. A rank that has no rows passes None. Collective."""
    return concatenate([each for each in world.allgather(own) if each is not None])
