"""The files that the script itself writes, on rank 0. After a rerun they are those of an unbroken run.

- A *log* is a file that is open at a checkpoint, or that was appended to during the fit. The checkpoint holds
  its content, and a rerun puts that back when it reaches the fit.
- Lines that a rerun appends outside a fit, and that the earlier run had appended too, are taken off again.
- Any other file that a rerun changes or deletes is kept aside first.
"""

import os
import threading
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
from hvdtrain.keras_client.resume.write_events import Change, watch
from hvdtrain.workers.script_code import LIBRARIES

#: A longer log is not stored. A rerun that would cut it keeps it aside, as it does any file.
_LONGEST_LOG = 1 << 24
#: A checkpoint names at most so many of the other files that its fit has written.
_MOST_WRITTEN = 10_000
#: A larger file is not copied merely because it is opened for editing. Data sets are often opened so.
_LARGEST_EDITED = 1 << 28
#: Under this number, `LogSizes` holds where the lines begin that have not been checked for repeats yet.
_UNCHECKED = 0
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
        #: Those that have got their earlier version back. They then change as in an unbroken run.
        self._put_back: set[Path] = set()
        self._appended: dict[Path, _Appended] = {}
        #: What the current fit has written, each with whether it is a log.
        self._in_this_fit: dict[Path, bool] = {}
        #: A log gets its content back only once the script opens it to write. So a checkpoint from
        #: elsewhere cannot write to any file that it likes.
        self._pending: dict[Path, bytes] = {}
        self._lock, self._is_busy, self._pid = threading.RLock(), False, os.getpid()
        watch(kept, self)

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
            self._end_repeating()
        self._is_training, self._keeps = True, self._keeps and self._may_lose

    def end_training(self) -> None:
        self._is_training = False

    def expect_other_results(self) -> None:
        """The script has left the earlier run's path, or lacks something that a callback remembered."""
        self._may_lose = self._keeps = True

    def forget_the_earlier_run(self) -> None:
        """After `--restart`, the script may overwrite the earlier run's files as it would under `python`."""
        with self._unseen():
            self._keeps = self._is_repeating = False
            self._kept.close(needless=lambda path: True)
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
                    self._put_back.add(path)
            for name, key in saved.get("logs", {}).items():
                self._put_back_log(Path(name), arrays[key].tobytes(), opened)

    def close(self) -> None:
        """The script has ended."""
        if os.getpid() == self._pid:
            self._drop_repeated_lines()
            self._open.flushed()
            self._kept.close(needless=lambda path: path in self._put_back and not self._may_lose)
            self._keeps = False
            self._end_repeating()

    def before(self, change: Change, name: str) -> None:
        """Called before the script opens, replaces or deletes a file."""
        is_harmless = change is Change.NONE and not (self._appended and self._is_repeating)
        if is_harmless or os.getpid() != self._pid:
            return
        with self._lock:
            if self._is_busy or not self._is_the_scripts(path := Path(os.path.realpath(name))):
                return
            with self._unseen():
                if change is Change.NONE:
                    if path in self._appended:  # The script must not read back a line twice.
                        self._drop_repeated_lines()
                elif change is Change.UNLINK_TREE:
                    for each in path.rglob("*") if self._keeps else ():
                        self._before_change(each, Change.UNLINK)
                elif change in (Change.EDIT, Change.CONNECT):
                    self._before_edit(path, change)
                else:
                    self._before_change(path, change)

    def _before_edit(self, path: Path, change: Change) -> None:
        if path.is_file() and path.stat().st_size > _LARGEST_EDITED:
            return
        if self._keeps and path not in self._touched:
            self._kept.add(path, is_database=change is Change.CONNECT)
        self._touched.add(path)
        if change is Change.EDIT:  # A database is never put back, as other processes may be using it.
            self._in_this_fit.setdefault(path, False)

    def _before_change(self, path: Path, change: Change) -> None:
        goes_on = change is Change.APPEND
        if goes_on and path in self._pending:
            self._restore_log(path, [])
        elif goes_on and self._is_repeating and path not in self._touched and path.is_file():
            self._begin_appending(path)
        elif not goes_on:
            self._pending.pop(path, None)
            was_appended_to = self._appended.pop(path, None) is not None
            if self._keeps and (path not in self._touched or was_appended_to):
                self._kept.add(path, is_unlinked=change is Change.UNLINK)
        if goes_on and self._is_training:
            self._sizes.note(self._fit, path)
        self._touched.add(path)
        self._in_this_fit[path] = goes_on or self._in_this_fit.get(path, False)

    def _begin_appending(self, path: Path) -> None:
        """An earlier rerun may have been killed before it took its repeated lines off."""
        unchecked = self._sizes.of(_UNCHECKED)
        if path in unchecked:
            _drop_repeat(path, _Appended(unchecked[path], unchecked[path]))
        self._appended[path] = _Appended(size := path.stat().st_size, size)
        self._sizes.replace(_UNCHECKED, unchecked | {path: size})

    def _end_repeating(self) -> None:
        others = {x: size for x, size in self._sizes.of(_UNCHECKED).items() if x not in self._touched}
        self._sizes.replace(_UNCHECKED, others)
        self._is_repeating = False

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
            _drop_repeat(path, appended)
        sizes = {path: each.size for path, each in self._appended.items()}
        self._sizes.replace(_UNCHECKED, self._sizes.of(_UNCHECKED) | sizes)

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


def _drop_repeat(path: Path, appended: _Appended) -> None:
    """Take off what the file has gained since it was last looked at, if its earlier content has that too."""
    with suppress(OSError):
        content = path.read_bytes() if path.stat().st_size <= _LONGEST_LOG else b""
        added = content[appended.size :]
        if added and (start := content.find(added, appended.repeated, appended.earlier_size)) >= 0:
            os.truncate(path, appended.size)
            appended.repeated = start + len(added)
        appended.size = path.stat().st_size
