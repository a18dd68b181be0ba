"""`Compression`: the wire formats under Horovod's names."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from hvdtrain.exchange.formats import BF16, CODES, FORMATS, FP16, FP32, ROTATED, WireFormat
from hvdtrain.parallel.tensorflow.graph_codecs import float_type


@dataclass(frozen=True)
class Compressor:
    wire: WireFormat

    def compress(self, tensor: Any) -> tuple[Any, tf.DType | None]:
        """Return the tensor cast to the wire format's type, and the context that `decompress` needs."""
        if self.wire.feedback:
            raise NotImplementedError(
                "hvdtrain does not support codes in allreduce or compress, which have no later step to feed "
                "their error into. Give them to DistributedOptimizer or DistributedGradientTape"
            )
        if not self.wire.compressed:
            return tensor, None
        dtype = tf.as_dtype(tensor.dtype)
        return tf.cast(tensor, float_type(self.wire)) if dtype.is_floating else tensor, dtype

    def decompress(self, tensor: Any, ctx: tf.DType | None) -> Any:
        return tensor if ctx is None else tf.cast(tensor, ctx)


class Compression:
    """The formats in which gradients can be sent."""

    none = Compressor(FP32)
    fp16 = Compressor(FP16)
    bf16 = Compressor(BF16)
    rotated = Compressor(ROTATED)

    @staticmethod
    def quantized(bits: int) -> Compressor:
        """Quantize to 1, 2, 4, 8 or 16 bits, with error feedback. 32 turns quantization off."""
        if type(bits) is not int or bits not in (*CODES, 32):
            raise ValueError(f"Compression.quantized takes 1, 2, 4, 8, 16 or 32 bits, not {bits!r}")
        return Compressor(CODES.get(bits, FP32))


def checked_wire(compression: Any) -> WireFormat:
    if isinstance(compression, str) and compression.strip().lower() in FORMATS:
        return FORMATS[compression.strip().lower()]
    if type(compression) is not Compressor:
        raise NotImplementedError(
            f"hvdtrain does not support compression={compression!r}: "
            "use hvd.Compression.none, .fp16, .bf16, .rotated or .quantized(bits)"
        )
    return compression.wire
