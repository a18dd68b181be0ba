"""Rank 0 announces a call of a function, and every rank makes it."""

import contextlib
import itertools
import pickle
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

from hvdtrain.cluster import World, lifecycle, signals, supervised
from hvdtrain.cluster.mailbox import Mailbox
from hvdtrain.cluster.world import agreed, is_agreed, name_ranks
from hvdtrain.errors import HvdtrainError
from hvdtrain.workers import copies, errands
from hvdtrain.workers.copies import CannotSend, Changes, Originals
from hvdtrain.workers.rows import RowSender

T = TypeVar("T")

#: A worker busy-waits this long after a call, because a small model's next step follows within that time.
_SPIN_SECONDS = 1e-3
#: A worker that has failed waits this long for rank 0 to respond. Rank 0 may be stuck in a GPU collective.
_FAILURE_TIMEOUT_SECONDS = 10.0
#: While rank 0 waits, it checks for a failed worker's message at this interval.
_POLL_SECONDS = 0.1
#: An announcement is held back, to be sent with later ones, only within this long of the last message.
_BATCHING_SECONDS = 0.005
_PROBE_BYTES = 1 << 21
_ERRORS_IN_THE_DATA = (
    *(tf.errors.InvalidArgumentError, tf.errors.ResourceExhaustedError, tf.errors.UnimplementedError),
    *(tf.errors.NotFoundError, tf.errors.PermissionDeniedError, tf.errors.DataLossError),
)


class _Announcement(NamedTuple):
    #: What the script has done to its variables since the last call.
    changes: Changes | None
    #: The function and its arguments, as `Originals.pickled` gives them. None tells the worker to stop
    #: serving.
    call: bytes | int | None
    #: Whether the worker keeps its result. In a later call's arguments, rank 0's result then stands for it.
    keeps: bool = False
    #: Whether the ranks make sure that all of them could unpickle the call, before any makes it.
    is_checked: bool = False
    #: For the worker's watchdog: rank 0's current phase, and any long work that must not count as a stall.
    activity: tuple[str, list[str]] = ("", [])
    #: This worker's own extra argument, if the call has one.
    own: tuple = ()


class Workers:
    """Rank 0's handle on its workers. The other ranks must call `serve` when it is created."""

    def __init__(self, world: World, counterparts: Sequence[Any]) -> None:
        """In a call, each of the `counterparts` stands for the object at that index in a worker's list."""
        self.world, self._mailbox = world, Mailbox(world)
        self.originals = Originals([world, *counterparts])
        #: Whether a call has failed in such a way that the ranks are out of step for good.
        self.have_failed = False
        #: Set whenever a call has been announced.
        self.announced = threading.Event()
        self._failure: BaseException | None = None
        self._polled_at, self._has_errands = 0.0, False
        #: The announcements that have yet to be sent to each worker, and when the last message was sent.
        self._unsent: dict[int, list[tuple]] = {rank: [] for rank in range(1, world.size)}
        self._sent_at = 0.0
        self.rows = RowSender(world)
        world.on_any_wait, world.workers_are_idle = self._raise_a_workers_error, True

    @property
    def is_calling(self) -> bool:
        """Whether the caller is within a function that all ranks are running."""
        return not self.world.workers_are_idle and threading.current_thread() is threading.main_thread()

    def call(
        self,
        function: Callable[..., T],
        *arguments: Any,
        own: Callable[[int], Any] | None = None,
        keeps: bool = False,
        is_checked: bool = False,
        waits: bool = True,
    ) -> T:
        """Call `function` on every rank, and return rank 0's result.

        Among the arguments, a variable stands for each rank's copy of it, and so does the result of an
        earlier call with `keeps`. `own` takes a rank and returns a last argument for it, which is sent by
        plain pickle.

        With `is_checked`, the call may carry the script's own objects. It then costs a round trip, and raises
        `CannotSend` if a worker cannot load them.

        `waits` says that the function waits for other ranks. If it does not, the workers may make the call a
        little later, so that several announcements can share a message.
        """
        if self.have_failed:
            raise HvdtrainError("the other ranks cannot go on after the earlier error in a step")
        call = self.originals.pickled(function, arguments, has_keras_objects=is_checked)
        with signals.deferred():
            self.world.workers_are_idle = False
            activity = self.world.progress.phase, self.world.progress.slow_work[-1:]
            self.world.heartbeat(activity[0])
            try:
                changes = self.originals.take_changes(has_new_graph=is_checked)
                self._announce(_Announcement(changes, call, keeps, is_checked, activity), own, waits=waits)
                if changes:
                    self.originals.send_large_values(self.world)
                if is_checked:
                    _check_all_loaded(self.world, "")
                result = function(*arguments, *([own(0)] if own else []))
                return self.originals.keep(result) if keeps else result
            except BaseException as error:
                if is_agreed(error):
                    raise
                self._abandon_workers()
                if self._failure is None or self._failure is error:
                    raise
                raise self._failure from None  # TensorFlow has wrapped it in an error of its own.
            finally:
                self.world.workers_are_idle = True
                self.world.pause_watchdog()

    @cached_property
    def errands(self) -> errands.Errands:
        """The first use must be in the main thread. It starts a thread on every rank."""
        self._has_errands = True
        return self.call(errands.start, self.world)

    @cached_property
    def link_speed(self) -> float:
        """The speed at which rank 0 can send to another host, in bytes per second."""
        return self.call(_measure_the_link, self.world)

    def release(self) -> None:
        """Let the workers return from `serve`."""
        if self._has_errands:
            self.errands.close()
        self._announce(_Announcement(None, None))
        self._mailbox.close()
        self.world.on_any_wait, self.world.workers_are_idle = None, False

    def _announce(
        self, announcement: _Announcement, own: Callable[[int], Any] | None = None, *, waits: bool = True
    ) -> None:
        for rank, unsent in self._unsent.items():
            unsent.append((*announcement[:-1], (own(rank),) if own else ()))
        has_values = announcement.changes and announcement.changes.written
        if waits or has_values or time.monotonic() > self._sent_at + _BATCHING_SECONDS:
            messages = {rank: pickle.dumps(each, 5) for rank, each in self._unsent.items()}
            self._unsent = {rank: [] for rank in messages}
            self._mailbox.send(messages, has_flow_control=not self.have_failed)
            self._sent_at = time.monotonic()
        self.announced.set()

    def _raise_a_workers_error(self) -> None:
        if not self._failure and not self.have_failed and time.monotonic() > self._polled_at + _POLL_SECONDS:
            # Receiving waits too, and must not re-enter here.
            self._polled_at = time.monotonic() + _FAILURE_TIMEOUT_SECONDS
            if (rank := self._mailbox.sender()) is not None:
                self._failure = pickle.loads(self._mailbox.receive(rank))
            self._polled_at = time.monotonic()
        if self._failure and not self.have_failed:
            raise self._failure

    def _abandon_workers(self) -> None:
        """Give up on the workers after an error.

        Some ranks may be waiting in a collective that the others have left, and nothing can get them out.
        """
        self.have_failed = True
        self._announce(_Announcement(None, self.originals.pickled(_wait_for_the_end, (self.world,))))


