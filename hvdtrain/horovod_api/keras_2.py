"""Tells whether a script uses Keras 3 or Keras 2 (`tf_keras`), and refuses what is older than those."""

import importlib
import inspect
import os
import re
import sys
from types import ModuleType

import keras
import tensorflow as tf

from hvdtrain.patches import late_choice
from hvdtrain.patches.keras_classes import classes

#: A file that imports only such things as `keras.datasets` may still build its models with Keras 2.
_BUILDS_WITH_KERAS_3 = re.compile(r"keras($|\.(src\.)?(layers|models))")


def adapt() -> None:
    """Register Keras 2's classes, if the script has imported them. After `init`, that happens by itself."""
    if "tf_keras" in sys.modules:
        importlib.import_module("hvdtrain.patches.keras_2")


def refuse_graph_mode(user: str) -> None:
    """Refuse TensorFlow 1's graph mode, in which Keras 2 uses a `fit` that would never run our broadcasts."""
    if not tf.compat.v1.executing_eagerly_outside_functions():
        raise NotImplementedError(
            f"{user} does not work in TensorFlow 1's graph mode. Remove the call of disable_eager_execution "
            "or disable_v2_behavior, and any session"
        )


def check_model(user: str, model: object) -> None:
    refuse_graph_mode(user)
    if not isinstance(model, classes("Model")):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        raise TypeError(f"{user} needs a model of keras or tf_keras, not a {kind}")


def keras_of_the_caller() -> ModuleType:
    """Return `keras` or `tf_keras`, judging by the imports of the code that called this function's caller.

    This is for public functions whose arguments do not show which version of Keras the script uses.
    """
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
