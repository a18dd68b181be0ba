"""Under the supervisor, a parent process tells how the script on rank 0 has ended.

To a launcher, any exit but one with status 0 after MPI's end is a failure. It prints notices after the
script's traceback, and the supervisor would run the script again. Nor can a process report
its own `os._exit`.
"""

import atexit
import enum
import mmap
import os
import signal
import time

from hvdtrain.cluster import launched_rank, library, supervised

#: If another rank's failure has ended the script, the launcher signals this process within so many seconds.
_SUSPICION_SECONDS = 2.0
#: The supervisor ends the launch within so many seconds of hearing that the script has gone.
_PATIENCE_SECONDS = 60.0


class _State(enum.IntEnum):
    #: However the process ends now, that is the launcher's and the supervisor's to judge.
    NOT_THE_SCRIPTS = 0
    RUNNING = 1
    ENDED_WITH_MPI = 2


#: Shared with the parent.
_state = mmap.mmap(-1, 1)


def watch_from_a_parent() -> None:
    """Call this before any thread has started. It returns in the process that goes on as the rank."""
    if not supervised.supervision() or launched_rank():
        return
    if child := os.fork():
        os._exit(_wait_for(child))
    atexit.register(_note_the_end, os.getpid())  # The first to be registered runs last.


def note_that_the_script_runs() -> None:
    """From here on the process's ending is the script's, and the supervisor passes Ctrl-C on to it."""
    _state[0] = _State.RUNNING
    supervised.tell("script", pid=os.getpid())


def leave_to_the_supervisor() -> None:
    _state[0] = _State.NOT_THE_SCRIPTS
    supervised.tell("script", pid=None)


def _note_the_end(pid: int) -> None:
    if os.getpid() == pid and _state[0] == _State.RUNNING and not library.is_running():
        _state[0] = _State.ENDED_WITH_MPI


def _wait_for(child: int) -> int:
    """Return the status for the launcher. It sends its signals to the child as well."""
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
        time.sleep(_SUSPICION_SECONDS)
        if not terminated:
            supervised.tell("vanished", status=status)
        give_up = time.monotonic() + _PATIENCE_SECONDS
        while not terminated and time.monotonic() < give_up:
            time.sleep(0.05)
    return status
