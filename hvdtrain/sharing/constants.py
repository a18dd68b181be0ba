"""Constant folding for a graph's arithmetic on shapes, so that a rule knows what a `Reshape` will be given.

A folded value is a NumPy array of objects. Each entry is a size (see `sizes.py`), or None if it is known only
when the step runs.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.sharing import sizes
from hvdtrain.sharing.graph import Node, NoRule, Value
from hvdtrain.sharing.sizes import Product, Size

#: A tensor with more values than this is taken to hold data rather than a shape, and is not folded.
_LONGEST = 64
_TYPES = (tf.int32, tf.int64, tf.bool)


class BroadcastAxes(np.ndarray):
    """The axes that a broadcast's gradient sums over, where some are known only when the step runs."""

    #: The axes that are certainly summed over, and those that are only if an unknown size turns out to be 1.
    certain: list[int]
    possible: list[int]


def fold(node: Node) -> list[np.ndarray | None]:
    """Return the folded value of each of the node's outputs, or None where nothing is known."""
    unknown: list[np.ndarray | None] = [None] * len(node.outputs)
    if node.type not in _FOLDS or node.outputs[0].dtype not in _TYPES or any(x.is_list for x in node.inputs):
        return unknown
    try:
        results = _FOLDS[node.type](node)
    except (NoRule, IndexError, ValueError):  # An invalid op raises its own error when the step runs.
        return unknown
    arrays = map(_array, results if isinstance(results, tuple) else [results])
    pairs = zip(arrays, node.outputs, strict=True)
    return [each if _holds_sizes(each) and _has_the_shape(each, value) else None for each, value in pairs]


def known_entries(value: Value) -> np.ndarray:
    """Return the folded value. For a small tensor whose values are unknown, every entry is None."""
    if value.facts.constant is not None and not isinstance(value.facts.constant, BroadcastAxes):
        return value.facts.constant
    if not all(isinstance(each, int) for each in value.dims) or value.estimate() > _LONGEST:
        raise NoRule
    return np.full(value.dims, None, object)  # type: ignore[type-var]


def _holds_sizes(array: np.ndarray) -> bool:
    """Reject large numbers such as seeds, whose arithmetic may overflow in TensorFlow but not in Python."""
    return array.size <= _LONGEST and all(not isinstance(x, int) or abs(x) < 2**31 for x in array.flat)


def _has_the_shape(array: np.ndarray, value: Value) -> bool:
    """Check a folded shape against TensorFlow's, because some folding functions handle only vectors."""
    return isinstance(array, BroadcastAxes) or tf.TensorShape(value.static_shape).is_compatible_with(
        array.shape
    )


def _array(values: Any) -> np.ndarray:
    return values if isinstance(values, BroadcastAxes) else np.array(values, object)


def _constant(node: Node) -> Any:
    if node.outputs[0].estimate() > _LONGEST:
        raise NoRule
    return tf.make_ndarray(node.attr("value"))


def _elementwise(function: Callable[..., Any]) -> Callable[[Node], Any]:
    def apply(node: Node) -> Any:
        if all(each.facts.constant is None for each in node.inputs):
            raise NoRule
        return np.frompyfunc(function, len(node.inputs), 1)(*map(known_entries, node.inputs))

    return apply


