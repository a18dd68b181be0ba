"""The codecs' inner loops, on flat float32 arrays. `compiled.py` compiles them and checks their sizes.

Encoders take `(gradient, residual, records, option)`. Decoders take `(records, out, option, add)` and
return whether every block was finite. There is no fast-math here: every CPU must decode the same bits.

Numba's cache watches only this file. Touch it after changing `simd.py` or a constant that it imports.
"""

import math
from typing import Any

import numpy as np
from numba import njit

from hvdtrain.exchange.codecs import HASH_FACTORS, NEGLIGIBLE, OVERFLOW, SEED_MASK, SMALLEST_STEP, SPLIT
from hvdtrain.exchange.codecs import simd as v
from hvdtrain.exchange.codecs.simd import LANES
from hvdtrain.exchange.formats import BLOCK, HEADER

Array = np.ndarray
f32 = np.float32

# Options of the 16-bit float codecs.
BFLOAT = 1
ADD_RESIDUAL = 2

# Prefetching during the passes that stay in cache keeps the memory bus busy throughout.
_AHEAD = 2 * BLOCK

_inline = njit(forceinline=True, error_model="numpy", _nrt=False)  # type: ignore[call-overload]


@_inline
def _magnitude(x: Any) -> Any:
    return v.from_bits(v.bits_of(x) & 0x7FFFFFFF)


@_inline
def _level(index: Any, sign: Any, base: Any, step: Any) -> Any:
    return v.from_bits(v.bits_of(v.to_floats(index) * step + base) | (sign << 31))


@_inline
def _put(out: Array, at: int, x: Any, add: bool) -> None:
    v.prefetch(out, at + _AHEAD)
    v.store(out, at, v.load(out, at) + x if add else x)


@_inline
def _blank(records: Array, at: int, words: int, mass: float) -> bool:
    """Write the record of a block that is negligible or non-finite, and say whether it was."""
    if NEGLIGIBLE <= mass < OVERFLOW:
        return False
    records[at] = records[at + 1] = 0.0 if mass < NEGLIGIBLE else np.nan
    for i in range(HEADER, HEADER + words, LANES):
        v.store(records, at + i, v.floats(0))
    return True


