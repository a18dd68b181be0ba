"""The commands' training step: backprop, then the replica's exchange and update, in one graph."""

from collections.abc import Mapping
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.checkpoint import State
from hvdtrain.data.pipeline import Batch
from hvdtrain.exchange.formats import WireFormat
from hvdtrain.parallel.replica import Replica, Sums, Update, frozen_weights, refresh_copies
from hvdtrain.parallel.tensorflow import ops
from hvdtrain.recipe_client.backprop import Backprop
from hvdtrain.recipe_client.models import weight_names
from hvdtrain.recipe_client.optimizers import Optimizer
from hvdtrain.recipe_client.plan import Plan
from hvdtrain.recipe_client.position import RecipePosition
from hvdtrain.recipe_client.schedule import learning_rate
from hvdtrain.trainer.settings import strategy_options


class Totals(NamedTuple):
    """The controls: sums over all ranks, which travel with the gradients."""

    examples: float
    loss: float
    right: float
    #: How many ranks were asked to stop.
    interrupts: float
    #: Rank 0's training time when the step began.
    clock: float
    #: The size of the global batch, corrupt images included.
    planned: float


class Outcome(NamedTuple):
    totals: Totals
    applied: bool
    #: The size of this step's global batch.
    examples: int
    rate: float
    #: When tracing, the times at which the forward and the backward pass ended.
    marks: list[float]


