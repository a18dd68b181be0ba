"""Tells the script's own code from that of the libraries."""

import inspect
import os
import site
import sys
import sysconfig
from pathlib import Path
from types import ModuleType
from typing import Any

import keras
import tensorflow as tf

#: Where the code that is not the script's lies.
LIBRARIES = (
    *(str(Path(each).parent) + os.sep for each in (keras.__file__, tf.__file__, Path(__file__).parent)),
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib")),
    *(each + os.sep for each in (*site.getsitepackages(), site.getusersitepackages())),
    "<frozen",
)


def script_line() -> str:
    frame: Any = inspect.currentframe()
    while frame.f_back and frame.f_code.co_filename.startswith(LIBRARIES):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def script_modules() -> list[ModuleType]:
    """The modules that have been imported from the script's folder or the working one."""
    folders = tuple(os.path.abspath(each) + os.sep for each in (sys.path[0], os.getcwd()))
    modules = [(name, each) for name, each in list(sys.modules.items()) if type(each) is ModuleType]
    found = ((each, vars(each).get("__file__") or "") for name, each in modules if each.__name__ == name)
    return [each for each, file in found if file.startswith(folders) and not file.startswith(LIBRARIES)]
