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
from hvdtrain.keras_client.resume import seeds, variables
from hvdtrain.keras_client.resume.callback_settings import stopping_rules
from hvdtrain.keras_client.resume.callback_state import CallbackState, as_json, from_json
from hvdtrain.keras_client.resume.first_step import FirstStep
from hvdtrain.keras_client.resume.memory import Memory
from hvdtrain.keras_client.resume.script_files import ScriptFiles
from hvdtrain.keras_client.state import ModelState, state_of
from hvdtrain.keras_client.steps import StepFunction, functions_of
from hvdtrain.patches import optimizer_internals
from hvdtrain.trainer.client import Snapshot
from hvdtrain.trainer.run import Run
from hvdtrain.updates.optimizer import build_optimizer, innermost, optimizers_of

log = logging.getLogger(__name__)

#: A rank's history as JSON, where the logs are not averaged. The manifest has rank 0's.
_OWN_HISTORY = "callbacks/own-history"


class FitProgress:
    def __init__(self, model: keras.Model, callbacks: list[Any], epoch: int) -> None:
        #: On rank 0 of a fit that is stored, the files that the script writes.
        self.files: ScriptFiles | None = None
        self._model, self.callbacks, self._rules = model, CallbackState(callbacks), stopping_rules(callbacks)
        #: As Keras counts them, from `initial_epoch`.
        self.epoch = epoch
        #: Whether a callback has ended the fit.
        self.stopped = False
        #: Of the latest step, and of each epoch.
        self.logs: Any = {}
        self.history: list[tuple[int, dict[str, Any]]] = []
        self.batch_size: int | None = None
        self._stored: variables.Restored | None = None

    @property
    def is_restoring(self) -> bool:
        return self._stored is not None

    def begin(self) -> None:
        """Call this once the callbacks have begun. What they change from here on is their state."""
        self.callbacks.begin()
        self._memory = Memory(self.callbacks.others, self._variables)

    def _variables(self) -> list[Any]:
        return [*variables.named_variables(self._model).values(), *self._model.variables]

    def snapshot(self, step: int, *, mid_epoch: bool) -> Snapshot:
        model = self._model
        state = variables.capture(model, with_metrics=mid_epoch, own_seeds=not state_of(model))
        callbacks, arrays = self.callbacks.capture()
        rest: dict[str, Any] = {
            "memory": self._memory.capture(arrays),
            "files": self.files.capture(arrays) if self.files else {},
        }
        rest |= {"generators": seeds.capture(arrays)} if jobs.current().script else {}
        function = self._train_function()
        rest |= {"draws": function.draws if function else []}
        state.replicated.update(arrays)
        history = json.dumps(self.history).encode()
        if len(set(jobs.current().script_world.allgather(zlib.crc32(history)))) > 1:
            state.private[_OWN_HISTORY] = np.frombuffer(history, np.uint8)
        fit = {"step": step, "epoch": self.epoch, "stopped": self.stopped, "history": list(self.history)}
        fit |= {"logs": as_json(self.logs if mid_epoch else None), "callbacks": callbacks, **rest}
        fit["rules"] = stopping_rules(self.callbacks.early_stoppers()) or self._rules
        compiled = optimizers_of(model).get("optimizer")
        updated = () if compiled is None else optimizer_internals.updated_ids(innermost(compiled))
        one_optimizer = len(updated) == len(model.trainable_variables)
        structure = variables.structure(model)
        return Snapshot(state, {"fit": fit, "structure": structure, "one_optimizer": one_optimizer})

    def is_still_stopped(self, stored: dict[str, Any]) -> bool:
        """A fit that a callback ended goes on if such a callback is gone, or has other settings."""
        is_there = (any(rule.items() <= each.items() for each in self._rules) for rule in stored["rules"])
        return bool(stored["stopped"]) and all(is_there)

    def keep_logs(self, info: dict[str, Any] | None, held: ExitStack, *, finished: bool) -> None:
        self.callbacks.keep_logs(
            info["fit"]["callbacks"] if info else {}, held, finished=finished, cut=jobs.rank() == 0
        )

    def restore(
        self, run: Run, layout: dict[str, Any], state: ModelState | None, *, keeps_rates: bool
    ) -> None:
        """Restore the history, and the variables that exist so far."""
        assert run.found is not None
        job, checkpoints = jobs.current(), getattr(run.checkpoints, "on_each_rank", run.checkpoints)
        self._stored = stored = job.everywhere(variables.Restored, checkpoints, run.found, layout, keeps=True)
        model, info, arrays = self._model, run.found.info, stored.arrays
        own = arrays.pop(_OWN_HISTORY, None)
        self._run, self._info, self._state, fit = run, info, state, info["fit"]
        self.epoch, self.stopped, self.logs = fit["epoch"], self.is_still_stopped(fit), from_json(fit["logs"])
        self.history = fit["history"] if own is None else json.loads(own.tobytes())
        self.batch_size = info.get("global_batch_size")
        self._arrays = {name: each for name, each in arrays.items() if name.startswith("callbacks/")}
        for epoch, logs in self.history if getattr(model, "history", None) else ():
            model.history.on_epoch_end(epoch, from_json(logs))
        if model.built and "optimizer" in optimizers_of(model) and info["one_optimizer"]:
            build_optimizer(model)
        dropped = set(self._arrays)
        if keeps_rates:
            rates = {
                id(optimizer_internals.given_rate(innermost(each))) for each in optimizers_of(model).values()
            }
            dropped |= {name for name, each in variables.named_variables(model).items() if id(each) in rates}
        job.everywhere(stored.drop, dropped)
        self._restored = variables.assign(model, stored)

    def restore_callbacks(self) -> None:
        """Give the callbacks, and the script's logs, what they had at the checkpoint."""
        fit = self._info["fit"]
        self.callbacks.restore(fit["callbacks"], self._arrays)
        self._memory.restore(fit["memory"], self._arrays)
        if self.files:
            self.files.restore(fit["files"], self._arrays)
            if (lost := fit["memory"].get("lost")) and jobs.current().is_first_warning(f"lost {lost}"):
                self.files.expect_other_results()
                log.warning(
                    "a checkpoint cannot hold %s, so that lacks what the skipped training gave it. Keep it "
                    "in numbers, text, arrays, lists and dicts",
                    ", ".join(lost),
                )

    def restore_generators(self) -> None:
        """For a fit that is skipped whole."""
        if jobs.current().script and (saved := self._info["fit"].get("generators")):
            seeds.restore(saved, self._arrays)

    def complete_restore(
        self, first: FirstStep | None, *, trains: bool = True, mid_epoch: bool = False
    ) -> None:
        """Metrics, residuals and a subclass's weights exist only once the step has seen a batch.

        What callbacks have changed since `restore`, such as the rate, is kept. In `mid_epoch` they had made
        those changes before the checkpoint already, unless the number of ranks was another.
        """
        if not (stored := self._stored):
            return
        model, arrays, self._stored = self._model, stored.arrays, None
        wanted = arrays.keys() if trains else self._info["structure"].keys() & arrays.keys()
        lacking = wanted - variables.named_variables(model).keys()
        kept = {name: each for name, each in self._restored.items() if not name.startswith(variables.METRICS)}
        if not mid_epoch or self._info["world_size"] != jobs.current().world.size:
            jobs.current().everywhere(stored.keep_values_of, kept)
        with jobs.current().world.long_phase("restoring"):
            # An eager step creates its variables only as it runs. Its update is overwritten below.
            if first and lacking:
                first.create_variables()
        now = variables.structure(model)
        then = migrate.structure(self._info, now)
        if differences := variables.differences(then, now, only_weights=not trains):
            raise self._run.refusal(differences)
        model.reset_metrics()
        variables.assign(model, stored)
        if function := self._train_function():
            function.resume_draws(self._info["fit"]["draws"])
        if self._state:  # The checkpoint may hold other seeds for each rank.
            self._state.unchecked = True

    def _train_function(self) -> StepFunction | None:
        state = state_of(self._model)
        return functions_of(state).get("train") if state else None
