"""Tells whether a job is running where locks do not work: the job keeps rewriting a small heartbeat file."""

import os
import socket
import time
from collections.abc import Callable

import psutil


def beat() -> str:
    """Return the text to write, which is different each time."""
    return f"{socket.gethostname()} {os.getpid()} {time.time()}"


def is_alive(read: Callable[[], str], seconds: float) -> bool:
    """Return whether a heartbeat that should be rewritten every `seconds` changes within 2.5 times that.

    There is no wait if the heartbeat is absent, or belongs to a process on this host that has ended.
    """
    host, pid, *_ = *(first := read()).split(" "), ""
    has_ended = host == socket.gethostname() and not (pid.isdecimal() and psutil.pid_exists(int(pid)))
    for _ in range(25 if first and not has_ended else 0):
        time.sleep(seconds / 10)
        if read() != first:
            return True
    return False