class TrainStep:
    def __init__(self, replica: Replica, model: keras.Model, plan: Plan, wire: WireFormat) -> None:
        self.replica, self.model, self.plan, self._world = replica, model, plan, replica.world
        self._backprop = Backprop(model, plan)
        settings, weights = plan.settings, self._backprop.weights
        decayed = [plan.recipe.decays(variable) for variable in self._backprop.variables]
        self._optimizer = optimizer = Optimizer(settings, weights, decayed)
        options = strategy_options(settings)
        self.strategy = replica.strategy(weights, wire, settings.strategy, len(Totals._fields), **options)
        self._local = optimizer.local(self.strategy.wire, self._world.size, self.strategy.needs_directions)

        self._statistics = _statistics(model)
        self._weights = dict(zip(weight_names(model), (each.value for each in model.weights), strict=True))
        self._variables = self._weights | {f"optimizer/{k}": v for k, v in optimizer.variables().items()}
        own = [*self._statistics, *(self._local.per_rank if self._local else ())]
        if not self.strategy.synchronous:
            own += [*weights, *optimizer.variables().values()]
        own_ids, weight_ids = set(map(id, own)), set(map(id, model.weights))
        self._per_rank = {name for name, variable in self._variables.items() if id(variable) in own_ids}
        prefix = self._local.residual_name if self._local else "residual"
        self._residuals = {f"{prefix}/{index}": weight for index, weight in enumerate(weights)}
        self._seeds = [variable.value for variable in model.variables if id(variable) not in weight_ids]
        self._graph = tf.function(self._step, autograph=False)

    def __call__(self, batch: Batch, position: RecipePosition) -> Outcome:
        """Take the step that follows `position`."""
        plan, world, settings = self.plan, self._world, self.plan.settings
        examples = min(plan.global_batch, plan.epoch_size - position.consumed)
        rate = learning_rate(settings, plan.rate_scale, position.epochs(plan.epoch_size))
        loss_scale = position.loss_scale if settings.precision == "mixed_float16" else 1.0
        uncompressed = position.examples < settings.distributed_after
        # In one array, because each argument and result of a tf.function costs time at every call.
        numbers = [examples, rate, loss_scale, uncompressed, world.interrupted, position.seconds]
        seeds = np.random.SeedSequence([settings.seed, position.step, world.rank])
        states = (seeds.generate_state(2 * len(self._seeds)) >> 2).astype(np.int64)
        applied, *rest = self._graph(batch, np.array(numbers, np.float32), states).numpy().tolist()
        count = len(Totals._fields)
        return Outcome(Totals(*rest[:count]), bool(applied), examples, rate, rest[count:])

    def _step(self, batch: Batch, numbers: tf.Tensor, seeds: tf.Tensor) -> tf.Tensor:
        examples, rate, loss_scale, uncompressed, interrupted, seconds = tf.unstack(numbers)
        for index, state in enumerate(self._seeds):
            state.assign(tf.cast(seeds[2 * index : 2 * index + 2], state.dtype))
        before = [tf.identity(statistic) for statistic in self._statistics]
        gradients, counts = self._backprop(batch, examples, loss_scale)
        ends = ([counts.loss], gradients) if self.plan.settings.timeline else ()
        marks = [_time_after(tensors, seconds) for tensors in ends]

        def apply(sums: Sums) -> None:
            tf.cond(sums.usable, lambda: self._apply(sums, rate), lambda: None)

        def undo() -> None:
            for statistic, value in zip(self._statistics, before, strict=True):
                statistic.assign(value)

        values, commit = self._local.propose(gradients) if self._local else (gradients, None)
        clock, planned = (seconds, examples) if self._world.is_chief else (0.0, 0.0)
        controls = Totals(*counts, interrupts=interrupted, clock=clock, planned=planned)._asdict()
        update = Update(values, apply, commit, undo if before else None)
        outcome = self.replica.step(self.strategy, update, controls, uncompressed > 0)
        totals = tf.cast([tf.cast(outcome.finite, tf.float32), *outcome.controls.values()], tf.float64)
        return tf.concat([totals, marks], axis=0)

    def _apply(self, sums: Sums, rate: tf.Tensor) -> None:
        values = sums.values
        if self._local:
            return self._optimizer.descend(values, rate, self._world.size)
        if self.strategy.synchronous:
            # How many images were corrupt is known only now. Most steps have none, and skip this pass.
            factor = sums.controls["planned"] / tf.maximum(sums.controls["examples"], 1.0)
            values = tf.cond(factor == 1.0, lambda: sums.values, lambda: [v * factor for v in sums.values])
        return self._optimizer.apply(values, rate)

    def state(self) -> State:
        state = self.replica.state(self._variables, self._residuals, self._per_rank)
        frozen, named = frozen_weights(self.model), zip(self._weights, self.model.weights, strict=True)
        state.frozen = {name for name, each in named if id(each) in frozen}
        return state

    def check_finite(self, step: int) -> None:
        trained = [*self.model.trainable_weights, *self._optimizer.variables().values()]
        self.replica.check_finite(trained, f"by step {step}", self._statistics)

    def load_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.replica.load_state(arrays, self._variables, self._residuals)
        refresh_copies(self.model)

    def weights(self) -> dict[str, np.ndarray]:
        return {name: np.asarray(weight) for name, weight in self._weights.items()}

    def consensus(self, *, fresh: bool) -> dict[str, np.ndarray]:
        """A copy of the model's weights that is the same on all ranks. Collective."""
        arrays, means = self.weights(), {}
        if not self.strategy.synchronous:
            names = {id(weight): name for name, weight in self._weights.items()}
            rows = zip(self._backprop.weights, self.strategy.mean(fresh=fresh), strict=True)
            means = {names[id(weight)]: mean for weight, mean in rows}
        others = {name: each for name, each in arrays.items() if name in self._per_rank and name not in means}
        return arrays | means | dict(self.replica.mean(others))

    def check(self, step: int) -> None:
        """Collective."""
        self.replica.check(
            [weight for name, weight in self._weights.items() if name not in self._per_rank],
            f"the replicas have drifted apart: at step {step} the weights of {{ranks}} differ from rank 0's. "
            "Suspect faulty memory, unlike processors, or a layer that changes its own trainable weights. "
            "Nothing was saved, and a rerun that asks for no restart resumes from the last checkpoint",
        )


def _statistics(model: keras.Model) -> list[tf.Variable]:
    """The weights that a forward pass updates, as batch norm does. Those of frozen layers stay put."""
    frozen = frozen_weights(model)
    moving = [each for each in model.non_trainable_weights if id(each) not in frozen]
    return [each.value for each in moving if each.dtype.startswith("float")]


def _time_after(tensors: list[tf.Tensor], scalar: tf.Tensor) -> tf.Tensor:
    # A GPU runs behind the host. Fetching a value that it computes after the tensors waits for them.
    with tf.control_dependencies(tensors):
        return ops.clock(tf.negative(scalar))
