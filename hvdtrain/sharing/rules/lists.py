"""TensorLists, which loops read and fill, and the Optionals that carry a branch's tensors to its gradient.

Such a value has the sizes and the layout of its elements.
"""

from collections.abc import Hashable, Sequence
from functools import reduce

import numpy as np
import tensorflow as tf

from hvdtrain.sharing.graph import Choice, Facts, Node, NoRule, Value
from hvdtrain.sharing.layouts import REPLICATED, Layout, Opaque, OwnShape, Split, Want
from hvdtrain.sharing.rank import Rank
from hvdtrain.sharing.rules.base import Axes, Rule, rule

#: For each op, a letter for each input and then for each output. "e" is an element or a list of elements, "s"
#: is an element's shape, and "-" is an index or a length.
LETTERS = {
    "EmptyTensorList": "s- e",
    "TensorListReserve": "s- e",
    "TensorListPushBack": "ee e",
    "TensorListPopBack": "es ee",
    "TensorListSetItem": "e-e e",
    "TensorListGetItem": "e-s e",
    "TensorListResize": "e- e",
    "OptionalNone": " e",
    "OptionalFromValue": "e e",
    "OptionalGetValue": "e e",
}
#: An element that was never set reads as zeros, so only these keep what is known of the elements' values.
_KEEP_VALUES = ("TensorListPushBack", "TensorListPopBack", "OptionalFromValue", "OptionalGetValue")


def join(first: Facts, second: Facts) -> Facts:
    """Return what is known of a tensor that may be either of two. The caller must choose the layout."""
    if first.is_empty or second.is_empty:
        return second if first.is_empty else first
    dims = None
    if first.dims is not None and second.dims is not None and len(first.dims) == len(second.dims):
        dims = tuple(a if a == b else None for a, b in zip(first.dims, second.dims, strict=True))
    constant, ours, theirs = None, first.constant, second.constant
    if type(ours) is np.ndarray and type(theirs) is np.ndarray and ours.shape == theirs.shape:
        constant = np.where(ours == theirs, ours, np.array(None))
    has_rows, is_summed = first.has_rows or second.has_rows, first.is_summed or second.is_summed
    return Facts(dims, first.layout, constant, has_rows, is_summed)


@rule(" ".join(LETTERS))
class Elements(Rule):
    """All the elements and lists that the op touches have one layout."""

    def __init__(self, node: Node, letters: str | None = None) -> None:
        super().__init__(node)
        self._letters, results = (letters or LETTERS[node.type]).split(" ")
        if (len(node.inputs), len(node.outputs)) != (len(self._letters), len(results)):
            raise NoRule
        self._elements = self._inputs("e")

    def _inputs(self, letter: str) -> list[Value]:
        return [value for value, each in zip(self.node.inputs, self._letters, strict=True) if each == letter]

    def infer(self) -> Sequence[Facts | None]:
        facts = reduce(join, (each.facts for each in self._elements), Facts(is_empty=True))
        facts = facts if self.node.type in _KEEP_VALUES else facts._replace(constant=None)
        return [facts if each.is_list or not facts.is_empty else self._zeros() for each in self.node.outputs]

    def _zeros(self) -> Facts | None:
        """What reading from an empty list gives."""
        shapes = [each.facts.constant for each in self._inputs("s")]
        if not shapes or shapes[0] is None or not shapes[0].ndim:
            return None
        return Facts(tuple(None if each == -1 else each for each in shapes[0].tolist()))

    def split_input(self, index: int, split: Split) -> Choice | None:
        return self._all(split) if self._letters[index] == "e" else None

    def split_output(self, index: int, split: Split) -> Choice | None:
        return self._all(split)

    def whole(self) -> Choice:
        opaque = [each.layout for each in self._elements if isinstance(each.layout, Opaque)]
        return self._all(opaque[0] if opaque else REPLICATED)

    def _all(self, layout: Layout) -> Choice:
        wants: dict[str, Want] = {"e": layout, "s": REPLICATED, "-": REPLICATED}
        if isinstance(layout, Split):
            wants["s"] = OwnShape(layout.axis)
        emit = self._get_value if self.node.type == "OptionalGetValue" and layout != REPLICATED else None
        return Choice([wants[each] for each in self._letters], [layout] * len(self.node.outputs), emit)

    def _get_value(self, rank: Rank, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        value = self.node.outputs[0]
        shape = value.own_shape(rank, value.layout)
        return tf.raw_ops.OptionalGetValue(
            optional=inputs[0], output_types=[value.dtype], output_shapes=[shape]
        )


def add_lists(node: Node) -> Rule:
    return Elements(node, "e" * len(node.inputs) + " e")


def _stacked(rank: int) -> list[Hashable]:
    return ["element", *range(rank)]


@rule("TensorListFromTensor")
def _unstack(node: Node) -> Rule:
    labels = range(node.inputs[0].rank - 1)
    return Axes(node, [_stacked(len(labels))], [labels], shapes={1: labels}, whole=["element"])


@rule("TensorListScatterV2")
def _scatter(node: Node) -> Rule:
    labels = range(node.inputs[0].rank - 1)
    return Axes(node, [_stacked(len(labels))], [labels], shapes={2: labels}, whole=["element"])


@rule("TensorListScatterIntoExistingList")
def _scatter_into(node: Node) -> Rule:
    labels = range(node.inputs[1].rank - 1)
    if not node.inputs[0].facts.is_empty:
        raise NoRule
    return Axes(node, [labels, _stacked(len(labels))], [labels], whole=["element"])


@rule("TensorListStack TensorListGather")
def _stack(node: Node) -> Rule:
    labels = range(node.inputs[0].rank)
    return Axes(
        node, [labels], [_stacked(len(labels))], shapes={len(node.inputs) - 1: labels}, whole=["element"]
    )
