"""The rules for TensorFlow's fused batch norm.

Its kernel cannot take other ranks' statistics, so the forward and the backward pass are rebuilt here, at one
round trip each. Both treat a whole line of an image as one row of a matrix, because a sum or a broadcast
product over the few channels of a pixel takes three times as long on a CPU.
"""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from hvdtrain.sharing.graph import Choice, Node, NoRule
from hvdtrain.sharing.layouts import REPLICATED, Layout, Opaque, Split
from hvdtrain.sharing.rank import Rank, shape_list
from hvdtrain.sharing.rules.base import Axes, Rule, rule

#: What the forward op keeps for its gradient: the kernel's own values, or the whole batch's statistics.
_KERNEL, _SHARED = Opaque("kernel"), Opaque("shared")
#: The kernel's own values, when the channel axis is the one that is split.
_OWN_CHANNELS = Opaque("own channels")


def _labels(node: Node) -> tuple[list[Any], list[Any]]:
    """Return the labels of the images, and those of a tensor with one value for each channel."""
    letters = node.attr("data_format")
    return [{"N": "example", "C": "channel"}.get(each, each) for each in letters], ["channel"]


class _Lines:
    """A batch of images as a float32 matrix, with the operations that work channel by channel."""

    def __init__(self, images: tf.Tensor, node: Node) -> None:
        self._format, self._dtype = node.attr("data_format"), images.dtype
        self._channels_last = self._format.replace("C", "") + "C"
        sizes = dict(zip(self._format, shape_list(images, len(self._format)), strict=True))
        self._shape = [sizes[each] for each in self._channels_last]
        self._width, self._channels = self._shape[-2:]
        self.values = self.of(images)
        self.count = tf.cast(math.prod(self._shape[:-1]), tf.float32)

    def of(self, images: tf.Tensor) -> tf.Tensor:
        images = _transposed(images, self._format, self._channels_last)
        return tf.reshape(tf.cast(images, tf.float32), [-1, self._width * self._channels])

    def widened(self, values: tf.Tensor) -> tf.Tensor:
        return tf.tile(values, [self._width])

    def total(self, lines: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.reshape(tf.raw_ops.BiasAddGrad(out_backprop=lines), [-1, self._channels]), 0)

    def affine(self, gain: tf.Tensor, shift: tf.Tensor) -> tf.Tensor:
        return tf.nn.bias_add(self.values * self.widened(gain), self.widened(shift))

    def images(self, lines: tf.Tensor) -> tf.Tensor:
        images = tf.cast(tf.reshape(lines, self._shape), self._dtype)
        return _transposed(images, self._channels_last, self._format)


def _transposed(images: tf.Tensor, given: str, wanted: str) -> tf.Tensor:
    return images if given == wanted else tf.transpose(images, [given.index(each) for each in wanted])


def _unbiased(count: Any) -> Any:
    """Return Bessel's correction, by which the kernel multiplies the variance that it reports."""
    return count / tf.maximum(count - 1, 1)


@rule("FusedBatchNormV3")
def _forward(node: Node) -> Rule:
    """Keras 2's layer norm uses this op with one channel for each row, which needs no communication."""
    images, channels = _labels(node)
    is_plain = node.attr("is_training") and node.attr("exponential_avg_factor") == 1
    layout = node.inputs[0].layout
    if is_plain and isinstance(layout, Split) and images[layout.axis] == "channel":
        outputs: list[Any] = [images, channels, channels, *[_OWN_CHANNELS] * 3]
        return Axes(node, [images, channels, channels], outputs, whole=set(images) - {"channel"})
    return _Forward(node)


@rule("FusedBatchNormGradV3")
def _backward(node: Node) -> Rule:
    if node.inputs[3].layout != _OWN_CHANNELS:
        return _Backward(node)
    images, channels = _labels(node)
    inputs: list[Any] = [images, images, channels, *[_OWN_CHANNELS] * 3]
    return Axes(node, inputs, [images, channels, channels], whole=set(images) - {"channel"})


