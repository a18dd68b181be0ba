"""Callbacks that keep the ranks of a `fit` together. Every rank must have the same ones."""

import numbers
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from hvdtrain import job as jobs
from hvdtrain.horovod_api import keras_2
from hvdtrain.horovod_api.variables import broadcast_variables
from hvdtrain.job import drift
from hvdtrain.job.sync import describe
from hvdtrain.parallel.replica import refresh_copies
from hvdtrain.patches.callback_base import CallbackForAnyKeras
from hvdtrain.patches.compat import variable_id
from hvdtrain.patches.keras_classes import package_of
from hvdtrain.patches.optimizer_internals import has_state
from hvdtrain.patches.weights import only_variables
from hvdtrain.updates.optimizer import build_optimizer, optimizers_of, shared_state

Logs = dict[str, Any] | None


class Callback(CallbackForAnyKeras):
    """The base of hvdtrain's callbacks. A `fit` that has one is data-parallel, and gets the replica check."""

    def set_model(self, model: Any) -> None:
        keras_2.check_model(type(self).__name__, model)
        super().set_model(model)


class CollectiveCallback(Callback):
    """Tells the watchdog of each step, and makes sure that all ranks end an epoch together."""

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        jobs.current().world.heartbeat("fit")

    def on_test_begin(self, logs: Logs = None) -> None:
        jobs.current().world.pause_watchdog()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        job = jobs.current()
        job.world.pause_watchdog()
        job.synchronizer.sync(f"the end of an epoch, in {type(self).__name__}")


class BroadcastGlobalVariablesCallback(CollectiveCallback):
    """Starts all ranks from the root's weights and optimizer state, except for local variables."""

    def __init__(
        self, root_rank: int, device: str = "", local_variables: Iterable[Any] | None = None
    ) -> None:
        super().__init__()
        self.root_rank = root_rank
        self._pending = False
        for variable in local_variables or ():
            self.register_local_var(variable)

    def register_local_var(self, var: Any) -> None:
        """Leave `var` out of the broadcast, and expect it to differ from rank to rank."""
        jobs.current().local_ids.add(variable_id(var))

    def on_train_begin(self, logs: Logs = None) -> None:
        if jobs.current().has_resumed(self.model):
            return
        job = jobs.current()
        job.synchronizer.sync("the start of fit, in BroadcastGlobalVariablesCallback")
        # Often only the root has loaded a model, and with it a built optimizer.
        built = job.world.allgather(has_state(self.model.optimizer))
        if built[self.root_rank] and self.model.built:
            build_optimizer(self.model)
        for group in self._groups():
            if len(set(job.world.allgather(describe(group)))) == 1:
                broadcast_variables(group, self.root_rank)
        refresh_copies(self.model)
        self._pending = True

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        super().on_train_batch_end(batch, logs)
        # The first step creates the variables of a model that was not built.
        if self._pending and not jobs.current().has_resumed(self.model):
            for group in self._groups():
                broadcast_variables(group, self.root_rank)
        self._pending = False

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        """Do not synchronize, since a rank with less data may be on its way to `join`."""
        jobs.current().world.pause_watchdog()

    def _groups(self) -> list[list[Any]]:
        weights = drift.shared(only_variables(self.model.weights))
        return [weights, *map(shared_state, optimizers_of(self.model).values())]


class MetricAverageCallback(CollectiveCallback):
    """Averages each epoch's metrics over the ranks. Put it before the callbacks that read them."""

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        logs = {} if logs is None else logs
        numeric = {
            name: np.asarray(value, np.float64)
            for name, value in logs.items()
            if isinstance(value, numbers.Real) or hasattr(value, "__array__")
        }
        everyone = jobs.current().world.allgather(numeric)
        for name in dict.fromkeys(name for own in everyone for name in own):
            mean = np.mean([own[name] for own in everyone if name in own], axis=0)
            logs[name] = mean if mean.ndim else float(mean)


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint, CallbackForAnyKeras):
    """A `ModelCheckpoint` that keeps the best model. Set its `filepath`, and use it on rank 0."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
    ) -> None:
        # Keras's constructor requires a path, but Horovod's takes none, so pass a placeholder.
        super().__init__("unset.weights.h5", monitor, verbose, True, save_weights_only, mode, save_freq)
        self.filepath: Any = None
        self._mode = mode

    def set_model(self, model: Any) -> None:
        keras_2.check_model(type(self).__name__, model)
        if self.filepath is None:
            raise ValueError('BestModelCheckpoint has no file yet: set its filepath, such as "best.keras"')
        # Let the model's own version of Keras check the file's extension, and decide whether a higher or a
        # lower value of the metric is better.
        checked = package_of(model, "Model").callbacks.ModelCheckpoint(
            self.filepath, self.monitor, save_weights_only=self.save_weights_only, mode=self._mode
        )
        self.filepath, self.monitor_op = checked.filepath, checked.monitor_op
        super().set_model(model)
