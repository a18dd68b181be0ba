"""Turn USR1, TERM and INT into a request to stop, which the training loop acts on between steps."""

import os
import signal
import threading
import time
from types import FrameType

# A launcher may pass on a signal that the terminal also delivered. That is one Ctrl-C, not two.
_ECHO_SECONDS = 1.0

_received = False
_first_ctrl_c: float | None = None


def catch_signals() -> None:
    """From now on USR1, TERM and INT only set `World.interrupted`. A second INT quits at once."""
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):
            signal.signal(number, _on_signal)


def received() -> bool:
    return _received


def _on_signal(number: int, frame: FrameType | None) -> None:
    global _received, _first_ctrl_c
    _received = True
    if number != signal.SIGINT:
        return
    if _first_ctrl_c is None:
        _first_ctrl_c = time.monotonic()
        if os.isatty(2):
            os.write(2, b"\nStopping after the next step. Press Ctrl-C again to quit without saving.\n")
    elif time.monotonic() - _first_ctrl_c > _ECHO_SECONDS:
        os._exit(128 + signal.SIGINT)
