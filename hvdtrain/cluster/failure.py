"""End the whole job from one rank, with one message."""

import contextlib
import logging
import os
import signal
import sys
import threading
import traceback
from types import TracebackType
from typing import NoReturn

from hvdtrain.cluster import library, supervised
from hvdtrain.errors import EXIT_FAILED, HvdtrainError
from hvdtrain.masking import masked

_ABORT_SECONDS = 5
_RUNNER = "hvdtrain/runner/script.py"
_aborting = threading.Lock()


def explain(error: BaseException, where: str) -> tuple[str, int]:
    """Return the message and exit status for an error. `where` names the rank, or is empty."""
    message, status = _explain(error)
    return masked(f"{where}: {message}" if where else message), status


def _explain(error: BaseException) -> tuple[str, int]:
    if isinstance(error, HvdtrainError):
        return str(error), error.exit_code
    if isinstance(error, KeyboardInterrupt):
        return "interrupted", 128 + signal.SIGINT
    if isinstance(error, SystemExit):
        status = error.code if isinstance(error.code, int) else EXIT_FAILED
        return f"exited early: {error.code}", status
    # By name, so as not to import TensorFlow.
    if isinstance(error, MemoryError) or type(error).__name__ == "ResourceExhaustedError":
        cause = "out of memory. Lower --batch-size, or start fewer ranks on this host."
    else:
        cause = "unexpected error."
    lines = traceback.format_exception(type(error), error, in_the_script(error.__traceback__))
    return f"{cause}\n{''.join(lines).rstrip()}", EXIT_FAILED


def in_the_script(trace: TracebackType | None) -> TracebackType | None:
    """Under `hvdtrain run` a traceback begins in the script, as it would under `python`."""
    later = trace
    while later and not later.tb_frame.f_code.co_filename.endswith(_RUNNER):
        later = later.tb_next
    while later and later.tb_frame.f_code.co_filename.endswith(_RUNNER):
        later = later.tb_next
    return later or trace


def record(message: str) -> None:
    """Write to this rank's log file, and not to the console."""
    entry = logging.LogRecord(__name__, logging.ERROR, __file__, 0, message, None, None)
    for handler in (*logging.getLogger("hvdtrain").handlers, *logging.root.handlers):
        if isinstance(handler, logging.FileHandler):
            handler.handle(entry)


def report(message: str) -> None:
    """Write to the console, in one piece, and to this rank's log file."""
    with contextlib.suppress(OSError):  # The launcher that read this stream may be gone.
        sys.stderr.write(f"hvdtrain: error: {message}\n")
        sys.stderr.flush()
    supervised.tell("error", message=message)
    record(message)


def abort(message: str, status: int, *, through_mpi: bool = True) -> NoReturn:
    """Report, then end every rank. No exit hook runs, because Horovod's can block."""
    _aborting.acquire()
    # A dead file system can block the report, and a dead launcher MPI_Abort. SIGALRM ends both.
    signal.alarm(_ABORT_SECONDS)
    try:
        report(message)
        if through_mpi and library.is_running():
            library.abort(status)
    finally:
        os._exit(status)
