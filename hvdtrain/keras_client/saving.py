"""Every way of saving a model writes it once. Ranks that wrote one file together would damage it."""

import inspect
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

from hvdtrain.keras_client import once
from hvdtrain.parallel.sync_batch_norm import on_the_whole_batch


@on_the_whole_batch()  # Keras 2 saves a trace of training too, which must hold none of our collectives.
def save_once(original: Callable, *args: Any, **kwargs: Any) -> Any:
    """The hook on the saving functions, each of which takes the object to save and then the path."""
    call = inspect.signature(original).bind(*args, **kwargs)
    name, path = list(call.arguments.items())[1]
    # A script in Horovod's style saves on the ranks that it chooses, so there is nothing to coordinate.
    if not (once.applies() and isinstance(path, str | os.PathLike) and tf.executing_eagerly()):
        return original(*args, **kwargs)
    result = path if name == "file_prefix" else None
    return once.once(os.fsdecode(path), partial(original, *args, **kwargs), result)
