"""Makes ranks that are out of step raise an error, where they would otherwise wait for ever.

Before each collective, the ranks compare a hash of what they are about to do. That is one allreduce of a few
words, and in a traced step it runs beside the forward pass. Only if the hashes differ do they exchange full
descriptions. A "place" is the text that describes where a rank is, such as "hvd.barrier()".
"""

import enum
import hashlib
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from hvdtrain.cluster import World
from hvdtrain.cluster.world import agreed, name_ranks
from hvdtrain.errors import HvdtrainError
from hvdtrain.parallel.tensorflow import xla
from hvdtrain.parallel.tensorflow.base_engine import Engine
from hvdtrain.parallel.tensorflow.graph_errors import Mismatch, on_host
from hvdtrain.patches.compat import in_xla

END, JOIN = "the end of the script", "hvd.join()"
_BOOLEAN = tf.TensorSpec([], tf.bool)
_ADVICE = (
    "If a rank ran out of data early, give all ranks the same number of steps, as hvd.shard() does, or call "
    "hvd.join() after the last step. Every rank must call the same collectives in the same order, with the "
    "same shapes."
)
_JOIN_ADVICE = (
    "While a rank waits in hvd.join(), the others can only allreduce, allgather and exchange gradients."
)
#: A graph that XLA compiles has this collection once it holds a sync.
_HAS_SYNCED = "hvdtrain_has_synced"


class Request(enum.Flag):
    """A request that any rank can make in a sync, and that all ranks then receive."""

    NONE = 0
    CHECK = enum.auto()
    STOP = enum.auto()
    INTERRUPT = enum.auto()
    MORE = enum.auto()


class SyncPriority(enum.IntEnum):
    """Decides what happens when the ranks are at different places.

    The ranks whose sync has the highest value go on without it, and the others keep waiting. If all syncs are
    `REQUIRED`, the ranks are out of step.
    """

    REQUIRED = 0
    EXPECTED = 1
    OPTIONAL = 2


class JoinFiller(NamedTuple):
    """The call by which a rank in `hvd.join()` takes part in the others' collective. It is sent pickled."""

    function: Callable[..., object]
    arguments: tuple
    #: Whether the collective is in a graph. Horovod matches ops by name, and names graph ops and eager ops
    #: differently.
    traced: bool


class SyncResult(NamedTuple):
    #: Whether every rank was at this place.
    full: bool
    requests: Request = Request.NONE
    #: Whether all ranks at this place gave the same value.
    same: bool = True
    filler: JoinFiller | None = None
    #: The `clock` that rank 0 passed to the sync, in seconds.
    clock: float = 0.0
    #: If some ranks were elsewhere, these are the ones that were at this place.
    present: Sequence[int] = ()


class _Arrival(NamedTuple):
    place: str
    value: object
    priority: SyncPriority
    filler: JoinFiller | None