def _on_integers(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *given: function(*given) if all(isinstance(each, int) for each in given) else None


def _floor_divide(first: Size | None, second: Size | None) -> Size | None:
    if isinstance(first, int) and isinstance(second, int) and second:
        return first // second
    return sizes.divide(first, second)


def _is_many(size: Size | None) -> bool:
    """Whether a size is known to be more than 1. A shared batch has at least two rows."""
    if isinstance(size, Product):
        return size.factor > 0 and all(each.is_rows for each in size.symbols)
    return size is not None and size > 1


def _maximum(first: Size | None, second: Size | None) -> Size | None:
    if first == second or (second in (0, 1) and _is_many(first)):
        return first
    return _on_integers(max)(first, second)


def _broadcast(first: Size | None, second: Size | None) -> Size | None:
    if second == 1 or first == second or _is_many(first):
        return first
    return second if first == 1 or _is_many(second) else None


def _aligned(node: Node) -> list[list[Any]]:
    shapes = [known_entries(each).tolist() for each in node.inputs]
    return [[1] * (max(map(len, shapes)) - len(each)) + each for each in shapes]


def _broadcast_gradient_axes(node: Node) -> tuple:
    """Fold `BroadcastGradientArgs`.

    A sum over an axis of size 1 changes nothing, so it does not matter whether such an axis is listed.
    """

    def axes_of(own: list[Any], other: list[Any]) -> BroadcastAxes:
        axes = np.array([None], object).view(BroadcastAxes)
        axes.certain = [axis for axis, size in enumerate(own) if size == 1]
        axes.possible = [
            axis
            for axis, (size, theirs) in enumerate(zip(own, other, strict=True))
            if size != 1 and theirs != 1 and not _is_many(size) and (size is None or size != theirs)
        ]
        return axes

    first, second = _aligned(node)
    results = axes_of(first, second), axes_of(second, first)
    if any(each.possible for each in results):
        return results
    # Return exactly what TensorFlow's kernel does. For equal shapes, it lists no axes.
    return tuple([] if first == second else each.certain for each in results)


def _strided_slice(node: Node) -> Any:
    bounds = zip(*(each.integers for each in node.inputs[1:]), strict=True)
    if node.attr("ellipsis_mask") or node.attr("new_axis_mask"):
        raise NoRule
    key: list[Any] = []
    for axis, (begin, end, stride) in enumerate(bounds):
        no_begin, no_end, shrinks = (
            node.attr(f"{x}_mask") >> axis & 1 for x in ("begin", "end", "shrink_axis")
        )
        key.append(begin if shrinks else slice(None if no_begin else begin, None if no_end else end, stride))
    return _first(node)[tuple(key)]


def _slice(node: Node) -> Any:
    bounds = zip(node.inputs[1].integers, node.inputs[2].integers, strict=True)
    return _first(node)[tuple(slice(begin, None if size == -1 else begin + size) for begin, size in bounds)]


def _gather(node: Node) -> Any:
    if node.attr("batch_dims"):
        raise NoRule
    indices = np.array(node.inputs[1].integers, int).reshape(known_entries(node.inputs[1]).shape)
    return np.take(known_entries(node.inputs[0]), indices, node.inputs[2].integers[0])


def _reduce(function: Callable[..., Any], start: Any) -> Callable[[Node], Any]:
    def apply(node: Node) -> Any:
        if node.inputs[0].rank != 1 or node.inputs[1].integers not in ([0], [-1]):
            raise NoRule
        result = reduce(function, node.inputs[0].sizes, start)
        return [result] if node.attr("keep_dims") else result

    return apply


def _split_by_sizes(node: Node) -> tuple:
    if min(lengths := node.inputs[1].integers) < 0:
        raise NoRule
    return tuple(np.split(_first(node), np.cumsum(lengths[:-1], dtype=int), node.inputs[2].integers[0]))


def _range(node: Node) -> Any:
    numbers = range(*(each.integers[0] for each in node.inputs))
    if len(numbers) > _LONGEST:
        raise NoRule
    return list(numbers)


def _fill(node: Node) -> Any:
    if node.outputs[0].estimate() > _LONGEST:
        raise NoRule
    return np.full(node.inputs[0].integers, node.inputs[1].sizes[0], object)


def _stitch(node: Node) -> Any:
    half, entries = len(node.inputs) // 2, dict[int, Any]()
    for indices, values in zip(node.inputs[:half], node.inputs[half:], strict=True):
        entries.update(zip(indices.integers, known_entries(values).ravel().tolist(), strict=True))
    return [entries.get(index) for index in range(max(entries, default=-1) + 1)]


def _concat_offsets(node: Node) -> tuple:
    axis, offsets, total = node.inputs[0].integers[0], [], [0]
    for shape in map(known_entries, node.inputs[1:]):
        offsets.append([total[0] if index == axis % len(shape) else 0 for index in range(len(shape))])
        total = [sizes.add(total[0], shape[axis])]  # type: ignore[list-item]
    return tuple(offsets)


def _list_difference(node: Node) -> tuple:
    left_out = node.inputs[1].integers
    kept = [(value, index) for index, value in enumerate(node.inputs[0].integers) if value not in left_out]
    return [value for value, _ in kept], [index for _, index in kept]


def _split_texts(node: Node) -> tuple:
    """Fold only the last output, which is the shape of the words. It has one row for each text."""
    return None, None, [node.inputs[0].dims[0], None]


def _cast(node: Node) -> Any:
    if tf.bool in (node.inputs[0].dtype, node.outputs[0].dtype) or node.inputs[0].facts.constant is None:
        raise NoRule
    return known_entries(node.inputs[0])


def _all_entries(node: Node, stop: int | None = None) -> list[np.ndarray]:
    return list(map(known_entries, node.inputs[:stop]))


def _first(node: Node) -> np.ndarray:
    return known_entries(node.inputs[0])


_FOLDS: dict[str, Callable[[Node], Any]] = {
    "Const": _constant,
    "Shape": lambda node: list(node.inputs[0].dims),
    "ShapeN": lambda node: tuple(list(each.dims) for each in node.inputs),
    "Size": lambda node: sizes.product(node.inputs[0].dims),
    "Rank": lambda node: node.inputs[0].rank,
    "StringSplit": _split_texts,
    "StringSplitV2": _split_texts,
    "Cast": _cast,
    "Add": _elementwise(sizes.add),
    "AddV2": _elementwise(sizes.add),
    "Sub": _elementwise(sizes.subtract),
    "Mul": _elementwise(sizes.multiply),
    "Neg": _elementwise(lambda size: sizes.multiply(size, -1)),
    "FloorDiv": _elementwise(_floor_divide),
    "FloorMod": _elementwise(_on_integers(lambda a, b: a % b if b else None)),
    "Maximum": _elementwise(_maximum),
    "Minimum": _elementwise(lambda a, b: a if a == b else _on_integers(min)(a, b)),
    "Equal": _elementwise(lambda a, b: True if a is not None and a == b else _on_integers(int.__eq__)(a, b)),
    "Less": _elementwise(_on_integers(int.__lt__)),
    "Greater": _elementwise(_on_integers(int.__gt__)),
    "GreaterEqual": _elementwise(_on_integers(int.__ge__)),
    "SelectV2": _elementwise(lambda chosen, a, b: None if chosen is None else a if chosen else b),
    "Prod": _reduce(sizes.multiply, 1),
    "Sum": _reduce(sizes.add, 0),
    "Pack": lambda node: np.stack(_all_entries(node), node.attr("axis")),
    "Unpack": lambda node: tuple(np.moveaxis(_first(node), node.attr("axis"), 0)),
    "ConcatV2": lambda node: np.concatenate(_all_entries(node, -1), node.inputs[-1].integers[0]),
    "SplitV": _split_by_sizes,
    "ReverseV2": lambda node: np.flip(_first(node), tuple(node.inputs[1].integers)),
    "ConcatOffset": _concat_offsets,
    "Reshape": lambda node: _first(node).reshape(node.inputs[1].integers),
    "ExpandDims": lambda node: np.expand_dims(_first(node), node.inputs[1].integers[0]),
    "Squeeze": lambda node: np.squeeze(_first(node), tuple(node.attr("squeeze_dims")) or None),
    "Transpose": lambda node: _first(node).transpose(node.inputs[1].integers),
    "Tile": lambda node: np.tile(_first(node), node.inputs[1].integers),
    "StridedSlice": _strided_slice,
    "Slice": _slice,
    "GatherV2": _gather,
    "Range": _range,
    "Fill": _fill,
    "ZerosLike": lambda node: np.full(_first(node).shape, False if node.outputs[0].dtype == tf.bool else 0),
    "DynamicStitch": _stitch,
    "InvertPermutation": lambda node: np.argsort(node.inputs[0].integers).tolist(),
    "ListDiff": _list_difference,
    "BroadcastArgs": lambda node: list(map(_broadcast, *_aligned(node))),
    "BroadcastGradientArgs": _broadcast_gradient_axes,
}
