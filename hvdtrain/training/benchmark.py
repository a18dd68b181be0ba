"""Time the real training step, and then the same ranks with the exchange off."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.cluster import Devices, World
from hvdtrain.errors import HvdtrainError
from hvdtrain.exchange.engines import open_engine
from hvdtrain.training.backprop import Batch
from hvdtrain.training.models import heads
from hvdtrain.training.plan import Plan
from hvdtrain.training.position import Position
from hvdtrain.training.records import Span
from hvdtrain.training.replica import Replica
from hvdtrain.training.stepper import Stepper, batches_from


@dataclass(frozen=True)
class Timed:
    """The steps after the warm-up."""

    #: By the wall clock of the slowest rank.
    seconds: float
    steps: list[float]
    #: This rank's totals.
    bytes_sent: int
    exposed_seconds: float


def lone_step(
    model: keras.Model, plan: Plan, devices: Devices, ranks: int, batches: Iterator[Batch]
) -> Callable[[], float]:
    """One of `ranks` ranks' training step with the exchange off."""
    alone = Replica(model, plan, open_engine(World(), "mpi", devices), "none")
    # Told of the whole global batch, the step would make an extra pass to rescale for the missing examples.
    position = Position(consumed=plan.epoch_size - plan.global_batch // ranks)
    return lambda: alone.step(next(batches), position).totals.loss


class Benchmark:
    """Every method is collective. `warm` is called after the warm-up, and `row` after each timed step."""

    def __init__(self, replica: Replica, plan: Plan, devices: Devices, *, warmup: int, steps: int) -> None:
        self._replica, self._plan, self._devices = replica, plan, devices
        self._world, self._warmup, self._steps = replica.engine.world, warmup, steps
        self.spans: list[Span] = []

    def training(self, warm: Callable[[], None], row: Callable[[list[float], float], None]) -> Timed:
        position = Position()
        with closing(self._batches()) as batches:
            stepper = Stepper(self._replica, self._plan, position, batches)
            timed = self._time(lambda: stepper.step().loss, warm, row)
        self.spans = stepper.tracer.finish()
        if position.skipped > self._warmup + self._steps // 10:
            with self._world.agree():
                raise HvdtrainError(
                    f"{position.skipped} steps had non-finite gradients and made no update, so their times "
                    "mean little: give a lower --learning-rate"
                )
        return timed

    def without_exchange(self) -> Timed:
        with closing(self._batches()) as batches:
            return self._time(
                lone_step(self._replica.model, self._plan, self._devices, self._world.size, batches)
            )

    def forward_only(self, warm: Callable[[], None], row: Callable[[list[float], float], None]) -> Timed:
        @tf.function(jit_compile=self._plan.settings.xla, autograph=False)
        def loss(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
            logits = heads(self._replica.model, images, training=False)[0]
            return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))

        with closing(self._batches()) as batches:
            return self._time(lambda: float(loss(*next(batches)[:2])), warm, row)

    def _batches(self) -> Any:
        def batches() -> Iterator[Batch]:
            source = batches_from(self._plan, Position(), self._world.rank, self._world.size)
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
        world, meter = self._world, self._replica.strategy.meter
        with world.slow("warming up"):
            for _ in range(self._warmup):
                step()
        warm()
        world.barrier()
        sent, waited, times = meter.bytes_sent, meter.wait_seconds, []
        began = time.perf_counter()
        for _ in range(self._steps):
            world.beat("the benchmark")
            start = time.perf_counter()
            loss = step()
            times.append(time.perf_counter() - start)
            row(times, loss)
        seconds = max(world.allgather(time.perf_counter() - began))
        return Timed(seconds, times, meter.bytes_sent - sent, meter.wait_seconds - waited)
