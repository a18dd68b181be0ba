"""A model's training, test or predict step as a `SharedStep`."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import keras
import tensorflow as tf

from hvdtrain.job import Job
from hvdtrain.job.tally import Mark, Sharing, tally
from hvdtrain.keras_client import tuning
from hvdtrain.keras_client.description import wire_of
from hvdtrain.keras_client.state import ModelState
from hvdtrain.parallel.fused_batch_norm import batch_norm_for_sharing
from hvdtrain.parallel.tensorflow.cpu_kernels import avoiding_slow_kernels
from hvdtrain.patches import compat, fit_internals, patching
from hvdtrain.patches.keras_classes import classes
from hvdtrain.sharing import Results, Shard, SharedStep, SharingOptions
from hvdtrain.sharing.batches import BatchSharder, Supply, concatenate, joined, rows_in, rows_of, whole_shard
from hvdtrain.sharing.delivery import whole_batch
from hvdtrain.sharing.markers import OWN_ROWS_SCOPE, WHOLE_BATCH_SCOPE
from hvdtrain.sharing.step import TimingRun
from hvdtrain.sharing.summary import Summary
from hvdtrain.trainer.settings import FEW_ROWS
from hvdtrain.updates import marking
from hvdtrain.updates.optimizer import exchanges_of
from hvdtrain.workers import CannotSend

log = logging.getLogger(__name__)


class Prepared(NamedTuple):
    """A batch that the ranks have agreed on, as the arguments of a `SharedStep`."""

    shard: Shard
    results: Results
    spec: Any

    @property
    def rows(self) -> int:
        """The number of examples on all ranks together."""
        shard = self.shard
        return shard.edges[-1] if shard.is_unjoined or any(shard.multiples) else rows_in(shard.own)


_functions: WeakKeyDictionary[ModelState, WeakValueDictionary[str, "StepFunction"]] = WeakKeyDictionary()


def functions_of(state: ModelState) -> WeakValueDictionary[str, "StepFunction"]:
    """A model's functions, by the kind of step. The model's own attributes keep them alive."""
    if state not in _functions:
        _functions[state] = WeakValueDictionary()
    return _functions[state]


def overrides(thing: Any, method: str, base: str = "Model") -> bool:
    """Whether `thing` overrides this method of the Keras class named `base`."""
    function = getattr(getattr(thing, method), "__func__", None)
    return all(function is not getattr(each, method) for each in classes(base))


def step_function(model: keras.Model, state: ModelState, kind: str) -> tuple["StepFunction | None", Callable]:
    """Return our step function, and the function that Keras would call, which may be a wrapper of ours."""
    name, is_wrapped = f"{kind}_function", overrides(model, f"make_{kind}_function")
    # Keras's own function is there if another thread has made it, or if the model was used before `init`.
    if kind not in functions_of(state) and state.shares_steps_of(model) and not is_wrapped:
        setattr(model, name, None)
    if getattr(model, name) is None:
        getattr(model, f"make_{name}")()
    function, outer = functions_of(state).get(kind), getattr(model, name)
    # A wrapper that is a tf.function accepts only Keras's own iterator, and not our prepared batches.
    is_wrapped &= not isinstance(outer, tf.types.experimental.PolymorphicFunction)
    return function if is_wrapped or function in getattr(outer, "args", ()) else None, outer


class StepFunction:
    """Runs one kind of step for one model. It is rebuilt whenever Keras's own is, as after `compile`."""

    def __init__(self, model: keras.Model, state: ModelState, kind: str) -> None:
        self._job: Job = state.job
        self._model, self._state, self._kind = model, state, kind
        self._step = fit_internals.keras_step(model, kind)
        self.is_eager = model.run_eagerly or tf.config.functions_run_eagerly()
        #: What runs on a whole batch, where the step is not shared.
        self._unshared = self._step
        if not self.is_eager:
            self._unshared = tf.function(
                self._step, reduce_retracing=True, jit_compile=bool(model.jit_compile)
            )
        self.is_shared = not self.is_eager
        #: Whether a test step returns only the metrics. If so, even its last batch need not combine the logs.
        self.logs_only_metrics = False
        #: Whether the step can run on the ranks' own batches joined into one, and whether that was tried.
        self._can_join, self._has_tried_joining = True, False
        self._has_run = False
        self._name = f"{model.name}'s {kind} step"
        #: The fraction of the work that the latest trace divides, and whether the latest call had to trace.
        self._work, self._has_traced = 0.0, False
        self._sharing: Sharing | None = None
        self._renew()

    def run(self, batches: Sequence[Prepared]) -> Any:
        with patching.replaced(self._state, "is_stepping", True):
            results = self._run_each(batches)
        return concatenate(results) if self._kind == "predict" and len(results) > 1 else results[-1]

    def count(self, began: Mark, input_seconds: float = 0.0, *, is_input_shared: bool = False) -> None:
        """Report a call that has just ended to the tally."""
        if self._has_traced or not self._sharing:
            wire = wire_of(self._model) if self._kind == "train" else None
            self._sharing = Sharing(self._name, self._work if self.is_shared else 0.0, wire)
        tally().count(
            began,
            self._sharing,
            input_seconds=input_seconds,
            is_input_shared=is_input_shared,
            traced=self._has_traced,
        )
        self._has_traced = False

    @property
    def draws(self) -> list[Any]:
        return self._shared.draws

    def resume_draws(self, draws: list[Any]) -> None:
        self._shared.resume_draws(draws)

    def flush(self) -> None:
        self._shared.flush()

    def cut(self, batch: Any) -> Shard:
        """Return this rank's shard of a batch. Any thread may call this."""
        return self._cutter(batch) if self.is_shared else whole_shard(self._job.world, batch)

    def send_ahead(self, shard: Shard) -> Shard:
        return self._shared.send_ahead(shard) if self.is_shared and self._is_worth_sharing(shard) else shard

    def only_own_rows(self, shard: Shard, *, is_augmented: bool) -> Shard:
        """Stop a shard from using its copy of the other ranks' rows, which differs from theirs.

        Collective.
        """
        leaves = zip(tf.nest.flatten(shard.own), shard.multiples, strict=True)
        if is_augmented and any(rows_of(leaf) is not None and not multiple for leaf, multiple in leaves):
            return self.cut(self._job.world.broadcast(shard.whole))
        return shard._replace(whole=None) if any(shard.multiples) else shard

    def join(self, own: Any, described: Sequence[tuple[int, str | None]], everyone: Any = None) -> Shard:
        """Join the ranks' own batches into one. `described` has each one's row count and row shapes.

        If this rank already has all the batches, in `everyone`, nothing needs to be sent.
        """
        world, counts = self._job.world, [rows for rows, _ in described]
        shapes, leaves = {shape for rows, shape in described if rows}, tf.nest.flatten(own)
        edges = tuple(sum(counts[:rank]) for rank in range(world.size + 1))
        if len(shapes) > 1 or None in shapes or not self._can_join:
            if world.is_chief and self._job.is_first_warning("batches that stand alone"):
                log.warning(
                    "the ranks' batches cannot be joined, so each rank runs the step on its own batch, and "
                    "the gradients are averaged"
                )
            return Shard(edges, (0,) * len(leaves), own, is_unjoined=True)
        if all(counts) and self.is_shared and all(x is None or isinstance(x, tf.Tensor) for x in leaves):
            return Shard(edges, tuple(int(x is not None and x.shape.rank > 0) for x in leaves), own)
        return self.cut(
            concatenate(everyone) if everyone else joined(world, own if counts[world.rank] else None)
        )

    def is_ready(self, shard: Shard, results: Results) -> bool:
        """Whether the step can run with no collective before it. The answer is the same on every rank."""
        if self._state.unchecked or not self._has_run:
            return False
        return self.is_eager or shard.is_unjoined or self._shared.is_prepared(shard, results)

    def get_ready(self, shard: Shard, spec: Any) -> Shard:
        """Give the ranks one model, and trace the step. Return the shard, perhaps cut anew. Collective."""
        model, state = self._model, self._state
        if self._has_run and not state.unchecked and (shard.is_unjoined or self._shared.has_traced(shard)):
            return shard
        if not self._is_worth_sharing(shard):
            return shard
        with self._job.world.long_phase("the first step"), patching.replaced(state, "is_stepping", True):
            if state.unchecked and state.equalize(model):
                self._renew()
            if not self._has_run:
                shard = self._begin(shard)
            shard = self._trace(shard, spec)
            if self._kind == "train" and state.undecided and self.is_shared:
                with self._falling_back_to_rank_0():
                    shard = self._choose_format(shard, spec)
        self._has_run = self._has_traced = True
        return shard

    def trace(self, batch: Prepared) -> Any:
        """Return the concrete function that plain Keras would run."""
        return self._shared.trace(batch.shard, batch.spec)

    def create_variables(self, batch: Prepared) -> None:
        """Create all the step's variables, including the compression's residuals. Collective.

        An eager step must run to create them, and so changes the weights.
        """
        if self.is_eager:
            self.run([batch])
            return
        with self._falling_back_to_rank_0():
            self._shared.prepare(*batch)

    def _run_each(self, batches: Sequence[Prepared]) -> list[Any]:
        """Run the step on each batch. The batches of one call differ only in their shards."""
        shards = [each.shard for each in batches]
        if self.is_shared and any(map(self._is_worth_sharing, shards)):
            with self._falling_back_to_rank_0():
                return self._shared.call_on_each(shards, batches[0].results, batches[0].spec)
        return list(map(self._run_unshared, shards))

    def _is_worth_sharing(self, shard: Shard) -> bool:
        """Rank 0 predicts a row or two faster alone, as when a script generates text token by token."""
        return not (self._job.workers and self._kind == "predict") or any(shard.multiples)

    @contextmanager
    def _falling_back_to_rank_0(self) -> Iterator[None]:
        """End the block if the workers cannot run the step. Rank 0 then runs it alone from here on."""
        try:
            yield
        except CannotSend as error:
            self.is_shared = False
            self._shared.flush()
            log.warning(
                "rank 0 runs %s's %s step alone, with no gain in speed, because %s",
                *(self._model.name, self._kind, error),
            )

    def _renew(self) -> None:
        """Discard the traces, because something that they captured has changed."""
        model, state, trains = self._model, self._state, self._kind == "train"
        options = SharingOptions(
            name=self._name,
            compiles=bool(model.jit_compile),
            waits=not state.options.is_async(self._kind),
            accumulators=lambda: fit_internals.metric_variables(model),
            tracing=self._tracing,
            on_summary=self._note_summary,
        )
        self._shared = SharedStep(self._job, self._step, options)
        self._cutter = BatchSharder(self._job.world, state.slices if trains else None)

    def _note_summary(self, summary: Summary) -> None:
        self._work, self._has_traced = summary.work, True
        if self._kind == "train":
            self._state.record(summary)

    def _begin(self, shard: Shard) -> Shard:
        """Make the choices, and give the warnings, that depend on the first batch."""
        model, state, world = self._model, self._state, self._job.world
        if self.is_eager and world.is_chief and self._job.is_first_warning(f"eager {model.name}"):
            who = "rank 0" if self._job.workers else "every rank"
            log.warning(
                "%s runs eagerly, so %s computes all of its steps, with no gain in speed", model.name, who
            )
        if self._kind != "train" or self.is_eager:
            return shard
        rows = Prepared(shard, Results.WHOLE, None).rows
        state.choose_statistics(rows // world.size)
        cure = "--scale-up" if self._job.script else "scale_up=True"
        can_scale_up = world.is_chief and not state.options.is_sharded(self._kind)
        if can_scale_up and rows < world.size and self._job.is_first_warning("too few rows"):
            log.warning(
                "a batch has fewer rows (%d) than there are ranks, so they have nothing to share. %s gives "
                "each a whole batch",
                *(rows, cure),
            )
        elif can_scale_up and world.size > 3 and 0 < rows // world.size < FEW_ROWS:
            log.info(
                "each rank has only %d of a batch's %d rows. %s gives each a whole batch",
                rows // world.size,
                rows,
                cure,
            )
        if state.options.balance and not state.slices:
            whole = whole_batch(self._job, shard)
            state.slices = tuning.choose_slices(self._job, model, state.earlier, whole)
            self._cutter = BatchSharder(world, state.slices)
            return self.cut(whole)._replace(supply=Supply(shard.supply.are_cacheable))
        return shard

    def _trace(self, shard: Shard, spec: Any) -> Shard:
        model, state = self._model, self._state
        if not self.is_shared:
            return shard
        known = len(model.variables), len(exchanges_of(model))
        if state.options.is_sharded(self._kind) and any(shard.multiples) and not self._has_tried_joining:
            shard = self._try_joining(shard)
        trace = self._shared.trace(shard, spec)
        # The trace may have created weights, which differ between the ranks, or found more optimizers.
        if (len(model.variables), len(exchanges_of(model))) != known and state.equalize(model):
            self._renew()
        if self._kind == "test" and isinstance(trace.structured_outputs, dict):
            self.logs_only_metrics = trace.structured_outputs.keys() == model.get_metrics_result().keys()
        return shard

    def _try_joining(self, shard: Shard) -> Shard:
        """Try to trace the step on the joined batch. If that fails, each rank steps on its own batch.

        It fails if the step is written for a fixed batch size, as a stateful RNN's is.
        """
        self._has_tried_joining = True
        alone = shard._replace(multiples=(0,) * len(shard.multiples), whole=None, is_unjoined=True)
        # A trace that failed would leave the weights that it has created with no values.
        if not all(layer.built for layer in compat.layers_of(self._model)):
            self._shared.trace(alone)
        try:
            self._shared.trace(shard)
        except (ValueError, TypeError):
            self._can_join = False
        return shard if self._can_join else alone

    def _choose_format(self, shard: Shard, spec: Any) -> Shard:
        def backprop() -> TimingRun:
            return self._shared.rehearsal(shard, Results.GRADIENTS, spec)

        tuning.choose_format(self._job, self._model, self._state, backprop, self._renew)
        return self._trace(shard, spec)

    @contextmanager
    def _tracing(self, shard: Shard) -> Iterator[None]:
        model, state = self._model, self._state

        def scope_of(layer: keras.layers.BatchNormalization) -> str:
            return WHOLE_BATCH_SCOPE if state.syncs_batch_norm or layer.synchronized else OWN_ROWS_SCOPE

        key = state.wire, str(state.strategy), state.syncs_batch_norm, shard.is_unjoined
        trace = marking.SharedTrace(
            partial(state.adopt, model), partial(state.tape_reducer, model), shard.is_unjoined, key
        )
        has_single_rows = any(shard.multiples) and shard.edges[-1] < 2 * self._job.world.size
        with ExitStack() as stack:
            stack.enter_context(marking.tracing(trace))
            stack.enter_context(batch_norm_for_sharing(model, scope_of))
            stack.enter_context(avoiding_slow_kernels(single_rows=has_single_rows))
            yield

    def _run_unshared(self, shard: Shard) -> Any:
        """Run the step on a whole batch. If all ranks do, they still exchange gradients to stay identical."""
        if self._job.workers:
            batches = shard.supply.batches if shard.is_unjoined else [whole_batch(self._job, shard)]
            return list(map(self._unshared, batches))[-1]
        count, result = len(self._model.variables), self._step(shard.own)
        # The step has created weights, which differ between the ranks.
        if len(self._model.variables) != count:
            self._state.equalize(self._model)
        return result
