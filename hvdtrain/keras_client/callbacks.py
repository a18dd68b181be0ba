"""Adapts the callbacks of a `fit`, `evaluate` or `predict` to the rank that runs them."""

import numbers
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.job.sync import SyncPriority
from hvdtrain.keras_client.state import is_any_stepping
from hvdtrain.patches import fit_internals
from hvdtrain.patches.callback_base import CallbackForAnyKeras
from hvdtrain.patches.keras_classes import classes

_FILE_WRITERS = ("callbacks.ModelCheckpoint", "callbacks.CSVLogger")
_OTHER_WRITERS = ("BackupAndRestore", "OrbaxCheckpoint", "ProgbarLogger", "RemoteMonitor", "TensorBoard")
_CHIEF_ONLY = (*_FILE_WRITERS, *(f"callbacks.{name}" for name in _OTHER_WRITERS))


@contextmanager
def own_callbacks(
    arguments: dict[str, Any], *, chief_writes: bool = False, shares_attributes: bool = False
) -> Iterator[list[Any]]:
    """Yield the call's callbacks, in a list that can be changed without affecting the script's own.

    With `chief_writes`, only rank 0 keeps the callbacks that write or print. With `shares_attributes` too,
    the other ranks wait for the files that those write, and get their numeric attributes at the end.
    """
    given = arguments.get("callbacks")
    with ExitStack() as stack:
        if isinstance(given, classes("callbacks.CallbackList")):
            stack.callback(setattr, given, "callbacks", given.callbacks)
            callbacks = given.callbacks = list(given.callbacks)
        else:
            callbacks = arguments["callbacks"] = tf.nest.flatten(given) if given else []
        writers = [each for each in callbacks if _is_chief_only(each)]
        chief_writes &= jobs.current().script_world.size > 1
        if chief_writes and shares_attributes:
            callbacks[:] = _with_waits_for_the_chief(callbacks)
        if chief_writes and jobs.rank():
            callbacks[:], arguments["verbose"] = [c for c in callbacks if not _is_chief_only(c)], 0
            for utils in classes("utils"):
                if utils.is_interactive_logging_enabled():
                    utils.disable_interactive_logging()
                    stack.callback(utils.enable_interactive_logging)
        yield callbacks
        if chief_writes and shares_attributes:
            _copy_attributes_from_chief(writers)


def _is_chief_only(callback: Any) -> bool:
    return isinstance(callback, classes(*_CHIEF_ONLY))


def _with_waits_for_the_chief(callbacks: list[Any]) -> Iterator[Any]:
    """Insert syncs, because a script's callback may read a file that an earlier one wrote on rank 0."""
    writers: list[Any] = []
    for callback in callbacks:
        if isinstance(callback, classes(*_FILE_WRITERS)):
            writers.append(callback)
        elif writers and not _is_chief_only(callback):
            by_epoch = all(getattr(each, "save_freq", "epoch") == "epoch" for each in writers)
            yield _WaitForEpochFiles() if by_epoch else _WaitForBatchFiles()
            writers = []
        yield callback


class _WaitForEpochFiles(CallbackForAnyKeras):
    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not is_any_stepping():
            jobs.current().synchronizer.sync("waiting for rank 0's callbacks", priority=SyncPriority.EXPECTED)


class _WaitForBatchFiles(_WaitForEpochFiles):
    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.on_epoch_end(batch)


def _copy_attributes_from_chief(writers: list[Any]) -> None:
    """Copy numbers such as a `ModelCheckpoint`'s `best`, which the script may read on any rank."""
    own = [
        (type(each).__name__, {k: v for k, v in vars(each).items() if isinstance(v, numbers.Real)})
        for each in writers
    ]
    chiefs = jobs.current().world.broadcast(own)
    if [name for name, _ in chiefs] == [name for name, _ in own]:
        for callback, (_, attributes) in zip(writers, chiefs, strict=True):
            vars(callback).update(attributes)


def callback_list(
    model: keras.Model, given: Any, verbose: Any, **params: Any
) -> keras.callbacks.CallbackList:
    if isinstance(given, classes("callbacks.CallbackList")):
        return given
    return fit_internals.new_callback_list(model, given, verbose, **params)
