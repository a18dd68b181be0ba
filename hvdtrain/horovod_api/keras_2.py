"""Says what to change in a script that uses Keras 2, which is the package `tf_keras`."""

import inspect
import os
from typing import Any, NoReturn

import keras

_CURE = (
    "With Keras 2 (tf_keras), use DistributedGradientTape, broadcast_variables and the collectives around a "
    "plain optimizer. Or move to Keras 3: `import keras` in place of tf_keras, and unset "
    "TF_USE_LEGACY_KERAS. docs/horovod.md lists the other edits"
)


def refuse(problem: str) -> NoReturn:
    raise NotImplementedError(f"{problem}. {_CURE}")


def check_model(user: object, model: Any) -> None:
    if not isinstance(model, keras.Model):
        refuse(f"{getattr(user, '__name__', type(user).__name__)} needs a Keras 3 model")


def check_caller(function: str) -> None:
    """For a function that is given nothing of Keras's, the imports of the file that calls it must tell."""
    names = inspect.stack(0)[2].frame.f_globals.values()
    origins = (each.__name__ if inspect.ismodule(each) else each.__module__ for each in filter(_named, names))
    packages = {str(origin).partition(".")[0] for origin in origins}
    legacy = os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True")
    if "keras" not in packages and (legacy or "tf_keras" in packages):
        refuse(f"{function} gives an object of Keras 3, and this script uses Keras 2")


def _named(value: object) -> bool:
    return inspect.ismodule(value) or inspect.isclass(value)
