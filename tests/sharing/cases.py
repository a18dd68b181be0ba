"""The cases that test each rule against the whole op.

A case is a function of `Tensors`. It names the ops that must run on parts of their tensors in it, and
`test_rules.py` checks that they really do. It must work for any number of rows and any length.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import tensorflow as tf

from hvdtrain.sharing.rules import elementwise

raw = tf.raw_ops


@dataclass(frozen=True)
class Case:
    function: Callable
    #: These ops must run on split tensors, those on the terms of a sum, and the last on whole tensors.
    split: str = ""
    terms: str = ""
    whole: str = ""
    gradients: bool = False
    #: Whether an op that it does not list as whole may need other ranks' rows.
    gathers: bool = False


def batch(rows, length, seed):
    random = np.random.default_rng(seed)
    arrays = {
        "x": random.normal(size=(rows, length, 4)).astype("f"),
        "m": random.normal(size=(rows, 5)).astype("f"),
        "images": random.uniform(size=(rows, 4, 4, 3)).astype("f"),
        "ids": random.integers(0, 4, (rows, length), np.int32),
        "labels": random.integers(0, 4, rows, np.int32),
        "texts": [f" {each} " for each in random.integers(0, 20, rows)],
    }
    return {name: tf.constant(each) for name, each in arrays.items()}


def any_sizes(batch):
    """A spec that leaves the rows and the length open."""
    open_axes = {name: 2 if name in ("x", "ids") else 1 for name in batch}
    return {k: tf.TensorSpec([None] * n + batch[k].shape[n:], batch[k].dtype) for k, n in open_axes.items()}


class Tensors:
    """The batch's tensors, and others in each layout. With 5 rows, many axes are as long as the batch."""

    def __init__(self, batch, table):
        vars(self).update(batch)
        self.table, self._weights = table, {}
        self.rows = tf.shape(self.m)[0]
        self.unit = tf.sigmoid(self.m)
        #: Split along its second axis, in two blocks, and with several rows for each of the batch's.
        self.t = tf.transpose(self.m)
        self.two = tf.concat([self.m, self.unit], 0)
        self.flat = tf.reshape(self.x, [-1, 4])
        self.volumes = tf.reshape(self.images, [-1, 2, 2, 4, 3])
        self.squares = self.images[..., 0] + 4 * tf.eye(4)
        self.complex = tf.complex(self.images, 1 - self.images)
        #: Partial sums.
        self.total = tf.reduce_sum(self.images, [0, 1])
        self.w = self.weight(5)
        for shape in [(4, 3), (5, 5), (2, 2, 3, 2), (2, 2, 2, 3, 2), (3,)]:
            self.weight(*shape)

    def weight(self, *shape):
        if shape not in self._weights:
            self._weights[shape] = tf.constant(np.random.default_rng(shape).normal(size=shape), tf.float32)
        return self._weights[shape]

    @cached_property
    def sources(self):
        names = "x m images unit t two flat volumes squares total"
        return [*(getattr(self, name) for name in names.split()), *self._weights.values()]


class Tables:
    """What a step captures."""

    def __init__(self):
        keys = tf.lookup.KeyValueTensorInitializer([f" {each} " for each in range(10)], tf.range(10))
        self.lookup = tf.lookup.StaticHashTable(keys, -1)
        self.embeddings = tf.Variable(np.arange(12, dtype="f").reshape(4, 3))


def _call(name, *inputs, **attributes):
    """A raw op, with its inputs given by position."""
    op = getattr(raw, name)
    names = inspect.signature(op).parameters
    return op(**dict(zip(names, inputs, strict=False)), **attributes)


def _each(names, inputs, **attributes):
    return Case(lambda t: [_call(name, *inputs(t), **attributes) for name in names.split()], names)


