"""Sends a batch's rows from rank 0 to a worker. A row that later batches reuse is sent to a host only once.

Rank 0 identifies rows by their fingerprints, and records their addresses on each host. Each worker appends
the rows that it is sent to an in-memory file, which the other ranks of its host read too. A "parcel" is the
list of tensors, or of their rows' addresses, that one worker gets for one batch.
"""

import itertools
import mmap
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import psutil
import tensorflow as tf

from hvdtrain.cluster import World
from hvdtrain.parallel.tensorflow.transfers import to_device
from hvdtrain.patches import compat
from hvdtrain.workers.errands import Errands

#: A smaller row is not cached, because it is hardly larger than its address.
_LEAST_ROW_BYTES = 256
#: A host's ranks cache rows in at most this fraction of the memory that was free when the cache was opened.
_MEMORY_SHARE = 0.25
#: The most rows that are cached, over all hosts. Rank 0 needs about 100 bytes to record each.
_MOST_ADDRESSES = 1 << 23
#: The low bits of an address are an offset in a rank's file, and the bits above them are that rank.
_OFFSET_BITS = 44
#: A file begins with a count of its bytes that are in use.
_HEADER_BYTES = 64


class _Stored(NamedTuple):
    """A tensor as the addresses of its rows, with those rows that the host does not have yet."""

    shape: tuple[int, ...]
    dtype: np.dtype
    addresses: np.ndarray
    new_rows: np.ndarray
    #: Where the new rows go in the receiver's file.
    offset: int


class SentAhead:
    """The parcels of one batch that were sent before their step. If it never runs, the workers drop them."""

    _numbers = itertools.count()

    def __init__(self, errands: Errands, whole_inputs: list[int]) -> None:
        self.whole_inputs, self._errands, self._number = whole_inputs, errands, next(self._numbers)
        self._holders: list[int] = []

    def send(self, rank: int, parcel: list[Any]) -> None:
        self._errands.tell(rank, _receive_ahead, self._number, parcel)
        self._holders.append(rank)

    def use(self) -> int:
        """Mark the parcels as used, and return the number that a worker gives to `unpack` to get its own."""
        self._holders = []
        return self._number

    def __bool__(self) -> bool:
        return bool(self._holders)

    def __del__(self) -> None:
        for rank in self._holders:
            self._errands.tell(rank, _discard, self._number)


class RowSender:
    def __init__(self, world: World) -> None:
        self._world, self._lock = world, threading.Lock()
        #: For each rank, the size of its file and the bytes in use. The sizes are empty until the files are
        #: open.
        self._capacities: list[int] = []
        self._used = [_HEADER_BYTES] * world.size
        #: For each host and size of row, a map from a row's fingerprint to its address.
        self._addresses: dict[tuple[str, int], dict[int, int]] = defaultdict(dict)
        #: How many bytes of batches have gone to other hosts.
        self.bytes_sent = 0

    @property
    def spans_hosts(self) -> bool:
        return len(set(self._world.hosts)) > 1

    def open_stores(self, everywhere: Callable[..., list[int]]) -> None:
        if self.spans_hosts and not self._capacities:
            self._capacities = everywhere(_open_stores, self._world)

    def is_on_another_host(self, rank: int) -> bool:
        return self._world.hosts[rank] != self._world.host

    def pack(self, rank: int, arrays: Sequence[np.ndarray], *, are_cacheable: bool) -> list[Any]:
        """Make a parcel for a worker.

        Any thread may call this. The parcel must be delivered, because its rows are recorded as being on that
        host from now on.
        """
        if not self.is_on_another_host(rank):
            return list(arrays)
        with self._lock:
            parcel = [self._stored(rank, each) if are_cacheable else each for each in arrays]
            # A scalar string is no array, and has no `nbytes`.
            self.bytes_sent += sum(getattr(getattr(each, "new_rows", each), "nbytes", 0) for each in parcel)
        return parcel

    def _stored(self, rank: int, array: np.ndarray) -> Any:
        if not (self._capacities and array.ndim and array.size and array.dtype != object):
            return array
        rows = np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8)
        if (size := rows.shape[1]) < _LEAST_ROW_BYTES:
            return array
        with tf.device("CPU:0"):
            keys = np.asarray(tf.fingerprint(rows)).view(np.int64).ravel().tolist()
        known, offset = self._addresses[self._world.hosts[rank], size], self._used[rank]
        new = {key: index for index, key in enumerate(keys) if key not in known}
        is_full = new and sum(map(len, self._addresses.values())) > _MOST_ADDRESSES
        if is_full or offset + size * len(new) > self._capacities[rank]:
            return array
        known.update(zip(new, itertools.count((rank << _OFFSET_BITS) + offset, size)))
        self._used[rank] += size * len(new)
        addresses = np.fromiter(map(known.__getitem__, keys), np.int64, len(keys))
        return _Stored(array.shape, array.dtype, addresses, rows[list(new.values())], offset)


