"""The function that XLA calls for each collective. It reads a table of `calls.py`, and calls NCCL.

Numba compiles it, so it needs no GIL. Python's threads can then neither delay a step's collectives, nor
deadlock with them by holding the GIL while they wait for the device.
"""

from collections.abc import Callable
from ctypes import CFUNCTYPE, c_int, c_size_t, c_ssize_t
from typing import Any, Protocol

import numba
from numba import types

from hvdtrain.exchange.nccl.calls import (
    ALLGATHER,
    ALLREDUCE,
    BROADCAST,
    BYTES,
    BYTES_SENT,
    COUNT,
    COUNTER,
    HEAD,
    KIND,
    OPERATOR,
    PER_RANK,
    ROOT,
    TYPE,
)

_ADDRESS = c_ssize_t
_COMMUNICATOR_AND_STREAM = (_ADDRESS, _ADDRESS)
#: The functions of `nccl.h` that a step calls. Each returns zero, or the number of an error.
SIGNATURES = {
    "ncclAllReduce": CFUNCTYPE(c_int, _ADDRESS, _ADDRESS, c_size_t, c_int, c_int, *_COMMUNICATOR_AND_STREAM),
    "ncclBroadcast": CFUNCTYPE(c_int, _ADDRESS, _ADDRESS, c_size_t, c_int, c_int, *_COMMUNICATOR_AND_STREAM),
    "ncclAllGather": CFUNCTYPE(c_int, _ADDRESS, _ADDRESS, c_size_t, c_int, *_COMMUNICATOR_AND_STREAM),
    "ncclSend": CFUNCTYPE(c_int, _ADDRESS, c_size_t, c_int, c_int, *_COMMUNICATOR_AND_STREAM),
    "ncclRecv": CFUNCTYPE(c_int, _ADDRESS, c_size_t, c_int, c_int, *_COMMUNICATOR_AND_STREAM),
    "ncclGroupStart": CFUNCTYPE(c_int),
    "ncclGroupEnd": CFUNCTYPE(c_int),
}
_ZERO, _NINE = b"09"


class Communicator(Protocol):
    """The ranks of a job, as NCCL or its substitute knows them."""

    #: C functions, by their names in `SIGNATURES`.
    functions: dict[str, Any]
    #: The `ncclComm_t` that they take. It is known once `connect` has returned.
    handle: int

    def connect(self) -> None:
        """Collective. It blocks for ever if the ranks cannot reach each other."""

    def explain(self, error: int) -> str: ...

    def close(self) -> None:
        """Release it, once the device has done all of its calls."""

    def abort(self) -> None:
        """Release it, and end any call that is waiting for another rank."""


class Dispatcher:
    """The C function that XLA calls for a collective. Its address is in `address`.

    XLA passes it an opaque text, which holds the address of the call's table, in decimal.

    The call has two operands, of which the first is sent, and one result. If NCCL fails, `on_error` gets
    the address of XLA's status and a message.
    """

    def __init__(
        self, communicator: Communicator, ranks: int, *, on_gpu: bool, on_error: Callable[[int, str], None]
    ) -> None:
        run = _compile_calls(communicator, ranks)
        self._fail = fail = CFUNCTYPE(None, _ADDRESS, c_int)(
            lambda status, error: on_error(status, communicator.explain(error))
        )
        word = types.intp

        @numba.cfunc(types.void(word, types.CPointer(word), types.CPointer(types.uint8), word, word))
        def custom_call(first: int, buffers: Any, text: Any, length: int, status: int) -> None:
            address = 0
            for index in range(length):
                if _ZERO <= text[index] <= _NINE:  # XLA may have put the text in quotes.
                    address = 10 * address + text[index] - _ZERO
            # On a GPU, the stream comes first and the result follows the operands. A CPU has no stream.
            stream, result = (first, buffers[2]) if on_gpu else (0, first)
            error = run(_int64s_at(address), buffers[0], result, stream)
            if error:
                fail(status, error)

        self._custom_call, self.address = custom_call, custom_call.address or 0


def _compile_calls(communicator: Communicator, ranks: int) -> Any:
    allreduce, broadcast, allgather, send, receive, group_start, group_end = (
        communicator.functions[name] for name in SIGNATURES
    )
    comm = communicator.handle

    @numba.njit
    def run(table: Any, source: int, result: int, stream: int) -> int:
        if table[COUNTER]:
            _int64s_at(table[COUNTER])[0] += table[BYTES_SENT]
        if table[KIND] == ALLREDUCE:
            return allreduce(source, result, table[COUNT], table[TYPE], table[OPERATOR], comm, stream)
        if table[KIND] == BROADCAST:
            return broadcast(source, result, table[COUNT], BYTES, table[ROOT], comm, stream)
        if table[KIND] == ALLGATHER:
            return allgather(source, result, table[COUNT], BYTES, comm, stream)
        error = group_start()
        for peer in range(ranks):
            row = HEAD + PER_RANK * peer
            if table[row + 1] and not error:
                error = send(source + table[row], table[row + 1], BYTES, peer, comm, stream)
            if table[row + 3] and not error:
                error = receive(result + table[row + 2], table[row + 3], BYTES, peer, comm, stream)
        ending = group_end()  # A group must be closed even after an error.
        return error or ending

    return run


# Its type stubs count the typing context as an argument of every call.
_intrinsic: Any = numba.extending.intrinsic


@_intrinsic
def _int64s_at(_: Any, address: Any) -> Any:
    pointer = types.CPointer(types.int64)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(address), generate