_SPECIAL = {
    "Acosh": lambda t: tf.acosh(1 + t.unit),
    # The last bit of a sigmoid depends on its place in the tensor, and could change a printed digit.
    "AsString": lambda t: tf.as_string(t.m),
    "Bucketize": lambda t: raw.Bucketize(input=t.t, boundaries=[0.0, 1.0]),
    "Cast": lambda t: tf.cast(t.two * 3, tf.int64),
    "CheckNumerics": lambda t: tf.debugging.check_numerics(t.m, "m"),
    "Invert": lambda t: tf.bitwise.invert(t.ids),
    "LogicalNot": lambda t: ~(t.m > 0),
    "StaticRegexFullMatch": lambda t: tf.strings.regex_full_match(t.texts, " 1.*"),
    "StaticRegexReplace": lambda t: tf.strings.regex_replace(t.texts, "1", "one"),
    "StringToHashBucketFast": lambda t: tf.strings.to_hash_bucket_fast(t.texts, 7),
    "StringToHashBucketStrong": lambda t: tf.strings.to_hash_bucket_strong(t.texts, 7, [1, 2]),
    "StringJoin": lambda t: tf.strings.join([t.texts, "-", t.texts]),
    "Complex": lambda t: tf.complex(t.m, t.w),
    "ClipByValue": lambda t: raw.ClipByValue(t=t.m, clip_value_min=-t.unit, clip_value_max=t.unit),
    "Polygamma": lambda t: tf.math.polygamma(1.0, t.unit),
    "SelectV2": lambda t: [tf.where(t.m > 0, t.w, t.unit[:, :1]), tf.where(t.w[:, None] > 0, t.t, 0.0)],
}
_ON_COMPLEX = "Angle ComplexAbs Conj Imag Real"
_ON_TEXTS = "StringLength StringLower StringStrip StringToNumber StringUpper"
_ON_INTEGERS = "BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift TruncateDiv TruncateMod"
_ON_BOOLEANS = "LogicalAnd LogicalOr"


def _ordinary(names):
    others = {*_SPECIAL, *f"{_ON_COMPLEX} {_ON_TEXTS} {_ON_INTEGERS} {_ON_BOOLEANS}".split()}
    return " ".join(each for each in names.split() if each not in others)


ELEMENTWISE = {
    **{name: Case(function, name) for name, function in _SPECIAL.items()},
    "one_input": _each(_ordinary(elementwise.ONE_INPUT), lambda t: [t.unit]),
    "same_shapes": _each(_ordinary(elementwise.SAME_SHAPES), lambda t: [t.unit, t.m]),
    "broadcasting": _each(_ordinary(elementwise.BROADCASTING), lambda t: [t.unit, tf.abs(t.w)]),
    "on_complex": _each(_ON_COMPLEX, lambda t: [t.complex]),
    "texts": _each(_ON_TEXTS, lambda t: [t.texts]),
    "integers": _each(_ON_INTEGERS, lambda t: [t.ids, t.labels[:, None] + 1]),
    "booleans": _each(_ON_BOOLEANS, lambda t: [t.m > 0, t.w > 0]),
    "more_axes": Case(lambda t: t.weight(5, 5)[:, None] * t.m, "Mul", gradients=True),
    "lengths": Case(
        lambda t: t.x * tf.cast(t.ids, tf.float32)[..., None] + t.x[:, :1], "Mul", gradients=True
    ),
    "layouts": Case(lambda t: [t.two * t.w, t.t - t.unit[:, 0], t.flat / t.w[:4]], "Mul Sub", gradients=True),
    "cut": Case(lambda t: t.m * tf.cast(tf.range(t.rows), tf.float32)[:, None], "Mul"),
    "outer": Case(lambda t: t.m[:, :1] - t.m[:, 0], "Sub", gradients=True, gathers=True),
    "add_all": Case(lambda t: tf.add_n([t.m, t.unit, tf.ones_like(t.m), tf.zeros_like(t.m)]), "AddN"),
    "like": Case(lambda t: [raw.OnesLike(x=t.t), raw.ZerosLike(x=t.two)], "OnesLike ZerosLike"),
    "select": Case(lambda t: raw.Select(condition=t.labels > 1, x=t.m, y=t.unit), "Select", gradients=True),
    "bias": Case(lambda t: tf.nn.bias_add(t.two, t.w), "BiasAdd BiasAddGrad", gradients=True),
    "bias_of_rows": Case(lambda t: tf.nn.bias_add(t.t, t.m[:, 0]), "BiasAdd BiasAddGrad", gradients=True),
    "bitcast": Case(lambda t: tf.bitcast(t.m, tf.int32), "Bitcast"),
    "lookup": Case(lambda t: t.table.lookup[t.texts], "LookupTableFindV2"),
    "ensure": Case(lambda t: raw.EnsureShape(input=t.t, shape=[5, t.m.shape[0]]), "EnsureShape"),
}

