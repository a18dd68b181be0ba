"""The linear ops, which a partial sum can pass through: the op of the sum is the sum of the op of each term.

The sum can then be delayed and sent together with others. That is how a loss or a metric travels with the
gradients.
"""

from collections.abc import Sequence

from hvdtrain.sharing.graph import Choice, Node
from hvdtrain.sharing.layouts import REPLICATED, SUM, Want
from hvdtrain.sharing.rules.products import PRODUCTS

_IN_THE_FIRST = """
    BiasAddGrad Cast Cumsum DivNoNan EnsureShape ExpandDims GatherV2 Mean MulNoNan Neg Pad RealDiv ReluGrad
    Reshape ReverseV2 Slice SoftplusGrad SplitV Squeeze StridedSlice Sum Transpose Unpack UnsortedSegmentSum
"""
#: For each type of op, the inputs in which it is linear one at a time, while the others stay fixed.
LINEAR_IN: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(_IN_THE_FIRST.split(), (0,)),
    **dict.fromkeys("ReciprocalGrad RsqrtGrad SigmoidGrad Split SqrtGrad TanhGrad".split(), (1,)),
    **dict.fromkeys(["Mul", *PRODUCTS], (0, 1)),
    "StridedSliceGrad": (4,),
}
#: For each type of op, the inputs in which it is jointly linear.
ADDITIVE = {
    **dict.fromkeys(["Add", "AddN", "AddV2", "Pack", "Sub"], slice(None)),
    "ConcatV2": slice(-1),
    "SelectV2": slice(1, None),
}
#: An op whose result is larger than its input would enlarge the sum. These are allowed to, because they build
#: a whole weight's gradient from a part's, and that has to be sent in any case.
_MAY_GROW = ("ConcatV2", "Pack", "Pad", "StridedSliceGrad", "UnsortedSegmentSum")
#: A sum of more values than this may be a gradient, which should be sent only once.
_SMALL = 1 << 13


def pass_terms_through(node: Node, rounds: Sequence[int]) -> Choice | None:
    """Return how the node runs on this rank's terms, or None if they should be summed first.

    `rounds` has the number of round trips that come before each input.
    """
    terms = [index for index, value in enumerate(node.inputs) if value.layout == SUM]
    # A small sum can arrive while the node waits for another input, and so needs no later round trip.
    terms = [i for i in terms if rounds[i] == max(rounds) or node.inputs[i].estimate() > _SMALL]
    if node.type in ADDITIVE:
        linear = list(range(len(node.inputs))[ADDITIVE[node.type]])
    else:
        linear = terms[:1] if terms and terms[0] in LINEAR_IN.get(node.type, ()) else []
    if not terms or not set(terms) <= set(linear):
        return None
    given, result = node.inputs[terms[0]], node.outputs[0]
    # Rounding to integers, or to fewer bits, is not linear.
    is_exact = result.dtype == given.dtype and not (given.dtype.is_integer and node.type == "Mean")
    is_widened = result.dtype.is_floating and (
        given.dtype.is_integer or result.dtype.size >= given.dtype.size
    )
    grows = result.estimate() > max(node.inputs[index].estimate() for index in terms)
    # A product with the batch's rows is better split by rows than run in full on every rank's term.
    is_on_rows = node.type in PRODUCTS and any(each.facts.has_rows for each in node.inputs)
    if not (is_exact or (is_widened and node.type == "Cast")) or is_on_rows:
        return None
    if grows and node.type not in _MAY_GROW:
        return None
    inputs: list[Want] = [SUM if index in linear else REPLICATED for index in range(len(node.inputs))]
    return Choice(inputs, [SUM] * len(node.outputs))
