"""Time the real training step, and then the same ranks with the exchange off."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.cluster import World
from hvdtrain.data import staged
from hvdtrain.data.pipeline import Batch
from hvdtrain.errors import HvdtrainError
from hvdtrain.exchange.formats import FP32
from hvdtrain.parallel.replica import Replica
from hvdtrain.parallel.tensorflow.base_engine import Engine
from hvdtrain.recipe_client.backprop import training_transform
from hvdtrain.recipe_client.models import heads
from hvdtrain.recipe_client.plan import RunPlan
from hvdtrain.recipe_client.position import RecipePosition
from hvdtrain.recipe_client.step import TrainStep
from hvdtrain.recipe_client.stepper import Stepper, batches_from, step_inputs
from hvdtrain.trainer.records import Span
from hvdtrain.trainer.timing import StepTimer


@dataclass(frozen=True)
class Timed:
    """The measurements of the steps after the warm-up."""

    #: The total time, by the wall clock of the slowest rank.
    seconds: float
    steps: list[float]
    #: This rank's totals.
    bytes_sent: int
    exposed_seconds: float


def step_without_exchange(model: keras.Model, plan: RunPlan, ranks: int) -> TrainStep:
    """Return the training step of one of `ranks` ranks, with the exchange off."""
    # The plan gets only this rank's share of the batch, or the step would count the other ranks' examples as
    # corrupt.
    settings = replace(plan.settings, timeline=None, profile=None)
    own = replace(plan, settings=settings, global_batch=max(plan.global_batch // ranks, 1))
    return TrainStep(Replica(World(), lambda: Engine(World(), "mpi")), model, own, FP32)


class Benchmark:
    """Every method is collective. `warm` is called after the warm-up, and `row` after each timed step."""

    def __init__(self, train: TrainStep, *, warmup: int, steps: int) -> None:
        self._train, self._plan = train, train.plan
        self._world, self._warmup, self._steps = train.replica.world, warmup, steps
        self.spans: list[Span] = []

    def training(self, warm: Callable[[], None], row: Callable[[list[float], float], None]) -> Timed:
        stepper = Stepper(self._train, position := RecipePosition())
        timed = self._time_training(stepper, warm, row)
        self.spans = stepper.tracer.finish()
        if position.skipped > self._warmup + self._steps // 10:
            with self._world.raise_together():
                raise HvdtrainError(
                    f"{position.skipped} steps had non-finite gradients and made no update, so their times "
                    "mean little: give a lower --learning-rate"
                )
        return timed

    def without_exchange(self) -> Timed:
        alone = step_without_exchange(self._train.model, self._plan, self._world.size)
        return self._time_training(Stepper(alone, RecipePosition()))

    def forward_only(self, warm: Callable[[], None], row: Callable[[list[float], float], None]) -> Timed:
        @tf.function(jit_compile=self._plan.settings.xla, autograph=False)
        def loss(images: Any, labels: tf.Tensor) -> tf.Tensor:
            images = staged.finish(training_transform(self._plan.recipe, self._plan.task), images)
            logits = heads(self._train.model, images, training=False)[0]
            return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))

        def steps(count: int) -> Iterator[tuple[float, float]]:
            for _ in range(count):
                began, value = time.perf_counter(), float(loss(*next(batches)[:2]))
                yield time.perf_counter() - began, value

        with closing(self._batches()) as batches:
            return self._time(steps, warm, row)

    def _time_training(self, stepper: Stepper, *callbacks: Any) -> Timed:
        timer = StepTimer(stepper)

        def steps(count: int) -> Iterator[tuple[float, float]]:
            for number in range(1, count + 1):
                records = timer.step(inputs) or []
                records += timer.finish() if number == count else []
                yield from ((each.step_seconds, each.scores["loss"]) for each in records)

        with closing(step_inputs(stepper.train, stepper.position, self._batches())) as inputs:
            return self._time(steps, *callbacks)

    def _batches(self) -> Any:
        def batches() -> Iterator[Batch]:
            source = batches_from(self._plan, RecipePosition(), self._world.rank, self._world.size)
            with closing(source):
                if self._plan.settings.dataset != "synthetic":
                    yield from source
                resident = tf.nest.map_structure(tf.identity, next(source))
            yield from itertools.repeat(resident)

        return batches()

    def _time(
        self,
        steps: Callable[[int], Iterator[tuple[float, float]]],
        warm: Callable[[], None] = lambda: None,
        row: Callable[[list[float], float], None] = lambda times, loss: None,
    ) -> Timed:
        """Time the steps. `steps(n)` takes n of them, and yields the seconds and the loss of each."""
        world, meter = self._world, self._train.strategy.meter
        with world.long_phase("warming up"):
            list(steps(self._warmup))
        warm()
        world.barrier()
        sent, waited, times = meter.bytes_sent, meter.wait_seconds, []
        began = time.perf_counter()
        for step_seconds, loss in steps(self._steps):
            world.heartbeat("the benchmark")
            times.append(step_seconds)
            row(times, loss)
        seconds = max(world.allgather(time.perf_counter() - began))
        return Timed(seconds, times, meter.bytes_sent - sent, meter.wait_seconds - waited)