SHAPES = {
    "measure": Case(
        lambda t: [
            raw.Shape(input=t.t),
            *raw.ShapeN(input=[t.two, t.w, t.flat]),
            raw.Size(input=t.x[:, 1:]),
            raw.Rank(input=t.x),
            raw.Shape(input=tf.transpose(t.x[:, 1:], [1, 0, 2])),
        ],
        "Shape ShapeN Size Rank",
    ),
    "reshape": Case(
        lambda t: [
            tf.reshape(t.x, [t.rows, -1]),
            tf.reshape(t.flat, tf.shape(t.x)),
            tf.reshape(t.t, [-1]),
            tf.reshape(t.two, [2, -1, 5]),
            tf.reshape(t.two, [-1]),
        ],
        "Reshape",
        gradients=True,
    ),
    "reshape_across": Case(lambda t: tf.reshape(t.m, [5, -1]) + 1, gathers=True),
    "squeeze": Case(
        lambda t: [tf.squeeze(t.m[:, :1]), tf.squeeze(tf.expand_dims(t.t, 1), 1)], "Squeeze ExpandDims"
    ),
    "transpose": Case(lambda t: tf.transpose(t.x, [2, 0, 1]), "Transpose", gradients=True),
    "pack": Case(lambda t: [tf.stack([t.m, t.unit]), *tf.unstack(t.t)], "Pack Unpack", gradients=True),
    "concat": Case(
        lambda t: [
            tf.concat([t.m, t.m[:, :2]], 1),
            tf.concat([t.t, t.t, t.t], -1),
            tf.concat([t.two] * 2, 0),
        ],
        "ConcatV2",
        gradients=True,
    ),
    "concat_unequal": Case(lambda t: tf.concat([t.m, t.w[None]], 0), whole="ConcatV2", gradients=True),
    "split": Case(lambda t: [*tf.split(t.two, 2), *tf.split(t.m, [2, 3], 1)], "Split SplitV", gradients=True),
    "split_rows": Case(lambda t: tf.split(tf.reshape(t.images, [-1, 3]), 2), whole="Split"),
    "tile": Case(
        lambda t: [tf.tile(t.m, [2, 3]), tf.tile(t.w[None], [t.rows, 1]) * t.m], "Tile", gradients=True
    ),
    "broadcast": Case(
        lambda t: [tf.broadcast_to(t.m, [2, t.rows, 5]), tf.broadcast_to(t.w, [t.rows, 5]) * t.m],
        "BroadcastTo",
        gradients=True,
    ),
    "fill": Case(lambda t: tf.fill([5, t.rows], t.w[0]) * t.t, "Fill", gradients=True),
    "pad": Case(
        lambda t: [
            tf.pad(t.t, [[1, 2], [0, 0]]),
            tf.pad(t.m, [[0, 0], [1, 0]], constant_values=2.0),
            tf.pad(t.two, [[0, 0], [2, 1]], "REFLECT"),
        ],
        "Pad PadV2 MirrorPad MirrorPadGrad",
        gradients=True,
    ),
    "reverse": Case(
        lambda t: [tf.reverse(t.t, [0]), tf.roll(t.m, 2, -1), tf.reverse_sequence(t.t, t.labels, 0, 1)],
        "ReverseV2 Roll ReverseSequence",
        gradients=True,
    ),
    "along_rows": Case(
        lambda t: [
            tf.reverse(t.m, [0]),
            tf.roll(t.t, 1, 1),
            tf.pad(t.m, [[1, 0], [0, 0]]),
            *tf.unstack(t.t[:, :2], 2, 1),
        ],
        whole="ReverseV2 Roll Pad StridedSlice",
    ),
}

