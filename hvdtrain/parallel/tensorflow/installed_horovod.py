"""Loads the real Horovod for the engine, even where `import horovod` gives a script our replacement."""

import functools
import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import hvdtrain
from hvdtrain.cluster import versions


@functools.cache
def load_horovod() -> Any:
    """Return `horovod.tensorflow`."""
    with _without_the_stand_in():
        module = importlib.import_module("horovod.tensorflow")
        versions.SHADOWED_VERSIONS["horovod"] = sys.modules["horovod"].__version__
    return module


@contextmanager
def _without_the_stand_in() -> Iterator[None]:
    """Within the block, `import horovod` finds the real package instead of our replacement.

    The replacement is found through a folder of this package on `sys.path`, which the block removes. The real
    modules are taken out of `sys.modules` again afterwards. They go on working, because the functions that
    the engine calls import nothing more of Horovod's.
    """
    path, package = list(sys.path), os.path.dirname(hvdtrain.__file__) + os.sep
    others = [each for each in path if not str(each).startswith(package)]
    if others == path:
        yield
        return
    sys.path[:], stand_ins = others, _take_modules()
    try:
        yield
    finally:
        _take_modules()
        sys.modules.update(stand_ins)
        sys.path[:] = path


def _take_modules() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "horovod"}
