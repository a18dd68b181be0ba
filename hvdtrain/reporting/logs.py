"""Send rank 0's messages and every rank's warnings to the console, and all records to a rank's file."""

import contextlib
import logging
import logging.handlers
import os
import sys
from pathlib import Path
from typing import TextIO

from hvdtrain.cluster import World
from hvdtrain.masking import masked, without_arguments

_log = logging.getLogger("hvdtrain")
#: Holds the records from before the run folder was ready.
_early = logging.handlers.BufferingHandler(capacity=10_000)


class _Console(logging.Handler):
    def __init__(self, rank: int) -> None:
        super().__init__(logging.WARNING if rank else logging.INFO)
        self._who = f" (rank {rank})" if rank else ""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # Its `write` keeps a progress bar below the text.

        stream, text = sys.stdout, masked(record.getMessage())
        if record.levelno >= logging.WARNING:
            stream, text = sys.stderr, f"hvdtrain: {record.levelname.lower()}{self._who}: {text}"
        # A record marked `is_aside` goes to stderr, to keep it out of the script's own output.
        elif getattr(record, "is_aside", False):
            stream, text = sys.stderr, f"hvdtrain: {text}"
        try:
            tqdm.write(text, file=stream)
            stream.flush()
        except OSError:
            discard(stream)


class _Masking(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return masked(super().format(record))


class _MaskingArguments(_Masking):
    """Also masks the script's arguments, since a secret may be passed under a flag of any name."""

    def format(self, record: logging.LogRecord) -> str:
        return without_arguments(super().format(record))


def discard(stream: TextIO) -> None:
    """Point a broken stream at /dev/null.

    A closed terminal or pipe must not end the run, or make Python's last flush fail.
    """
    with contextlib.suppress(OSError), open(os.devnull, "w") as nothing:
        os.dup2(nothing.fileno(), stream.fileno())


def to_console(rank: int) -> None:
    for handler in _log.handlers:
        if isinstance(handler, logging.FileHandler):  # This is the log of a script's earlier fit.
            handler.close()
    _log.handlers = [_Console(rank), _early]
    _log.setLevel(logging.DEBUG)
    _log.propagate = False
    logging.raiseExceptions = False  # Else a full disk prints a traceback for each record.


def to_file(world: World, folder: Path, is_script: bool = False) -> None:
    _log.removeHandler(_early)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        handler = logging.FileHandler(folder / f"rank-{world.rank}.log", encoding="utf-8", errors="replace")
    except OSError as error:
        _log.warning("%s has no log file, as it cannot write to %s: %s", world.host, folder, error.strerror)
        return
    handler.setFormatter(
        (_MaskingArguments if is_script else _Masking)("%(asctime)s %(levelname)s %(message)s")
    )
    for record in _early.buffer:
        handler.handle(record)
    _early.flush()
    _log.addHandler(handler)
    _log.debug("rank %d of %d on %s, process %d", world.rank, world.size, world.host, os.getpid())