INDEXING = {
    "slice": Case(lambda t: tf.slice(t.x, [0, 1, 1], [-1, 2, 2]), "Slice Pad", gradients=True),
    "slice_a_block": Case(lambda t: tf.slice(t.two, [t.rows, 0], [t.rows, 3]), "Slice"),
    "strided": Case(
        lambda t: [t.x[:, ::-1, 0], t.x[None, ..., 1:3], t.t[1, :], t.two[: t.rows], t.two[t.rows :, 1:]],
        "StridedSlice StridedSliceGrad",
        gradients=True,
    ),
    "some_rows": Case(
        lambda t: [
            t.m[1:],
            t.m[::-1],
            t.m[0],
            t.m[:-1],
            t.two[::2],
            t.two[1 : t.rows + 1],
            tf.slice(t.m, [1, 0], [2, 2]),
        ],
        whole="StridedSlice Slice",
    ),
    "gather": Case(
        lambda t: [
            tf.gather(t.weight(4, 3), t.ids),
            tf.gather(t.m, [3, 0, 3], axis=1),
            tf.gather(t.t, [1, 1]),
        ],
        "GatherV2 UnsortedSegmentSum",
        gradients=True,
    ),
    "gather_by_row": Case(
        lambda t: raw.GatherV2(params=t.m, indices=t.ids, axis=1, batch_dims=1), "GatherV2"
    ),
    "gather_rows": Case(lambda t: tf.gather(t.m, t.labels), gradients=True, gathers=True),
    "embedding": Case(lambda t: tf.gather(t.table.embeddings, tf.transpose(t.ids)), "ResourceGather"),
    "coordinates": Case(
        lambda t: [tf.gather_nd(t.weight(4, 3), t.ids[..., None]), tf.gather_nd(t.t, [[1], [3], [1]])],
        "GatherNd ScatterNd",
        gradients=True,
    ),
    "scatter": Case(lambda t: tf.scatter_nd(t.labels[:, None], t.m, [5, 5]), "ScatterNd", gradients=True),
    "segments": Case(lambda t: tf.math.unsorted_segment_sum(t.x, t.ids - 1, 5), "UnsortedSegmentSum"),
    "one_hot": Case(lambda t: [tf.one_hot(t.ids, 5), tf.one_hot(t.labels, 5, axis=0)], "OneHot"),
}

_REDUCTIONS = {"Sum": tf.reduce_sum, "Mean": tf.reduce_mean, "Max": tf.reduce_max, "Min": tf.reduce_min}
REDUCTIONS = {
    **{
        name: Case(lambda t, f=f: [f(t.x), f(t.t, 0), f(t.two, 0, keepdims=True)], name, gradients=True)
        for name, f in _REDUCTIONS.items()
    },
    "moments": Case(
        lambda t: [*tf.nn.moments(t.images + 9, [0, 1]), tf.math.reduce_variance(t.t, 1, keepdims=True)],
        "Mean",
        gradients=True,
    ),
    "product": Case(lambda t: [tf.reduce_prod(t.m, 0), tf.reduce_prod(t.m, 1)], "Prod"),
    "logical": Case(
        lambda t: [tf.reduce_any(t.m > 1, 0), tf.reduce_all(t.t < 1, 1), tf.reduce_any(t.m > 1, 1)], "Any All"
    ),
    "norm": Case(
        lambda t: [tf.math.reduce_euclidean_norm(t.m, 1), tf.nn.l2_loss(t.x)], "EuclideanNorm L2Loss"
    ),
    "extremes": Case(lambda t: [tf.argmax(t.x, 1), tf.argmin(t.t, 0)], "ArgMax ArgMin"),
    "scans": Case(
        lambda t: [tf.cumsum(t.t), tf.math.cumprod(t.m, 1), tf.math.cumulative_logsumexp(t.x, -1)],
        "Cumsum Cumprod CumulativeLogsumexp",
    ),
    "over_rows": Case(
        lambda t: [
            tf.math.reduce_euclidean_norm(t.m, 0),
            tf.argmax(t.m),
            tf.cumsum(t.m),
            tf.reduce_mean(t.labels),
        ],
        whole="EuclideanNorm ArgMax Cumsum Mean",
    ),
    "count": Case(
        lambda t: [
            raw.DenseBincount(input=t.labels, size=5, weights=t.m[:, 0]),
            raw.DenseBincount(input=t.ids, size=5, weights=tf.zeros([0])),
            raw.DenseBincount(input=t.labels, size=5, weights=tf.zeros([0]), binary_output=True),
        ],
        "DenseBincount",
    ),
}

