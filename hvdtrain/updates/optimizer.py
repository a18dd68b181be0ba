"""Makes a Keras optimizer average the ranks' gradients before it clips and applies them."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import keras
import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.job.collectives import Min, allreduce
from hvdtrain.parallel.tensorflow import xla
from hvdtrain.parallel.tensorflow.accumulation import Accumulator
from hvdtrain.parallel.tensorflow.ops import all_finite
from hvdtrain.patches import optimizer_internals, patching, probes
from hvdtrain.patches.keras_classes import classes
from hvdtrain.patches.optimizer_internals import build
from hvdtrain.sharing.markers import Piggyback, is_marking
from hvdtrain.updates import local_optimizer, stale_traces, taped
from hvdtrain.updates.fused_adam import fused
from hvdtrain.updates.gradients import GradientReducer, scaled

_ATTRIBUTE = "_hvdtrain_exchange"

#: Every optimizer that has made an update, wrapped or not, numbered in the order of their first updates.
used_optimizers: Callable[[], WeakKeyDictionary[keras.Optimizer, int]] = jobs.per_job(WeakKeyDictionary)
_optimizer_numbers: Callable[[], Iterator[int]] = jobs.per_job(itertools.count)
#: For each model, the optimizers that its step applies although they are not its attributes.
adopted_optimizers: Callable[[], WeakKeyDictionary[keras.Model, list[keras.Optimizer]]] = jobs.per_job(
    WeakKeyDictionary
)


def add_exchange(
    optimizer: keras.Optimizer, reducer: GradientReducer, passes: int = 1, average_passes: bool = False
) -> "OptimizerExchange":
    """Make `optimizer` exchange its gradients, once in `passes` calls, before it clips and applies them."""
    probes.check(probes.STEP_PROBES | probes.SCRIPT_PROBES)
    inner = innermost(optimizer)
    exchange = OptimizerExchange(reducer, passes, average_passes)
    setattr(inner, _ATTRIBUTE, exchange)
    if isinstance(inner, keras.Optimizer):  # The hook on Keras 2's classes finds the exchange by itself.
        inner.apply = partial(exchange.apply, _apply_of_the_class, inner)
    if optimizer_internals.overrides_apply(inner):
        inner.apply_gradients = partial(exchange.apply_gradients, inner)
    # As in Horovod, a learning-rate schedule counts passes, while `iterations`, and so Adam, counts updates.
    if passes > 1:
        updates = optimizer_internals.updates_of(inner)
        optimizer_internals.take_rate_from(
            inner, lambda: optimizer_internals.rate_at(inner, (updates + 1) * passes - 1)
        )
    inner.register_local_var = optimizer.register_local_var = reducer.register_local
    return exchange


def _apply_of_the_class(optimizer: keras.Optimizer, *arguments: Any) -> Any:
    """Look up `apply` only when it is called.

    The class's method has our hooks on it, which must not be pickled with a worker's copy of the optimizer.
    """
    return type(optimizer).apply(optimizer, *arguments)


def note_use(optimizer: keras.Optimizer) -> None:
    if not jobs.is_initialized():
        return
    job = jobs.current()
    if optimizer not in used_optimizers():
        used_optimizers()[optimizer] = next(_optimizer_numbers())
    if not (tf.executing_eagerly() or job.script or is_marking() or exchange_of(optimizer)):
        stale_traces.note_plain_update(innermost(optimizer))


def shared_state(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Return the optimizer's variables, without its slots for the weights that are registered as local."""
    skipped = set(map(id, optimizer_internals.slots_for(optimizer, jobs.current().local_ids)))
    return [each for each in optimizer_internals.variables_of(optimizer) if id(each) not in skipped]


