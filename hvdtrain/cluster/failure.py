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
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_RUNNER, _AUTOGRAPH = f"{_PACKAGE}runner/script.py", "autograph/impl/api.py"
_aborting = threading.Lock()


def flush_output() -> None:
    """The launcher kills all ranks as soon as one fails, so call this before a point where one might."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()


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
    # Compare the class's name, so as not to import TensorFlow.
    if isinstance(error, MemoryError) or type(error).__name__ == "ResourceExhaustedError":
        cause = "out of memory. Lower --batch-size, or start fewer ranks on this host."
    else:
        cause = "unexpected error."
    lines = traceback.format_exception(in_the_script(error))
    return f"{cause}\n{''.join(lines).rstrip()}", EXIT_FAILED


def in_the_script(error: BaseException) -> BaseException:
    """Remove hvdtrain's frames from the traceback, if the error comes from a script under `hvdtrain run`.

    The error is changed in place, and returned.
    """
    if not any(frame.f_code.co_filename == _RUNNER for frame, _ in traceback.walk_tb(error.__traceback__)):
        return error
    pending, seen = [error], set[int]()
    while pending:
        seen.add(id(each := pending.pop()))
        each.__traceback__ = _without_our_frames(each.__traceback__)
        pending += [x for x in (each.__cause__, each.__context__) if x is not None and id(x) not in seen]
    return error


def _without_our_frames(trace: TracebackType | None) -> TracebackType | None:
    kept: list[TracebackType] = []
    while trace:
        file = trace.tb_frame.f_code.co_filename
        # Drop everything up to the runner's frame, which is only the command starting up. After that, drop
        # our own frames, and the wrappers that keep AutoGraph out of our hooks.
        is_wrapper = file.endswith(_AUTOGRAPH) and trace.tb_frame.f_code.co_name == "wrapper"
        kept = [] if file == _RUNNER else kept if file.startswith(_PACKAGE) or is_wrapper else [*kept, trace]
        trace = trace.tb_next
    for entry in reversed(kept):
        trace = TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return trace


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
    # A dead file system can block the report, and a dead launcher can block MPI_Abort. In either case,
    # SIGALRM ends the process.
    signal.alarm(_ABORT_SECONDS)
    try:
        report(message)
        if through_mpi and library.is_running():
            library.abort(status)
    finally:
        os._exit(status)
