"""What `distribute` knows of one model, and how it keeps the model's replicas equal."""

import logging
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import keras
import numpy as np
import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.cluster.world import agreed
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.exchange.formats import FP32, WireFormat
from hvdtrain.exchange.meter import Meter
from hvdtrain.job import Job, drift
from hvdtrain.job.sync import describe
from hvdtrain.keras_client import running_fit
from hvdtrain.keras_client.replicas import copy_untracked_from_chief
from hvdtrain.parallel.replica import Replica
from hvdtrain.patches import fit_internals
from hvdtrain.patches.keras_classes import classes
from hvdtrain.patches.optimizer_internals import has_state
from hvdtrain.patches.weights import only_variables
from hvdtrain.sharing.step import average_variables
from hvdtrain.sharing.summary import Summary
from hvdtrain.trainer import tuning
from hvdtrain.trainer.run import RunOptions
from hvdtrain.trainer.settings import FTRL_NEEDS_ALLREDUCE, keyword
from hvdtrain.updates.gradients import GradientReducer
from hvdtrain.updates.optimizer import (
    OptimizerExchange,
    add_exchange,
    adopted_optimizers,
    build_optimizer,
    exchange_of,
    exchanges_of,
    innermost,
    optimizers_of,
    shared_state,
)

log = logging.getLogger(__name__)

#: From this many rows a rank, batch norm uses local statistics under `partial`, `local` and `scale_up`.
_ENOUGH_ROWS = 16


@dataclass(frozen=True)
class DistributeOptions:
    #: The format in which gradients travel, or None for `auto`.
    wire: WireFormat | None
    sharded: bool
    scale_up: bool
    balance: bool
    #: None unless the user has chosen.
    sync_batch_norm: bool | None
    #: The `name` and the options of an asynchronous strategy, or None for an allreduce.
    async_strategy: dict[str, Any] | None
    run: RunOptions | None

    def is_sharded(self, kind: str) -> bool:
        """Whether each rank has batches of its own for this kind of step."""
        return self.sharded or (self.scale_up and kind == "train")

    def is_async(self, kind: str) -> bool:
        """Whether the ranks may be at different steps of this kind."""
        return kind == "train" and bool(self.async_strategy)


