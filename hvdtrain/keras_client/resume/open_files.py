"""The text files that the script holds open for writing, which may have lines in Python's buffers."""

import gc
import io
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

_LAST_STANDARD_STREAM = 2


class OpenFiles:
    def __init__(self, is_the_scripts: Callable[[Path], bool]) -> None:
        self._is_the_scripts = is_the_scripts
        #: By descriptor and path. Some have no text file in Python: C code opened them, or they are binary.
        self._known: dict[tuple[int, Path], list[weakref.ref[io.TextIOWrapper]]] = {}

    def flushed(self) -> dict[Path, list[io.TextIOWrapper]]:
        """Return each file that is open for writing, with its text files, which have just been flushed."""
        written = {(x.fd, Path(x.path)) for x in psutil.Process().open_files() if x.mode != "r"}
        streams = {path for number, path in written if number <= _LAST_STANDARD_STREAM}
        places = {(number, x) for number, x in written if x not in streams and self._is_the_scripts(x)}
        known = {key: each for key, each in self._known.items() if key in places and all(map(_is_open, each))}
        if places - known.keys():  # This walks all of Python's objects, so it is done only for a new file.
            texts = [x for x in gc.get_objects() if issubclass(type(x), io.TextIOWrapper)]
            known |= {key: [weakref.ref(x) for x in texts if _descriptor(x) == key[0]] for key in places}
        self._known, found = known, dict[Path, list[io.TextIOWrapper]]()
        for (_, path), references in known.items():
            found.setdefault(path, []).extend(filter(None, (each() for each in references)))
        for file in (each for files in found.values() for each in files):
            file.flush()
        return found


def _is_open(reference: weakref.ref[io.TextIOWrapper]) -> bool:
    return (file := reference()) is not None and not file.closed


def _descriptor(file: io.TextIOWrapper) -> int | None:
    """None unless the text goes straight to a file. That of `gzip.open` does not."""
    with suppress(ValueError, OSError):
        if isinstance(file.buffer, io.BufferedWriter | io.BufferedRandom):
            return file.fileno()
    return None


def rewrite(path: Path, content: bytes, files: list[io.TextIOWrapper]) -> None:
    """Replace a file's content in place, and have its open files write on from the end."""
    path.write_bytes(content)
    for file in files:
        file.seek(0, os.SEEK_END)
