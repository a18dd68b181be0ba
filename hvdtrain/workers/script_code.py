"""Tells the script's own code from that of the libraries."""

import functools
import inspect
import os
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import keras
import tensorflow as tf

#: Prefixes of the paths of library code.
LIBRARIES = (
    *(str(Path(each).parent) + os.sep for each in (keras.__file__, tf.__file__, Path(__file__).parent)),
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib")),
    *(each + os.sep for each in (*site.getsitepackages(), site.getusersitepackages())),
    "<frozen",
)
_pickling = threading.RLock()


def is_library(file: str) -> bool:
    """Whether a file belongs to a library.

    That includes any folder on PYTHONPATH that has installed packages, as a cluster's modules and `pip
    install --target` make.
    """
    return file.startswith((*LIBRARIES, *_folders_with_packages(tuple(sys.path[1:]))))


@functools.lru_cache(1)
def _folders_with_packages(path: tuple[str, ...]) -> list[str]:
    return [os.path.abspath(each) + os.sep for each in path if any(Path(each).glob("*.dist-info"))]


def script_line() -> str:
    frame: Any = inspect.currentframe()
    while frame.f_back and frame.f_code.co_filename.startswith(LIBRARIES):
        frame = frame.f_back
    return name_line(frame.f_code.co_filename, frame.f_lineno)


def name_line(file: str, line: int) -> str:
    """Return text such as `train.py:12`, or `In[3]:12` for a notebook's cell, whose file name is a hash."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    cell = shell.compile.format_code_name(file) if hasattr(shell, "kernel") and shell else None
    return f"{cell[1] if cell else Path(file).name}:{line}"


@contextmanager
def pickled_by_value() -> Iterator[None]:
    """Within the block, cloudpickle pickles the script's own modules by value, as it does `__main__`.

    A worker then need not import them. Afterwards cloudpickle's registry is as the script had left it.
    """
    with _pickling, ExitStack() as stack:
        registered = cloudpickle.list_registry_pickle_by_value()
        for name in script_modules():
            if name not in registered and (module := sys.modules.get(name)):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def script_modules() -> list[str]:
    """The names of the imported modules that are the script's own."""
    return _script_modules(len(sys.modules), os.getcwd())


@functools.lru_cache(1)
def _script_modules(imported: int, working_folder: str) -> list[str]:
    """Name the modules from the script's folder or the working folder.

    `imported`, the number of loaded modules, serves only to invalidate the cache.
    """
    folders = tuple(os.path.abspath(each) + os.sep for each in (sys.path[0], working_folder))
    modules = [(name, each) for name, each in list(sys.modules.items()) if type(each) is ModuleType]
    found = ((name, vars(each).get("__file__") or "") for name, each in modules if each.__name__ == name)
    return [name for name, file in found if file.startswith(folders) and not is_library(file)]
