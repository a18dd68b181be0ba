"""Tells a watcher of each file that the script is about to change.

Python's audit events show the files that Python itself opens, so none of its functions is replaced. h5py and
TensorFlow open files in C, and the hooks here stand for their events.
"""

import inspect
import os
import sys
import sysconfig
import weakref
from collections.abc import Callable
from enum import Enum, auto
from pathlib import Path
from typing import Any, Protocol

import tensorflow as tf

from hvdtrain.patches import table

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
_is_auditing = False


def watch(key: Path, watcher: Watcher) -> None:
    """An audit hook cannot be removed, so there is one for the process."""
    global _is_auditing
    _watchers[key] = watcher
    if not _is_auditing:
        _is_auditing = True
        table.install(table.FOR_RUN_FOLDERS)
        sys.addaudithook(_audit)


def open_hdf5(original: Callable, file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
    _tell({"w": Change.OVERWRITE, "a": Change.EDIT, "r+": Change.EDIT}.get(mode, Change.NONE), name)
    original(file, name, mode, *args, **kwargs)


def open_gfile(original: Callable, file: Any, name: Any, mode: str = "r") -> None:
    _tell({"w": Change.OVERWRITE, "a": Change.APPEND}.get(mode[:1], Change.NONE), name)
    original(file, name, mode)


def write_file(original: Callable, filename: Any, *args: Any, **kwargs: Any) -> Any:
    if tf.executing_eagerly():
        _tell(Change.OVERWRITE, filename.numpy() if tf.is_tensor(filename) else filename)
    return original(filename, *args, **kwargs)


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
    if change is Change.NONE or not _is_our_call():
        _tell(change, name)


def _change_for(flags: int) -> Change:
    if flags & os.O_TRUNC:
        return Change.OVERWRITE
    if flags & os.O_APPEND:
        return Change.APPEND
    return Change.EDIT if flags & (os.O_WRONLY | os.O_RDWR) else Change.NONE


def _tell(change: Change, name: Any) -> None:
    """`name` may also be a descriptor, an open file or a bucket's address, none of which is watched."""
    if isinstance(name, str | bytes | os.PathLike) and "://" not in (text := os.fsdecode(name)):
        for watcher in list(_watchers.values()):
            watcher.before(change, text)


def _is_our_call() -> bool:
    """Whether the code that has called Python's library is hvdtrain's."""
    frame: Any = inspect.currentframe().f_back.f_back  # type: ignore[union-attr]
    while frame and _is_pythons_own(frame.f_code.co_filename):
        frame = frame.f_back
    return bool(frame) and frame.f_globals.get("__name__", "").startswith("hvdtrain.")


def _is_pythons_own(file: str) -> bool:
    return file.startswith((_STANDARD_LIBRARY, "<frozen")) and "site-packages" not in file
