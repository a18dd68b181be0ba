"""The files that the script itself writes, on rank 0. After a rerun they are those of an unbroken run.

Python's audit events show each file as it is opened, so none of Python's functions is replaced.

- A *log* is a file that is open at a checkpoint, or that was appended to during the fit. The checkpoint holds
  its content, and a rerun puts that back when it reaches the fit.
- Lines that a rerun appends outside a fit, and that the earlier run had appended too, are taken off again.
- Any other file that a rerun overwrites or deletes is kept aside first.
"""

import inspect
import os
import sys
import sysconfig
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from hvdtrain.keras_client.resume.kept_files import KeptFiles
from hvdtrain.keras_client.resume.log_sizes import LogSizes
from hvdtrain.keras_client.resume.open_files import OpenFiles, rewrite
from hvdtrain.workers.script_code import LIBRARIES

#: A longer log is not stored. A rerun that would cut it keeps it aside, as it does any file.
_LONGEST_LOG = 1 << 24
#: A checkpoint names at most so many of the other files that its fit has written.
_MOST_WRITTEN = 10_000
_EVENTS = frozenset({"open", "os.rename", "os.remove", "shutil.rmtree"})
_WRITES = os.O_CREAT | os.O_TRUNC | os.O_APPEND
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_NEVER = ("/dev/", "/proc/", "/sys/", platformdirs.user_cache_dir() + os.sep, *LIBRARIES)


@dataclass
class _Appended:
    """A file of the earlier run that this one appends to."""

    #: Its size before this run, and its size when it was last looked at.
    earlier_size: int
    size: int
    #: How much of the earlier content this run has repeated.
    repeated: int = 0


