"""A codec is a pure transform of arrays. `parallel/tensorflow/graph_codecs.py` has these in TensorFlow ops.

All cut values into blocks and write one record of 32-bit words for each: two float32 of header,
then the codes. With W words of codes, code `k * W + i` lies at bit `k * bits` of word `i`, so that
packing is a shift and an OR on whole vectors. A block with a non-finite value has NaN in its header.
Words have the host's byte order. By format, the header and what a code decodes to:

- 1 bit: the means of the non-negative and of the negative values. The first for 0, the second for 1.
- rotated: `scale` and a seed. Plus or minus `scale`, then a Hadamard transform and the seed's sign flips.
- 2 to 16 bits: `base` and `step`. `base + (code >> 1) * step`, negated if `code & 1`.
- fp16 and bf16: `scale` (1 for bf16) and 0. The 16-bit float times `scale`.

Decoding rounds the product and the sum separately, with no fused multiply-add, so that unlike CPUs agree.

A new codec needs `encode_NAME` and `decode_NAME` in `kernels.py`, which allocate nothing, and the same
records in `graph_codecs.py`. Add its `WireFormat` to `FORMATS`, to `trainer/settings.py` and to the
library's `Compression`. With a `TOLERANCE` in `tests/exchange/samples.py`, the tests of sums cover it.
"""

# An integer code sends zeros for a block whose magnitudes sum to less than this. Otherwise the residual of a
# dead unit decays into denormal numbers, which are a hundred times slower to multiply.
NEGLIGIBLE = 1e-30
# A step below this has no reciprocal in float32.
SMALLEST_STEP = 1e-37
# A magnitude from here up might round to infinity, so it counts as non-finite.
OVERFLOW = 2.0**127
# The threshold between a block's small and large magnitudes is this multiple of the geometric mean of their
# mean and their maximum. That is Lloyd's threshold for Gaussian and for Laplacian values, and it isolates a
# lone outlier.
SPLIT = 0.62
# The two odd factors that hash a block's seed into the signs of its rotation.
HASH_FACTORS = (0x9E3779B1, 0x85EBCA6B)
SEED_MASK = (1 << 23) - 1