PRODUCTS = {
    "matmul": Case(
        lambda t: [t.two @ t.weight(5, 5), tf.matmul(t.t, t.m), tf.matmul(t.weight(5, 5), t.m, False, True)],
        "MatMul",
        gradients=True,
    ),
    "pairs": Case(lambda t: tf.nn.softmax(t.m @ t.t) @ t.m, "MatMul", gradients=True, gathers=True),
    "batches": Case(
        lambda t: [
            raw.BatchMatMul(x=t.x, y=t.x, adj_y=True),
            raw.BatchMatMulV2(x=t.x, y=t.weight(4, 3)[None]),
            raw.BatchMatMulV3(x=t.x, y=t.x, Tout=tf.float32, adj_x=True),
        ],
        "BatchMatMul BatchMatMulV2 BatchMatMulV3",
        gradients=True,
    ),
    "einsum": Case(
        lambda t: [tf.einsum("...k,kj->...j", t.x, t.weight(4, 3)), tf.einsum("bij,kb->jk", t.x, t.t)],
        "Einsum",
        gradients=True,
    ),
    "softmax": _each("Softmax LogSoftmax", lambda t: [t.two]),
    "softmax_of_rows": Case(lambda t: tf.nn.softmax(t.t), whole="Softmax"),
    "fourier": _each("FFT IFFT FFT2D IFFT2D", lambda t: [t.complex]),
    "real_fourier": Case(
        lambda t: [tf.signal.irfft(tf.signal.rfft(t.x)), tf.signal.irfft2d(tf.signal.rfft2d(t.squares))],
        "RFFT IRFFT RFFT2D IRFFT2D",
    ),
    "matrices": _each("MatrixInverse Cholesky MatrixDeterminant", lambda t: [t.squares]),
    "diagonals": Case(
        lambda t: [
            tf.linalg.band_part(t.x, 1, 0),
            tf.linalg.set_diag(t.squares, tf.linalg.diag_part(t.squares) + 1),
            tf.linalg.diag(t.m),
            tf.linalg.solve(t.squares, t.images[:, 0]),
        ],
        "MatrixBandPart MatrixSetDiagV3 MatrixDiagPartV3 MatrixDiagV3 MatrixSolve",
    ),
    "cross_entropy": Case(
        lambda t: [
            tf.nn.sparse_softmax_cross_entropy_with_logits(t.labels, t.m),
            raw.SoftmaxCrossEntropyWithLogits(features=t.m, labels=t.unit)[0],
        ],
        "SparseSoftmaxCrossEntropyWithLogits SoftmaxCrossEntropyWithLogits",
        gradients=True,
    ),
    "top": Case(lambda t: [*tf.math.top_k(t.x, 2), tf.math.in_top_k(t.labels, t.m, 2)], "TopKV2 InTopKV2"),
    "search": _each("UpperBound LowerBound", lambda t: [tf.cumsum(t.unit, 1), t.m]),
}

_ONES, _WINDOW = [1, 1, 1, 1], [1, 2, 2, 1]


def _batch_norm(t, **options):
    moments = {} if options.get("is_training", True) else {"mean": t.w[:3], "variance": tf.exp(t.w[:3])}
    results = tf.compat.v1.nn.fused_batch_norm(t.images, t.weight(3), t.w[2:], **moments, **options)
    return results[0], *map(tf.stop_gradient, () if moments else results[1:])


def _moving_batch_norm(t):
    moving = {"mean": t.w[:3], "variance": tf.exp(t.w[:3]), "exponential_avg_factor": 0.3}
    results = tf.compat.v1.nn.fused_batch_norm(t.images, t.weight(3), t.w[2:], **moving)
    return results[0], *map(tf.stop_gradient, results[1:])


def _batch_norm_in(data_format, t):
    images = tf.stack([t.images, tf.square(t.images)], 1) if "D" in data_format else t.images
    if data_format[1] == "C":
        images = tf.transpose(images, [0, len(data_format) - 1, *range(1, len(data_format) - 1)])
    results = tf.compat.v1.nn.fused_batch_norm(images, t.weight(3), t.w[2:], data_format=data_format)
    return results[0], *map(tf.stop_gradient, results[1:])


def _fused_layer_norm(t):
    """As Keras 2 writes it."""
    shape = tf.shape(t.images)
    count = tf.reduce_prod(shape[:3])
    lines = tf.reshape(t.images, [1, count, tf.reduce_prod(shape[3:]), 1])
    results = tf.compat.v1.nn.fused_batch_norm(lines, tf.ones([count]), tf.zeros([count]), data_format="NCHW")
    return tf.reshape(results[0], shape) * t.weight(3)


def _second_gradient(t):
    with tf.GradientTape() as tape:
        tape.watch(t.images)
        pooled = tf.square(tf.nn.max_pool2d(t.images, 2, 1, "VALID"))
    return tape.gradient(pooled, t.images)


