"""The wire formats, and the rule that says which one suits a link."""

from dataclasses import dataclass

#: Values are coded in blocks of this many, each after a header of this many 32-bit words.
BLOCK, HEADER = 512, 2
#: The share of a step during which a transfer can overlap with backprop. Backprop is about two thirds of a
#: step, and the first bucket is not ready at its start.
_HIDDEN_SHARE = 0.5
#: Even if latency uses up that overlap, a transfer that takes only this share of the step is not worth a
#: coarser format.
_NEGLIGIBLE_SHARE = 0.1
#: An asynchronous strategy needs about this share more steps, so it pays off only if a synchronous step would
#: wait for longer than that.
_EXPOSED_SHARE = 0.3


@dataclass(frozen=True)
class WireFormat:
    #: The name under which checkpoints and summaries store this format.
    name: str
    bits: int
    #: Names the pair of kernels that write and read it. Empty for fp32.
    codec: str = ""
    #: Whether a rank keeps what the code lost, and adds it to its next values.
    feedback: bool = False

    @property
    def compressed(self) -> bool:
        return bool(self.codec)

    @property
    def low_bit(self) -> bool:
        """Whether the error is so large that an adaptive optimizer would mistake it for gradient noise."""
        return self.bits < 4

    @property
    def words(self) -> int:
        """The number of 32-bit words in one block's record."""
        return HEADER * self.compressed + BLOCK * self.bits // 32

    @property
    def share(self) -> float:
        """The size of this format, as a share of the size of fp32."""
        return self.words / BLOCK

    @property
    def flag(self) -> str:
        return f"-q {self.bits}" if self in CODES.values() else f"--compression {self.name}"

    @property
    def label(self) -> str:
        if self.feedback:
            codes = f"{self.bits}-bit codes"
            return codes if self in CODES.values() else f"{self.name} {codes}"
        return self.name if self.compressed else "fp32"


FP32 = WireFormat("none", 32)
FP16 = WireFormat("fp16", 16, "floats")
BF16 = WireFormat("bf16", 16, "floats")
#: The integer codes, by their bits.
CODES = {
    bits: WireFormat(f"q{bits}", bits, "signs" if bits == 1 else "levels", feedback=True)
    for bits in (1, 2, 4, 8, 16)
}
ROTATED = WireFormat("rotated", 1, "rotated", feedback=True)
FORMATS = {wire.name: wire for wire in (FP32, FP16, BF16, *CODES.values(), ROTATED)}


def choose_format(
    fp32_seconds: float, step_seconds: float, *, low_bits: bool, latency: float = 0, overlaps: bool = True
) -> WireFormat:
    """Return the most precise format whose transfer can overlap with backprop, or else the smallest format.

    `low_bits` allows formats of under 4 bits, which need an optimizer that is linear or that runs before
    compression. `latency` is the time that an empty allreduce takes, and is not part of `fp32_seconds`. If
    `overlaps` is false, the step waits for the whole transfer, so the format must make that wait negligible.
    """
    # On eight ranks, plain 2-bit codes train no better than the rotated 1-bit codes, and plain 1-bit codes
    # train worse. So neither is a candidate.
    ladder = (FP32, FP16, CODES[8], CODES[4], ROTATED)
    allowed = [wire for wire in ladder if low_bits or not wire.low_bit]
    room = max(
        overlaps * _HIDDEN_SHARE * step_seconds - latency, _NEGLIGIBLE_SHARE * (step_seconds + latency)
    )
    return next((wire for wire in allowed if wire.share * fp32_seconds <= room), allowed[-1])


def suits_local_steps(
    wire: WireFormat, fp32_seconds: float, step_seconds: float, latency: float, *, overlaps: bool = True
) -> bool:
    """Whether a synchronous step would wait so long for its exchange that local steps would be faster."""
    exposed = latency + max(wire.share * fp32_seconds - overlaps * _HIDDEN_SHARE * step_seconds, 0)
    return exposed > _EXPOSED_SHARE * step_seconds