def encode_signs(gradient: Array, residual: Array, records: Array, bits: int) -> None:
    """One bit: the sign, which stands for the mean of the block's values of that sign."""
    for block in range(gradient.size // BLOCK):
        start, at = block * BLOCK, block * (HEADER + LANES)
        above = below = count = v.floats(0)
        for i in range(start, start + BLOCK, LANES):
            v.prefetch(gradient, i + _AHEAD)
            x = v.load(gradient, i) + v.load(residual, i)
            v.store(residual, i, x)
            above = above + v.where_negative(x, 0, x)
            below = below + v.where_negative(x, x, 0)
            count = count + v.where_negative(x, 1, 0)
        positive, negative, negatives = v.total(above), v.total(below), v.total(count)
        if _blank(records, at, LANES, positive - negative):
            continue
        records[at] = high = positive / max(f32(BLOCK) - negatives, f32(1))
        records[at + 1] = low = negative / max(negatives, f32(1))
        packed = v.words(0)
        for shift in range(32):
            i = start + shift * LANES
            v.prefetch(residual, i + _AHEAD)
            x = v.load(residual, i)
            v.store(residual, i, x - v.where_negative(x, low, high))
            packed = packed | (v.bits_of(x) >> 31 << shift)
        v.store(records, at + HEADER, v.from_bits(packed))


def decode_signs(records: Array, out: Array, bits: int, add: bool) -> bool:
    finite = True
    for block in range(out.size // BLOCK):
        start, at = block * BLOCK, block * (HEADER + LANES)
        high, low = records[at], records[at + 1]
        finite &= math.isfinite(high)
        packed = v.bits_of(v.load(records, at + HEADER))
        for shift in range(32):
            _put(out, start + shift * LANES, v.where_negative(packed << (31 - shift), low, high), add)
    return finite


@_inline
def _flips(seed: float) -> Any:
    """Return a random bit for each value of a block, packed in the same way as the block's codes."""
    x = v.plus_lane(v.truncate(seed) << 4) * HASH_FACTORS[0]
    x = (x ^ (x >> 16)) * HASH_FACTORS[1]
    return x ^ (x >> 13)


@_inline
def _flipped(x: Any, bits: Any, shift: int) -> Any:
    return v.from_bits(v.bits_of(x) ^ (bits >> shift << 31))


@_inline
def _finish_hadamard(block: Array) -> None:
    """Multiply a block by the Hadamard matrix. Each of its vectors must already have been transformed."""
    distance = LANES
    while distance < BLOCK:
        for first in range(0, BLOCK, 2 * distance):
            for i in range(first, first + distance, LANES):
                x, y = v.load(block, i), v.load(block, i + distance)
                v.store(block, i, x + y)
                v.store(block, i + distance, x - y)
        distance *= 2


@_inline
def _unrotate(
    records: Array, at: int, scratch: Array, out: Array, start: int, scale: float, add: bool
) -> None:
    # Until they are scaled, these values are sums of 1 and -1, which every machine computes exactly.
    packed, flips = v.bits_of(v.load(records, at + HEADER)), _flips(records[at + 1])
    for shift in range(32):
        v.store(scratch, shift * LANES, v.hadamard(_flipped(v.floats(1), packed, shift)))
    _finish_hadamard(scratch)
    for shift in range(32):
        _put(out, start + shift * LANES, _flipped(v.load(scratch, shift * LANES), flips, shift) * scale, add)


def encode_rotated(gradient: Array, residual: Array, records: Array, bits: int) -> None:
    """Encode one bit per value: the signs of the block after a random rotation that changes at every step.

    The scale with the least squared error decodes to a shorter vector than the input. Part of each gradient
    then arrives late, through the residual, and optimizers overshoot. So this uses the scale of DRIVE
    (Vargaftik et al., 2021), which is unbiased.
    """
    scratch = v.on_stack(BLOCK)
    for block in range(gradient.size // BLOCK):
        start, at = block * BLOCK, block * (HEADER + LANES)
        sums = highs = v.floats(0)
        for i in range(start, start + BLOCK, LANES):
            v.prefetch(gradient, i + _AHEAD)
            x = v.load(gradient, i) + v.load(residual, i)
            v.store(residual, i, x)
            sums, highs = sums + _magnitude(x), v.maximum(highs, _magnitude(x))
        if _blank(records, at, LANES, v.total(sums)):
            continue
        # The low bits of the block's largest value are the seed, so there is no generator state to save.
        records[at + 1] = seed = v.first(v.to_floats(v.bits_of(v.largest(highs)) & SEED_MASK))
        flips = _flips(seed)
        for shift in range(32):
            x = _flipped(v.load(residual, start + shift * LANES), flips, shift)
            v.store(scratch, shift * LANES, v.hadamard(x * (1 / BLOCK)))
        _finish_hadamard(scratch)
        packed, sums, squares = v.words(0), v.floats(0), v.floats(0)
        unit = f32(1) / v.largest(highs)  # Plain squares would leave float32's range.
        for shift in range(32):
            x = v.load(scratch, shift * LANES)
            squares = squares + x * unit * x
            packed, sums = packed | (v.bits_of(x) >> 31 << shift), sums + _magnitude(x)
        records[at] = v.total(squares) / (v.total(sums) * unit)
        v.store(records, at + HEADER, v.from_bits(packed))
        _unrotate(records, at, scratch, residual, start, -records[at], True)


def decode_rotated(records: Array, out: Array, bits: int, add: bool) -> bool:
    scratch, finite = v.on_stack(BLOCK), True
    for block in range(out.size // BLOCK):
        at = block * (HEADER + LANES)
        if math.isfinite(records[at]):
            _unrotate(records, at, scratch, out, block * BLOCK, records[at], add)
        else:
            finite = False
            for i in range(block * BLOCK, (block + 1) * BLOCK, LANES):
                v.store(out, i, v.floats(np.nan))
    return finite


def encode_levels(gradient: Array, residual: Array, records: Array, bits: int) -> None:
    """Two bits or more: a sign, and the nearest of the magnitudes `base + index * step`."""
    words, top = bits * LANES, f32((1 << (bits - 1)) - 1)
    for block in range(gradient.size // BLOCK):
        start, at = block * BLOCK, block * (HEADER + words)
        sums = highs = v.floats(0)
        lows = v.floats(np.inf)
        for i in range(start, start + BLOCK, LANES):
            x = v.load(gradient, i) + v.load(residual, i)
            v.store(residual, i, x)
            size = _magnitude(x)
            sums, highs, lows = sums + size, v.maximum(highs, size), v.minimum(lows, size)
        mass, most, least = v.total(sums), v.largest(highs), v.smallest(lows)
        if _blank(records, at, words, mass):
            continue

        spread = np.sqrt(max(mass / f32(BLOCK) - least, f32(0))) * np.sqrt(most - least)
        threshold = v.floats(least + f32(SPLIT) * spread)
        sums = count = v.floats(0)
        for i in range(start, start + BLOCK, LANES):
            v.prefetch(gradient, i + _AHEAD)
            size = _magnitude(v.load(residual, i))
            sums = sums + v.where_negative(threshold - size, 0, size)
            count = count + v.where_negative(threshold - size, 0, 1)
        small_mass, smalls = v.total(sums), v.total(count)
        base = small_mass / smalls
        if bits == 2:
            step = max((mass - small_mass) / max(f32(BLOCK) - smalls, f32(1)) - base, f32(0))
        else:
            # Space the levels evenly up to the maximum. If outliers would put the first level above most of
            # the values, lower it to the mean of the small ones.
            base = max(least, min(base, most / (top + top + f32(1))))
            step = (most - base) / top
        records[at], records[at + 1] = base, step

        inverse = f32(1) / step if step > SMALLEST_STEP else f32(0)
        for word in range(0, words, LANES):
            packed, i, shift = v.words(0), start + word, 0
            while shift < 32:
                v.prefetch(residual, i + _AHEAD)
                x = v.load(residual, i)
                index = v.truncate(v.minimum(v.maximum((_magnitude(x) - base) * inverse + 0.5, 0), top))
                sign = v.bits_of(x) >> 31
                v.store(residual, i, x - _level(index, sign, base, step))
                packed = packed | ((index << 1 | sign) << shift)
                i, shift = i + words, shift + bits
            v.store(records, at + HEADER + word, v.from_bits(packed))


def decode_levels(records: Array, out: Array, bits: int, add: bool) -> bool:
    words, top, finite = bits * LANES, (1 << (bits - 1)) - 1, True
    for block in range(out.size // BLOCK):
        start, at = block * BLOCK, block * (HEADER + words)
        base, step = records[at], records[at + 1]
        finite &= math.isfinite(base)
        for word in range(0, words, LANES):
            packed, i = v.bits_of(v.load(records, at + HEADER + word)), start + word
            while i < start + BLOCK:
                _put(out, i, _level(packed >> 1 & top, packed, base, step), add)
                packed, i = packed >> bits, i + words
    return finite


@_inline
def _narrow(x: Any, option: int) -> Any:
    if option & BFLOAT:
        raw = v.bits_of(x)
        return (raw + (raw >> 16 & 1) + 0x7FFF) >> 16  # to nearest, ties to even
    return v.to_half(x)


@_inline
def _broaden(code: Any, option: int) -> Any:
    return v.from_bits(code << 16) if option & BFLOAT else v.from_half(code)


@_inline
def _input(gradient: Array, residual: Array, i: int, option: int) -> Any:
    return v.load(gradient, i) + v.load(residual, i) if option & ADD_RESIDUAL else v.load(gradient, i)


def encode_floats(gradient: Array, residual: Array, records: Array, option: int) -> None:
    """16-bit floats. For fp16, a power of two brings each block's maximum into [2**14, 2**15)."""
    words = BLOCK // 2
    for block in range(gradient.size // BLOCK):
        start, at = block * BLOCK, block * (HEADER + words)
        highs = nan_if_any = v.floats(0)
        for i in range(start, start + BLOCK, LANES):
            v.prefetch(gradient, i + _AHEAD)
            x = _input(gradient, residual, i, option)
            highs, nan_if_any = v.maximum(highs, _magnitude(x)), nan_if_any + (x - x)
        most = v.largest(highs) + v.total(nan_if_any)
        if not most < OVERFLOW:
            _blank(records, at, words, np.nan)
            continue
        power = v.first(v.from_bits(v.bits_of(most) & 0x7F800000))
        scale = f32(1) if option & BFLOAT else max(power, f32(2.0**-112)) * f32(2.0**-14)
        records[at], records[at + 1] = scale, 0.0
        inverse = f32(1) / scale
        for word in range(0, words, LANES):
            v.prefetch(records, at + word + _AHEAD)
            low = _narrow(_input(gradient, residual, start + word, option) * inverse, option)
            high = _narrow(_input(gradient, residual, start + words + word, option) * inverse, option)
            v.store(records, at + HEADER + word, v.from_bits(low | high << 16))


def decode_floats(records: Array, out: Array, option: int, add: bool) -> bool:
    words, finite = BLOCK // 2, True
    for block in range(out.size // BLOCK):
        start, at = block * BLOCK, block * (HEADER + words)
        scale = records[at]
        finite &= math.isfinite(scale)
        for word in range(0, words, LANES):
            packed = v.bits_of(v.load(records, at + HEADER + word))
            _put(out, start + word, _broaden(packed, option) * scale, add)
            _put(out, start + words + word, _broaden(packed >> 16, option) * scale, add)
    return finite