IMAGES = {
    "conv": Case(
        lambda t: [
            tf.nn.conv2d(t.images, t.weight(2, 2, 3, 2), 2, [[0, 0], [0, 1], [1, 1], [0, 0]]),
            tf.nn.conv3d(t.volumes, t.weight(2, 2, 2, 3, 2), [1] * 5, "SAME"),
            tf.nn.depthwise_conv2d(t.images, t.weight(2, 2, 3, 2), _ONES, "VALID"),
        ],
        """Conv2D Conv2DBackpropInput Conv2DBackpropFilter Conv3D Conv3DBackpropInputV2 Conv3DBackpropFilterV2
        DepthwiseConv2dNative DepthwiseConv2dNativeBackpropInput DepthwiseConv2dNativeBackpropFilter""",
        gradients=True,
    ),
    "any_conv": Case(lambda t: _call("Conv", t.images, t.weight(2, 2, 3, 2), _ONES, "SAME"), "Conv"),
    "dilated": Case(
        lambda t: (
            tf.nn.atrous_conv2d(t.images, t.weight(2, 2, 3, 2), 2, "SAME")
            + tf.batch_to_space(tf.space_to_batch(t.images, [2, 2], [[0, 0]] * 2), [2, 2], [[0, 0]] * 2)[
                ..., :2
            ]
        ),
        "SpaceToBatchND BatchToSpaceND",
        gradients=True,
    ),
    "pool": Case(
        lambda t: [
            tf.nn.avg_pool2d(t.images, 2, 1, "SAME"),
            tf.nn.avg_pool3d(t.volumes, 2, 1, "SAME"),
            tf.nn.max_pool3d(t.volumes, 2, 1, "SAME"),
            _call("MaxPoolV2", t.images, _WINDOW, _ONES, "VALID"),
            tf.nn.lrn(t.images),
            _second_gradient(t),
        ],
        """AvgPool AvgPoolGrad AvgPool3D AvgPool3DGrad MaxPool MaxPoolGrad MaxPoolGradGrad MaxPool3D
        MaxPool3DGrad MaxPoolV2 MaxPoolGradV2 LRN LRNGrad""",
        gradients=True,
    ),
    "patches": Case(
        lambda t: [
            tf.image.extract_patches(t.images, _WINDOW, _WINDOW, _ONES, "VALID"),
            tf.extract_volume_patches(t.volumes, [1, 2, 2, 2, 1], [1] * 5, "VALID"),
            tf.nn.depth_to_space(tf.nn.space_to_depth(t.images, 2), 2),
        ],
        "ExtractImagePatches ExtractVolumePatches SpaceToDepth DepthToSpace",
    ),
    "adjust": _each("AdjustContrastv2 AdjustHue AdjustSaturation", lambda t: [t.images, 0.3]),
    "lone_image": Case(lambda t: tf.image.adjust_contrast(t.images[:, 0], 0.3), whole="AdjustContrastv2"),
    "colours": _each("RGBToHSV HSVToRGB", lambda t: [t.images]),
    "area": Case(lambda t: tf.image.resize(t.images, [3, 5], "area"), "ResizeArea"),
    "resize": Case(
        lambda t: [
            tf.image.resize(t.images, [3, 5], x) for x in ("bicubic", "bilinear", "nearest", "lanczos3")
        ],
        """ResizeBicubic ResizeBicubicGrad ResizeBilinear ResizeBilinearGrad ResizeNearestNeighbor
        ResizeNearestNeighborGrad ScaleAndTranslate ScaleAndTranslateGrad""",
        gradients=True,
    ),
    "warp": Case(
        lambda t: [
            _call("ImageProjectiveTransformV2", t.images, [[1.0, 0, 1, 0, 1, 0, 0, 0]], [4, 4], "BILINEAR"),
            _call(
                "ImageProjectiveTransformV3",
                t.images,
                tf.pad(t.unit, [[0, 0], [0, 3]]),
                [4, 4],
                0.0,
                "BILINEAR",
            ),
        ],
        "ImageProjectiveTransformV2 ImageProjectiveTransformV3",
    ),
    "batch_norm": Case(_batch_norm, "FusedBatchNormV3 FusedBatchNormGradV3", gradients=True),
    "moving_batch_norm": Case(_moving_batch_norm, "FusedBatchNormV3 FusedBatchNormGradV3", gradients=True),
    **{
        f"batch_norm_in_{name}": Case(
            lambda t, name=name: _batch_norm_in(name, t),
            "FusedBatchNormV3 FusedBatchNormGradV3",
            gradients=True,
        )
        for name in ("NDHWC", "NCHW", "NCDHW")
    },
    "fused_layer_norm": Case(_fused_layer_norm, "FusedBatchNormV3 FusedBatchNormGradV3", gradients=True),
    "frozen_batch_norm": Case(
        lambda t: _batch_norm(t, is_training=False), "FusedBatchNormV3 FusedBatchNormGradV3", gradients=True
    ),
}


