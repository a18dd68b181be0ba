"""Passes the supervisor's standard input on to a script. After a relaunch, it is read from the start."""

import contextlib
import os
import select
import tempfile
import threading
import time

_CHUNK_BYTES = 1 << 16
_POLL_SECONDS = 0.1


class StandardInput:
    def __init__(self) -> None:
        #: All the input that has been read so far, to replay to a later launch.
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115
        self._length, self._has_ended, self._launch = 0, False, 0
        self._reading = threading.Lock()

    def pipe(self) -> int:
        """Return the read end of a pipe that feeds a new launch. The caller must close it."""
        readable, writable = os.pipe()
        self._launch += 1
        threading.Thread(target=self._feed, args=(writable, self._launch), daemon=True).start()
        return readable

    def _feed(self, writable: int, launch: int) -> None:
        position = 0
        with contextlib.suppress(BrokenPipeError), open(writable, "wb", buffering=0) as pipe:
            while launch == self._launch and not (self._has_ended and position == self._length):
                if position < self._length:
                    position += pipe.write(os.pread(self._copy.fileno(), _CHUNK_BYTES, position))
                else:
                    self._read_some()

    def _read_some(self) -> None:
        with self._reading:
            try:
                if _is_in_the_background():
                    time.sleep(_POLL_SECONDS)
                elif select.select([0], [], [], _POLL_SECONDS)[0]:
                    chunk = os.read(0, _CHUNK_BYTES)
                    self._length += os.pwrite(self._copy.fileno(), chunk, self._length)
                    self._has_ended = not chunk
            except OSError:  # There is no input, as under nohup, or the terminal has gone.
                self._has_ended = True


def _is_in_the_background() -> bool:
    """Whether the supervisor is a background job, which would be suspended if it read the terminal."""
    with contextlib.suppress(OSError):
        return os.tcgetpgrp(0) != os.getpgrp()
    return False
