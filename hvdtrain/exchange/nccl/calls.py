"""One collective, described by a table of numbers that compiled code can read."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from hvdtrain.exchange.layout import ring_share

ALLREDUCE, BROADCAST, ALLGATHER, SEND_AND_RECEIVE = range(4)
#: The values of `ncclDataType_t` and `ncclRedOp_t`. Whatever is only moved travels as bytes.
TYPES = {"uint8": 1, "int32": 2, "uint32": 3, "int64": 4, "uint64": 5, "float32": 7, "float64": 8}
OPERATORS: dict[np.ufunc, int] = {np.add: 0, np.multiply: 1, np.maximum: 2, np.minimum: 3}
BYTES = TYPES["uint8"]

#: The columns of a table's head. `COUNTER` is the address of a count of bytes sent, or zero.
KIND, COUNT, TYPE, OPERATOR, ROOT, BYTES_SENT, COUNTER, HEAD = range(8)
#: After the head, each rank has the offset and the length of what goes to it, and of what comes from it.
PER_RANK = 4

#: An offset into a buffer and a length, both in bytes.
Span = tuple[int, int]


class Call(NamedTuple):
    kind: int
    result_bytes: int
    #: What leaves this rank. NCCL does not say, so a sum is counted as a ring would send it.
    bytes_sent: int = 0
    #: The `count` of NCCL's function.
    elements: int = 0
    type: int = BYTES
    operator: int = 0
    root: int = 0
    #: Both of these have one entry for each rank.
    sends: tuple[Span, ...] = ()
    receives: tuple[Span, ...] = ()

    def table(self, ranks: int, counter: int = 0) -> np.ndarray:
        table = np.zeros(HEAD + PER_RANK * ranks, np.int64)
        table[:HEAD] = self.kind, self.elements, self.type, self.operator, self.root, self.bytes_sent, counter
        spans = np.ravel(list(zip(self.sends, self.receives, strict=True)))
        table[HEAD : HEAD + len(spans)] = spans
        return table


def allreduce(size: int, dtype: np.dtype, operator: np.ufunc, rank: int, ranks: int) -> Call:
    """Combine arrays of `size` bytes."""
    if dtype.kind == "c":
        if operator is not np.add:
            raise TypeError("NCCL can only add complex numbers")
        dtype = np.dtype(f"float{4 * dtype.itemsize}")
    count = size // dtype.itemsize
    sent = ring_share(count, rank, ranks) * dtype.itemsize
    return Call(ALLREDUCE, size, sent, count, TYPES[dtype.name], OPERATORS[operator])


def broadcast(size: int, root: int) -> Call:
    return Call(BROADCAST, size, elements=size, root=root)


def allgather(sizes: Sequence[int], rank: int) -> Call:
    """Join the ranks' buffers, which have these sizes in bytes, in the order of the ranks."""
    own, sent = sizes[rank], sizes[rank] * (len(sizes) - 1)
    if len(set(sizes)) == 1:
        return Call(ALLGATHER, sum(sizes), sent, own)
    # NCCL's own allgather takes equal sizes only.
    return Call(SEND_AND_RECEIVE, sum(sizes), sent, sends=((0, own),) * len(sizes), receives=_spans(sizes))


def alltoall(sent: Sequence[int], received: Sequence[int], rank: int, order: Sequence[int]) -> Call:
    """Send the next `sent[i]` bytes to the rank `order[i]`, and append `received[i]` bytes from it."""
    places = [order.index(each) for each in range(len(order))]
    sends, receives = _spans(sent), _spans(received)
    return Call(
        SEND_AND_RECEIVE,
        result_bytes=sum(received),
        bytes_sent=sum(sent) - sent[places[rank]],
        sends=tuple(sends[place] for place in places),
        receives=tuple(receives[place] for place in places),
    )


def _spans(sizes: Sequence[int]) -> tuple[Span, ...]:
    """Return the offset and length of each piece, for pieces of these sizes that lie end to end."""
    return tuple(zip(accumulate(sizes, initial=0), sizes, strict=False))
