"""One `fit` as a client of the loop: Keras's step, validation and callbacks, in Keras's order."""

import math
from collections.abc import Generator
from contextlib import ExitStack
from dataclasses import asdict, replace
from operator import itemgetter
from typing import Any

import keras
import numpy as np

from hvdtrain import job as jobs
from hvdtrain.exchange.meter import Meter
from hvdtrain.horovod_api.fit_callbacks import Logs
from hvdtrain.job.sync import Request, SyncPriority, SyncResult
from hvdtrain.keras_client import running_fit
from hvdtrain.keras_client.data_read import DataRead
from hvdtrain.keras_client.description import describe_fit, wire_of
from hvdtrain.keras_client.epochs import Call, Epochs, take
from hvdtrain.keras_client.passes import Pass, Stepped
from hvdtrain.keras_client.resume.callback_state import as_json, from_json
from hvdtrain.keras_client.resume.first_step import FirstStep
from hvdtrain.keras_client.resume.identity import FitIdentity
from hvdtrain.keras_client.resume.ledger import Choice
from hvdtrain.keras_client.resume.progress import FitProgress
from hvdtrain.keras_client.resume.replay import read_again
from hvdtrain.keras_client.resume.second_look import refuse_another_fit
from hvdtrain.keras_client.scale_up import scale_up_state, scaled_rate
from hvdtrain.keras_client.scores import StepScores, losses_in, rate_of, scalars
from hvdtrain.keras_client.state import ModelState, average, sync_epoch_end
from hvdtrain.keras_client.validation import Validation
from hvdtrain.patches import fit_internals
from hvdtrain.patches.keras_classes import classes
from hvdtrain.patches.optimizer_internals import variables_of
from hvdtrain.patches.weights import only_variables
from hvdtrain.trainer.client import Evaluated, Position, Report, Snapshot, StepResult
from hvdtrain.trainer.run import Run
from hvdtrain.updates.optimizer import optimizers_of


