"""`CheckpointCallback`: a `fit` that has one runs in our loop, which saves and resumes it."""

import os
from contextlib import ExitStack
from typing import Any

import keras
import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.horovod_api.fit_callbacks import Callback, Logs
from hvdtrain.keras_client import running_fit
from hvdtrain.keras_client.client import FitClient
from hvdtrain.keras_client.epochs import Epochs
from hvdtrain.keras_client.fitting import fitting
from hvdtrain.keras_client.passes import Stepped
from hvdtrain.patches import fit_internals
from hvdtrain.trainer.client import Evaluated, StepResult
from hvdtrain.trainer.run import RunOptions
from hvdtrain.trainer.settings import keyword
from hvdtrain.trainer.values import interval


class CheckpointCallback(Callback):
    """Saves after each epoch, and at an interval: `every` is a number of steps, or a time such as "10m".

    A rerun resumes from the latest checkpoint. When USR1, TERM or INT reaches any rank, all ranks save at the
    same step and exit with status 75. Give the callback to every rank. Rank 0's directory is the one that is
    used, and it need not be on a shared file system.
    """

    def __init__(
        self, directory: str | os.PathLike[str], *, every: int | str | None = None, keep: int = 3
    ) -> None:
        super().__init__()
        if keep < 1:
            raise ValueError(f"keep must be 1 or more, not {keep}")
        try:
            every = None if every is None else interval(str(every))
        except ValueError as error:
            raise ValueError(f"CheckpointCallback got every={every!r}: {error}") from None
        folder = os.fspath(directory)
        self.options = RunOptions(
            folder=folder, every=every, keep=keep, format_option=_format_option, writes_files=False
        )

    # Our `fit` calls none of the following. They are for a custom loop that calls its callbacks itself.

    def on_train_begin(self, logs: Logs = None) -> None:
        with ExitStack() as held:
            checks = held.enter_context(running_fit.running(self.model, [self]))
            self._client = _OwnLoopClient(self.model, self.params["epochs"], checks)
            self._loop = held.enter_context(fitting(self._client, self.options))
            self._held = held.pop_all()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._client.progress.epoch = epoch

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._loop.step(batch)
        if self._loop.interrupted:
            self._loop.save()
            self._held.close()
        self._loop.save_if_due()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._client.ended = logs or {}
        self._loop.evaluate()
        if self._loop.interrupted:
            self._held.close()

    def on_train_end(self, logs: Logs = None) -> None:
        self._held.close()


class _OwnLoopClient(FitClient):
    """The client for a custom loop, in which the script takes each step and reports it afterwards."""

    def __init__(self, model: keras.Model, epochs: int, checks: bool) -> None:
        nothing = Epochs(
            model, None, fit_internals.epochs_of(model, x=tf.data.Dataset.range(1).batch(1).take(0)), "train"
        )
        super().__init__(model, None, keras.callbacks.CallbackList(), nothing, range(epochs), None, checks)
        self.ended: Logs = None

    def step(self, batch: Any) -> StepResult:
        return self.stepped(batch, 1, Stepped(None))

    def evaluate(self) -> Evaluated:
        jobs.current().world.pause_watchdog()
        return self.end_epoch(self.ended)


def _format_option(name: str, value: object = "") -> str:
    return "directory" if name == "output_dir" else keyword(name, value)