class ModelState:
    """The state of one distributed model, which lasts across its calls of `fit`, `evaluate` and `predict`."""

    def __init__(self, job: Job, options: DistributeOptions) -> None:
        self.job, self.options = job, options
        #: Measures the time that training steps spend waiting at their syncs.
        self.meter = Meter()
        #: How well each training step that was traced is shared.
        self.summaries: list[Summary] = []
        #: The stored record of the run that this model's fit resumes. Its automatic choices are reused.
        self.earlier: dict[str, Any] | None = None
        #: The wire format. `auto` chooses it at the first step, and until then the optimizers' exchanges wait
        #: in `undecided`.
        self.wire = options.wire
        self.undecided: weakref.WeakSet[OptimizerExchange] = weakref.WeakSet()
        #: Whether batch norm takes the whole batch's statistics.
        self.syncs_batch_norm = options.sync_batch_norm is not False
        #: Under `balance`, the proportions in which the ranks share a training batch.
        self.slices: list[int] | None = None
        #: Whether the ranks' weights may differ, because user code has run since the last step.
        self.unchecked = True
        #: Whether an epoch is under way, and whether a step is.
        self.mid_epoch = self.is_stepping = False
        #: Whether this rank is in a call that the others have not made.
        self.runs_alone = False
        self._configured: weakref.WeakSet[OptimizerExchange] = weakref.WeakSet()
        self._equalized: weakref.WeakSet[keras.Optimizer] = weakref.WeakSet()

    def record(self, summary: Summary) -> None:
        self.summaries.append(summary)
        if self.options.run:
            summaries_by_folder()[self.options.run.folder].append(summary)

    def configure(self, options: DistributeOptions) -> None:
        self.options, self.slices = options, self.slices if options.balance else None
        self.wire, self.syncs_batch_norm = options.wire, options.sync_batch_norm is not False
        self._configured.clear()
        self.undecided.clear()

    @property
    def strategy(self) -> dict[str, Any] | None:
        """The strategy's options. `stand_in` defaults to its value in the resumed run, or else to True."""
        strategy = self.options.async_strategy
        if not strategy or strategy.get("stand_in", False) is not None:
            return strategy
        stored = self.earlier and self.earlier.get("settings", {}).get("stand_in", False)
        return strategy | {"stand_in": stored is None or stored}

    @property
    def may_use_own_statistics(self) -> bool:
        """Whether the user has left the choice of batch norm's statistics to us."""
        return self.options.sync_batch_norm is None

    def choose_statistics(self, own_rows: int) -> None:
        """Use local batch statistics under the options that already give up matching one machine."""
        if self.may_use_own_statistics and (self.options.async_strategy or self.options.scale_up):
            self.syncs_batch_norm = own_rows < _ENOUGH_ROWS

    def shares_steps_of(self, model: keras.Model) -> bool:
        """Whether to use our step function in place of Keras's.

        With a run folder, Keras 2 needs ours even on one rank, since its own cannot be given a chosen batch.
        """
        return self.job.shares_steps or bool(self.options.run and fit_internals.reads_in_its_graph(model))

    def begin_fit(self, earlier: dict[str, Any] | None) -> None:
        self.unchecked, self.earlier = True, earlier
        for exchange in self._configured:
            exchange.reducer = replace(exchange.reducer, async_strategy=self.strategy)
        if earlier and self.undecided and (wire := tuning.earlier_wire(earlier, keyword)):
            self.decide(wire)
            if self.may_use_own_statistics:
                self.syncs_batch_norm = earlier["settings"]["sync_batch_norm"]

    def end_fit(self, model: keras.Model) -> None:
        self.mid_epoch, self.unchecked = False, True
        if self.options.async_strategy:  # The step holds a strategy that has been discarded.
            model.train_function = None

    def wrap_optimizers(self, model: keras.Model) -> None:
        """Wrap each optimizer. An explicit `compression` overrides that of a wrapper which exists already."""
        for optimizer in optimizers_of(model).values():
            if self.options.async_strategy and isinstance(
                innermost(optimizer), classes("optimizers.Ftrl", "optimizers.legacy.Ftrl")
            ):
                raise agreed(InputError(FTRL_NEEDS_ALLREDUCE))
            exchange = exchange_of(optimizer) or add_exchange(optimizer, GradientReducer.plain())
            if exchange not in self._configured:
                self._configured.add(exchange)
                reducer, wire = exchange.reducer, self.options.wire
                if wire is None and jobs.is_distributed():
                    self.undecided.add(exchange)
                chosen = reducer.wire if wire in (None, FP32) else wire
                exchange.reducer = replace(reducer, wire=chosen, async_strategy=self.strategy)

    def decide(self, wire: WireFormat) -> None:
        for exchange in self.undecided:
            exchange.reducer = replace(exchange.reducer, wire=wire)
        self.undecided.clear()
        self.wire = wire

    def adopt(self, model: keras.Model, optimizer: keras.Optimizer) -> OptimizerExchange:
        """Return the exchange of an optimizer that the step applies, even if the model does not hold it."""
        if innermost(optimizer) not in map(innermost, optimizers_of(model).values()):
            adopted_optimizers().setdefault(model, []).append(optimizer)
        self.wrap_optimizers(model)
        running_fit.traced_with()[model] = list(map(weakref.ref, exchanges_of(model)))
        exchange = exchange_of(optimizer)
        assert exchange is not None
        return exchange

    def tape_reducer(self, model: keras.Model) -> GradientReducer:
        """Return the reducer for gradients that the step reads before it gives them to an optimizer."""
        reducers = (each.reducer for each in exchanges_of(model))
        return next(reducers, replace(GradientReducer.plain(), wire=self.wire or FP32)).for_a_tape()

    def equalize(self, model: keras.Model) -> bool:
        """Give every rank rank 0's model, and the state of an optimizer that is new here. Collective.

        Return whether the model's steps must be traced anew.
        """
        job, self.unchecked = self.job, False
        fresh = [each for each in optimizers_of(model).values() if each not in self._equalized]
        self.mark_optimizers_synced(model)
        if job.workers:  # The workers are sent whatever the script has changed, so they need no broadcast.
            return False
        if not job.has_resumed(model):
            _copy_from_chief(drift.shared(only_variables(model.weights)))
            for optimizer in fresh:
                if job.world.broadcast(has_state(optimizer)) and optimizer is model.optimizer and model.built:
                    build_optimizer(model)
                _copy_from_chief(shared_state(optimizer))
        job.synchronizer.sync("comparing the model's tables and seeds")
        return copy_untracked_from_chief(model)

    def mark_optimizers_synced(self, model: keras.Model) -> None:
        """Never broadcast these optimizers again: with low-bit codes, each rank has a state of its own."""
        self._equalized.update(optimizers_of(model).values())


