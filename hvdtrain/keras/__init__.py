"""`hvdtrain.tensorflow.keras` by a shorter name, which also stands in for `horovod.keras`."""

from typing import TYPE_CHECKING

from hvdtrain.horovod_api import arguments as _arguments
from hvdtrain.tensorflow import keras as _module
from hvdtrain.tensorflow._names import *  # noqa: F403  Type checkers see these only here.
from hvdtrain.tensorflow.keras import *  # noqa: F403

__all__ = []
__all__ += _module.__all__

if not TYPE_CHECKING:  # Type checkers should report the missing names.
    __getattr__ = _arguments.missing_from(__name__)
