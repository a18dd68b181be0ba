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

#: Where the code that is not the script's lies.
LIBRARIES = (
    *(str(Path(each).parent) + os.sep for each in (keras.__file__, tf.__file__, Path(__file__).parent)),
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib")),
    *(each + os.sep for each in (*site.getsitepackages(), site.getusersitepackages())),
    "<frozen",
)
_pickling = threading.RLock()


def is_library(file: str) -> bool:
    """A cluster's modules and `pip install --target` put libraries in folders on PYTHONPATH too."""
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
    """Return text such as `train.py:12`. A kernel keeps a cell under a hash, so that is named `In[3]:12`."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    cell = shell.compile.format_code_name(file) if hasattr(shell, "kernel") and shell else None
    return f"{cell[1] if cell else Path(file).name}:{line}"


@contextmanager
def pickled_by_value() -> Iterator[None]:
    """Within the block, cloudpickle treats the script's own modules as it does `__main__`.

    A worker then needs none of them. Afterwards the script finds cloudpickle as it has left it.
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
    """Those from the script's folder or the working one. They change only with the number `imported`."""
    folders = tuple(os.path.abspath(each) + os.sep for each in (sys.path[0], working_folder))
    modules = [(name, each) for name, each in list(sys.modules.items()) if type(each) is ModuleType]
    found = ((name, vars(each).get("__file__") or "") for name, each in modules if each.__name__ == name)
    return [name for name, file in found if file.startswith(folders) and not is_library(file)]
