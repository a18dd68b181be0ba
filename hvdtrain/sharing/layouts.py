"""Layouts, which say how the ranks hold each tensor of a step that was traced on the whole batch."""

from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Replicated:
    """Every rank has all of it."""


@dataclass(frozen=True)
class Split:
    """Each rank has the part of one axis that belongs to its rows.

    The axis is made of `blocks` equal blocks, and within each block every row of the batch has an equally
    long, contiguous range. For example, a batch of real images that is concatenated with a batch of generated
    ones has two blocks.
    """

    axis: int
    blocks: int = 1


@dataclass(frozen=True)
class Partial:
    """Each rank has a term, and the tensor is the sum of the terms, or their Max, Min or Product."""

    operation: str = "Sum"


@dataclass(frozen=True)
class Opaque:
    """Each rank has a value that only the op's own gradient can read, such as cuDNN's scratch memory."""

    kind: str = ""


@dataclass(frozen=True)
class OwnShape:
    """For an input that is a shape: the entry at `index` must be the size of this rank's part only."""

    index: int


@dataclass(frozen=True)
class AsHeld:
    """For an input of which the op reads only the shape, so that any layout will do."""


Layout: TypeAlias = Replicated | Split | Partial | Opaque
#: What an op asks of an input.
Want: TypeAlias = Layout | OwnShape | AsHeld

REPLICATED, SUM, AS_HELD = Replicated(), Partial(), AsHeld()


class CannotConvert(Exception):
    """A plan needs a layout that a tensor cannot be converted to, as when it would gather a TensorList."""
