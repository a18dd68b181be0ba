"""Raises Python's `open` audit event for the files that h5py, TensorFlow and OpenCV open in C.

A rerun listens to that event to keep what the script overwrites. A worker listens to it to learn which files
a batch was built from. `table.py` has the rows that install these hooks.
"""

import os
import sys
from collections.abc import Callable
from typing import Any

import tensorflow as tf

_OVERWRITE = os.O_WRONLY | os.O_TRUNC


def open_hdf5(original: Callable, file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
    _announce(name, {"w": _OVERWRITE, "r": os.O_RDONLY}.get(mode or "r", os.O_RDWR))
    original(file, name, mode, *args, **kwargs)


def open_gfile(original: Callable, file: Any, name: Any, mode: str = "r") -> None:
    _announce(name, {"w": _OVERWRITE, "a": os.O_WRONLY | os.O_APPEND}.get(mode[:1], os.O_RDONLY))
    original(file, name, mode)


def read_file(original: Callable, filename: Any, *args: Any, **kwargs: Any) -> Any:
    _announce(filename, os.O_RDONLY)
    return original(filename, *args, **kwargs)


def write_file(original: Callable, filename: Any, *args: Any, **kwargs: Any) -> Any:
    _announce(filename, _OVERWRITE)
    return original(filename, *args, **kwargs)


def _announce(name: Any, flags: int) -> None:
    """An open file, an address in a bucket and an op that is only being traced get no event."""
    if tf.executing_eagerly():
        name = name.numpy() if tf.is_tensor(name) else name
        if isinstance(name, str | bytes | os.PathLike) and "://" not in os.fsdecode(name):
            sys.audit("open", os.fsdecode(name), None, flags)
