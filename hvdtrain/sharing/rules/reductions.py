"""Ops that reduce or scan along axes."""

from collections.abc import Hashable, Sequence

import tensorflow as tf

from hvdtrain.sharing.constants import BroadcastAxes
from hvdtrain.sharing.graph import Choice, Node, NoRule
from hvdtrain.sharing.layouts import Partial, Split
from hvdtrain.sharing.rank import Rank
from hvdtrain.sharing.rules.base import Axes, Rule, axis_of, rule, same_axes
from hvdtrain.sharing.rules.elementwise import channel_axis

#: For each type of op, how the ranks' results are combined if it reduces the split axis.
COMBINED_BY = {"Sum": "Sum", "Mean": "Sum", "Max": "Max", "Any": "Max", "Min": "Min", "All": "Min"}
COMBINED_BY["Prod"] = "Product"


@rule(" ".join([*COMBINED_BY, "EuclideanNorm"]))
class _Reduction(Axes):
    def __init__(self, node: Node) -> None:
        rank, given, keeps = node.inputs[0].rank, node.inputs[1].facts.constant, node.attr("keep_dims")
        if isinstance(given, BroadcastAxes) and keeps:
            reduced, doubtful = set(given.certain), given.possible
        else:
            reduced, doubtful = {each % max(rank, 1) for each in node.inputs[1].integers}, []
        labels: list[Hashable] = [None if axis in doubtful else axis for axis in range(rank)]
        kept = ["one" if axis in reduced else label for axis, label in enumerate(labels)]
        # The mean of integers is rounded, so it cannot be computed from the ranks' means.
        combines = node.type in COMBINED_BY and (node.type != "Mean" or not node.inputs[0].dtype.is_integer)
        super().__init__(
            node,
            [labels],
            [kept if keeps else [each for each in kept if each != "one"]],
            whole=() if combines else reduced,
            known={"one": 1},
            partial=Partial(COMBINED_BY.get(node.type, "Sum")),
        )

    def split_input(self, index: int, split: Split) -> Choice | None:
        choice = super().split_input(index, split)
        if choice and self.node.type == "Mean" and isinstance(choice.outputs[0], Partial):
            return choice._replace(emit=self._term_of_the_mean)
        return choice

    def _term_of_the_mean(self, rank: Rank, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        (mean,) = self.node.copy(inputs)
        return [mean * tf.cast(rank.share, mean.dtype)]


@rule("ArgMax ArgMin")
def _position_of_extreme(node: Node) -> Rule:
    labels = range(node.inputs[0].rank)
    axis = axis_of(node, 1, len(labels))
    return Axes(node, [labels], [[each for each in labels if each != axis]], whole=[axis])


@rule("Cumsum Cumprod CumulativeLogsumexp")
def _scan(node: Node) -> Rule:
    rank = node.inputs[0].rank
    return same_axes(node, rank, whole=[axis_of(node, 1, rank)])


@rule("L2Loss")
def _half_sum_of_squares(node: Node) -> Rule:
    return Axes(node, [range(node.inputs[0].rank)], [[]])


@rule("BiasAddGrad")
def _bias_gradient(node: Node) -> Rule:
    labels = range(node.inputs[0].rank)
    return Axes(node, [labels], [[channel_axis(node, len(labels))]])


@rule("DenseBincount")
def _count(node: Node) -> Rule:
    """Empty weights mean that every value counts once. A matrix is counted row by row."""
    values, weights = node.inputs[0], node.inputs[2]
    labels, is_weighted = "bv"[-values.rank :], 0 not in weights.dims
    if values.rank not in (1, 2) or (is_weighted and weights.dims != values.dims):
        raise NoRule
    return Axes(
        node,
        [labels, None, labels if is_weighted else None],
        [[*labels[:-1], "bins"]],
        whole=("bins",),
        known={"bins": (node.inputs[1].facts.constant is not None and node.inputs[1].sizes[0]) or None},
        partial=Partial("Max" if node.attr("binary_output") else "Sum"),
    )