# The rest runs on a worker.

#: The files of this host's ranks, by rank.
_files: dict[int, np.ndarray] = {}
_own_rank = 0
#: The start and end offsets of rows that arrived before earlier ones, and so are not yet in the file's count.
_unpublished: dict[int, int] = {}
_parcels: dict[int, list[Any]] = {}
_arrival = threading.Condition()


def _open_stores(world: World) -> list[int]:
    """Open each host's files, and return each rank's capacity in bytes.

    They are memfd files, which need no room in /dev/shm and disappear with their ranks.
    """
    global _own_rank
    _own_rank, capacity, path = world.rank, 0, ""
    if world.host != world.hosts[0] and hasattr(os, "memfd_create"):
        capacity = int(_MEMORY_SHARE * _free_memory() / world.local_size)
        os.ftruncate(descriptor := os.memfd_create("hvdtrain-rows"), capacity)
        path = f"/proc/{os.getpid()}/fd/{descriptor}"
    try:
        for rank, each in world.allgather_on_host((world.rank, path)):
            if each:
                with open(each, "r+b") as file:
                    _files[rank] = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
    except OSError:  # Each rank is in a container of its own.
        capacity = 0
    capacities = world.allgather(capacity)
    failed = {host for host, each in zip(world.hosts, capacities, strict=True) if not each}
    return [0 if host in failed else each for host, each in zip(world.hosts, capacities, strict=True)]


def _free_memory() -> int:
    """Return the available memory, capped by any cgroup limit, which a scheduler often sets far lower."""
    free = psutil.virtual_memory().available
    with open("/proc/self/cgroup") as file:
        groups = [line.rstrip().split(":", 2) for line in file]
    for _, controllers, path in groups:
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        while controllers in ("", "memory"):
            if os.path.exists(limit_file := f"/sys/fs/cgroup/{controllers}{path}/{name}"):
                with open(limit_file) as file:
                    limit = file.read().strip()
                free = min(free, int(limit)) if limit.isdigit() else free
            if path == (path := os.path.dirname(path)):
                break
    return free


def unpack(parcel: list[Any] | int) -> list[tf.Tensor]:
    if isinstance(parcel, int):
        with _arrival:
            _arrival.wait_for(lambda: parcel in _parcels)
            return _parcels.pop(parcel)
    _store(parcel)
    return [compat.host_tensor(_gathered(each) if isinstance(each, _Stored) else each) for each in parcel]


def _receive_ahead(number: int, parcel: list[Any]) -> None:
    tensors = to_device(unpack(parcel))
    with _arrival:
        _parcels[number] = tensors
        _arrival.notify()


def _discard(number: int) -> None:
    with _arrival:
        del _parcels[number]


def _store(parcel: list[Any]) -> None:
    for each in parcel:
        if isinstance(each, _Stored) and each.new_rows.size:
            file, end = _files[_own_rank], each.offset + each.new_rows.size
            file[each.offset : end] = each.new_rows.ravel()
            with _arrival:
                _unpublished[each.offset] = end
                while (used := max(_used_of(file)[0], _HEADER_BYTES)) in _unpublished:
                    _used_of(file)[0] = _unpublished.pop(used)


def _used_of(file: np.ndarray) -> np.ndarray:
    return file[:8].view(np.int64)


def _gathered(stored: _Stored) -> np.ndarray:
    size = stored.new_rows.shape[1]
    rows = np.empty((len(stored.addresses), size), np.uint8)
    owners, offsets = np.divmod(stored.addresses, 1 << _OFFSET_BITS)
    for rank in set(owners.tolist()):
        file, chosen = _files[rank], owners == rank
        while _used_of(file)[0] < offsets[chosen].max() + size:  # That rank has yet to get its parcel.
            time.sleep(1e-4)
        rows[chosen] = np.lib.stride_tricks.sliding_window_view(file, size)[offsets[chosen]]
    return rows.view(stored.dtype).reshape(stored.shape)
