"""Under the supervisor, rank 0 runs as the child of a small process that reports how the script ended.

A launcher treats every exit as a failure, unless it has status 0 and follows MPI's finalization. It would
print its notices after the script's traceback, and the supervisor would run the script again. A parent is
also the only way to report a script that calls `os._exit`.
"""

import atexit
import enum
import mmap
import os
import signal
import time

from hvdtrain.cluster import launched_rank, library, supervised

#: If another rank's failure is what ended the script, the launcher signals this process within this time.
_LAUNCHER_SIGNAL_SECONDS = 2.0
#: The supervisor ends the launch within this time of being told that the script has vanished.
_SUPERVISOR_SECONDS = 60.0


class _State(enum.IntEnum):
    #: The exit is not attributed to the script, and is left to the launcher and the supervisor.
    NOT_IN_SCRIPT = 0
    RUNNING = 1
    ENDED_WITH_MPI = 2


#: One byte of memory, shared with the parent, that holds a `_State`.
_state = mmap.mmap(-1, 1)


def watch_from_a_parent() -> None:
    """Fork, and return in the child, which goes on as the rank. Call it before any thread has started."""
    if not supervised.supervision() or launched_rank():
        return
    if child := os.fork():
        os._exit(_wait_for(child))
    atexit.register(_note_the_end, os.getpid())  # The first to be registered runs last.


def note_that_the_script_runs() -> None:
    """From now on an exit is attributed to the script, and the supervisor passes Ctrl-C on to it."""
    _state[0] = _State.RUNNING
    supervised.tell("script", pid=os.getpid())


def leave_to_the_supervisor() -> None:
    _state[0] = _State.NOT_IN_SCRIPT
    supervised.tell("script", pid=None)


def _note_the_end(pid: int) -> None:
    if os.getpid() == pid and _state[0] == _State.RUNNING and not library.is_running():
        _state[0] = _State.ENDED_WITH_MPI


def _wait_for(child: int) -> int:
    """Wait for the child, and return the status for the launcher. The launcher signals the child itself."""
    launcher, terminated = os.getppid(), list[int]()
    signal.signal(signal.SIGTERM, lambda number, frame: terminated.append(number))
    for number in (signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if os.getppid() != launcher:
            return 1  # The child's watchdog then finds its parent gone.
        time.sleep(0.05)
    code = os.waitstatus_to_exitcode(ended[1])
    status = code if code >= 0 else 128 - code
    if _state[0] == _State.ENDED_WITH_MPI:
        supervised.tell("exiting", status=status)
        return 0
    if _state[0] == _State.RUNNING and (code >= 0 or -code in (signal.SIGINT, signal.SIGTERM)):
        time.sleep(_LAUNCHER_SIGNAL_SECONDS)
        if not terminated:
            supervised.tell("vanished", status=status)
        give_up = time.monotonic() + _SUPERVISOR_SECONDS
        while not terminated and time.monotonic() < give_up:
            time.sleep(0.05)
    return status
