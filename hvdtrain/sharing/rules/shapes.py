"""Ops that rearrange values, or make a tensor of a given shape."""

from collections.abc import Hashable, Sequence
from functools import reduce
from typing import Any

import tensorflow as tf

from hvdtrain.sharing import sizes
from hvdtrain.sharing.constants import known_entries
from hvdtrain.sharing.graph import Choice, Facts, Node, NoRule
from hvdtrain.sharing.layouts import AS_HELD, REPLICATED, OwnShape, Split
from hvdtrain.sharing.rank import Rank
from hvdtrain.sharing.rules.base import Axes, Blocks, Rule, axis_of, resized_axes, rule, same_axes
from hvdtrain.sharing.sizes import Dims


@rule("Shape ShapeN Size Rank TensorListElementShape TensorListLength OptionalHasValue")
class _ShapeQuery(Rule):
    """These ops describe the whole tensor, and every rank can work that out from its own part."""

    def whole(self) -> Choice:
        return Choice([AS_HELD] * len(self.node.inputs), [REPLICATED] * len(self.node.outputs), self._emit)

    def _emit(self, rank: Rank, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        node, results = self.node, self.node.copy(inputs)
        for index, value in enumerate(node.inputs):
            if not isinstance(value.layout, Split) or value.is_list != node.type.startswith("TensorList"):
                continue
            if node.type == "Size":
                results[index] = rank.whole_shape(results[index], 0)
            elif "Shape" in node.type:
                results[index] = rank.whole_shape(results[index], value.layout.axis)
        return results


@rule("Reshape")
class _Reshape(Rule):
    """A reshape moves no values, so the output is split along whichever axis the rows end up in."""

    def infer(self) -> Sequence[Facts | None]:
        dims = [None if each == -1 else each for each in known_entries(self.node.inputs[1]).ravel().tolist()]
        # If only one size is unknown or symbolic, the input's sizes give it, and show whether it counts rows.
        unknown = [axis for axis, size in enumerate(dims) if size is None]
        unknown = unknown or [axis for axis, size in enumerate(dims) if not isinstance(size, int)]
        if len(unknown) == 1 and self.node.inputs[0].facts.dims is not None:
            (axis,) = unknown
            others = sizes.product(dims[:axis] + dims[axis + 1 :])
            size = sizes.divide(sizes.product(self.node.inputs[0].dims), others)
            dims[axis] = size if dims[axis] is None or sizes.counts_rows(size) else dims[axis]
        return [Facts(tuple(dims))]

    def split_input(self, index: int, split: Split) -> Choice | None:
        result = index == 0 and _reshaped_split(self.node.inputs[0].dims, split, self.node.outputs[0].dims)
        return Choice([split, OwnShape(result.axis)], [result]) if result else None

    def split_output(self, index: int, split: Split) -> Choice | None:
        given = _reshaped_split(self.node.outputs[0].dims, split, self.node.inputs[0].dims)
        return Choice([given, OwnShape(split.axis)], [split]) if given else None


def _reshaped_split(dims: Dims, split: Split, other: Dims) -> Split | None:
    """Return the split of the shape `other` that divides the memory as `split` of the shape `dims` does.

    The memory cycles through the batch's rows `repeats` times. The leading axes of `other` use up factors of
    that number, and the first axis that is no factor is the split one. The planner then checks that its size
    is a multiple of the rows.
    """
    repeats = sizes.multiply(sizes.product(dims[: split.axis]), split.blocks)
    for axis, size in enumerate(other):
        if sizes.divide(repeats, size) is None:
            return Split(axis, repeats) if isinstance(repeats, int) else None
        repeats = sizes.divide(repeats, size)
    return None


@rule("ExpandDims")
def _expand(node: Node) -> Rule:
    labels = range(node.inputs[0].rank)
    axis = axis_of(node, 1, len(labels) + 1)
    return Axes(node, [labels], [[*labels[:axis], "one", *labels[axis:]]], known={"one": 1})


@rule("Squeeze")
def _squeeze(node: Node) -> Rule:
    dims = node.inputs[0].dims
    if not (axes := [each % len(dims) for each in node.attr("squeeze_dims")]):
        if not all(isinstance(each, int) or sizes.counts_rows(each) for each in dims):
            raise NoRule
        axes = [axis for axis, size in enumerate(dims) if size == 1]

    def emit(rank: Rank, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        """List the axes explicitly, or a rank that has a single row would squeeze that axis too."""
        return [tf.squeeze(inputs[0], axes)] if axes else inputs

    labels = range(len(dims))
    return Axes(node, [labels], [[each for each in labels if each not in axes]], whole=axes, emit=emit)


@rule("Transpose")
def _transpose(node: Node) -> Rule:
    order = node.inputs[1].integers
    return Axes(node, [range(len(order))], [[each % len(order) for each in order]])


@rule("Pack")
def _stack(node: Node) -> Rule:
    labels = range(node.inputs[0].rank)
    axis = node.attr("axis") % (len(labels) + 1)
    stacked = [*labels[:axis], "new", *labels[axis:]]
    return Axes(node, [labels] * len(node.inputs), [stacked], whole=["new"], known={"new": len(node.inputs)})


@rule("Unpack")
def _unstack(node: Node) -> Rule:
    labels = range(node.inputs[0].rank)
    axis = node.attr("axis") % len(labels)
    return Axes(node, [labels], [[each for each in labels if each != axis]] * len(node.outputs), whole=[axis])


def _in_blocks(rank: int, axis: int, count: int) -> list[Hashable]:
    return [Blocks(each, count) if each == axis else each for each in range(rank)]


@rule("ConcatV2")
def _concatenate(node: Node) -> Rule:
    parts, rank = node.inputs[:-1], node.inputs[0].rank
    axis = axis_of(node, -1, rank)
    lengths = [each.dims[axis] for each in parts]
    if len(set(lengths)) == 1:
        return Axes(node, [range(rank)] * len(parts), [_in_blocks(rank, axis, len(parts))])
    joined = ["joined" if each == axis else each for each in range(rank)]
    total = reduce(sizes.add, lengths) or sizes.symbol(sum(map(sizes.estimate, lengths)))
    labels = [resized_axes(rank, [axis])] * len(parts)
    return Axes(node, labels, [joined], whole=["joined"], known={"joined": total})


@rule("Split")
def _split_evenly(node: Node) -> Rule:
    rank, count = node.inputs[1].rank, len(node.outputs)
    return Axes(node, [None, _in_blocks(rank, axis_of(node, 0, rank), count)], [range(rank)] * count)


@rule("SplitV")
def _split_by_sizes(node: Node) -> Rule:
    labels = resized_axes(rank := node.inputs[0].rank, [axis_of(node, 2, rank)])
    return Axes(node, [labels], [labels] * len(node.outputs))


@rule("Tile")
def _tile(node: Node) -> Rule:
    """An axis of size 1 may be repeated for each row, and an axis of rows may be repeated in blocks."""
    given: list[Hashable] = []
    repeats: list[Hashable] = []
    tiled: list[Hashable] = []
    for axis, (size, count) in enumerate(
        zip(node.inputs[0].dims, known_entries(node.inputs[1]), strict=True)
    ):
        is_repeated = size != 1 and isinstance(count, int) and count > 0
        given.append(axis if is_repeated else None)
        repeats.append(axis if size == 1 else None)
        tiled.append(Blocks(axis, count) if is_repeated else axis if size == 1 else None)
    return Axes(node, [given], [tiled], shapes={1: repeats})


@rule("BroadcastTo")
def _broadcast_to(node: Node) -> Rule:
    target = known_entries(node.inputs[1]).tolist()
    labels = range(-len(target), 0)
    known = dict(zip(labels, target, strict=True))
    return Axes(
        node, [range(-node.inputs[0].rank, 0)], [labels], shapes={1: labels}, known=known, broadcasts=True
    )


@rule("Fill")
def _fill(node: Node) -> Rule:
    labels = range(len(known_entries(node.inputs[0])))
    return Axes(node, [], [labels], shapes={0: labels})


@rule("Range")
class _Range(Rule):
    """A range is cheap, so every rank makes all of it. The rule only infers its length."""

    def infer(self) -> Sequence[Facts | None]:
        start, limit, step = (each.sizes[0] for each in self.node.inputs)
        return [Facts((limit,)) if (start, step) == (0, 1) and isinstance(limit, sizes.Product) else None]


@rule("RaggedTensorToTensor")
class _RaggedToDense(Rule):
    """Every rank makes the whole dense tensor. The rule infers its rows, so that later ops can be split."""

    def infer(self) -> Sequence[Facts | None]:
        node, shape = self.node, self.node.outputs[0].static_shape
        wanted, partition = known_entries(node.inputs[0]).ravel().tolist(), node.inputs[3]
        if not shape or wanted[0] != -1:
            return [None]
        is_counted = node.attr("row_partition_types")[0] == b"FIRST_DIM_SIZE"
        return [
            Facts((partition.sizes[0] if is_counted else sizes.subtract(partition.dims[0], 1), *shape[1:]))
        ]


@rule("Pad PadV2 MirrorPad MirrorPadGrad")
def _pad(node: Node) -> Rule:
    widths: Any = known_entries(node.inputs[1]).tolist()
    labels = resized_axes(len(widths), [axis for axis, pair in enumerate(widths) if pair != [0, 0]])
    return Axes(node, [labels], [labels])


@rule("ReverseV2")
def _reverse(node: Node) -> Rule:
    rank = node.inputs[0].rank
    return same_axes(node, rank, whole=[each % rank for each in node.inputs[1].integers])


@rule("Roll")
def _roll(node: Node) -> Rule:
    rank = node.inputs[0].rank
    return same_axes(node, rank, whole=[each % rank for each in node.inputs[2].integers])


@rule("ReverseSequence")
def _reverse_each(node: Node) -> Rule:
    labels = range(node.inputs[0].rank)
    return Axes(node, [labels, [node.attr("batch_dim")]], [labels], whole=[node.attr("seq_dim")])