class _Forward(Axes):
    def __init__(self, node: Node) -> None:
        if node.inputs[0].rank != len(node.attr("data_format")):
            raise NoRule
        images, _ = _labels(node)
        super().__init__(node, [images], [images, None, None, *[_KERNEL] * 3], whole=images[1:])

    def split_input(self, index: int, split: Split) -> Choice | None:
        node, choice = self.node, super().split_input(index, split)
        if not (choice and node.attr("is_training")):
            return choice
        if node.is_local:
            return choice._replace(emit=self._over_own_rows)
        outputs: list[Layout] = [split, REPLICATED, REPLICATED, *[_SHARED] * 3]
        return Choice(choice.inputs, outputs, self._normalize, self._own_moments)

    def split_output(self, index: int, split: Split) -> Choice | None:
        return None

    def _over_own_rows(self, rank: Rank, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        """Run the kernel on this rank's rows, but give the variance the whole batch's Bessel correction.

        The step takes it for the variance of all the rows, and corrects it by their count.
        """
        results = self.node.copy(inputs)
        count = tf.cast(tf.size(inputs[0], tf.int64) // tf.size(inputs[1], tf.int64), tf.float32)
        correction = _unbiased(count / tf.cast(rank.share, tf.float32)) / _unbiased(count)
        earlier = self._moved(inputs[4], 0.0)
        results[2] = earlier + (results[2] - earlier) * correction
        return results

    def _own_moments(self, rank: Rank, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        """Put this rank's mean and variance into its row of a table, which is then summed over the ranks.

        Raw sums of squares would be simpler, but cancel badly in float32.
        """
        lines = _Lines(inputs[0], self.node)
        mean = lines.total(lines.values) / lines.count
        variance = lines.total(tf.math.squared_difference(lines.values, lines.widened(mean))) / lines.count
        others = [[rank.index, rank.size - 1 - rank.index], [0, 0], [0, 0]]
        return [tf.pad(tf.stack([mean, variance])[None], others)]

    def _normalize(self, rank: Rank, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        images, scale, offset, moving_mean, moving_variance, table = inputs
        lines, shares = _Lines(images, self.node), tf.cast(rank.shares[:, None], tf.float32)
        means, variances = tf.unstack(table, 2, axis=1)
        mean = tf.reduce_sum(shares * means, 0)
        variance = tf.reduce_sum(shares * (variances + tf.square(means - mean)), 0)
        inverse = tf.math.rsqrt(variance + self.node.attr("epsilon"))
        gain, count = scale * inverse, lines.count / tf.cast(rank.share, tf.float32)
        normalized = lines.images(lines.affine(gain, offset - mean * gain))
        reported = self._moved(moving_mean, mean), self._moved(moving_variance, variance * _unbiased(count))
        return [normalized, *reported, mean, inverse, count]

    def _moved(self, average: tf.Tensor, statistic: Any) -> Any:
        """Return the moving average, if the op reports that instead of the statistic, as in Keras 2."""
        factor = self.node.attr("exponential_avg_factor")
        return statistic if factor == 1 else (1 - factor) * average + factor * statistic


class _Backward(Axes):
    """The inputs are the gradient, the images, the scale, and the three values that the forward op kept."""

    def __init__(self, node: Node) -> None:
        images, channels = _labels(node)
        self._kept = node.inputs[3].layout
        inputs: list[Any] = [images, images, None, *[self._kept] * 3]
        if not isinstance(self._kept, Opaque):
            # A frozen layer passes its moving statistics, and only the last value is the kernel's.
            inputs[3:] = [None, None, _KERNEL if node.inputs[5].layout == _KERNEL else None]
        super().__init__(node, inputs, [images, channels, channels], whole=images[1:])

    def split_input(self, index: int, split: Split) -> Choice | None:
        choice = super().split_input(index, split)
        if not choice or not isinstance(self._kept, Opaque):
            return None if self.node.attr("is_training") else choice
        if self._kept == _KERNEL:
            return choice
        return Choice(choice.inputs, [split, *[REPLICATED] * 4], self._gradients, self._own_sums)

    def split_output(self, index: int, split: Split) -> Choice | None:
        return None

    def _own_sums(self, rank: Rank, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        lines = _Lines(inputs[1], self.node)
        upstream = lines.of(inputs[0])
        return [tf.stack([lines.total(upstream), lines.total(upstream * lines.values)])]

    def _gradients(self, rank: Rank, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        upstream, images, scale, mean, inverse, count, sums = inputs
        of_offset, products = tf.unstack(sums, 2)
        lines, gain = _Lines(images, self.node), scale * inverse
        of_scale = (products - mean * of_offset) * inverse
        slope = -gain * inverse * of_scale / count
        through_statistics = lines.affine(slope, -gain * of_offset / count - slope * mean)
        of_images = lines.images(lines.of(upstream) * lines.widened(gain) + through_statistics)
        return [of_images, of_scale, of_offset, tf.zeros([0]), tf.zeros([0])]