def _lists(t):
    shape, kind, steps = tf.shape(t.m), tf.float32, tf.stack([t.m, t.unit])
    stack = raw.TensorListPushBack(input_handle=_call("EmptyTensorList", shape, -1, kind), tensor=t.m)
    rest, top = _call("TensorListPopBack", stack, shape, kind)
    array = _call("TensorListSetItem", _call("TensorListReserve", shape, 3, kind), 1, t.unit)
    given = _call("TensorListFromTensor", steps, shape)
    scattered = _call("TensorListScatterV2", steps, [1, 0], shape, 2)
    filled = _call(
        "TensorListScatterIntoExistingList", _call("TensorListReserve", shape, 2, kind), steps, [1, 0]
    )
    return [
        top,
        _call("TensorListLength", rest),
        _call("TensorListElementShape", array, tf.int32),
        _call("TensorListStack", _call("TensorListResize", array, 2), shape, kind),
        _call("TensorListGetItem", raw.AddN(inputs=[given, scattered]), 1, shape, kind),
        _call("TensorListGather", filled, [1], shape, kind),
    ]


def _optional(t):
    value = raw.OptionalFromValue(components=[t.t])
    return [
        *_call("OptionalGetValue", value, [tf.float32], [t.t.shape]),
        raw.OptionalHasValue(optional=value),
    ]


LISTS = {
    "lists": Case(
        _lists,
        """EmptyTensorList TensorListPushBack TensorListPopBack TensorListReserve TensorListSetItem
        TensorListFromTensor TensorListScatterV2 TensorListScatterIntoExistingList TensorListLength
        TensorListElementShape TensorListStack TensorListResize TensorListGetItem TensorListGather AddN""",
    ),
    "optional": Case(_optional, "OptionalFromValue OptionalGetValue OptionalHasValue"),
    "branch": Case(
        lambda t: tf.cond(t.w[0] < 9, lambda: tf.sin(t.m * t.w), lambda: t.m), "OptionalNone", gradients=True
    ),
}

_SEED = [1, 2]
DRAWS = {
    "stateless": Case(
        lambda t: [
            t.x + tf.random.stateless_uniform(tf.shape(t.x), _SEED),
            t.m + tf.random.stateless_normal(tf.shape(t.m), _SEED),
            tf.cast(t.m, tf.float16) + tf.random.stateless_normal(tf.shape(t.m), _SEED, dtype=tf.float16),
        ],
        "StatelessRandomUniformV2 StatelessRandomNormalV2",
    ),
    "stateful": Case(
        lambda t: [
            t.m + tf.random.uniform(tf.shape(t.m), seed=1),
            t.m + tf.random.normal(tf.shape(t.m), seed=2),
        ],
        "RandomUniform RandomStandardNormal",
    ),
    "cannot_skip": Case(
        lambda t: [
            t.m + tf.random.stateless_truncated_normal(tf.shape(t.m), _SEED),
            t.m + tf.random.truncated_normal(tf.shape(t.m), seed=3),
            t.ids + tf.random.uniform(tf.shape(t.ids), 0, 99, tf.int32, seed=4),
            t.ids + tf.random.stateless_uniform(tf.shape(t.ids), _SEED, 0, 99, tf.int32),
            t.ids // tf.random.stateless_uniform(tf.shape(t.ids), _SEED, None, None, tf.int32),
            t.t + tf.random.stateless_uniform(tf.shape(t.t), _SEED),
            t.two + tf.random.stateless_uniform(tf.shape(t.two), _SEED),
            tf.cast(t.m, tf.float64) + tf.random.stateless_normal(tf.shape(t.m), _SEED, dtype=tf.float64),
            t.labels + tf.range(t.rows),
            t.m[:, :1] + tf.RaggedTensor.from_row_splits(t.m[:, 0], tf.range(t.rows + 1)).to_tensor(),
        ],
        whole="""StatelessTruncatedNormalV2 TruncatedNormal RandomUniformInt StatelessRandomUniformIntV2
        StatelessRandomUniformFullIntV2 StatelessRandomUniformV2 StatelessRandomNormalV2 Range
        RaggedTensorToTensor""",
    ),
}


