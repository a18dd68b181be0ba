"""What a rule is, and the form that most rules take: a label for each axis, as in `einsum`."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from hvdtrain.sharing import sizes
from hvdtrain.sharing.graph import Choice, Emit, Facts, Node, NoRule
from hvdtrain.sharing.layouts import REPLICATED, SUM, Layout, Opaque, OwnShape, Partial, Split, Want
from hvdtrain.sharing.sizes import Size

#: One label for each axis of a tensor. An axis with the label None is never split.
Labels: TypeAlias = Sequence[Hashable]


class Rule:
    """How one op can run on parts of its tensors.

    This base class is the rule of an unknown op: it splits nothing and infers no sizes.
    """

    def __init__(self, node: Node) -> None:
        self.node = node

    def infer(self) -> Sequence[Facts | None]:
        """Infer each output's facts from the inputs' sizes, beyond what TensorFlow has inferred."""
        return ()

    def split_input(self, index: int, split: Split) -> Choice | None:
        """Return how the op runs if this input has this split, or None if it cannot."""
        return None

    def split_output(self, index: int, split: Split) -> Choice | None:
        """Return how the op runs so that this output has this split, or None if it cannot."""
        return None

    def whole(self) -> Choice:
        """How the op runs if no input is split."""
        return Choice([REPLICATED] * len(self.node.inputs), [REPLICATED] * len(self.node.outputs))


class Blocks(NamedTuple):
    """The label of an axis that holds `count` copies of another label's axis, one after the other."""

    label: Hashable
    count: int  # type: ignore[assignment]


class Axes(Rule):
    """Axes with equal labels are split together. An output that lacks the split label is a partial sum.

    So `MatMul` is "ik", "kj" to "ij". Splitting i splits the first input and the output. Splitting k splits
    both inputs, and leaves each rank a term of the output.
    """

    def __init__(
        self,
        node: Node,
        inputs: Sequence[Labels | Opaque | None],
        outputs: Sequence[Labels | Opaque | None],
        *,
        shapes: Mapping[int, Labels] | None = None,
        whole: Collection[Hashable] = (),
        known: Mapping[Any, Size | None] | None = None,
        broadcasts: bool = False,
        partial: Partial = SUM,
        emit: Emit | None = None,
    ) -> None:
        """`inputs` and `outputs` give each tensor's labels. A tensor with None, or with no entry, stays
        replicated.

        `shapes` gives, by input index, a label for each entry of an input that is itself a shape. The labels
        in `whole` are never split, and only say which sizes are equal. `known` gives the sizes of labels that
        no input has.
        """
        super().__init__(node)
        self._inputs = [*inputs, *[None] * (len(node.inputs) - len(inputs))]
        self._outputs = [*outputs, *[None] * (len(node.outputs) - len(outputs))]
        self._shapes, self._whole, self._known = shapes or {}, whole, known or {}
        self._broadcasts, self._partial, self._emit = broadcasts, partial, emit

    def infer(self) -> Sequence[Facts | None]:
        seen: dict[Hashable, list[Size | None]] = {}
        for index, (value, labels) in enumerate(zip(self.node.inputs, self._inputs, strict=True)):
            found: Sequence[Any] | None = value.facts.dims
            if index in self._shapes and value.facts.constant is not None:
                labels, found = self._shapes[index], [None if each == -1 else each for each in value.sizes]
            if isinstance(labels, Sequence) and found is not None and len(found) == len(labels):
                for label, size in zip(map(_as_blocks, labels), found, strict=True):
                    size = size if label.count == 1 else sizes.divide(size, label.count)
                    seen.setdefault(label.label, []).append(size)
        found_sizes = {label: self._common(each) for label, each in seen.items()}
        found_sizes |= {None: None, **self._known}
        return [
            Facts(tuple(sizes.multiply(found_sizes.get(x.label), x.count) for x in map(_as_blocks, labels)))
            if isinstance(labels, Sequence)
            else None
            for labels in self._outputs
        ]

    def split_input(self, index: int, split: Split) -> Choice | None:
        return self._split(self._inputs[index], split)

    def split_output(self, index: int, split: Split) -> Choice | None:
        return self._split(self._outputs[index], split)

    def _common(self, found: list[Size | None]) -> Size | None:
        """Choose a label's size from the sizes of the axes that have that label."""
        candidates = [each for each in found if each != 1] if self._broadcasts else found
        best = [each for each in candidates if sizes.counts_rows(each)]
        best = best or [each for each in candidates if isinstance(each, int)]
        if best or not candidates:
            return best[0] if best else 1
        if self._broadcasts and len(set(candidates)) > 1:  # Any of them may turn out to be 1.
            return sizes.symbol(max(map(sizes.estimate, candidates)))
        return next((each for each in candidates if each is not None), None)

    def _split(self, labels: Labels | Opaque | None, split: Split) -> Choice | None:
        if not isinstance(labels, Sequence) or split.axis >= len(labels):
            return None
        label, count = _as_blocks(labels[split.axis])
        if label is None or label in self._whole or split.blocks % count:
            return None

        def layout_of(labels: Labels | Opaque | None, otherwise: Layout) -> Layout:
            if not isinstance(labels, Sequence):
                return labels or REPLICATED
            places = [
                (axis, each) for axis, each in enumerate(map(_as_blocks, labels)) if each.label == label
            ]
            if len(places) > 1:  # A repeated label takes a diagonal, which cannot be split.
                raise NoRule
            return Split(places[0][0], split.blocks // count * places[0][1].count) if places else otherwise

        inputs: list[Want] = []
        for index, value in enumerate(self.node.inputs):
            layout = layout_of(self._shapes.get(index, self._inputs[index]), REPLICATED)
            if not isinstance(layout, Split):
                inputs.append(layout)
            elif index in self._shapes:
                inputs.append(OwnShape(layout.axis))
            else:
                is_one = not value.facts.is_empty and value.dims[layout.axis] == 1
                inputs.append(REPLICATED if is_one and self._broadcasts else layout)
        return Choice(inputs, [layout_of(each, self._partial) for each in self._outputs], self._emit)


def _as_blocks(label: Hashable) -> Blocks:
    return label if isinstance(label, Blocks) else Blocks(label, 1)


#: For each type of op, a function that makes its rule, or raises NoRule.
RULES: dict[str, Callable[[Node], Rule]] = {}


def rule(names: str) -> Callable[[Callable[[Node], Rule]], Callable[[Node], Rule]]:
    """Register a rule for these types of op, which are separated by spaces."""

    def register(function: Callable[[Node], Rule]) -> Callable[[Node], Rule]:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def axis_of(node: Node, index: int, rank: int) -> int:
    """The axis that an input names, counted from the front."""
    (axis,) = node.inputs[index].integers
    return axis % max(rank, 1)


def same_axes(node: Node, rank: int, whole: Collection[int] = (), inputs: int = 1) -> Axes:
    """Return the rule for an op whose first `inputs` inputs and all outputs have one shape.

    The op mixes values along the axes in `whole`, so those are never split.
    """
    return Axes(node, [range(rank)] * inputs, [range(rank)] * len(node.outputs), whole=whole)


def resized_axes(rank: int, resized: Collection[int]) -> list[Hashable]:
    """Labels for tensors that agree in all axes but the `resized` ones."""
    return [None if axis in resized else axis for axis in range(rank)]


def output_rank(node: Node, index: int = 0) -> int:
    if (shape := node.outputs[index].static_shape) is None:
        raise NoRule
    return len(shape)
