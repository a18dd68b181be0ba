"""Time the real training step, and then the same ranks with the exchange off."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, cast

import keras
import tensorflow as tf

from hvdtrain.cluster import World
from hvdtrain.data.pipeline import Batch
from hvdtrain.errors import HvdtrainError
from hvdtrain.exchange.formats import FP32
from hvdtrain.parallel.replica import Replica
from hvdtrain.parallel.tensorflow.base_engine import Engine
from hvdtrain.recipe_client.models import heads
from hvdtrain.recipe_client.plan import Plan
from hvdtrain.recipe_client.position import RecipePosition
from hvdtrain.recipe_client.step import TrainStep
from hvdtrain.recipe_client.stepper import Stepper, batches_from
from hvdtrain.trainer.records import Span, Step
from hvdtrain.trainer.timing import StepTimer


@dataclass(frozen=True)
class Timed:
    """The steps after the warm-up."""

    #: By the wall clock of the slowest rank.
    seconds: float
    steps: list[float]
    #: This rank's totals.
    bytes_sent: int
    exposed_seconds: float


def lone_step(model: keras.Model, plan: Plan, ranks: int, batches: Iterator[Batch]) -> Callable[[], float]:
    """One of `ranks` ranks' training step with the exchange off."""
    alone = TrainStep(Replica(World(), lambda: Engine(World(), "mpi")), model, plan, FP32)
    # An epoch's short last step. In a full one, the other ranks' examples would count as corrupt.
    position = RecipePosition(consumed=plan.epoch_size - plan.global_batch // ranks)
    return lambda: alone(next(batches), position).totals.loss


class Benchmark:
    """Every method is collective. `warm` is called after the warm-up, and `row` after each timed step."""

    def __init__(self, train: TrainStep, *, warmup: int, steps: int) -> None:
        self._train, self._plan = train, train.plan
        self._world, self._warmup, self._steps = train.replica.world, warmup, steps
        self.spans: list[Span] = []

    def training(self, warm: Callable[[], None], row: Callable[[list[float], float], None]) -> Timed:
        position = RecipePosition()
        with closing(self._batches()) as batches:
            timer = StepTimer(stepper := Stepper(self._train, position))
            timed = self._time(lambda: cast(Step, timer.step(batches)).scores["loss"], warm, row)
        self.spans = stepper.tracer.finish()
        if position.skipped > self._warmup + self._steps // 10:
            with self._world.raise_together():
                raise HvdtrainError(
                    f"{position.skipped} steps had non-finite gradients and made no update, so their times "
                    "mean little: give a lower --learning-rate"
                )
        return timed

    def without_exchange(self) -> Timed:
        with closing(self._batches()) as batches:
            return self._time(lone_step(self._train.model, self._plan, self._world.size, batches))

    def forward_only(self, warm: Callable[[], None], row: Callable[[list[float], float], None]) -> Timed:
        @tf.function(jit_compile=self._plan.settings.xla, autograph=False)
        def loss(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
            logits = heads(self._train.model, images, training=False)[0]
            return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))

        with closing(self._batches()) as batches:
            return self._time(lambda: float(loss(*next(batches)[:2])), warm, row)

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
        step: Callable[[], float],
        warm: Callable[[], None] = lambda: None,
        row: Callable[[list[float], float], None] = lambda times, loss: None,
    ) -> Timed:
        world, meter = self._world, self._train.strategy.meter
        with world.long_phase("warming up"):
            for _ in range(self._warmup):
                step()
        warm()
        world.barrier()
        sent, waited, times = meter.bytes_sent, meter.wait_seconds, []
        began = time.perf_counter()
        for _ in range(self._steps):
            world.heartbeat("the benchmark")
            start = time.perf_counter()
            loss = step()
            times.append(time.perf_counter() - start)
            row(times, loss)
        seconds = max(world.allgather(time.perf_counter() - began))
        return Timed(seconds, times, meter.bytes_sent - sent, meter.wait_seconds - waited)