def _linear(**functions):
    """Each function gets a partial sum of shape [4, 3], and a whole tensor of that shape."""
    return {
        f"linear_{name}": Case(lambda t, f=f: f(t.total, t.weight(4, 3)), terms=name)
        for name, f in functions.items()
    }


def _first(names):
    return {name: lambda s, w, name=name: _call(name, s, w) for name in names.split()}


def _second(names):
    return {name: lambda s, w, name=name: _call(name, w, s) for name in names.split()}


LINEAR = {
    **_linear(
        **_first("Add AddV2 DivNoNan MulNoNan RealDiv ReluGrad SoftplusGrad"),
        **_second("Mul ReciprocalGrad RsqrtGrad SigmoidGrad SqrtGrad Sub TanhGrad"),
        AddN=lambda s, w: tf.add_n([s, w, s]),
        BatchMatMul=lambda s, w: raw.BatchMatMul(x=s[None], y=w[None], adj_x=True),
        BatchMatMulV2=lambda s, w: raw.BatchMatMulV2(x=w[None], y=s, adj_x=True),
        BatchMatMulV3=lambda s, w: raw.BatchMatMulV3(x=w[None], y=s, Tout=tf.float32, adj_x=True),
        BiasAddGrad=lambda s, w: raw.BiasAddGrad(out_backprop=s),
        Cast=lambda s, w: tf.cast(s, tf.float64) * 0.0 + tf.cast(tf.cast(s, tf.int32), tf.float64),
        ConcatV2=lambda s, w: tf.concat([s, w], 0),
        Cumsum=lambda s, w: tf.cumsum(s),
        Einsum=lambda s, w: tf.einsum("ij,ij->i", w, s),
        EnsureShape=lambda s, w: raw.EnsureShape(input=s, shape=[4, 3]),
        ExpandDims=lambda s, w: tf.expand_dims(s, 0),
        GatherV2=lambda s, w: tf.gather(s, [2, 2]),
        MatMul=lambda s, w: tf.matmul(s, w, True),
        Mean=lambda s, w: tf.reduce_mean(s, 0),
        Neg=lambda s, w: -s,
        Pack=lambda s, w: tf.stack([w, s]),
        Pad=lambda s, w: tf.pad(s, [[1, 0], [0, 2]]),
        Reshape=lambda s, w: tf.reshape(s, [-1]),
        ReverseV2=lambda s, w: tf.reverse(s, [0]),
        SelectV2=lambda s, w: tf.where(w > 0, s, w),
        Slice=lambda s, w: tf.slice(s, [1, 1], [2, 2]),
        Split=lambda s, w: tf.split(s, 2),
        SplitV=lambda s, w: tf.split(s, [1, 3]),
        Squeeze=lambda s, w: tf.squeeze(s[:1]),
        StridedSlice=lambda s, w: s[::2],
        StridedSliceGrad=lambda s, w: _call("StridedSliceGrad", [5, 3], [1], [5], [1], s),
        Sum=lambda s, w: tf.reduce_sum(s, 1),
        Transpose=lambda s, w: tf.transpose(s),
        Unpack=lambda s, w: tf.unstack(s),
        UnsortedSegmentSum=lambda s, w: tf.math.unsorted_segment_sum(s, [0, 4, 0, 1], 5),
    ),
    "not_linear": Case(
        lambda t: [
            t.total * t.total,
            t.weight(4, 3) / t.total,
            tf.pad(t.total, [[1, 0], [0, 0]], constant_values=1.0),
            tf.reduce_max(t.m, 0) + t.w,
            tf.cast(t.total, tf.int32),
        ],
        whole="Mul RealDiv PadV2 AddV2 Cast",
    ),
}

#: Each group is traced as one function.
GROUPS = {
    "elementwise": ELEMENTWISE | LINEAR | DRAWS,
    "shapes": SHAPES | INDEXING | LISTS,
    "arithmetic": REDUCTIONS | PRODUCTS | IMAGES,
}