class ScriptFiles:
    def __init__(self, ours: Iterable[Path], kept: Path, sizes: Path, *, is_rerun: bool) -> None:
        """`ours` are the files and folders that hvdtrain writes, and `kept` takes the earlier versions."""
        self._ignored = tuple(map(os.path.realpath, (*ours, kept)))
        self._sizes, self._fit, self._is_training = LogSizes(sizes), 0, False
        self._kept, self._open = KeptFiles(kept), OpenFiles(self._is_the_scripts)
        #: Whether a change to a file may lose something, and whether all so far repeats the earlier run.
        self._keeps = self._is_repeating = is_rerun
        self._may_lose, self._has_reused_a_fit = False, False
        #: The files that this process has written or deleted.
        self._touched: set[Path] = set()
        self._appended: dict[Path, _Appended] = {}
        #: What the current fit has written, each with whether it is a log.
        self._in_this_fit: dict[Path, bool] = {}
        #: A log gets its content back only once the script opens it to write. So a checkpoint from
        #: elsewhere cannot write to any file that it likes.
        self._pending: dict[Path, bytes] = {}
        self._lock, self._is_busy, self._pid = threading.RLock(), False, os.getpid()
        _watch(kept, self)

    def ignore(self, path: str | os.PathLike[str]) -> None:
        """Leave a file to other code."""
        if (real := os.path.realpath(path)) not in self._ignored:
            self._ignored += (real,)

    def begin_fit(self, number: int, *, is_stored: bool, is_in_line: bool) -> None:
        """A fit that is not the next stored one follows others, which may have added to the logs."""
        with self._unseen():
            self._has_reused_a_fit |= is_stored
            self._drop_repeated_lines()
            self._fit, self._in_this_fit = number, {}
            if not (is_stored and is_in_line):
                self._pending.clear()

    def begin_training(self) -> None:
        """From here on the run goes beyond the earlier one, and its files rightly change."""
        if self._is_training:
            return
        with self._unseen():
            opened = self._open.flushed()
            for path, size in self._sizes.of(self._fit).items():
                if (
                    not self._in_this_fit.get(path)
                    and path.is_file()
                    and size <= path.stat().st_size <= _LONGEST_LOG
                ):
                    self._put_back_log(path, path.read_bytes()[:size], opened)
            for path in (path for path, texts in opened.items() if texts):
                self._sizes.note(self._fit, path)
        self._is_training, self._is_repeating, self._keeps = True, False, self._keeps and self._may_lose

    def end_training(self) -> None:
        self._is_training = False

    def expect_other_results(self) -> None:
        """The script has left the earlier run's path, or lacks something that a callback remembered."""
        self._may_lose = self._keeps = True

    def start_afresh(self) -> None:
        """The earlier run has been given up, and its files with it."""
        with self._unseen():
            self._keeps = self._is_repeating = False
            self._kept.close(keeps=False)
            self._sizes.clear()

    def capture(self, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
        """Return JSON for a checkpoint, and add the logs' contents to `arrays`."""
        with self._unseen():
            opened, logs = self._open.flushed(), dict[str, str]()
            closed = [path for path, is_log in self._in_this_fit.items() if is_log and path not in opened]
            for path in sorted([*closed, *(path for path, texts in opened.items() if texts)]):
                with suppress(OSError):
                    if path in self._pending or path.stat().st_size <= _LONGEST_LOG:
                        logs[str(path)] = key = f"callbacks/logs/{len(logs)}"
                        content = self._pending[path] if path in self._pending else path.read_bytes()
                        arrays[key] = np.frombuffer(content, np.uint8)
            written = [str(each) for each in self._in_this_fit if str(each) not in logs and each.is_file()]
        return {
            "logs": {path: key for path, key in logs.items() if key in arrays},
            "written": written[:_MOST_WRITTEN],
        }

    def restore(self, saved: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        """Give the files what they held at a checkpoint."""
        with self._unseen():
            opened = self._open.flushed()
            for path in map(Path, saved.get("written", ())):
                self._in_this_fit.setdefault(path, False)
                if path in self._touched and path not in opened:
                    self._kept.put_back(path)
            for name, key in saved.get("logs", {}).items():
                self._put_back_log(Path(name), arrays[key].tobytes(), opened)

    def close(self) -> None:
        """The script has ended."""
        if os.getpid() == self._pid:
            self._drop_repeated_lines()
            self._open.flushed()
            self._kept.close()
            self._keeps = self._is_repeating = False

    def before_reading(self, given: Any) -> None:
        """The script may read back a file that it has just appended to."""
        is_a_path = isinstance(given, str | os.PathLike)
        if self._appended and self._is_repeating and is_a_path and os.getpid() == self._pid:
            with self._lock:
                if not self._is_busy and Path(os.path.realpath(given)) in self._appended:
                    with self._unseen():
                        self._drop_repeated_lines()

    def hear(self, event: str, arguments: tuple) -> None:
        """Called before a file is opened to write, replaced or deleted."""
        given = arguments[1] if event == "os.rename" else arguments[0]
        is_relative_to_a_folder = event == "os.remove" and arguments[1] != -1
        if (
            not isinstance(given, str | bytes | os.PathLike)
            or is_relative_to_a_folder
            or os.getpid() != self._pid
        ):
            return
        with self._lock:
            if self._is_busy or not self._is_the_scripts(path := Path(os.path.realpath(os.fsdecode(given)))):
                return
            with self._unseen():
                for each in path.rglob("*") if event == "shutil.rmtree" and self._keeps else [path]:
                    self._before_change(
                        each, arguments[2] if event == "open" else os.O_TRUNC, event != "open"
                    )

    def _before_change(self, path: Path, flags: int, is_unlinked: bool) -> None:
        goes_on = not flags & os.O_TRUNC and bool(flags & os.O_APPEND)
        if goes_on and path in self._pending:
            self._restore_log(path, [])
        elif goes_on and self._is_repeating and path not in self._touched and path.is_file():
            self._appended[path] = _Appended(*[path.stat().st_size] * 2)
        elif flags & os.O_TRUNC:
            self._pending.pop(path, None)
            was_appended_to = self._appended.pop(path, None) is not None
            if self._keeps and (path not in self._touched or was_appended_to):
                self._kept.add(path, is_unlinked=is_unlinked)
        if goes_on and self._is_training:
            self._sizes.note(self._fit, path)
        self._touched.add(path)
        self._in_this_fit[path] = goes_on or self._in_this_fit.get(path, False)

    def _put_back_log(self, path: Path, content: bytes, opened: Mapping[Path, list[Any]]) -> None:
        self._pending[path], self._in_this_fit[path] = content, True
        if path in self._touched or path in opened:
            self._restore_log(path, opened.get(path, []))

    def _restore_log(self, path: Path, files: list[Any]) -> None:
        content, appended = self._pending.pop(path), self._appended.pop(path, None)
        if not (path.is_file() and path.read_bytes() == content):
            if appended or path not in self._touched:
                self._kept.add(path)
            path.parent.mkdir(parents=True, exist_ok=True)
            rewrite(path, content, files)
        self._touched.add(path)

    def _drop_repeated_lines(self) -> None:
        """Other jobs may append to the same file, so only what this process has just added is taken off."""
        if not (self._is_repeating and self._has_reused_a_fit and self._appended):
            return
        self._open.flushed()
        for path, appended in self._appended.items():
            with suppress(OSError):
                content = path.read_bytes() if path.stat().st_size <= _LONGEST_LOG else b""
                added = content[appended.size :]
                if added and (start := content.find(added, appended.repeated, appended.earlier_size)) >= 0:
                    os.truncate(path, appended.size)
                    appended.repeated = start + len(added)
                appended.size = path.stat().st_size

    def _is_the_scripts(self, path: Path) -> bool:
        text = str(path)
        return not (
            text.startswith((*self._ignored, *_NEVER)) or "__pycache__" in text or "/.partial-" in text
        )

    @contextmanager
    def _unseen(self) -> Iterator[None]:
        """Within the block, what this thread does to files is not the script's doing."""
        with self._lock:
            was_busy, self._is_busy = self._is_busy, True
            try:
                yield
            finally:
                self._is_busy = was_busy


#: One for each run folder.
_watching: weakref.WeakValueDictionary[Path, ScriptFiles] = weakref.WeakValueDictionary()
_is_auditing = False


def _watch(key: Path, files: ScriptFiles) -> None:
    """An audit hook cannot be removed, so there is one for the process."""
    global _is_auditing
    _watching[key] = files
    if not _is_auditing:
        _is_auditing = True
        sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple) -> None:
    if event not in _EVENTS:
        return
    if event == "open" and not arguments[2] & _WRITES:
        for files in list(_watching.values()):
            files.before_reading(arguments[0])
    elif not _is_our_call():
        for files in list(_watching.values()):
            files.hear(event, arguments)


def _is_our_call() -> bool:
    """Whether the code that has called Python's library is hvdtrain's."""
    frame: Any = inspect.currentframe().f_back.f_back  # type: ignore[union-attr]
    while frame and _is_pythons_own(frame.f_code.co_filename):
        frame = frame.f_back
    return bool(frame) and frame.f_globals.get("__name__", "").startswith("hvdtrain.")


def _is_pythons_own(file: str) -> bool:
    return file.startswith((_STANDARD_LIBRARY, "<frozen")) and "site-packages" not in file
