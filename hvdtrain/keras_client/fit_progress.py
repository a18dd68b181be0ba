"""What a `fit` has done so far: how that goes into a checkpoint, and how it comes back."""

import json
import logging
import zlib
from contextlib import ExitStack
from typing import Any

import keras
import numpy as np

from hvdtrain import job as jobs
from hvdtrain.checkpoint import migrate
from hvdtrain.checkpoint.store import SHARED, Store
from hvdtrain.errors import InputError
from hvdtrain.keras_client import fit_state
from hvdtrain.keras_client.callback_state import CallbackState, as_json, from_json, stopping_rules
from hvdtrain.keras_client.first_step import FirstStep
from hvdtrain.keras_client.state import ModelState, state_of
from hvdtrain.patches import optimizer_internals
from hvdtrain.trainer.client import Snapshot
from hvdtrain.trainer.run import Run
from hvdtrain.updates.optimizer import build_optimizer, innermost, optimizers_of

log = logging.getLogger(__name__)

#: A rank's history as JSON, where the logs are not averaged. The manifest has rank 0's.
_OWN_HISTORY = "callbacks/own-history"


class FitProgress:
    def __init__(self, model: keras.Model, callbacks: list[Any], epoch: int) -> None:
        self._model, self.callbacks, self._rules = model, CallbackState(callbacks), stopping_rules(callbacks)
        #: As Keras counts them, from `initial_epoch`.
        self.epoch = epoch
        #: Whether a callback has ended the fit.
        self.stopped = False
        #: Of the latest step, and of each epoch.
        self.logs: Any = {}
        self.history: list[tuple[int, dict[str, Any]]] = []
        self.batch_size: int | None = None
        self._stored: fit_state.Restored | None = None

    @property
    def is_restoring(self) -> bool:
        return self._stored is not None

    def snapshot(self, step: int, *, mid_epoch: bool) -> Snapshot:
        model = self._model
        state = fit_state.capture(model, with_metrics=mid_epoch, own_seeds=not state_of(model))
        callbacks, arrays = self.callbacks.capture()
        state.replicated.update(arrays)
        history = json.dumps(self.history).encode()
        if len(set(jobs.current().script_world.allgather(zlib.crc32(history)))) > 1:
            state.private[_OWN_HISTORY] = np.frombuffer(history, np.uint8)
        fit = {"step": step, "epoch": self.epoch, "stopped": self.stopped, "history": list(self.history)}
        fit |= {"logs": as_json(self.logs if mid_epoch else None), "callbacks": callbacks}
        fit["rules"] = stopping_rules(self.callbacks.early_stoppers()) or self._rules
        compiled = optimizers_of(model).get("optimizer")
        updated = () if compiled is None else optimizer_internals.updated_ids(innermost(compiled))
        one_optimizer = len(updated) == len(model.trainable_variables)
        structure = fit_state.structure(model)
        return Snapshot(state, {"fit": fit, "structure": structure, "one_optimizer": one_optimizer})

    def is_still_stopped(self, stored: dict[str, Any]) -> bool:
        """A fit that a callback ended goes on if such a callback is gone, or has other settings."""
        return bool(stored["stopped"]) and all(rule in self._rules for rule in stored.get("rules", ()))

    def keep_logs(self, info: dict[str, Any], held: ExitStack, *, finished: bool) -> None:
        self.callbacks.keep_logs(info["fit"]["callbacks"], held, finished=finished, cut=jobs.rank() == 0)

    def restore(
        self, run: Run, layout: dict[str, Any], state: ModelState | None, *, keeps_rates: bool
    ) -> None:
        """Restore the callbacks, the history and the variables that exist so far."""
        assert run.found is not None
        job, checkpoints = jobs.current(), getattr(run.checkpoints, "on_each_rank", run.checkpoints)
        self._stored = stored = job.everywhere(fit_state.Restored, checkpoints, run.found, layout, keeps=True)
        model, info, arrays = self._model, run.found.info, stored.arrays
        own = arrays.pop(_OWN_HISTORY, None)
        self._run, self._info, self._state, fit = run, info, state, info["fit"]
        self.epoch, self.stopped, self.logs = fit["epoch"], self.is_still_stopped(fit), from_json(fit["logs"])
        self.history = fit["history"] if own is None else json.loads(own.tobytes())
        self.batch_size = info.get("global_batch_size")
        self.callbacks.restore(fit["callbacks"], arrays)
        for epoch, logs in self.history if getattr(model, "history", None) else ():
            model.history.on_epoch_end(epoch, from_json(logs))
        if model.built and "optimizer" in optimizers_of(model) and info["one_optimizer"]:
            build_optimizer(model)
        dropped = {name for name in arrays if name.startswith("callbacks/")}
        if keeps_rates:
            rates = {
                id(optimizer_internals.given_rate(innermost(each))) for each in optimizers_of(model).values()
            }
            dropped |= {name for name, each in fit_state.named_variables(model).items() if id(each) in rates}
        later = run.world.on_chief(lambda: _later_weights(run, info)) if "superseded_by" in info else {}
        job.everywhere(stored.change, dropped, later)
        self._restored = fit_state.assign(model, stored)

    def complete_restore(self, first: FirstStep | None, *, trains: bool = True) -> None:
        """Metrics, residuals and a subclass's weights exist only once the step has seen a batch.

        What callbacks have changed since `restore`, such as the rate, is kept.
        """
        if not (stored := self._stored):
            return
        model, arrays, self._stored = self._model, stored.arrays, None
        wanted = arrays.keys() if trains else self._info["structure"].keys() & arrays.keys()
        lacking = wanted - fit_state.named_variables(model).keys()
        kept = {name: each for name, each in self._restored.items() if not name.startswith(fit_state.METRICS)}
        jobs.current().everywhere(stored.keep_values_of, kept)
        with jobs.current().world.long_phase("restoring"):
            # An eager step creates its variables only as it runs. Its update is overwritten below.
            if first and lacking:
                first.create_variables()
        now = fit_state.structure(model)
        then = migrate.structure(self._info, now)
        if differences := fit_state.differences(then, now, only_weights=not trains):
            raise self._run.refusal(differences)
        model.reset_metrics()
        fit_state.assign(model, stored)
        if self._state:  # Earlier formats hold other seeds for each rank.
            self._state.unchecked = True


def _later_weights(run: Run, info: dict[str, Any]) -> dict[str, np.ndarray]:
    """Of a loop of fits, only the last few keep their weights."""
    while number := info.get("superseded_by"):
        if not (later := Store(run.folder.checkpoints_of(number)).last()):
            raise InputError(
                f"{run.options.folder} has lost fit {number}, which held the weights of fit {run.options.fit}"
            )
        info, kept = later.info, number
    log.warning(
        "fit %d's weights were not kept, so the model has those of fit %d until then. keep_checkpoints says "
        "how many fits keep theirs",
        *(run.options.fit, kept),
    )
    assert later is not None
    return {name: each for name, each in later.read(SHARED).items() if name.startswith(fit_state.WEIGHTS)}
