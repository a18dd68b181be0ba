"""The commands' training step: backprop, then the replica's exchange and update, in one graph."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.checkpoint import State
from hvdtrain.data.pipeline import Batch
from hvdtrain.exchange.formats import WireFormat
from hvdtrain.parallel.replica import Replica, Sums, Update, frozen_weights, refresh_copies
from hvdtrain.parallel.tensorflow import ops, xla
from hvdtrain.recipe_client.backprop import Backprop, Passed
from hvdtrain.recipe_client.loss_scale import LossScale
from hvdtrain.recipe_client.models import weight_names
from hvdtrain.recipe_client.optimizers import Optimizer
from hvdtrain.recipe_client.plan import RunPlan
from hvdtrain.recipe_client.position import RecipePosition
from hvdtrain.recipe_client.schedule import learning_rate
from hvdtrain.trainer.settings import strategy_options


class Totals(NamedTuple):
    """The step's controls: scalars that travel with the gradients, and are summed over all ranks."""

    examples: float
    loss: float
    right: float
    #: How many ranks were asked to stop.
    interrupts: float
    #: Rank 0's training time when the step's input was made.
    clock: float
    #: The size of the global batch, corrupt images included.
    planned: float


class StepInput(NamedTuple):
    #: This rank's batch, the step's scalars in one array, and the seeds of the model's layers.
    tensors: tuple[Batch, tf.Tensor, tf.Tensor]
    #: The size of the global batch.
    examples: int
    rate: float
    uncompressed: bool


class TrainStepResult(NamedTuple):
    applied: bool
    #: The loss scale for the next step, and the number of steps since it last changed.
    loss_scale: float
    loss_scale_age: int
    totals: Totals
    #: When tracing, the times at which the forward and the backward pass ended.
    marks: list[float]

    @classmethod
    def of(cls, result: np.ndarray) -> "TrainStepResult":
        """Unpack the array that a `TrainStep` returns."""
        applied, scale, age, *rest = result.tolist()
        count = len(Totals._fields)
        return cls(bool(applied), scale, int(age), Totals(*rest[:count]), rest[count:])


