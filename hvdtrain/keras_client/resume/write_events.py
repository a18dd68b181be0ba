"""Tells a watcher of each file that the script is about to change.

Python's audit events show them, so none of Python's functions is replaced.
"""

import inspect
import os
import sysconfig
import weakref
from enum import Enum, auto
from pathlib import Path
from typing import Any, Protocol

from hvdtrain.patches import open_events, patching, table

_EVENTS = frozenset({"open", "os.rename", "os.remove", "shutil.rmtree", "sqlite3.connect"})
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Change(Enum):
    #: The file is only read. That matters if the script has just appended to it.
    NONE = auto()
    APPEND = auto()
    #: The file is opened to write anywhere in it.
    EDIT = auto()
    OVERWRITE = auto()
    #: The file is deleted, or another is moved to its name.
    UNLINK = auto()
    UNLINK_TREE = auto()
    #: SQLite opens the file. Other processes may be using it too.
    CONNECT = auto()


class Watcher(Protocol):
    def before(self, change: Change, name: str) -> None: ...


#: One for each run folder.
_watchers: weakref.WeakValueDictionary[Path, Watcher] = weakref.WeakValueDictionary()


def watch(key: Path, watcher: Watcher) -> None:
    _watchers[key] = watcher
    table.add_audit_hook(_audit)


def _audit(event: str, arguments: tuple) -> None:
    if event not in _EVENTS:
        return
    name = arguments[0]
    if event == "open":
        change = _change_for(arguments[2])
    elif event == "os.rename":
        change, name = Change.UNLINK, arguments[1]
    elif event == "os.remove":
        # Within `rmtree`, which has an event of its own, the name is relative to an open folder.
        change = Change.UNLINK if arguments[1] == -1 else Change.NONE
    else:
        change = Change.UNLINK_TREE if event == "shutil.rmtree" else Change.CONNECT
    is_a_path = isinstance(name, str | bytes | os.PathLike)
    if is_a_path and (change is Change.NONE or not _is_our_call()):
        for watcher in list(_watchers.values()):
            watcher.before(change, os.fsdecode(name))


def _change_for(flags: int) -> Change:
    if flags & os.O_TRUNC:
        return Change.OVERWRITE
    if flags & os.O_APPEND:
        return Change.APPEND
    return Change.EDIT if flags & (os.O_WRONLY | os.O_RDWR) else Change.NONE


def _is_our_call() -> bool:
    """Whether the code that has called Python's library is hvdtrain's."""
    frame: Any = inspect.currentframe().f_back.f_back  # type: ignore[union-attr]
    while frame and _passes_calls_on(frame.f_code.co_filename):
        frame = frame.f_back
    return bool(frame) and frame.f_globals.get("__name__", "").startswith("hvdtrain.")


def _passes_calls_on(file: str) -> bool:
    is_pythons_own = file.startswith((_STANDARD_LIBRARY, "<frozen")) and "site-packages" not in file
    return is_pythons_own or file in (open_events.__file__, patching.__file__)
