"""Turn USR1, TERM and INT into a request to stop, to act on between steps. A second INT quits at once."""

import os
import signal
import threading
import time
from collections.abc import Iterable
from types import FrameType
from typing import Any

# A launcher may pass on a signal that the terminal also delivered. That is one Ctrl-C, not two.
_ECHO_SECONDS = 1.0

#: An evaluation goes on for so long after a signal. Slurm's warning comes three minutes before the end.
PATIENCE_SECONDS = 20.0

_received = False
_received_at = 0.0
_first_ctrl_c: float | None = None


def catch_signals(numbers: Iterable[int] = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)) -> dict[int, Any]:
    """Make USR1, TERM and INT only set `World.interrupted`, and return the handlers that they had."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    return {each: signal.signal(each, _on_signal) for each in numbers}


def received() -> bool:
    return _received


def is_overdue() -> bool:
    return _received and time.monotonic() - _received_at > PATIENCE_SECONDS


def _on_signal(number: int, frame: FrameType | None) -> None:
    global _received, _received_at, _first_ctrl_c
    _received, _received_at = True, _received_at if _received else time.monotonic()
    if number != signal.SIGINT:
        return
    if _first_ctrl_c is None:
        _first_ctrl_c = time.monotonic()
        if os.isatty(2):
            os.write(2, b"\nStopping after the next step. Press Ctrl-C again to quit without saving.\n")
    elif time.monotonic() - _first_ctrl_c > _ECHO_SECONDS:
        os._exit(128 + signal.SIGINT)
