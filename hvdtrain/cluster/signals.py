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
_DUPLICATE_SECONDS = 1.0

#: An evaluation may continue for this long after a signal. That leaves time to save, because Slurm's warning
#: comes three minutes before the time limit.
EVALUATION_GRACE_SECONDS = 20.0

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


def survive_slurms_warning() -> None:
    """In a Slurm job, keep USR1 from killing a script that has nowhere to save, and may yet end in time."""
    if "SLURM_JOB_ID" in os.environ and signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:
        catch_signals([signal.SIGUSR1])


@functools.cache
def _keep_usr1_from_children() -> None:
    """Keep USR1 from killing a program that the rank has started.

    Slurm sends its warning to all of a job's processes. A new program loses its parent's signal handlers, but
    inherits its blocked signals. So the main thread blocks USR1, and an idle thread receives it instead.
    Python still runs the handler in the main thread.
    """

    def receive() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])
        threading.Event().wait()

    threading.Thread(target=receive, name="hvdtrain-signals", daemon=True).start()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])


@contextmanager
def deferred() -> Iterator[None]:
    """Delay the handlers of INT and TERM until the block ends, so that they cannot raise inside it."""
    arrived: list[tuple[int, FrameType | None]] = []
    # This runs at every step, so it uses `_signal`. The `signal` module's wrappers are slower, because they
    # convert each result to an enum.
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
    # `signal.raise_signal` sends USR1 to this very thread, which blocks it. Unblock it briefly to deliver it.
    if signal.SIGUSR1 in _signal.sigpending():
        blocked = signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    return _received


def clear_stop_request() -> None:
    """Forget the request to stop. A Jupyter kernel does this before each cell.

    A kernel holds the user's variables, so from now on a second INT does not end it.
    """
    global _received, _second_ctrl_c_quits
    _received = _second_ctrl_c_quits = False


def is_overdue() -> bool:
    """Whether a request to stop has waited so long that a running evaluation should be abandoned."""
    return received() and time.monotonic() - _received_at > EVALUATION_GRACE_SECONDS


def _on_signal(number: int, frame: FrameType | None) -> None:
    global _received, _received_at, _first_ctrl_c
    _received, _received_at = True, _received_at if _received else time.monotonic()
    if number != signal.SIGINT or not _second_ctrl_c_quits:
        return
    if _first_ctrl_c is None:
        _first_ctrl_c = time.monotonic()
        if os.isatty(2):
            os.write(2, b"\nStopping after the next step. Press Ctrl-C again to quit without saving.\n")
    elif time.monotonic() - _first_ctrl_c > _DUPLICATE_SECONDS:
        os._exit(128 + signal.SIGINT)


def _hold_term() -> None:
    """Block TERM during a fork. It would be lost if it reached the child before `_restore_term` had run."""
    _forking.blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _release_term() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.blocked)


def _restore_term() -> None:
    """Let TERM end a forked child, because a pool stops its workers with TERM and then waits for them.

    The child keeps our handlers of USR1 and INT. Those signals reach a whole group of processes, and the
    rank may need one more batch from its pool before it can save.
    """
    if signal.getsignal(signal.SIGTERM) is _on_signal:
        signal.signal(signal.SIGTERM, _usual_term)
    _release_term()


os.register_at_fork(before=_hold_term, after_in_parent=_release_term, after_in_child=_restore_term)
