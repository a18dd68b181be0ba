"""Convolutions, pooling, cuDNN's RNNs, and other ops that treat each example by itself."""

import math
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from hvdtrain.parallel.tensorflow.cpu_kernels import avoiding_slow_kernels
from hvdtrain.sharing import sizes
from hvdtrain.sharing.constants import known_entries
from hvdtrain.sharing.graph import Node, NoRule
from hvdtrain.sharing.layouts import Opaque
from hvdtrain.sharing.rank import Rank
from hvdtrain.sharing.rules.base import Axes, Blocks, Rule, output_rank, rule, same_axes

#: For each family of ops, a letter for each input and then for each output. "x" has the examples in its first
#: axis, "s" is the shape of such a tensor, "w" is the same for all examples, and "+" is a sum over them.
FAMILIES = {
    "Conv Conv2D Conv3D DepthwiseConv2dNative": "xw x",
    "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput": "swx x",
    "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter": "xwx +",
    "AvgPool AvgPool3D MaxPool MaxPool3D MaxPoolV2 LRN ExtractImagePatches ExtractVolumePatches": "x x",
    "DepthToSpace SpaceToDepth AdjustContrastv2 AdjustHue AdjustSaturation": "x x",
    "ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor ResizeNearestNeighborGrad": "x x",
    "ScaleAndTranslate": "x x",
    "ResizeBicubicGrad ResizeBilinearGrad ScaleAndTranslateGrad": "xx x",
    "MaxPoolGrad MaxPool3DGrad MaxPoolGradV2 MaxPoolGradGrad LRNGrad": "xxx x",
    "AvgPoolGrad AvgPool3DGrad": "sx x",
}
_LETTERS = {name: letters for names, letters in FAMILIES.items() for name in names.split()}
CONVOLUTIONS = tuple(name for name in _LETTERS if "Conv" in name)
RNNS = ("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3")
RNN_GRADIENTS = ("CudnnRNNBackprop", "CudnnRNNBackpropV2", "CudnnRNNBackpropV3")


def _examples(rank: int) -> list[Hashable]:
    return ["example", *[None] * (rank - 1)]


@rule(" ".join(_LETTERS))
def _by_example(node: Node) -> Rule:
    letters, result = _LETTERS[node.type].split()
    rank = node.inputs[letters.index("x")].rank
    # The Adjust ops also take a single image, whose first axis is its height.
    if rank < 4 and node.type.startswith("Adjust"):
        raise NoRule
    inputs = [_examples(rank) if letter == "x" else None for letter in letters]
    if result == "+":
        return Axes(node, inputs, [[None] * rank])
    if letters[0] != "s":
        emit = partial(_convolve, node) if node.type == "Conv2D" else None
        return Axes(node, inputs, [_examples(rank)], emit=emit)
    if len(known_entries(node.inputs[0])) != rank:  # It may list only the height and the width.
        raise NoRule
    labels = ["example", *range(1, rank)]
    return Axes(node, inputs, [labels], shapes={0: labels}, whole=labels[1:])


def _convolve(node: Node, rank: Rank, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
    """Avoid TensorFlow's very slow kernel for a single example, which a rank may be left with."""
    if inputs[0].shape.with_rank(4)[0] not in (1, None) or node.attr("padding") == "EXPLICIT":
        return node.copy(inputs)
    with avoiding_slow_kernels():
        return [tf.nn.conv2d(*inputs, *map(node.attr, ("strides", "padding", "data_format", "dilations")))]


def multiplications(node: Node) -> int:
    """Estimate the number of multiplications in a convolution or an RNN."""
    if node.type.startswith("CudnnRNN"):
        steps = sizes.estimate(sizes.product(node.inputs[0].dims[:2]))
        return steps * node.inputs[3].estimate() * (1 + (node.type in RNN_GRADIENTS))
    kernel = node.outputs[0] if "Filter" in node.type else node.inputs[1]
    result = node.inputs[2] if "Backprop" in node.type else node.outputs[0]
    per_value = kernel.dims[: -2 if "Depthwise" in node.type else -1]
    return result.estimate() * sizes.estimate(sizes.product(per_value))


@rule("RGBToHSV HSVToRGB")
def _change_colours(node: Node) -> Rule:
    rank = node.inputs[0].rank
    return same_axes(node, rank, whole=[rank - 1])


@rule("ImageProjectiveTransformV2 ImageProjectiveTransformV3")
def _warp(node: Node) -> Rule:
    """One transform may serve all the images."""
    return Axes(node, [_examples(4), _examples(2)], [_examples(4)], broadcasts=True)


@rule("SpaceToBatchND BatchToSpaceND")
def _dilate(node: Node) -> Rule:
    """For a dilated convolution, each offset within the images becomes a further block of the batch."""
    rank, count = node.inputs[0].rank, math.prod(node.inputs[1].integers)
    sides: list[Any] = [[_examples(rank)], [[Blocks("example", count), *[None] * (rank - 1)]]]
    return Axes(node, *(sides if node.type == "SpaceToBatchND" else sides[::-1]))


@rule(" ".join(RNNS + RNN_GRADIENTS))
def _cudnn_rnn(node: Node) -> Rule:
    """Sequences and states have three axes, and the lengths have one. A GRU's cell state is a scalar."""
    has_lengths, is_gradient = node.type.endswith("V3"), node.type in RNN_GRADIENTS
    if node.attr("dropout"):
        raise NoRule
    labels = [None, "example", None] if not has_lengths or node.attr("time_major") else _examples(3)
    state = [labels, labels, labels if node.attr("rnn_mode") == "lstm" else None]
    inputs: list = [*state, None, *[["example"]] * has_lengths]
    scratch = [Opaque()] * (1 if node.type in ("CudnnRNN", "CudnnRNNBackprop") else 2)
    if is_gradient:
        return Axes(node, [*inputs, *state, *state, *scratch], [*state, [None] * output_rank(node, 3)])
    return Axes(node, inputs, [*state, *scratch])