def innermost(optimizer: keras.Optimizer) -> keras.Optimizer:
    """Return the optimizer inside a `LossScaleOptimizer`, or else the optimizer itself."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def exchange_of(optimizer: keras.Optimizer) -> "OptimizerExchange | None":
    return getattr(innermost(optimizer), _ATTRIBUTE, None)


def optimizer_classes() -> tuple[type, ...]:
    return classes("optimizers.Optimizer", "optimizers.legacy.Optimizer")


def optimizers_of(model: keras.Model) -> dict[str, keras.Optimizer]:
    """Return the model's optimizers by attribute name.

    They are `compile`'s and any others, such as a GAN's, including those in lists and dicts.
    """
    attributes, kinds = sorted(vars(model).items()), optimizer_classes()
    found = {name: value for name, value in attributes if isinstance(value, kinds)}
    for name, value in attributes:
        listed = enumerate(value if isinstance(value, list | tuple) else ())
        for key, member in value.items() if isinstance(value, dict) else listed:
            if isinstance(member, kinds) and member not in found.values():
                found[f"{name}[{key}]"] = member
    adopted = adopted_optimizers().get(model, []) if jobs.is_initialized() else []
    return found | {f"adopted[{index}]": each for index, each in enumerate(adopted)}


def build_optimizer(model: keras.Model) -> None:
    build(model.optimizer, model.trainable_variables)


def exchanges_of(model: keras.Model) -> list["OptimizerExchange"]:
    return list(filter(None, map(exchange_of, optimizers_of(model).values())))


class OptimizerExchange:
    """What `DistributedOptimizer` adds to an optimizer."""

    def __init__(self, reducer: GradientReducer, passes: int, average_passes: bool) -> None:
        self.reducer, self._passes, self._divisor = reducer, passes, passes if average_passes else 1
        #: Whether to compile the update with XLA. A step sets it if its pass is compiled apart from its
        #: exchange.
        self.compiles_update = False
        self._applying = False
        self._count: tf.Variable | None = None
        self._accumulator = Accumulator()

    @property
    def variables(self) -> list[tf.Variable]:
        """This rank's count and sums of the passes since the last update."""
        return [] if self._count is None else [self._count, *self._accumulator.totals.values()]

    def needs_own_gradients(self, optimizer: keras.Optimizer, variables: Sequence[Any]) -> bool:
        """Whether the update needs this rank's own gradients, and not just their sum."""
        rule = local_optimizer.local_rule_for(optimizer, self.reducer, variables)
        is_special = rule or self.reducer.async_strategy or self.reducer.local or self._passes > 1
        return bool(is_special) and jobs.is_distributed()

    def apply_terms(
        self,
        update: Callable,
        optimizer: Any,
        terms: list[Any],
        variables: list[Any],
        piggyback: Piggyback | None,
    ) -> None:
        """As `apply`, within a shared step. Without `piggyback`, the gradients have been summed already."""
        with (
            patching.replaced(self, "reducer", replace(self.reducer, piggyback=piggyback)),
            patching.replaced(self, "_applying", piggyback is None),
        ):
            self.apply(update, optimizer, terms, variables)

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(self, optimizer: keras.Optimizer, pairs: Any, *args: Any, **kwargs: Any) -> Any:
        """Exchange before a subclass's own `apply_gradients`, which may clip or forward the gradients."""

        def update(optimizer: keras.Optimizer, gradients: Sequence[Any], variables: Sequence[Any]) -> None:
            given = list(zip(gradients, variables, strict=True))
            type(optimizer).apply_gradients(optimizer, given, *args, **kwargs)

        pairs = list(pairs)
        self.apply(update, optimizer, [each for each, _ in pairs], [each for _, each in pairs])
        return optimizer_internals.result_of_apply(optimizer)

    @tf.autograph.experimental.do_not_convert
    def apply(
        self,
        update: Callable,
        optimizer: keras.Optimizer,
        grads: Sequence[Any],
        trainable_variables: Any = None,
    ) -> None:
        """Exchange the gradients, and give them to `update`, which is `optimizer`'s own `apply`."""
        # No exchange is needed in three cases: a LossScaleOptimizer calls its inner optimizer with gradients
        # that have been exchanged, a shared step marks them in Keras's own `apply`, or rank 0 is running
        # without its workers.
        is_done = self._applying or is_marking() or (jobs.is_initialized() and jobs.current().is_alone)
        if is_done or not len(grads) or (trainable_variables is None and not optimizer.built):
            update(optimizer, grads, trainable_variables)
            return
        given = trainable_variables
        variables = list(optimizer_internals.updated_variables(optimizer) if given is None else given)
        inner = innermost(optimizer)
        rule = jobs.is_distributed() and local_optimizer.local_rule_for(inner, self.reducer, variables)
        if inner is not optimizer and jobs.is_distributed() and (rule or self.reducer.async_strategy):
            # This exchange needs unscaled gradients, so it happens in the inner optimizer's call.
            update(optimizer, _nan_if_any_overflow(grads), variables)
            return

        def move_weights(gradients: Sequence[Any]) -> None:
            update(optimizer, gradients, variables)

        def update_with(gradients: Sequence[Any]) -> None:
            self._applying = True
            try:
                with fused(inner) if self.reducer.piggyback else nullcontext():
                    move = move_weights
                    # XLA would compile a sparse update again for every new number of rows.
                    is_dense = not any(isinstance(each, tf.IndexedSlices) for each in gradients)
                    if self.compiles_update and is_dense and not (rule or self.reducer.async_strategy):
                        build(optimizer, variables)
                        compiled, obstacle = xla.try_to_compile(move_weights, gradients)
                        move = move_weights if obstacle else compiled
                    move(gradients)
            finally:
                self._applying = False

        def exchange_and_update(gradients: Sequence[Any]) -> None:
            if rule:
                local_optimizer.step(rule, inner, self.reducer, gradients, variables, update_with)
            else:
                update_with(self.reducer(gradients, variables))

        def step(gradients: Sequence[Any]) -> None:
            reduced = taped.were_reduced(gradients, variables)
            if tf.is_symbolic_tensor(reduced):
                build(optimizer, variables)
            _cond(reduced, partial(update_with, gradients), partial(exchange_and_update, gradients))

        if self._passes == 1:
            step(grads)
            return
        build(optimizer, variables)
        if self._count is None:
            with tf.init_scope():
                self._count = tf.Variable(0, dtype=tf.int64, trainable=False)
        self._accumulator.add(variables, grads)

        def step_on_totals() -> None:
            totals = map(self._accumulator.take, variables)
            step([None if total is None else total / self._divisor for total in totals])

        tf.cond(self._count.assign_add(1) % self._passes == 0, step_on_totals, lambda: None)


def _nan_if_any_overflow(gradients: Sequence[Any]) -> list[Any]:
    """Make every rank's gradients NaN if any rank's are not finite."""
    dense = [None if each is None else tf.convert_to_tensor(each) for each in gradients]
    own = all_finite([tf.cast(each, tf.float32) for each in dense if each is not None])
    finite = allreduce(tf.cast(own, tf.int32), op=Min, name="the overflow check") > 0
    return [scaled(each, tf.where(finite, 1.0, math.nan)) for each in dense]


def _cond(condition: Any, yes: Callable[[], None], no: Callable[[], None]) -> None:
    """Like `tf.cond`, but add no branch to the graph if the condition is known.

    A branch would keep buckets from being sent while backprop is still running.
    """
    if tf.is_symbolic_tensor(condition):
        tf.cond(condition, yes, no)
    else:
        (yes if condition else no)()
