"""One rank's copy of the model: its training step, and its state for a checkpoint."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.checkpoint import State
from hvdtrain.exchange import collectives
from hvdtrain.exchange.engines import Engine
from hvdtrain.exchange.strategies import StepInput, Strategy
from hvdtrain.exchange.strategies.allreduce import Allreduce
from hvdtrain.training.backprop import Backprop, Batch
from hvdtrain.training.models import checksum, weight_names
from hvdtrain.training.optimizers import Optimizer
from hvdtrain.training.plan import Plan
from hvdtrain.training.position import Position
from hvdtrain.training.schedule import learning_rate
from hvdtrain.training.settings import PARTIAL_SETTINGS, Settings


class Totals(NamedTuple):
    """Sums over all ranks. They travel with the gradients."""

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


class Replica:
    def __init__(self, model: keras.Model, plan: Plan, engine: Engine, wire: str) -> None:
        self.model, self.engine, self._plan, self._world = model, engine, plan, engine.world
        self._backprop = Backprop(model, plan)
        decayed = [plan.recipe.decays(variable) for variable in self._backprop.variables]
        self._optimizer = Optimizer(plan.settings, self._backprop.weights, decayed)
        self.strategy = _strategy(plan.settings, engine, self._optimizer, wire)
        self._statistics = _statistics(model)
        weights = set(map(id, model.weights))
        self._seeds = [variable.value for variable in model.variables if id(variable) not in weights]
        self._graph = tf.function(self._step, autograph=False)

    @property
    def layout(self) -> str:
        """Everything that per-rank state depends on."""
        hosts = self._world.hosts
        places = ",".join(str(hosts.index(host)) for host in hosts)
        return f"{self.engine.name} {self.strategy.wire} on hosts {places}"

    def step(self, batch: Batch, position: Position) -> Outcome:
        """Take the step that follows `position`."""
        plan, world, settings = self._plan, self._world, self._plan.settings
        examples = min(plan.global_batch, plan.epoch_size - position.consumed)
        rate = learning_rate(settings, plan.rate_scale, position.epochs(plan.epoch_size))
        loss_scale = position.loss_scale if settings.precision == "mixed_float16" else 1.0
        exact = position.examples(plan.epoch_size) < settings.distributed_after
        numbers = [examples, rate, loss_scale, exact, world.interrupted]
        numbers += [position.seconds, examples] if world.is_chief else [0, 0]
        seeds = np.random.SeedSequence([settings.seed, position.step, world.rank])
        states = (seeds.generate_state(2 * len(self._seeds)) >> 2).astype(np.int64)
        result = self._graph(Batch(*batch), np.array(numbers, np.float32), states).numpy().tolist()
        count = len(Totals._fields)
        return Outcome(Totals(*result[:count]), bool(result[count]), examples, rate, result[count + 1 :])

    def _step(self, batch: Batch, numbers: tf.Tensor, seeds: tf.Tensor) -> tf.Tensor:
        examples, rate, loss_scale, exact = tf.unstack(numbers[:4])
        for index, state in enumerate(self._seeds):
            state.assign(tf.cast(seeds[2 * index : 2 * index + 2], state.dtype))
        before = [tf.identity(statistic) for statistic in self._statistics]
        passed = self._backprop(batch, examples, loss_scale)
        marks = (
            [_time_after([passed.sums]), _time_after(passed.gradients)]
            if self._plan.settings.timeline
            else []
        )
        controls = tf.concat([passed.sums, numbers[4:]], axis=0)
        totals, applied, kept = self.strategy.update(
            StepInput(passed.gradients, controls, examples, rate, exact > 0)
        )

        def undo() -> None:
            for statistic, value in zip(self._statistics, before, strict=True):
                statistic.assign(value)

        tf.cond(kept, lambda: None, undo)
        return tf.concat([tf.cast(totals, tf.float64), [tf.cast(applied, tf.float64), *marks]], axis=0)

    def state(self) -> State:
        exact, portable = self.strategy.state()
        state = State(exact=exact, portable=portable)
        per_rank = self._per_rank()
        for name, variable in self._variables().items():
            (state.per_rank if id(variable) in per_rank else state.replicated)[name] = np.asarray(variable)
        return state

    def load_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, variable in self._variables().items():
            variable.assign(arrays[name])
        self.strategy.load_state(arrays)

    def consensus(self) -> dict[str, np.ndarray]:
        """A copy of the model's weights that is the same on all ranks. Collective."""
        named, per_rank = self._model_variables(), self._per_rank()
        arrays = {name: np.asarray(variable) for name, variable in named.items()}
        return {**arrays, **self.mean({name: arrays[name] for name in named if id(named[name]) in per_rank})}

    def checksum(self) -> str:
        """Of the weights that must be the same on all ranks."""
        per_rank = self._per_rank()
        return checksum([each for each in self._model_variables().values() if id(each) not in per_rank])

    def mean(self, arrays: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        """Average float arrays over the ranks, in one exchange. Collective."""
        if self._world.size == 1 or not arrays:
            return arrays
        flat = np.concatenate([array.ravel() for array in arrays.values()], dtype=np.float32)
        means = np.asarray(collectives.allreduce(self.engine, tf.constant(flat))) / np.float32(
            self._world.size
        )
        pieces = np.split(means, np.cumsum([math.prod(array.shape) for array in arrays.values()])[:-1])
        rows = zip(arrays.items(), pieces, strict=True)
        return {
            name: piece.reshape(array.shape).astype(array.dtype, copy=False) for (name, array), piece in rows
        }

    def _per_rank(self) -> set[int]:
        return set(map(id, [*self._statistics, *self.strategy.per_rank]))

    def _model_variables(self) -> dict[str, tf.Variable]:
        return dict(zip(weight_names(self.model), (each.value for each in self.model.weights), strict=True))

    def _variables(self) -> dict[str, tf.Variable]:
        slots = {f"optimizer/{name}": slot for name, slot in self._optimizer.variables().items()}
        return {**self._model_variables(), **slots}


def _strategy(settings: Settings, engine: Engine, rule: Optimizer, wire: str) -> Strategy:
    controls = len(Totals._fields)
    if settings.strategy == "allreduce" or engine.world.size == 1:
        return Allreduce(engine, rule, wire, controls)
    # Importing these loads MPI, which one process does without.
    from hvdtrain.exchange.engines.mpi import MpiEngine
    from hvdtrain.exchange.strategies.partial import Partial

    assert isinstance(engine, MpiEngine)
    options = {name: getattr(settings, name) for name in PARTIAL_SETTINGS}
    return Partial(engine.network, rule, wire, controls, **options)


def _statistics(model: keras.Model) -> list[tf.Variable]:
    """The weights that a forward pass updates, as batch norm does. Those of frozen layers stay put."""
    frozen = {
        id(weight) for layer in model._flatten_layers() if not layer.trainable for weight in layer.weights
    }
    moving = [each for each in model.non_trainable_weights if id(each) not in frozen]
    return [each.value for each in moving if each.dtype.startswith("float")]


def _time_after(tensors: list[tf.Tensor]) -> tf.Tensor:
    with tf.control_dependencies(tensors):
        return tf.timestamp()
