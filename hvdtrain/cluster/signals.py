"""Turn USR1, TERM and INT into a request to stop, to act on between steps. A second INT quits at once."""

import _signal
import functools
import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

# A launcher may pass on a signal that the terminal also delivered. That is one Ctrl-C, not two.
_ECHO_SECONDS = 1.0

#: An evaluation goes on for so long after a signal. Slurm's warning comes three minutes before the end.
PATIENCE_SECONDS = 20.0

_received = False
_received_at = 0.0
_first_ctrl_c: float | None = None
_second_ctrl_c_quits = True
#: The handler that TERM had before it became a request to stop.
_usual_term: Any = signal.SIG_DFL
#: The signals that a thread had blocked before it began to fork.
_forking = threading.local()


def catch_signals(numbers: Iterable[int] = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)) -> dict[int, Any]:
    """Make USR1, TERM and INT only set `World.interrupted`, and return the handlers that they had."""
    global _usual_term
    if threading.current_thread() is not threading.main_thread():
        return {}
    earlier = {each: signal.signal(each, _on_signal) for each in numbers}
    if earlier.get(signal.SIGTERM) not in (None, _on_signal):
        _usual_term = earlier[signal.SIGTERM]
    if signal.SIGUSR1 in earlier:
        _keep_usr1_from_children()
    return earlier


@functools.cache
def _keep_usr1_from_children() -> None:
    """Slurm sends its warning to all of a job's processes, and it would kill a program that the rank runs.

    A new program loses its parent's handlers, but keeps the signals that were blocked. So this thread blocks
    USR1, and another stays to receive it. Python runs the handler in the main thread all the same.
    """

    def receive() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])
        threading.Event().wait()

    threading.Thread(target=receive, name="hvdtrain-signals", daemon=True).start()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])


@contextmanager
def deferred() -> Iterator[None]:
    """Run the handlers of INT and TERM only after the block, which their exceptions must not break off."""
    arrived: list[tuple[int, FrameType | None]] = []
    # This surrounds each step. `signal` would spend longer on making enums of what `_signal` returns.
    handlers: dict[int, Any] = {x: _signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM)}
    handlers = {x: each for x, each in handlers.items() if callable(each) and each is not _on_signal}
    for number in handlers:
        _signal.signal(number, lambda *arguments: arrived.append(arguments))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            _signal.signal(number, handler)
        for number, frame in arrived:
            handlers[number](number, frame)


def received() -> bool:
    if signal.SIGUSR1 in _signal.sigpending():  # `raise_signal` sends it to this thread, which blocks it.
        blocked = signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    return _received


def begin_anew() -> None:
    """Forget the request to stop, in a process that outlives the work which it stopped, as a kernel does.

    Such a process holds the user's variables, so from now on a second INT does not end it.
    """
    global _received, _second_ctrl_c_quits
    _received = _second_ctrl_c_quits = False


def is_overdue() -> bool:
    return received() and time.monotonic() - _received_at > PATIENCE_SECONDS


def _on_signal(number: int, frame: FrameType | None) -> None:
    global _received, _received_at, _first_ctrl_c
    _received, _received_at = True, _received_at if _received else time.monotonic()
    if number != signal.SIGINT or not _second_ctrl_c_quits:
        return
    if _first_ctrl_c is None:
        _first_ctrl_c = time.monotonic()
        if os.isatty(2):
            os.write(2, b"\nStopping after the next step. Press Ctrl-C again to quit without saving.\n")
    elif time.monotonic() - _first_ctrl_c > _ECHO_SECONDS:
        os._exit(128 + signal.SIGINT)


def _hold_term() -> None:
    """A TERM that reached a new child before its handler was restored would be lost."""
    _forking.blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _release_term() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.blocked)


def _restore_term() -> None:
    """A pool ends its workers with TERM, and then waits for them.

    A child keeps the other two handlers. Those signals reach a whole group of processes, and the rank may
    need one more batch from its workers before it can save.
    """
    if signal.getsignal(signal.SIGTERM) is _on_signal:
        signal.signal(signal.SIGTERM, _usual_term)
    _release_term()


os.register_at_fork(before=_hold_term, after_in_parent=_release_term, after_in_child=_restore_term)
