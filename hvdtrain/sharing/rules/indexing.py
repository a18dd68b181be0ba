"""Ops that slice, gather and scatter."""

from collections.abc import Hashable
from typing import Any

from hvdtrain.sharing import sizes
from hvdtrain.sharing.constants import known_entries
from hvdtrain.sharing.graph import Node, NoRule, Value
from hvdtrain.sharing.rules.base import Axes, Blocks, Rule, axis_of, output_rank, rule
from hvdtrain.sharing.sizes import Size

#: These add rows into a table. Summing the ranks' tables can take far more bytes than gathering the rows.
SCATTERS = ("UnsortedSegmentSum", "ScatterNd")


def _blocks_in(size: Size | None, begin: Size | None, length: Size | None) -> int | None:
    """Return the number of equal blocks in an axis if the slice is exactly one of them, or else None."""
    count, number = sizes.divide(size, length), 0 if begin == 0 else sizes.divide(begin, length)
    return count if isinstance(count, int) and isinstance(number, int) and 0 <= number < count else None


@rule("Slice")
def _slice(node: Node) -> Rule:
    given: list[Hashable] = []
    known: dict[Hashable, Size | None] = {}
    whole = []
    rows = zip(node.inputs[0].dims, known_entries(node.inputs[1]), known_entries(node.inputs[2]), strict=True)
    for axis, (size, begin, length) in enumerate(rows):
        known[axis] = sizes.subtract(size, begin) if length == -1 else length
        count = _blocks_in(size, begin, known[axis])
        known[axis] = size if count == 1 else known[axis]
        given.append(Blocks(axis, count) if count else None)
        whole += [] if count else [axis]
    labels = range(len(given))
    return Axes(node, [given], [labels], shapes={1: labels, 2: labels}, known=known, whole=whole)


def _strided(node: Node, dims: list[Any]) -> tuple[list, list, list, dict, list]:
    """Work out the `Axes` arguments of a strided slice.

    They are the labels of the tensor, of its slice and of the bounds, then the slice's sizes, and the labels
    that cannot be split.
    """
    begins, ends, strides = (known_entries(each).tolist() for each in node.inputs[1:4])
    masks = {
        name: node.attr(f"{name}_mask") for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    }
    entries = [{name for name, mask in masks.items() if mask >> place & 1} for place in range(len(begins))]
    spare = len(dims) - sum(not each & {"ellipsis", "new_axis"} for each in entries)
    given: list[Hashable] = []
    result: list[Hashable] = []
    bounds: list[Hashable] = []
    known: dict[Hashable, Size | None] = {"one": 1}
    whole: list[Hashable] = ["one"]

    def keep(count: int) -> None:
        result.extend(kept := range(len(given), len(given) + count))
        given.extend(kept)
        known.update({axis: dims[axis] for axis in kept})

    for flags, begin, end, stride in zip(entries, begins, ends, strides, strict=True):
        bounds.append(None)
        if "ellipsis" in flags:
            keep(spare)
        elif "new_axis" in flags:
            result.append("one")
        elif "shrink_axis" in flags:
            given.append(None)
        else:
            axis, size = len(given), dims[len(given)]
            begin, end = 0 if "begin" in flags else begin, size if "end" in flags else end
            count = _blocks_in(size, begin, sizes.subtract(end, begin)) if stride == 1 else None
            known[axis] = size if count == 1 else sizes.divide(size, count)
            given.append(Blocks(axis, count) if count else None)
            result.append(axis)
            whole += [] if count else [axis]
            bounds[-1] = None if flags >= {"begin", "end"} else axis
    keep(len(dims) - len(given))
    return given, result, bounds, known, whole


@rule("StridedSlice")
def _strided_slice(node: Node) -> Rule:
    given, result, bounds, known, whole = _strided(node, list(node.inputs[0].dims))
    return Axes(node, [given], [result], shapes={1: bounds, 2: bounds}, known=known, whole=whole)


@rule("StridedSliceGrad")
def _strided_slice_gradient(node: Node) -> Rule:
    dims = known_entries(node.inputs[0]).tolist()
    given, result, bounds, known, whole = _strided(node, dims)
    padded = [("padded", axis) if label is None else label for axis, label in enumerate(given)]
    known |= {("padded", axis): size for axis, size in enumerate(dims)}
    whole += [("padded", axis) for axis in range(len(dims))]
    shapes = {0: given, 1: bounds, 2: bounds}
    return Axes(node, [None] * 4 + [result], [padded], shapes=shapes, known=known, whole=whole)


def _named(name: str, count: int) -> list[Hashable]:
    return [(name, axis) for axis in range(count)]


@rule("GatherV2")
def _gather(node: Node) -> Rule:
    table, indices = node.inputs[:2]
    axis, shared = axis_of(node, 2, table.rank), node.attr("batch_dims")
    shared += indices.rank if shared < 0 else 0
    own = _named("index", indices.rank - shared)
    labels = range(table.rank)
    result = [*labels[:axis], *own, *labels[axis + 1 :]]
    return Axes(node, [labels, [*labels[:shared], *own]], [result], whole=[axis])


@rule("ResourceGather")
def _look_up_rows(node: Node) -> Rule:
    if node.attr("batch_dims"):
        raise NoRule
    labels = range(node.inputs[1].rank)
    return Axes(node, [None, labels], [[*labels, *[None] * (output_rank(node) - len(labels))]])


def _depth(indices: Value) -> int:
    """How many axes each of the indices addresses."""
    if not indices.rank or not isinstance(depth := indices.dims[-1], int):
        raise NoRule
    return depth


@rule("GatherNd")
def _gather_by_coordinates(node: Node) -> Rule:
    table, indices = node.inputs
    own, rest = _named("index", indices.rank - 1), range(_depth(indices), table.rank)
    return Axes(node, [[*[None] * _depth(indices), *rest], [*own, None]], [[*own, *rest]])


@rule("ScatterNd")
def _scatter(node: Node) -> Rule:
    indices, depth = node.inputs[0], _depth(node.inputs[0])
    own, table = _named("index", indices.rank - 1), range(len(known_entries(node.inputs[2])))
    if not node.outputs[0].dtype.is_numeric:
        raise NoRule
    return Axes(node, [[*own, None], [*own, *table[depth:]]], [table], shapes={2: table}, whole=table[:depth])


@rule("UnsortedSegmentSum")
def _sum_segments(node: Node) -> Rule:
    labels, leading = range(node.inputs[0].rank), node.inputs[1].rank
    known = {"segments": known_entries(node.inputs[2]).item()}
    result = ["segments", *labels[leading:]]
    return Axes(node, [labels, labels[:leading]], [result], whole=["segments"], known=known)


@rule("OneHot")
def _one_hot(node: Node) -> Rule:
    labels = range(node.inputs[0].rank)
    axis, known = node.attr("axis") % (len(labels) + 1), {"depth": known_entries(node.inputs[1]).item()}
    return Axes(node, [labels], [[*labels[:axis], "depth", *labels[axis:]]], whole=["depth"], known=known)
