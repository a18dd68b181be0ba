"""NCCL's functions for host memory, carried out over MPI. With these the nccl engine runs on CPUs."""

import ctypes
from collections.abc import Callable, Coroutine
from functools import partial

import numpy as np

from hvdtrain.exchange import arrays
from hvdtrain.exchange.nccl.calls import OPERATORS, TYPES
from hvdtrain.exchange.nccl.dispatch import SIGNATURES
from hvdtrain.exchange.transport.channel import Channel

_DTYPES = {number: np.dtype(name) for name, number in TYPES.items()}
_UFUNCS = {number: ufunc for ufunc, number in OPERATORS.items()}
_SYSTEM_ERROR = 2


class OverMpi:
    """A `Communicator` whose calls block until they are done. With a single rank, `channel` is None."""

    handle = 0

    def __init__(self, channel: Channel | None) -> None:
        self._channel, self._rank = channel, channel.transport.rank if channel else 0
        #: The messages of the open group, by the peer's rank.
        self._sends: dict[int, np.ndarray] = {}
        self._receives: dict[int, np.ndarray] = {}
        self._error = ""
        functions: dict[str, Callable[..., None]] = {
            "ncclAllReduce": self._allreduce,
            "ncclBroadcast": self._broadcast,
            "ncclAllGather": self._allgather,
            "ncclSend": partial(_note, self._sends),
            "ncclRecv": partial(_note, self._receives),
            "ncclGroupStart": self._start_group,
            "ncclGroupEnd": self._end_group,
        }
        self.functions = {
            name: SIGNATURES[name](partial(self._status_of, function)) for name, function in functions.items()
        }

    def connect(self) -> None:
        """MPI has connected the ranks already."""

    def explain(self, error: int) -> str:
        return self._error

    def close(self) -> None:
        """The channel's transport ends with the job."""

    abort = close

    def _status_of(self, function: Callable[..., None], *arguments: int) -> int:
        try:
            function(*arguments)
        except BaseException as error:  # No exception can pass through the C code that has called this.
            self._error = f"{type(error).__name__}: {error}"
            return _SYSTEM_ERROR
        return 0

    def _allreduce(self, source: int, result: int, count: int, type: int, operator: int, *_: int) -> None:
        self._fill(result, partial(arrays.allreduce, op=_UFUNCS[operator]), _view(source, count, type))

    def _broadcast(self, source: int, result: int, count: int, type: int, root: int, *_: int) -> None:
        self._fill(result, partial(arrays.broadcast, root=root), _view(source, count, type))

    def _allgather(self, source: int, result: int, count: int, type: int, *_: int) -> None:
        self._fill(result, arrays.allgather, _view(source, count, type))

    def _fill(self, result: int, collective: Callable[..., Coroutine], own: np.ndarray) -> None:
        values = self._channel.transport.run(collective(self._channel, own)) if self._channel else own
        ctypes.memmove(result, values.ctypes.data, values.nbytes)

    def _start_group(self) -> None:
        self._sends.clear()
        self._receives.clear()

    def _end_group(self) -> None:
        if self._rank in self._sends:
            self._receives.pop(self._rank)[:] = self._sends.pop(self._rank)
        if channel := self._channel:
            send, receive = (
                {channel.members.index(rank): array for rank, array in messages.items()}
                for messages in (self._sends, self._receives)
            )
            channel.transport.run(channel.transfer(send=send, receive=receive))


def _note(messages: dict[int, np.ndarray], address: int, count: int, type: int, peer: int, *_: int) -> None:
    messages[peer] = _view(address, count, type)


def _view(address: int, count: int, type: int) -> np.ndarray:
    dtype = _DTYPES[type]
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype)
