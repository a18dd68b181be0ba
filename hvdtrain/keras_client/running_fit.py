"""The set-up and the replica checks around a `model.fit`, whether it runs in Keras's loop or in ours."""

import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import keras

from hvdtrain import job as jobs
from hvdtrain.horovod_api.fit_callbacks import Callback, Logs
from hvdtrain.job import drift
from hvdtrain.job.sync import SyncPriority
from hvdtrain.parallel.fused_batch_norm import fused_batch_norm
from hvdtrain.patches.callback_base import CallbackForAnyKeras
from hvdtrain.updates.optimizer import OptimizerExchange, exchanges_of

log = logging.getLogger(__name__)


#: By model, the exchanges of the wrapped optimizers that its step was traced with.
traced_with: Callable[[], WeakKeyDictionary[keras.Model, list[weakref.ref[OptimizerExchange]]]] = (
    jobs.per_job(WeakKeyDictionary)
)


@contextmanager
def running(model: keras.Model, callbacks: list[Any]) -> Iterator[bool]:
    """Wrap one `fit`, and yield whether the ranks' weights must stay identical."""
    job, wrapped = jobs.current(), exchanges_of(model)
    retrace_if_rewrapped(model)
    with ExitStack() as stack:
        job.fits.append(jobs.RunningFit(model))
        stack.callback(job.fits.pop)
        if ours := bool(wrapped) or any(isinstance(each, Callback) for each in callbacks):
            stack.enter_context(fused_batch_norm(model))  # Without XLA, nothing else would fuse it.
        yield ours and job.checks_replicas and not any(each.reducer.async_strategy for each in wrapped)


def retrace_if_rewrapped(model: keras.Model) -> None:
    """Keras would keep a step that was traced before the optimizer was wrapped, and so exchanges nothing."""
    now = list(map(weakref.ref, exchanges_of(model)))
    if traced_with().get(model, []) != now:
        traced_with()[model], model.train_function = now, None


def check_weights(model: keras.Model, place: str) -> bool:
    """Raise if the replicas have drifted apart. Return False if some rank is elsewhere, as in `join`."""
    weights = jobs.current().on_all_ranks(drift.shared(model.trainable_weights))
    place += f", with {len(weights)} weights"
    if synced := jobs.current().synchronizer.sync(place, priority=SyncPriority.EXPECTED).full:
        jobs.current().everywhere(drift.compare, weights)
    return synced


class ReplicaCheck(CallbackForAnyKeras):
    """Checks the replicas in Keras's own loop.

    It does not override `on_train_batch_end`, so that Keras can still call that in the background.
    """

    def on_train_begin(self, logs: Logs = None) -> None:
        self._calls = 0

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        jobs.current().fits[-1].in_first_step = self._calls == 0
        if self._calls == 2:
            check_weights(self.model, "the third step of fit")
        self._calls += 1

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        job = jobs.current()
        if not check_weights(self.model, "the end of an epoch") and job.is_first_warning("uneven epochs"):
            log.warning(
                "rank %d has ended an epoch while another rank has not. If the ranks take different numbers "
                "of steps, hvd.join() must follow fit",
                jobs.rank(),
            )

    def on_train_end(self, logs: Logs = None) -> None:
        check_weights(self.model, "the end of fit")