def serve(world: World, counterparts: Sequence[Any]) -> None:
    """Make rank 0's calls, until it releases its workers."""
    mailbox, world.progress.is_worker = Mailbox(world), True
    copies.counterparts[:] = [world, *counterparts]
    announcements = itertools.chain.from_iterable(map(_announcements, itertools.repeat(mailbox)))
    while (announcement := next(announcements)).call:
        phase, slow_work = announcement.activity
        world.heartbeat(phase)
        try:
            with world.long_phase(*slow_work) if slow_work else contextlib.nullcontext():
                _make_call(world, announcement)
        except Exception as error:
            if not is_agreed(error):
                _report(world, mailbox, error)
    world.progress.is_worker = False
    world.pause_watchdog()
    errands.wait_for_the_end()
    copies.forget_all()


def _announcements(mailbox: Mailbox) -> Iterator[_Announcement]:
    return itertools.starmap(_Announcement, pickle.loads(mailbox.receive(0, spin_seconds=_SPIN_SECONDS)))


def _make_call(world: World, announcement: _Announcement) -> None:
    changes, call, keeps, is_checked, _, own = announcement
    if changes:
        copies.apply(changes, world)
    problem = ""
    try:
        function, arguments = copies.unpickled(call)
    except Exception as error:
        if not is_checked:
            raise
        problem = str(error) or type(error).__name__
    if is_checked:
        _check_all_loaded(world, problem)
    result = function(*arguments, *own)
    if keeps:
        copies.keep(result)


def _check_all_loaded(world: World, problem: str) -> None:
    for rank, each in enumerate(world.allgather(problem)):
        if each:
            raise agreed(CannotSend(f"{name_ranks([rank], world.hosts)} cannot load it ({each})"))


def _report(world: World, mailbox: Mailbox, error: Exception) -> None:
    """Pass an error that this worker's rows have caused on to rank 0, which raises it in the script.

    The script would get the same error under `python`. Any other error ends the job.
    """
    if isinstance(error, _ERRORS_IN_THE_DATA):
        mailbox.send({0: pickle.dumps(type(error)(None, None, error.message))})
        give_up = time.monotonic() + _FAILURE_TIMEOUT_SECONDS
        while time.monotonic() < give_up:
            if mailbox.sender() is None:
                time.sleep(_POLL_SECONDS)
                continue
            # Rank 0 may have announced more calls before it saw the error, so look at the last one.
            with contextlib.suppress(Exception):
                if copies.unpickled(list(_announcements(mailbox))[-1].call)[0] is _wait_for_the_end:
                    _wait_for_the_end(world)
        supervised.tell("exiting", status=1)  # A relaunch would fail in the same way.
    lifecycle.fail(error)


def _wait_for_the_end(world: World) -> None:
    world.pause_watchdog()
    threading.Event().wait()


def _measure_the_link(world: World) -> float:
    far = next(rank for rank, host in enumerate(world.hosts) if host != world.hosts[0])
    world.barrier()
    began = time.perf_counter()
    if world.is_chief:
        world.send(bytes(_PROBE_BYTES), far)
    elif world.rank == far:
        world.receive(0)
    world.barrier()
    return _PROBE_BYTES / (time.perf_counter() - began)
