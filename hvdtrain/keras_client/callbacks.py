"""A call's list of callbacks, as each rank runs it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras

from hvdtrain.horovod_api import session as sessions

_WRITERS = ("BackupAndRestore", "CSVLogger", "ModelCheckpoint", "OrbaxCheckpoint", "ProgbarLogger")
_CHIEF_ONLY = tuple(
    getattr(keras.callbacks, name, ()) for name in (*_WRITERS, "RemoteMonitor", "TensorBoard")
)


@contextmanager
def own_callbacks(arguments: dict[str, Any], *, chief_writes: bool = False) -> Iterator[list[Any]]:
    """The call's callbacks, in a list that can be changed for as long as the call lasts.

    With `chief_writes`, the other ranks go without those that write or print.
    """
    given = arguments.get("callbacks")
    with ExitStack() as stack:
        if isinstance(given, keras.callbacks.CallbackList):
            stack.callback(setattr, given, "callbacks", given.callbacks)
            callbacks = given.callbacks = list(given.callbacks)
        else:
            callbacks = arguments["callbacks"] = keras.tree.flatten(given) if given else []
        if chief_writes and sessions.rank():
            callbacks[:], arguments["verbose"] = [c for c in callbacks if not isinstance(c, _CHIEF_ONLY)], 0
            if keras.config.is_interactive_logging_enabled():
                keras.config.disable_interactive_logging()
                stack.callback(keras.config.enable_interactive_logging)
        yield callbacks


def callback_list(
    model: keras.Model, given: Any, verbose: Any, **params: Any
) -> keras.callbacks.CallbackList:
    if isinstance(given, keras.callbacks.CallbackList):
        return given
    return keras.callbacks.CallbackList(
        given, add_progbar=verbose != 0, verbose=verbose, model=model, **params
    )
