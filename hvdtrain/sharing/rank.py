"""One rank's view while its graph is built: which rows are its own, and how to turn sizes into tensors."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.parallel.tensorflow.base_engine import Engine
from hvdtrain.patches import compat
from hvdtrain.sharing import sizes
from hvdtrain.sharing.layouts import Split
from hvdtrain.sharing.sizes import Product, Size, Symbol

#: Shares are rounded to multiples of 1/256, so that the terms of a count add up exactly in float32.
_EXACT_STEPS = 256


class Rank:
    """`edges` holds each rank's first row, followed by the number of rows, as numbers or as a tensor."""

    def __init__(
        self,
        engine: Engine,
        edges: Any,
        rows: Size,
        symbols: dict[Symbol, tf.Tensor],
        streams: Mapping[Any, Any],
        *,
        estimates: bool,
        draws_in_xla: bool,
    ) -> None:
        """`estimates` says that sums may be estimated from this rank's terms, which must then be unbiased."""
        self.engine, self.rows, self.streams, self._draws_in_xla = engine, rows, streams, draws_in_xla
        self.index, self.size = index, size = engine.world.rank, engine.world.size
        #: How often the ops that have been built so far wait for the other ranks.
        self.round_trips = 0
        self.edges = edges if tf.is_tensor(edges) else np.array(edges, np.int32)
        self.counts = self.edges[1:] - self.edges[:-1]
        self.start, self.length, self.total = self.edges[index], self.counts[index], self.edges[size]
        #: The share of the rows that each rank has, and this rank's.
        self.shares = _ratio(self.counts, self.total)
        self.share = self.shares[index]
        steps = self.edges * _EXACT_STEPS // self.total
        exact = _ratio(steps[index + 1] - steps[index], _EXACT_STEPS)
        self._weight = self.share if estimates else exact
        self._symbols = dict(symbols)
        self._own_rows: Size
        if isinstance(rows, Product):
            self._own_rows = own = sizes.symbol()
            self._symbols |= {rows.symbols[0]: self.total, own.symbols[0]: self.length}
        else:
            self._own_rows = int(self.length)
        self._made: dict[tuple, tf.Tensor] = {}

    def draw(self, function: Callable[[list[tf.Tensor]], Any], inputs: list[tf.Tensor]) -> Any:
        """Add the random ops that `function` builds.

        XLA draws other values than TensorFlow's kernels, so in a compiled step they always run in XLA, even
        where the ops around them do not.
        """
        if not self._draws_in_xla or compat.in_xla():
            return function(inputs)

        def compiled(given: list[tf.Tensor]) -> Any:
            # XLA drops this stateful op. Without it, TensorFlow would constant-fold a draw that has a
            # constant seed, using its own kernels.
            tf.raw_ops.RandomStandardNormal(shape=[0], dtype=tf.float32)
            return function(given)

        return tf.function(compiled, jit_compile=True, autograph=False)(inputs)

    def own_size(self, size: Size | None) -> Size | None:
        """Return the length of this rank's part of a split axis."""
        return sizes.multiply(sizes.divide(size, self.rows), self._own_rows)

    def tensor_of(self, array: np.ndarray, dtype: tf.DType) -> tf.Tensor:
        """Turn an array of numbers and symbolic sizes into a tensor. Each is built only once in a graph."""
        graph, entries = tf.compat.v1.get_default_graph(), tuple(array.ravel().tolist())
        if (key := (graph, entries, array.shape, dtype)) not in self._made:
            if all(isinstance(each, int) for each in entries):
                tensor = tf.constant(array.tolist(), dtype, array.shape)
            elif array.ndim:
                parts = [self.tensor_of(np.array(each, object), dtype) for each in array]
                tensor = tf.stack(parts)
            else:
                factors = [self._symbols[each] for each in entries[0].symbols]
                tensor = tf.cast(math.prod(factors[1:], start=factors[0]), dtype)
                tensor = tensor if entries[0].factor == 1 else tensor * entries[0].factor
            self._made[key] = tensor
        return self._made[key]

    def own_shape(self, shape: tf.Tensor, index: int) -> tf.Tensor:
        """Turn the sizes of a whole tensor into those of this rank's part, while the step runs."""
        return _rescaled(shape, index, self.length, self.total)

    def whole_shape(self, shape: tf.Tensor, index: int) -> tf.Tensor:
        return _rescaled(shape, index, self.total, self.length)

    def term_of(self, whole: tf.Tensor) -> tf.Tensor:
        """Return this rank's term of a replicated tensor, such that the ranks' terms add up to the tensor."""
        if whole.dtype.is_integer:
            return whole if self.index == 0 else tf.zeros_like(whole)
        # A small share is rounded to zero, which must not turn an infinity into a NaN.
        return tf.math.multiply_no_nan(whole, tf.cast(self._weight, whole.dtype))

    def estimate_of(self, term: tf.Tensor) -> tf.Tensor:
        """Estimate the sum over the ranks, assuming that the other ranks' rows are like this rank's."""
        if term.dtype.is_integer:
            return term * self.size
        return term / tf.cast(self.share, term.dtype)

    def cut(self, whole: tf.Tensor, split: Split, rank: int, *, may_be_one: bool = False) -> tf.Tensor:
        """Return this rank's part of a tensor that has `rank` axes.

        With `may_be_one`, the split axis may turn out to have size 1. It is then left as it is, to be
        broadcast.
        """
        shape, axis = shape_list(whole, rank), split.axis
        size = shape[axis]
        if split.blocks > 1:
            blocked = tf.reshape(
                whole, [*shape[:axis], split.blocks, size // split.blocks, *shape[axis + 1 :]]
            )
            own = self.cut(blocked, Split(axis + 1), rank + 1)
            return tf.reshape(own, [*shape[:axis], size // self.total * self.length, *shape[axis + 1 :]])
        each = size // self.total
        length = each * self.length
        if may_be_one:
            fits = tf.logical_or(tf.equal(size, 1), tf.equal(size, each * self.total))
            message = ["Incompatible shapes: an axis of", size, "does not go with a batch of", self.total]
            with tf.control_dependencies([tf.debugging.Assert(fits, message)]):
                length = tf.identity(tf.maximum(length, 1))
        before, after = [0] * axis, rank - axis - 1
        return tf.slice(
            whole, [*before, each * self.start, *[0] * after], [*[-1] * axis, length, *[-1] * after]
        )


def shape_list(tensor: tf.Tensor, rank: int) -> list[Any]:
    """Return each size as a number if it is known now, and otherwise as a tensor."""
    static = tensor.shape.with_rank(rank).as_list()
    running = tf.shape(tensor) if None in static else None
    return [running[axis] if size is None else size for axis, size in enumerate(static)]  # type: ignore[index]


def _ratio(first: Any, second: Any) -> Any:
    if tf.is_tensor(first):
        return tf.cast(first, tf.float64) / tf.cast(second, tf.float64)
    return np.float64(1) * first / second


def _rescaled(shape: tf.Tensor, index: int, times: Any, over: Any) -> tf.Tensor:
    """Multiply a shape's entry at `index` by `times / over`.

    An entry of -1 stands for a size that the op works out, so it is left unchanged, as is a shape that is
    just -1.
    """
    wide = tf.cast(shape, tf.int64)
    is_split = tf.reshape(tf.equal(tf.range(tf.size(shape)), index), tf.shape(shape)) & tf.not_equal(wide, -1)
    scaled = wide * tf.cast(times, tf.int64) // tf.cast(over, tf.int64)
    return tf.cast(tf.where(is_split, scaled, wide), shape.dtype)