class FitClient:
    """The loop's client for one `fit`.

    `state` is None for a script in Horovod's style, in which each rank runs Keras's own step.
    """

    saves_before_evaluating = False

    def __init__(
        self,
        model: keras.Model,
        state: ModelState | None,
        callbacks: keras.callbacks.CallbackList,
        data: Epochs,
        planned: range,
        validation: Validation | None,
        checks_replicas: bool,
    ) -> None:
        self.model, self.state, self.planned = model, state, planned
        self._callbacks, self._data = callbacks, data
        self._validation, self._checks = validation, checks_replicas
        self._job = job = jobs.current()
        self.replica, self.position, self._running = job.replica, Position(), job.fits[-1]
        self.progress = FitProgress(model, callbacks.callbacks, planned.start)
        self._held, self._epoch_logs = ExitStack(), _EpochLogs()
        #: Whether an epoch's steps are done but it is not yet validated, and whether the data have ended.
        self._awaits_validation = self._out_of_data = False
        self._last_logs: Logs = None
        self._run: Run | None = None
        self.identity: FitIdentity | None = None
        #: Summaries of the batches read so far, by data set. A rerun compares them if the data are streams.
        self.data_read = dict[str, DataRead]()
        #: The first step whose loss was not finite.
        self._bad_step: int | None = None
        self._has_diverged = False
        self._scores = StepScores(model)
        self._records = False
        self._choice = Choice(1, Position())
        self._pass: Pass | None = None
        #: What this rank asks of the others at the next step.
        self._request = Request.NONE
        #: How many of the traced training steps config.json describes so far.
        self._described_steps = 0

    @property
    def steps_taken(self) -> int:
        return self.position.step - self._choice.start.step

    def begin(self, run: Run | None, choice: Choice | None = None, *, finished: bool = False) -> None:
        """Start the fit, or resume it from the checkpoint that `run` has found.

        A fit that is trained again, because its stored weights were dropped, has a `choice` and no `run`.
        """
        model, state, progress, found = self.model, self.state, self.progress, run.found if run else None
        self._run, self._records = run, bool(run and run.options.writes_files)
        self._choice = choice = choice or Choice(1, Position())
        self.position = replace(choice.start)
        if state:
            state.begin_fit(found.info if found else None)
        self._running.resumed = found is not None
        if found or choice.is_dropped:
            progress.keep_logs(found.info if found else None, self._held, finished=finished or not found)
        self._callbacks.callbacks.append(self._epoch_logs)
        fit_internals.set_validation_epochs(model, None)
        model.make_train_function()
        fit_internals.begin_call(model, "train")
        self._callbacks.on_train_begin()
        self._job.synchronizer.sync("the first epoch of fit")
        # BackupAndRestore, on rank 0, may have found a backup.
        progress.epoch = self._job.script_world.broadcast(self._data.restored_epoch()) or progress.epoch
        self.position.epoch = progress.epoch
        if run:
            # Open the engine now: that is collective, and later rank 0 alone may ask for it.
            self.replica.engine  # noqa: B018
            self._reset_replica()
            progress.begin()
        if run and found:
            self._resume(run, found.info, finished=finished)

    def _resume(self, run: Run, info: dict[str, Any], *, finished: bool) -> None:
        model, progress, choice = self.model, self.progress, self._choice
        keeps_rates = any("learning_rate" in each for each in choice.accepted)
        progress.restore(run, self.layout(), self.state, keeps_rates=keeps_rates)
        step = choice.start.step + info["fit"]["step"]
        self.position = Position(**info["position"] | {"step": step, "epoch": progress.epoch})
        self._last_logs = from_json(progress.history[-1][1]) if progress.history else None
        self._resume_turns(info)
        if info["world_size"] == self._job.world.size and not info.get("diverged"):
            for name, read in self.data_read.items():
                read.expect(info["fit"]["read"].get(name))
        sample = read_again(self._data, self._validation, range(self.planned.start, progress.epoch))
        if first := sample and FirstStep(model, self.state, self._data.source, *sample):
            self._record_first_batch(first)
        progress.restore_callbacks()
        if finished:
            progress.complete_restore(first, trains=False)
            progress.restore_generators()
        elif first:  # The epoch's callbacks may still change what the step does, so it is traced again.
            model.train_function = None
            model.make_train_function()

    def _resume_turns(self, info: dict[str, Any]) -> None:
        """Convert the stored batch counts, which under `scale_up` depend on the number of ranks."""
        stored = info.get("scale_up") or {"ranks": 1, "extra": {}}
        now = self._job.world.size if self.state and self.state.options.scale_up else 1
        self.position.consumed = -(-self.position.consumed * stored["ranks"] // now)
        for name, optimizer in optimizers_of(self.model).items() if now > 1 or stored["ranks"] > 1 else ():
            scaled_rate(optimizer, ranks=now).resume(stored["ranks"], stored["extra"].get(name, 0))

    def _record_first_batch(self, first: FirstStep) -> None:
        """Add the first batch to the fit's identity, and refuse to resume if the stored fit was another."""
        if self.identity and not self.identity.has_seen_a_batch:
            with self._job.world.long_phase("the first step"):
                self.identity.see(first)
            self._refuse_another_fit()

    def _refuse_another_fit(self) -> None:
        if self._run and self.identity:
            refuse_another_fit(self._run, self.identity, self._choice, self.data_read)

    def batches(self) -> Generator[Call, None, None]:
        model, progress, done = self.model, self.progress, self.position.consumed
        if not done:
            model.reset_metrics()
        self._out_of_data, is_skipping = False, done > 0
        if progress.files:
            progress.files.begin_training()
        if self.state:
            self.state.mid_epoch = True
        calls = self._data.calls()
        self._callbacks.on_epoch_begin(progress.epoch)
        with ExitStack() as stack:
            if self.state:
                one_pass = Pass(model, self.state, "train", self._data.source, is_read=True)
                self._pass = stack.enter_context(one_pass)
            for call in calls:
                if call.first >= done:
                    if is_skipping:
                        is_skipping = False
                        self._end_skipping()
                    yield call
                    if model.stop_training or self._out_of_data:
                        break
                elif skipped := self._data.skip(call):
                    self._use_first_batch(call, skipped[0])
                    self._scores.of(progress.logs, 0)
                else:
                    break
        if is_skipping:
            self._end_skipping()
        self._data.end_epoch()
        if not self.state:
            self._job.world.pause_watchdog()
            self._job.synchronizer.sync("the end of an epoch's steps")
        self._awaits_validation = True

    def _use_first_batch(self, call: Call, batch: Any) -> None:
        """Use the first batch to complete the fit's identity, and to create the variables left to restore."""
        first = FirstStep(self.model, self.state, self._data.source, call, batch)
        self._record_first_batch(first)
        self.progress.complete_restore(first, mid_epoch=self.position.consumed > 0)

    def _end_skipping(self) -> None:
        """Restore the callbacks again, as a resume within an epoch has repeated their `on_epoch_begin`."""
        self._refuse_another_fit()
        self.progress.restore_callbacks()

    def step(self, batch: Call) -> StepResult | None:
        model, progress, call, stepped = self.model, self.progress, batch, None
        (first, last), *further = self._data.numbers_for_callbacks(call)
        self._callbacks.on_train_batch_begin(first)
        with self._data.reading():
            if progress.is_restoring or (self.identity and not self.identity.has_seen_a_batch):
                taken = take(call.batches, call.steps)
                self._use_first_batch(call, taken[0])
                call = call._replace(batches=iter(taken))
            self._running.in_first_step = not self.steps_taken
            if self._pass:
                stepped = self._pass.step(call, self._request, self.position.seconds)
            else:
                stepped = Stepped(model.train_function(call.batches))
        self._out_of_data = stepped is None
        if stepped is None:
            return None
        progress.logs = stepped.result
        self._callbacks.on_train_batch_end(last, progress.logs)
        # Under `scale_up` a step covers several batches. A callback that counts batches, for example to set
        # the learning rate, must see them all.
        for first, last in further:
            self._callbacks.on_train_batch_begin(first)
            self._callbacks.on_train_batch_end(last, progress.logs)
        return self.stepped(call.first, self._data.steps_in(call), stepped)

    def stepped(self, first: int, steps: int, stepped: Stepped) -> StepResult:
        state, model, examples = self.state, self.model, stepped.examples
        self.position.consumed = first + steps
        if state and stepped.requests is not None:  # The step's own sync has carried the requests.
            synced = SyncResult(True, stepped.requests, clock=stepped.chief_seconds)
            self._agree_on_stop(state, stepped.requests)
        else:
            synced = self._sync("a step's end, in fit")
        rate, scores = math.nan, {}
        if state and self._records:
            self.progress.batch_size = self.progress.batch_size or round(examples / steps)
            if self._job.world.is_chief:
                rate, scores = rate_of(model), self._scores.of(self.progress.logs, first)
            if self._run and len(state.summaries) > self._described_steps:
                self._described_steps = len(state.summaries)
                self._run.write_config(self)
        if self._run and not all(np.isfinite(each).all() for each in losses_in(self.progress.logs)):
            self._bad_step = self._bad_step or self.steps_taken + steps
        interrupted = Request.INTERRUPT in synced.requests
        return StepResult(
            steps, examples, rate, stepped.input_seconds, Report(scores, interrupted, synced.clock)
        )

    def evaluate(self) -> Evaluated | None:
        if not self._awaits_validation:
            return None
        self._awaits_validation, model, epoch = False, self.model, self.progress.epoch
        logs = sync_epoch_end(model, self.state, self.progress.logs)
        if self._validation and self._validation.is_due(epoch):
            is_interruptible = bool(self._run and self.state and not self.state.options.async_strategy)
            scores = self._validation.run(self._running, self._callbacks, is_interruptible=is_interruptible)
            logs |= {f"val_{name}": value for name, value in scores.items()}
        self._callbacks.on_epoch_end(epoch, logs)
        self._last_logs = logs
        if self._data.has_run_out:
            model.stop_training = True
        return self.end_epoch(self._epoch_logs.latest)

    def end_epoch(self, logs: Logs) -> Evaluated:
        model, progress, position = self.model, self.progress, self.position
        stop, self._request = Request.STOP if model.stop_training else self._request, Request.NONE
        requests = self._sync("the end of an epoch", stop).requests
        model.stop_training = progress.stopped = Request.STOP in requests
        progress.history.append((progress.epoch, as_json(logs)))
        progress.epoch, position.epoch, position.consumed = progress.epoch + 1, position.epoch + 1, 0
        scores = self._epoch_scores()
        score = scores.get("val_accuracy", -scores["val_loss"] if "val_loss" in scores else math.nan)
        # The ranks' logs may differ, but all must agree on which checkpoint is the best.
        score = self._job.script_world.broadcast(score) if self._run else math.nan
        return Evaluated(
            position.epoch, scores, None if math.isnan(score) else score, Request.INTERRUPT in requests
        )

    def end(self, *, has_diverged: bool = False) -> None:
        model, state = self.model, self.state
        self._has_diverged = has_diverged
        if self.progress.files:
            self.progress.files.end_training()
        if not self.progress.stopped or self._data.has_run_out:
            self._data.end()
        if isinstance(model.optimizer, classes("optimizers.Optimizer")) and self.planned.stop > 0:
            model.optimizer.finalize_variable_values(model.trainable_weights)
        if state and state.options.async_strategy:
            average(only_variables(model.weights))
        self._callbacks.on_train_end(logs=self._last_logs)
        # After this, rank 0's callbacks have written their files, which any rank may go on to read.
        self._job.synchronizer.sync("the end of fit")
        if not has_diverged:
            self.check_replicas()
        if state:
            state.mark_optimizers_synced(model)

    def close(self) -> None:
        """Clean up, whether the fit has finished or failed."""
        self._held.close()
        fit_internals.set_validation_epochs(self.model, None)
        # Discard the compression's residuals. A rerun skips this fit and would not have them, so a later fit
        # must not depend on them.
        self._reset_replica()
        if self.state:
            self.state.end_fit(self.model)

    def stop_reason(self) -> str | None:
        if self.progress.stopped:
            return "data" if self._data.has_run_out else "callback"
        return "epochs" if self.progress.epoch >= self.planned.stop else None

    def meters(self) -> list[Meter]:
        if not (self.state and self._records):
            return []
        strategies = self.replica.strategies_of(self.model.trainable_weights)
        return [self.state.meter, *(each.meter for each in strategies)]

    def check_replicas(self) -> None:
        if self._checks:
            running_fit.check_weights(self.model, "the replica check of fit")

    def check_finite(self) -> None:
        model = self.model
        slots = [variable for each in optimizers_of(model).values() for variable in variables_of(each)]
        step = min(filter(None, self._job.script_world.allgather(self._bad_step)), default=None)
        when = f"at step {step}" if step else f"by step {self.steps_taken}"
        self._job.everywhere(
            self.replica.check_finite,
            [*model.trainable_weights, *slots],
            f"{when}, in epoch {self.progress.epoch + bool(self.position.consumed)}",
            only_variables(model.non_trainable_weights),
        )
        self._bad_step = None

    def layout(self) -> dict[str, Any]:
        strategy = self.state and self.state.strategy
        return self.replica.layout(wire_of(self.model), strategy=strategy and str(strategy))

    def snapshot(self) -> Snapshot:
        snapshot = self.progress.snapshot(self.steps_taken, mid_epoch=self.position.consumed > 0)
        snapshot.info["scale_up"] = scale_up_state(optimizers_of(self.model))
        snapshot.info["fit"] |= {"start": asdict(self._choice.start), "outcome": self.outcome("killed")}
        snapshot.info["fit"]["read"] = {name: each.stored for name, each in self.data_read.items()}
        snapshot.info["identity"] = self.identity and self.identity.stored
        return snapshot

    def describe(self) -> dict[str, Any]:
        if not (self.state and self._records):
            return {"settings": {}, "world_size": self._job.world.size}
        settings = self.identity.settings if self.identity else {}
        return describe_fit(self.model, self.state, self.planned.stop, self.progress.batch_size, settings)

    def final_model(self) -> keras.Model:
        return self.model

    def summarize(self) -> dict[str, Any]:
        return self._last_scores() | {
            "fits": sorted([*self._choice.outcomes, self.outcome()], key=itemgetter("fit"))
        }

    def outcome(self, unless_ended: str = "signal") -> dict[str, Any]:
        """Return this fit's entry in the run's summary."""
        position, first = self.position, self._choice.start
        seconds, examples = position.seconds - first.seconds, position.examples - first.examples
        return {
            "fit": self._choice.number,
            "model": self.model.name,
            "stop_reason": "diverged" if self._has_diverged else self.stop_reason() or unless_ended,
            "steps": self.steps_taken,
            "epochs": len(self.progress.history),
            "seconds": seconds,
            "examples_per_second": examples / seconds if seconds > 0 else None,
            **self._last_scores(),
        }

    def _last_scores(self) -> dict[str, float | None]:
        return {name: value if math.isfinite(value) else None for name, value in self._epoch_scores().items()}

    def _reset_replica(self) -> None:
        self._job.clean_up(
            self.replica.reset_strategies, self._job.on_all_ranks(only_variables(self.model.weights))
        )

    def _sync(self, place: str, request: Request = Request.NONE) -> SyncResult:
        request |= Request.INTERRUPT if self._job.world.interrupted else Request.NONE
        return self._job.synchronizer.sync(place, request=request, clock=self.position.seconds)

    def _agree_on_stop(self, state: ModelState, requests: Request) -> None:
        """Stop at once if a callback has stopped all ranks.

        If it stopped only some, all stop a step later.
        """
        if Request.STOP in requests:
            self.model.stop_training = True
        elif self.model.stop_training and (
            state.options.async_strategy
            or not self._job.synchronizer.sync("stopping fit", priority=SyncPriority.EXPECTED).full
        ):
            self.model.stop_training, self._request = False, Request.STOP

    def _epoch_scores(self) -> dict[str, float]:
        scores = scalars(self.progress.history[-1][1] if self.progress.history else {})
        return {name if name.startswith("val_") else f"train_{name}": value for name, value in scores.items()}


class _EpochLogs(keras.callbacks.Callback):
    """Runs after all other callbacks, and so sees what they have added to an epoch's logs."""

    latest: Logs = None

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.latest = logs
