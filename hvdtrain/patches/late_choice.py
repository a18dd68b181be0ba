"""Lets a script choose Keras 2 with `TF_USE_LEGACY_KERAS`, although hvdtrain has imported TensorFlow already.

TensorFlow reads that variable as it is imported, to decide where `import tensorflow.keras` leads. Under plain
`python`, a script that sets it first therefore gets Keras 2, and one that sets it later gets Keras 3.
"""

import importlib.util
import inspect
import os
import sys
from pathlib import Path
from typing import Any

VARIABLE = "TF_USE_LEGACY_KERAS"
#: The values that TensorFlow treats as true.
YES = ("1", "true", "True")
#: Each package that has a `keras` submodule, and the folder of `tf_keras.api` that provides it.
_FOLDERS = {"tensorflow": "_v2", "tensorflow.compat.v2": "_v2", "tensorflow.compat.v1": "_v1"}


def watch_the_variable() -> None:
    """Call this before the script begins."""
    if os.environ.get(VARIABLE) in YES or not (spec := importlib.util.find_spec("tf_keras")):
        return
    api = Path(str(spec.origin)).parent / "api"

    def audit(event: str, arguments: tuple) -> None:
        if event != "os.putenv" or os.fsdecode(arguments[0]) != VARIABLE:
            return
        if os.fsdecode(arguments[1]) in YES and not _has_imported_tensorflow():
            for name in _FOLDERS.keys() & sys.modules.keys():
                sys.modules[name].__path__.insert(0, str(api / _FOLDERS[name]))

    sys.addaudithook(audit)


def _has_imported_tensorflow() -> bool:
    """Whether a file that is now running, other than ours, has imported something that needs TensorFlow."""
    files = (each.frame.f_globals for each in inspect.stack(0))
    theirs = (names for names in files if not str(names.get("__package__")).startswith("hvdtrain"))
    values = (each for names in theirs for each in list(names.values()))
    return any(_package_of(each) in ("tensorflow", "keras", "tf_keras") for each in values)


def _package_of(value: Any) -> str:
    """Return a module's or class's top-level package.

    It reads no attribute of a module in the usual way, as that would make `tf.keras` choose its version.
    """
    if issubclass(type(value), type(sys)):
        return str(vars(value).get("__name__") or type(value).__module__).partition(".")[0]
    return str(value.__module__).partition(".")[0] if issubclass(type(value), type) else ""
