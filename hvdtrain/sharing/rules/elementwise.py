"""Ops in which each value of the result depends on the same place of the inputs."""

from collections.abc import Sequence

import tensorflow as tf

from hvdtrain.sharing.graph import Choice, Facts, Node, NoRule
from hvdtrain.sharing.layouts import AS_HELD, REPLICATED, Partial, Split
from hvdtrain.sharing.rank import Rank
from hvdtrain.sharing.rules import lists
from hvdtrain.sharing.rules.base import Axes, Rule, output_rank, rule, same_axes

ONE_INPUT = """
    Abs Acos Acosh Angle AsString Asin Asinh Atan Atanh BesselI0e BesselI1e Bucketize Cast Ceil CheckNumerics
    ComplexAbs Conj Cos Cosh Digamma Elu Erf Erfc Erfinv Exp Expm1 FakeQuantWithMinMaxArgs Floor Imag Invert
    IsFinite IsInf IsNan LeakyRelu Lgamma Log Log1p LogicalNot Ndtri Neg Real Reciprocal Relu Relu6 Rint Round
    Rsqrt Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Square StaticRegexFullMatch StaticRegexReplace
    StringLength StringLower StringStrip StringToHashBucketFast StringToHashBucketStrong StringToNumber
    StringUpper Tan Tanh
"""
#: The inputs of these have one shape.
SAME_SHAPES = """
    EluGrad FakeQuantWithMinMaxArgsGradient LeakyReluGrad ReciprocalGrad Relu6Grad ReluGrad RsqrtGrad SeluGrad
    SigmoidGrad SoftplusGrad SoftsignGrad SqrtGrad TanhGrad
"""
BROADCASTING = """
    Add AddV2 Atan2 BitwiseAnd BitwiseOr BitwiseXor ClipByValue Complex Div DivNoNan Equal FloorDiv FloorMod
    Greater GreaterEqual Igamma Igammac LeftShift Less LessEqual LogicalAnd LogicalOr Maximum Minimum Mod Mul
    MulNoNan NotEqual Polygamma Pow RealDiv RightShift SelectV2 SquaredDifference StringJoin Sub
    TruncateDiv TruncateMod Xdivy Xlog1py Xlogy
"""


@rule(ONE_INPUT + SAME_SHAPES)
def _same_shapes(node: Node) -> Rule:
    return same_axes(node, node.inputs[0].rank, inputs=len(node.inputs))


@rule("AddN")
def _add_all(node: Node) -> Rule:
    return lists.add_lists(node) if node.inputs[0].is_list else _same_shapes(node)


@rule(BROADCASTING)
def _broadcasting(node: Node) -> Rule:
    """Shapes are aligned at their last axes."""
    labels = [range(-each.rank, 0) for each in node.inputs]
    return Axes(node, labels, [max(labels, key=len)], broadcasts=True)


@rule("Select")
def _select(node: Node) -> Rule:
    """Its condition may be a scalar, or a vector that picks whole rows."""
    labels = range(node.inputs[1].rank)
    return Axes(node, [labels[: node.inputs[0].rank], labels, labels], [labels])


@rule("BiasAdd")
def _add_bias(node: Node) -> Rule:
    labels = range(node.inputs[0].rank)
    return Axes(node, [labels, [channel_axis(node, len(labels))]], [labels])


def channel_axis(node: Node, rank: int) -> int:
    return 1 if node.attr("data_format").startswith("NC") else rank - 1


@rule("Bitcast")
def _bitcast(node: Node) -> Rule:
    if node.inputs[0].dtype.size != node.outputs[0].dtype.size:
        raise NoRule
    return _same_shapes(node)


@rule("LookupTableFindV2")
def _look_up(node: Node) -> Rule:
    keys, rank = range(node.inputs[1].rank), node.outputs[0].static_shape
    if node.inputs[2].rank or (rank is not None and output_rank(node) != len(keys)):
        raise NoRule
    return Axes(node, [None, keys], [keys])


@rule("EnsureShape")
def _ensure_shape(node: Node) -> Rule:
    def emit(rank: Rank, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        shape, layout = tf.TensorShape(node.attr("shape")), node.outputs[0].layout
        assert isinstance(layout, Split)
        if shape.rank is None:
            return inputs
        # The op sees only this rank's rows, so the size of the split axis is checked separately.
        own = [None if axis == layout.axis else size for axis, size in enumerate(shape)]
        checks = []
        if shape[layout.axis] is not None and not isinstance(node.inputs[0].dims[layout.axis], int):
            whole = rank.whole_shape(tf.shape(inputs[0]), layout.axis)[layout.axis]
            checks.append(tf.debugging.assert_equal(whole, shape[layout.axis], "EnsureShape"))
        with tf.control_dependencies(checks):
            return [tf.ensure_shape(inputs[0], own)]

    labels = range(node.inputs[0].rank)
    return Axes(node, [labels], [labels], emit=emit)


@rule("ZerosLike OnesLike")
class _Like(Axes):
    """These ops read only their input's shape, so their result is replicated even for a partial sum."""

    def __init__(self, node: Node) -> None:
        labels = None if node.inputs[0].facts.dims is None else range(node.inputs[0].rank)
        super().__init__(node, [labels], [labels])

    def infer(self) -> Sequence[Facts | None]:
        given = self.node.inputs[0].facts
        return [Facts(given.dims, is_empty=given.is_empty)]

    def whole(self) -> Choice:
        is_partial = isinstance(self.node.inputs[0].layout, Partial)
        return Choice([AS_HELD], [REPLICATED]) if is_partial else super().whole()