#: The state of each distributed model, kept apart from it so that it saves as plain Keras.
model_states: Callable[[], WeakKeyDictionary[keras.Model, ModelState]] = jobs.per_job(WeakKeyDictionary)
#: How well the training steps are shared, for all the models that have one run folder.
summaries_by_folder: Callable[[], dict[str, list[Summary]]] = jobs.per_job(lambda: defaultdict(list))


def sync_epoch_end(model: keras.Model, state: ModelState | None, latest: Any) -> dict[str, Any]:
    """Give all ranks one model, the one that is validated and saved, and return the epoch's logs."""
    if not (state and jobs.is_distributed()):
        return dict(fit_internals.final_logs(model, latest))
    state.mid_epoch = False
    average(only_variables(model.non_trainable_weights))
    if not state.options.async_strategy:
        return dict(fit_internals.final_logs(model, latest))
    job = state.job
    job.everywhere(_average_the_strategies, job.replica, job.on_all_ranks(model.trainable_weights))
    average(model.trainable_weights)  # This covers the weights that no strategy manages.
    average_variables(job, fit_internals.metric_variables(model))
    results = model.get_metrics_result()
    everyone = job.script_world.allgather(fit_internals.plain_logs(model, latest))
    means = {name: np.mean([each[name] for each in everyone], axis=0) for name in everyone[0]}
    return fit_internals.plain_logs(model, {name: results.get(name, mean) for name, mean in means.items()})


def _average_the_strategies(replica: Replica, weights: list[Any]) -> None:
    for strategy in replica.strategies_of(weights):
        if not strategy.synchronous:
            strategy.average()


def is_any_stepping() -> bool:
    """Whether a step is running, or the ranks may be at different steps. It is then unsafe to sync."""
    states = model_states().values()
    return any(each.is_stepping or (each.mid_epoch and each.options.async_strategy) for each in states)


def average(weights: list[Any]) -> None:
    """Average the weights that differ between the ranks. Those that are not floats take rank 0's value."""
    job = jobs.current()
    if (weights := job.on_all_ranks(drift.shared(weights))) or not job.workers:
        job.everywhere(_average, weights)


def _average(weights: list[Any]) -> None:
    replica = _sync_over(weights)
    differing = replica.differing(weights)
    own = {str(i): each.numpy() for i, each in enumerate(differing) if tf.as_dtype(each.dtype).is_floating}
    if len(own) < len(differing):
        replica.copy_from_chief([each for i, each in enumerate(differing) if str(i) not in own])
    for key, mean in replica.mean(own).items():
        differing[int(key)].assign(mean)


def _copy_from_chief(variables: list[Any]) -> None:
    _sync_over(variables).copy_from_chief(variables)


def _sync_over(variables: list[Any]) -> Replica:
    jobs.current().synchronizer.sync(f"comparing the model's {describe(variables)}")
    return jobs.current().replica


def state_of(model: keras.Model) -> ModelState | None:
    """Return the model's state, or None if the model is not distributed.

    Under `hvdtrain run` every model is distributed, except in calls from other threads or child processes.
    """
    if not jobs.is_initialized():
        return None
    job = jobs.current()
    if job.script:
        if threading.current_thread() is not threading.main_thread() or os.getpid() != job.pid:
            return None
        if job.workers and job.workers.have_failed:
            if job.fits:  # A fit that is under way must end among the ranks with which it began.
                return None
            _go_on_alone(job)
        if model not in model_states():
            model_states()[model] = ModelState(job, job.script.options)
    return model_states().get(model)


def is_left_to_keras(model: keras.Model) -> bool:
    """Whether our hooks should do nothing. A script in Horovod's style needs them on all its models."""
    if not jobs.is_initialized():
        return True
    return bool(jobs.current().script) and not state_of(model)


def _go_on_alone(job: Job) -> None:
    """The script has caught an error in a step, which has left the workers waiting in a collective."""
    assert job.script
    if job.script.options.scale_up:  # One rank would take smaller batches, and so give other results.
        raise HvdtrainError("the other ranks cannot go on after the earlier error in a step")
    log.warning("the other ranks cannot go on after the error in a step, so rank 0 works alone")
    for model in model_states():
        model.train_function = model.test_function = model.predict_function = None
    model_states().clear()
    job.leave_workers()
