"""Tells whether a script uses Keras 3 or Keras 2, which is the package `tf_keras`."""

import importlib
import inspect
import os
import re
import sys
from types import ModuleType

import keras

from hvdtrain.patches import late_choice

#: A file that imports only such things as `keras.datasets` may still build its models with Keras 2.
_BUILDS_WITH_KERAS_3 = re.compile(r"keras($|\.(src\.)?(layers|models))")


def adapt() -> None:
    """Make Keras 2's classes known, if the script has loaded them. That is needed only before `init`."""
    if "tf_keras" in sys.modules:
        importlib.import_module("hvdtrain.patches.keras_2")


def keras_of_the_caller() -> ModuleType:
    """For a function that is given nothing of Keras's, the imports of the code that calls it must tell."""
    frame = inspect.stack(0)[2].frame
    named = filter(_named, [*frame.f_globals.values(), *frame.f_locals.values()])
    origins = [str(each.__name__ if inspect.ismodule(each) else each.__module__) for each in named]
    is_legacy = os.environ.get(late_choice.VARIABLE) in late_choice.YES
    is_legacy |= any(origin.partition(".")[0] == "tf_keras" for origin in origins)
    if is_legacy and not any(map(_BUILDS_WITH_KERAS_3.match, origins)):
        return importlib.import_module("tf_keras")
    return keras


def _named(value: object) -> bool:
    return inspect.ismodule(value) or inspect.isclass(value)
