"""Steer clear of TensorFlow's slowest CPU kernels, and of a faulty one.

- TensorFlow 2.22 gives a convolution on a batch of one to oneDNN's reference code, which is 300 times slower.
  The same convolution in three dimensions, with a depth of one, gets the usual kernel.
- On a processor without 16-bit arithmetic, 16-bit convolutions and products are up to ten times slower than
  float32's. They are computed in float32 and rounded, as a GPU accumulates them.
- oneDNN's filter gradient of a strided 1x1 convolution is wrong, or crashes, where the channels do not fill
  its vectors (seen in TensorFlow 2.22, with AVX2 and AVX-512). The pixels in use are picked out first.

The first two workarounds change a graph's ops, which must not end up in an exported model. So they apply only
within `avoiding_slow_kernels`, under a gradient tape, and in eager code.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import tensorflow as tf

from hvdtrain.cluster.versions import release
from hvdtrain.patches import compat, table

_NATIVE = {tf.bfloat16: ("avx512bf16", "amx-bf16"), tf.float16: ("avx512fp16", "amx-fp16")}
_HAS_SLOW_BATCH_OF_ONE = release(tf.__version__) >= (2, 22) and compat.uses_onednn()
_on_cpu = False
_inside: ContextVar[bool] = ContextVar("avoiding_slow_kernels", default=False)
_single_rows: ContextVar[bool] = ContextVar("single_rows", default=False)


def use_on_this_rank(on_cpu: bool) -> None:
    global _on_cpu
    _on_cpu = on_cpu
    table.install(table.FOR_ANY_STEP)


@contextmanager
def avoiding_slow_kernels(*, single_rows: bool = False) -> Iterator[None]:
    """Apply the workarounds to whatever is traced within the block.

    Pass `single_rows` if the traced batch may later be divided so that a rank runs on only one row.
    """
    tokens = _inside.set(True), _single_rows.set(single_rows)
    try:
        yield
    finally:
        _inside.reset(tokens[0])
        _single_rows.reset(tokens[1])


def on_two_rows_or_more(function: Callable[[tf.Tensor], tf.Tensor], rows: tf.Tensor) -> tf.Tensor:
    """Call `function`, padding a batch of one to two rows.

    This avoids the slow convolution in an exported graph, which must keep its plain ops.
    """
    count = tf.shape(rows)[0]
    return function(tf.concat([rows, rows[: tf.cast(count == 1, tf.int32)]], 0))[:count]


def _applies() -> bool:
    return _on_cpu and (_inside.get() or tf.executing_eagerly() or compat.is_taped()) and not compat.in_xla()


@functools.cache
def _is_emulated(dtype: tf.DType) -> bool:
    from llvmlite import binding

    features = binding.get_host_cpu_features()
    return not (compat.uses_onednn() and any(map(features.get, _NATIVE[dtype])))


def _in_float32(operation: Callable, first: Any, second: Any, *args: Any, **options: Any) -> tf.Tensor:
    halves = tf.is_tensor(first) and first.dtype in _NATIVE and getattr(second, "dtype", None) == first.dtype
    if not (halves and _applies() and _is_emulated(first.dtype)):
        return operation(first, second, *args, **options)
    wide = operation(tf.cast(first, tf.float32), tf.cast(second, tf.float32), *args, **options)
    return tf.cast(wide, first.dtype)


def multiply(original: Callable, a: Any, b: Any, *args: Any, **options: Any) -> tf.Tensor:
    return _in_float32(original, a, b, *args, **options)


def convolve(original: Callable, input: Any, filter: Any, *args: Any, **options: Any) -> tf.Tensor:
    return _in_float32(functools.partial(_any_batch, original), input, filter, *args, **options)


def _any_batch(original: Callable, images: Any, kernel: Any, *args: Any, **options: Any) -> tf.Tensor:
    if _may_use_slow_kernel(images) and len(args) <= 2:
        given = dict(zip(("strides", "padding"), args, strict=False)) | options
        # Handle only the form that Keras's layers use. Its grouped and dilated convolutions take other paths.
        if (
            tf.compat.as_str(given.get("data_format") or "NHWC") == "NHWC"
            and (padding := tf.compat.as_str(given["padding"])) != "EXPLICIT"
            and set(given.get("dilations") or [1]) == {1}
            and images.shape[-1] == kernel.shape[-2]
        ):
            strides = [1, *given["strides"]]
            deep = tf.nn.conv3d(tf.expand_dims(images, 1), tf.expand_dims(kernel, 0), strides, padding)
            return tf.squeeze(deep, 1)
    return original(images, kernel, *args, **options)


def _may_use_slow_kernel(images: Any) -> bool:
    return (
        _HAS_SLOW_BATCH_OF_ONE
        and tf.is_tensor(images)
        and images.dtype == tf.float32
        and images.shape.rank == 4
        and (images.shape[0] in (1, None) or _single_rows.get())
        and _applies()
    )


def filter_gradient(
    original: Callable, input: Any, filter_sizes: Any, *args: Any, **options: Any
) -> tf.Tensor:
    strides, sides = options.get("strides", [1]), tf.get_static_value(filter_sizes)
    # With an unknown batch size, TensorFlow gets the filter's shape from a `ShapeN` op.
    if sides is None and filter_sizes.op.type == "ShapeN":
        shape = filter_sizes.op.inputs[filter_sizes.value_index].shape
        sides = shape.as_list() if shape.is_fully_defined() else None
    is_risky = _on_cpu and max(strides) > 1 and sides is not None and max(sides[:-2]) == 1 and sides[-2] % 16
    if is_risky and compat.uses_onednn() and tf.compat.as_str(options["padding"]) != "EXPLICIT":
        input = input[tuple(slice(None, None, stride) for stride in strides)]
        options["strides"] = [1] * len(strides)
    return original(input, filter_sizes, *args, **options)
