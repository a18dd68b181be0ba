"""Tells whether a job is running where no lock can: it keeps rewriting a small file, its heartbeat."""

import os
import socket
import time
from collections.abc import Callable

import psutil


def beat() -> str:
    """Return the text to write, which is different each time."""
    return f"{socket.gethostname()} {os.getpid()} {time.time()}"


def is_alive(read: Callable[[], str], seconds: float) -> bool:
    """Watch a heartbeat that is rewritten every `seconds`, for up to two and a half times as long.

    There is no wait if the heartbeat is absent, or is that of a process of this host that has ended.
    """
    host, pid, *_ = *(first := read()).split(" "), ""
    has_ended = host == socket.gethostname() and not (pid.isdecimal() and psutil.pid_exists(int(pid)))
    for _ in range(25 if first and not has_ended else 0):
        time.sleep(seconds / 10)
        if read() != first:
            return True
    return False