class Synchronizer:
    """Makes the ranks wait for each other at named places, and carries their requests."""

    def __init__(self, world: World, engine: Callable[[], Engine]) -> None:
        self._world, self._engine = world, engine
        self._comm: Any = world.comm.Dup() if world.size > 1 else None
        #: The error from a mismatch in which some rank had reached the end of the script. No sync can follow
        #: it.
        self._final: HvdtrainError | None = None
        self._unfinished: tuple[Future[SyncResult], Callable[[], SyncResult]] | None = None
        self._finishing = threading.Lock()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Within the block every sync returns at once, for ranks that cannot be out of step."""
        comm, self._comm = self._comm, None
        try:
            yield
        finally:
            self._comm = comm

    def sync(
        self,
        place: str,
        *,
        request: Request = Request.NONE,
        value: object = None,
        priority: SyncPriority = SyncPriority.REQUIRED,
        filler: JoinFiller | None = None,
        clock: float = 0.0,
    ) -> SyncResult:
        """Wait for all ranks, which must name the same place.

        If a `filler` is given, some ranks may be in `hvd.join()` instead, and will call it.
        """
        if self._comm is None:
            return SyncResult(True, request, clock=clock)
        self.finish()
        if self._final and (priority or place == END):
            return SyncResult(False, present=[self._world.rank])
        return self._arrive(_Arrival(place, value, priority, filler), request, clock)()

    def begin(self, place: str, *, request: Request, value: object, clock: float) -> Future[SyncResult]:
        """Start a sync without waiting for it. `finish` completes it, and so does the next sync."""
        self.finish()
        end = self._arrive(_Arrival(place, value, SyncPriority.REQUIRED, None), request, clock)
        self._unfinished = (result := Future[SyncResult]()), end
        return result

    def finish(self) -> None:
        with self._finishing:
            if self._unfinished:
                (result, end), self._unfinished = self._unfinished, None
                try:
                    result.set_result(end())
                except BaseException as error:
                    result.set_exception(error)
                    raise

    def _arrive(self, arrival: _Arrival, request: Request, clock: float) -> Callable[[], SyncResult]:
        """Start the sync's allreduce, and return a function that waits for the other ranks."""
        if self._final:
            raise self._final
        world, hashes = self._world, [_hash(arrival.place), _hash(repr(arrival.value))]
        milliseconds = round(1000 * clock) * world.is_chief
        own = np.array([*hashes, *(each in request for each in Request), milliseconds], np.uint64)
        sending = self._comm.Iallreduce(own, total := np.empty_like(own))

        def end(sending: Any = sending) -> SyncResult:
            while True:
                world.sleep_until(sending)
                here, same = (total[:2] == own[:2] * np.uint64(world.size)).tolist()
                if here:
                    asked = (each.value for each, count in zip(Request, total[2:-1], strict=True) if count)
                    return SyncResult(True, Request(sum(asked)), same, clock=int(total[-1]) / 1000)
                arrivals = world.allgather(arrival)
                # In a tie, the lowest rank goes on, because it is usually rank 0 that has work to do alone.
                if not (highest := max(arrivals, key=lambda each: each.priority)).priority:
                    return self._without_the_joined(arrivals)
                if arrival.place == highest.place:
                    present = [rank for rank, each in enumerate(arrivals) if each.place == arrival.place]
                    return SyncResult(False, present=present)
                sending = self._comm.Iallreduce(own, total)

        return end

    @contextmanager
    def before(self, place: str, shape: Any = None, filler: tuple = ()) -> Iterator[None]:
        """Synchronize before the block's ops run, eagerly or in a graph.

        `shape` is an array or a tensor that must also be the same on all ranks. `filler` holds the function
        of a `JoinFiller` and its arguments, to which the shape is appended.
        """
        traced = not tf.executing_eagerly()

        def sync(*shapes: Any) -> bool:
            sides = [tuple(np.asarray(each).tolist()) for each in shapes]
            call = JoinFiller(filler[0], (*filler[1:], *sides), traced) if filler else None
            return self.sync(f"{place}, shape {list(sides[0])}" if sides else place, filler=call).full

        with after(self.in_order(sync, [] if shape is None else [shape])):
            yield

    def in_order(
        self, sync: Callable[..., Any], inputs: Sequence[Any] = (), result: tf.TensorSpec = _BOOLEAN
    ) -> Any:
        """Call `sync`, now or when the graph runs, and return its result.

        With a single rank, this returns False without calling it. Inside XLA it is called, but the program
        cannot read its result, so this returns False there too.
        """
        if self._comm is None:
            return False
        if in_xla():
            if not (engine := self._engine()).compiles:
                xla.refuse(f"it communicates, and the engine is {engine.name} and not nccl")
            elif any(map(tf.is_tensor, inputs)):
                xla.refuse("the ranks must compare a shape or values that are not known when it is traced")
            else:
                engine.call_from_xla(lambda: sync(*inputs))
                tf.compat.v1.add_to_collection(_HAS_SYNCED, True)
                return False
        call = partial(on_host, sync, inputs, result.dtype, "sync")
        if tf.executing_eagerly():
            return call()
        return tf.ensure_shape(self._engine().in_turn(call), result.shape)

    def _without_the_joined(self, arrivals: list[_Arrival]) -> SyncResult:
        first, *others = (each for each in arrivals if each.place != JOIN)
        if first.filler and all(each.place == first.place for each in others):
            return SyncResult(
                False, same=all(each.value == first.value for each in others), filler=first.filler
            )
        places = [each.place for each in arrivals]
        lines = ["the ranks are out of step:"]
        for place in dict.fromkeys(places):
            ranks = [rank for rank, each in enumerate(places) if each == place]
            lines.append(f"  {name_ranks(ranks, self._world.hosts)}: at {place}")
        error = agreed(Mismatch("\n".join([*lines, _JOIN_ADVICE if JOIN in places else _ADVICE])))
        self._final = error if END in places else None
        raise error


def has_synced_in_xla() -> bool:
    """Whether the function that is being traced for XLA communicates before this point."""
    return in_xla() and bool(tf.compat.v1.get_collection(_HAS_SYNCED))


def after(*earlier: Any) -> Any:
    """Return a context whose ops run after `earlier`. Eager tensors among those are ignored."""
    return tf.control_dependencies([each for each in earlier if tf.is_symbolic_tensor(each)])


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def describe(tensors: list[Any]) -> str:
    """Describe a list of tensors in a short text that differs whenever their shapes or types do."""
    layout = [(str(tf.TensorShape(each.shape)), tf.as_dtype(each.dtype).name) for each in tensors]
    return f"{len(tensors)} tensors (layout {zlib.crc32(repr(layout).encode()):08x})"
