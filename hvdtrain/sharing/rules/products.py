"""Matrix products, and other ops that treat their leading axes as a batch."""

from collections.abc import Hashable

from hvdtrain.sharing import sizes
from hvdtrain.sharing.graph import Node, NoRule
from hvdtrain.sharing.rules.base import Axes, Rule, output_rank, rule, same_axes

PRODUCTS = ("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum")
#: For each op whose output has its input's shape, how many trailing axes it mixes values along.
SAME_SHAPE = {"Softmax": 1, "LogSoftmax": 1, "FFT": 1, "IFFT": 1, "FFT2D": 2, "IFFT2D": 2}
SAME_SHAPE |= {"MatrixBandPart": 2, "MatrixInverse": 2, "Cholesky": 2}
#: The work of these ops grows with the cube of a matrix's side.
DECOMPOSITIONS = ("Cholesky", "MatrixDeterminant", "MatrixInverse", "Qr", "SelfAdjointEigV2", "Svd")
#: For each op: how many trailing axes of its first input it mixes values along, and how many of its inputs
#: share the leading axes.
OTHER_SHAPES = {
    "InTopKV2": (1, 2),
    "TopKV2": (1, 1),
    "RFFT": (1, 1),
    "IRFFT": (1, 1),
    "RFFT2D": (2, 1),
    "IRFFT2D": (2, 1),
    "MatrixDeterminant": (2, 1),
    "MatrixDiagPartV3": (2, 1),
    "MatrixSetDiagV3": (2, 2),
    "MatrixSolve": (2, 2),
    "UpperBound": (1, 2),
    "LowerBound": (1, 2),
}


def _labels(node: Node) -> list[list[Hashable]]:
    """Describe a product as an einsum: return the labels of each input, followed by those of the output."""
    if node.type == "Einsum":
        terms = node.attr("equation").replace("->", ",").split(",")
    else:
        flags = ("transpose_a", "transpose_b") if node.type == "MatMul" else ("adj_x", "adj_y")
        first, second = map(node.attr, flags)
        terms = ["...ki" if first else "...ik", "...jk" if second else "...kj", "...ij"]
    spare = [
        value.rank - len(term.replace("...", "")) for term, value in zip(terms, node.inputs, strict=False)
    ]
    labels = []
    for term, count in zip(terms, [*spare, max(spare)], strict=True):
        before, dots, after = term.partition("...")
        labels.append([*before, *(range(-count, 0) if dots else ()), *after])
    return labels


@rule(" ".join(PRODUCTS))
def _product(node: Node) -> Rule:
    *inputs, output = _labels(node)
    return Axes(node, inputs, [output], broadcasts=True)


def multiplications(node: Node) -> int:
    """Estimate the number of multiplications in a product."""
    largest: dict[Hashable, int] = {}
    for labels, value in zip(_labels(node), node.inputs, strict=False):
        for label, size in zip(labels, value.dims, strict=True):
            largest[label] = max(largest.get(label, 1), sizes.estimate(size))
    return sizes.estimate(sizes.product(largest.values()))


@rule(" ".join(SAME_SHAPE))
def _across_last_axes(node: Node) -> Rule:
    rank = node.inputs[0].rank
    return same_axes(node, rank, whole=range(rank - SAME_SHAPE[node.type], rank))


@rule(" ".join(OTHER_SHAPES))
def _leading_axes(node: Node) -> Rule:
    across, inputs = OTHER_SHAPES[node.type]
    leading = range(node.inputs[0].rank - across)

    def labels(rank: int) -> list[Hashable]:
        return [*leading, *[None] * (rank - len(leading))]

    given = [labels(each.rank) for each in node.inputs[:inputs]]
    return Axes(node, given, [labels(output_rank(node, index)) for index in range(len(node.outputs))])


@rule("MatrixDiagV3")
def _from_diagonals(node: Node) -> Rule:
    rank, leading = node.inputs[0].rank, range(output_rank(node) - 2)
    return Axes(node, [[*leading, *[None] * (rank - len(leading))]], [[*leading, None, None]])


@rule("SoftmaxCrossEntropyWithLogits")
def _cross_entropy(node: Node) -> Rule:
    if [each.rank for each in node.inputs] != [2, 2]:
        raise NoRule
    return Axes(node, ["bc", "bc"], ["b", "bc"], whole="c", broadcasts=True)


@rule("SparseSoftmaxCrossEntropyWithLogits")
def _sparse_cross_entropy(node: Node) -> Rule:
    return Axes(node, ["bc", "b"], ["b", "bc"], whole="c")
