"""The codecs in TensorFlow ops, for XLA to compile. They write the layout that `codecs/kernels.py` writes.

Values have a row per block. TensorFlow keeps int32 tensors on the host, so records are float32 tensors that
only carry the bits.
"""

import math

import numpy as np
import tensorflow as tf

from hvdtrain.exchange.codecs import HASH_FACTORS, NEGLIGIBLE, OVERFLOW, SEED_MASK, SMALLEST_STEP, SPLIT
from hvdtrain.exchange.formats import BLOCK, FP16, HEADER, WireFormat

_Fit = tuple[tf.Tensor, tf.Tensor, tf.Tensor]  # The header's two columns, and the codes.


def encode(wire: WireFormat, values: tf.Tensor) -> tf.Tensor:
    sizes = tf.abs(values)
    if wire.feedback:
        mass = _sum(sizes)
        if wire.codec == "rotated":
            first, second, codes = _fit_rotated(values)
        else:
            first, second, codes = (
                _fit_signs(values) if wire.bits == 1 else _fit_levels(values, mass, wire.bits)
            )
        sent, finite = mass >= NEGLIGIBLE, mass < OVERFLOW
    else:
        first, second, codes = _fit_floats(values, wire)
        sent = finite = tf.reduce_all(sizes < OVERFLOW, 1, keepdims=True)
    header = tf.where(finite, tf.where(sent, tf.concat([first, second], 1), 0.0), math.nan)
    codes *= tf.cast(sent & finite, tf.int32)
    planes = tf.reshape(codes, [values.shape[0], 32 // wire.bits, wire.words - HEADER])
    packed = tf.reduce_sum(tf.bitwise.left_shift(planes, _shifts(wire)), 1)
    return tf.concat([header, tf.bitcast(packed, tf.float32)], 1)


def decode(wire: WireFormat, records: tf.Tensor) -> tf.Tensor:
    packed = tf.bitcast(records[:, None, HEADER:], tf.int32)
    codes = tf.bitwise.right_shift(packed, _shifts(wire)) & ((1 << wire.bits) - 1)
    return _values(wire, records[:, :HEADER], tf.reshape(codes, [records.shape[0], BLOCK]))


def is_finite(records: tf.Tensor) -> tf.Tensor:
    return tf.reduce_all(tf.math.is_finite(records[:, 0]))


def _values(wire: WireFormat, header: tf.Tensor, codes: tf.Tensor) -> tf.Tensor:
    first, second = header[:, :1], header[:, 1:]
    if not wire.feedback:
        return tf.cast(tf.bitcast(tf.cast(codes, tf.uint16), float_type(wire)), tf.float32) * first
    if wire.codec == "signs":
        return tf.where(codes > 0, second, first)
    if wire.codec == "rotated":
        return _hadamard(_plus_or_minus(codes)) * _flips(second) * first
    # The product is never negative. `abs` only prevents a fused multiply-add, which would round differently
    # from the Numba codec.
    level = tf.abs(tf.cast(tf.bitwise.right_shift(codes, 1), tf.float32) * second) + first
    return level * _plus_or_minus(codes)


def _fit_signs(values: tf.Tensor) -> _Fit:
    signs = _signs(values)
    negatives = _sum(tf.cast(signs, tf.float32))
    high = _sum(tf.maximum(values, 0.0)) / tf.maximum(BLOCK - negatives, 1.0)
    low = _sum(tf.minimum(values, 0.0)) / tf.maximum(negatives, 1.0)
    return high, low, signs


def _fit_rotated(values: tf.Tensor) -> _Fit:
    most = tf.reduce_max(tf.abs(values), 1, keepdims=True)
    seed = tf.cast(tf.bitcast(most, tf.int32) & SEED_MASK, tf.float32)
    rotated = _hadamard(values * _flips(seed) * (1 / BLOCK))
    relative = tf.math.divide_no_nan(rotated, most)
    return tf.math.divide_no_nan(_sum(relative * rotated), _sum(tf.abs(relative))), seed, _signs(rotated)


def _flips(seed: tf.Tensor) -> tf.Tensor:
    x = (tf.cast(seed, tf.int64) * 16 + np.arange(16)) * HASH_FACTORS[0] & 0xFFFFFFFF
    x = (x ^ tf.bitwise.right_shift(x, 16)) * HASH_FACTORS[1] & 0xFFFFFFFF
    x ^= tf.bitwise.right_shift(x, 13)
    bits = tf.bitwise.right_shift(x[:, None], np.arange(32)[:, None])
    return _plus_or_minus(tf.reshape(bits, [seed.shape[0], BLOCK]))


def _hadamard(values: tf.Tensor) -> tf.Tensor:
    """The Hadamard transform, as two small matrix products.

    On values of 1 and -1 they are exact, in any precision that a GPU may use for float32.
    """

    def matrix(size: int) -> np.ndarray:
        return np.array([[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)], np.float32)

    within = tf.reshape(tf.reshape(values, [-1, 16]) @ matrix(16), [values.shape[0], 32, 16])
    return tf.reshape(tf.einsum("ij,bjk->bik", matrix(32), within), [values.shape[0], BLOCK])


def _plus_or_minus(bits: tf.Tensor) -> tf.Tensor:
    return 1.0 - 2.0 * tf.cast(bits & 1, tf.float32)


def _fit_levels(values: tf.Tensor, mass: tf.Tensor, bits: int) -> _Fit:
    sizes, top = tf.abs(values), float((1 << (bits - 1)) - 1)
    most, least = tf.reduce_max(sizes, 1, keepdims=True), tf.reduce_min(sizes, 1, keepdims=True)
    spread = tf.sqrt(tf.maximum(mass / BLOCK - least, 0.0)) * tf.sqrt(most - least)
    small = tf.cast(sizes <= least + SPLIT * spread, tf.float32)
    small_mass, smalls = _sum(sizes * small), _sum(small)
    base = small_mass / smalls
    if bits == 2:
        step = tf.maximum((mass - small_mass) / tf.maximum(BLOCK - smalls, 1.0) - base, 0.0)
    else:
        base = tf.maximum(least, tf.minimum(base, most / (2 * top + 1)))
        step = (most - base) / top
    inverse = tf.where(step > SMALLEST_STEP, 1.0 / step, 0.0)
    index = tf.cast(tf.clip_by_value((sizes - base) * inverse + 0.5, 0.0, top), tf.int32)
    return base, step, index * 2 + _signs(values)


def _fit_floats(values: tf.Tensor, wire: WireFormat) -> _Fit:
    scale = tf.ones([values.shape[0], 1])
    if wire == FP16:
        most = tf.reduce_max(tf.abs(values), 1, keepdims=True)
        power = tf.bitcast(tf.bitcast(most, tf.int32) & 0x7F800000, tf.float32)
        scale = tf.maximum(power, 2.0**-112) * 2.0**-14
    codes = tf.bitcast(tf.cast(values / scale, float_type(wire)), tf.uint16)
    return scale, tf.zeros_like(scale), tf.cast(codes, tf.int32)


def float_type(wire: WireFormat) -> tf.DType:
    return tf.float16 if wire == FP16 else tf.bfloat16


def _signs(values: tf.Tensor) -> tf.Tensor:
    return tf.bitwise.right_shift(tf.bitcast(values, tf.int32), 31) & 1


def _shifts(wire: WireFormat) -> tf.Tensor:
    return tf.constant([[shift] for shift in range(0, 32, wire.bits)], tf.int32)


def _sum(values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(values, 1, keepdims=True)