class TrainStep:
    def __init__(self, replica: Replica, model: keras.Model, plan: RunPlan, wire: WireFormat) -> None:
        self.replica, self.model, self.plan, self._world = replica, model, plan, replica.world
        self._backprop = Backprop(model, plan)
        settings, weights = plan.settings, self._backprop.weights
        decayed = [plan.recipe.decays(variable) for variable in self._backprop.variables]
        self._optimizer = optimizer = Optimizer(settings, weights, decayed)
        options = strategy_options(settings)
        self.strategy = replica.strategy(weights, wire, settings.strategy, len(Totals._fields), **options)
        self._local = optimizer.local(self.strategy.wire, self._world.size, self.strategy.needs_directions)
        self.loss_scale = LossScale(self.strategy.lag)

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

        compiles_update = bool(settings.xla) and replica.engine.compiles
        self._update = (
            xla.compiled(self._exchange_and_update) if compiles_update else self._exchange_and_update
        )
        # The passes of an accumulating step differ in size, and a timeline reads the host's clock between
        # the pass and the update. Such a step is a few XLA programs in a row.
        is_one_program = compiles_update and settings.accumulate == 1 and not settings.timeline
        self.function = tf.function(self._step, jit_compile=is_one_program or None, autograph=False)
        #: The values of `uncompressed` for which the step has been traced.
        self._traced: set[bool] = set()
        #: Whether the next step should be queued while this one runs. On a CPU that gains nothing, but an
        #: engine that compiles then runs there just as it does on a GPU.
        self.runs_ahead = (compiles_update or "GPU" in weights[0].device) and not settings.timeline

    def input_for(self, batch: Batch, position: RecipePosition) -> StepInput:
        """Make the input of the step that follows `position`, in host memory."""
        plan, world, settings = self.plan, self._world, self.plan.settings
        examples = min(plan.global_batch, plan.epoch_size - position.consumed)
        rate = learning_rate(settings, plan.rate_scale, position.epochs(plan.epoch_size))
        seeds = np.random.SeedSequence([settings.seed, position.step, world.rank])
        with tf.device("CPU:0"):
            # The scalars share one array, because each argument of a tf.function costs time at every call.
            numbers = tf.constant(np.array([examples, rate, world.interrupted, position.seconds], np.float32))
            states = tf.constant((seeds.generate_state(2 * len(self._seeds)) >> 2).astype(np.int64))
            # TensorFlow would leave int32 labels on the host, and the step would have to wait for their copy.
            batch = batch._replace(labels=tf.cast(batch.labels, tf.int64))
        return StepInput(
            (batch, numbers, states), examples, rate, position.examples < settings.distributed_after
        )

    def __call__(self, given: StepInput) -> tf.Tensor:
        """Queue the step. Pass the result's value to `TrainStepResult.of` to unpack it."""
        is_new = given.uncompressed not in self._traced
        self._traced.add(given.uncompressed)
        with self._world.long_phase("compiling the step") if is_new else nullcontext():
            return self.function(*given.tensors, given.uncompressed)

    def _step(self, batch: Batch, numbers: tf.Tensor, seeds: tf.Tensor, uncompressed: bool) -> tf.Tensor:
        for index, state in enumerate(self._seeds):
            state.assign(tf.cast(seeds[2 * index : 2 * index + 2], state.dtype))
        before = [tf.identity(statistic) for statistic in self._statistics]
        passed = self._backprop(batch, numbers[0], self.loss_scale.scale.read_value())
        ends = ([passed.counts.loss], passed.gradients) if self.plan.settings.timeline else ()
        marks = [_time_after(tensors, numbers[0]) for tensors in ends]
        return tf.concat([self._update(passed, before, numbers, uncompressed), marks], axis=0)

    def _exchange_and_update(
        self, passed: Passed, before: list[tf.Tensor], numbers: tf.Tensor, uncompressed: bool
    ) -> tf.Tensor:
        """`before` has batch norm's statistics from before the pass, to restore if the step is skipped."""
        examples, rate, interrupted, seconds = tf.unstack(numbers)
        slots = list(self._optimizer.variables().values())

        def apply(sums: Sums) -> None:
            xla.only_if(sums.usable, lambda: self._apply(sums, rate), [*self._backprop.weights, *slots])

        def undo() -> None:
            for statistic, value in zip(self._statistics, before, strict=True):
                statistic.assign(value)

        values, commit = self._local.propose(passed.gradients) if self._local else (passed.gradients, None)
        clock, planned = (seconds, examples) if self._world.is_chief else (0.0, 0.0)
        controls = Totals(*passed.counts, interrupts=interrupted, clock=clock, planned=planned)._asdict()
        update = Update(values, apply, commit, undo if before else None, [*slots, *self._statistics])
        outcome = self.replica.step(self.strategy, update, controls, uncompressed)
        if self.plan.settings.precision == "mixed_float16":
            self.loss_scale.adjust(outcome.finite)
        head = [tf.cast(outcome.finite, tf.float32), self.loss_scale.scale, self.loss_scale.age]
        return tf.cast(tf.stack([*head, *outcome.controls.values()]), tf.float64)

    def _apply(self, sums: Sums, rate: tf.Tensor) -> None:
        values = sums.values
        if self._local:
            return self._optimizer.descend(values, rate, self._world.size)
        if self.strategy.synchronous:
            # Rescale for corrupt images, whose number is known only now. Most steps have none, and skip this.
            factor = sums.controls["planned"] / tf.maximum(sums.controls["examples"], 1.0)
            values = xla.choose(factor == 1.0, values, lambda: [each * factor for each in sums.values])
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
        """Raise if the weights that should be identical differ between the ranks. Collective."""
        self.replica.check(
            [weight for name, weight in self._weights.items() if name not in self._per_rank],
            f"the replicas have drifted apart: at step {step} the weights of {{ranks}} differ from rank 0's. "
            "Suspect faulty memory, unlike processors, or a layer that changes its own trainable weights. "
            "Nothing was saved, and a rerun that asks for no restart resumes from the last checkpoint",
        )


def _statistics(model: keras.Model) -> list[tf.Variable]:
    """The weights that a forward pass updates, as batch norm's does, except those of frozen layers."""
    frozen = frozen_weights(model)
    moving = [each for each in model.non_trainable_weights if id(each) not in frozen]
    return [each.value for each in moving if each.dtype.startswith("float")]


def _time_after(tensors: list[tf.Tensor], scalar: tf.Tensor) -> tf.Tensor:
    # A GPU runs behind the host. To wait for the tensors, fetch a value that the GPU computes after them.
    with tf.control_dependencies(tensors):
        return ops.clock(tf.negative(scalar))
