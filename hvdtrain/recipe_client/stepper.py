"""Feeds the training step, and keeps the tallies. Training and the benchmark both use this."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from hvdtrain.data import check_corrupt_share
from hvdtrain.data.pipeline import Batch, training_batches
from hvdtrain.errors import Diverged
from hvdtrain.exchange.meter import Meter
from hvdtrain.recipe_client.plan import Plan
from hvdtrain.recipe_client.position import RecipePosition, Tally
from hvdtrain.recipe_client.recipe import Recipe, Task
from hvdtrain.recipe_client.step import Outcome, TrainStep
from hvdtrain.recipe_client.tracing import Tracer
from hvdtrain.trainer.client import StepResult

log = logging.getLogger(__name__)

#: Enough for the loss scale of mixed_float16 to fall from its first value to 1.
MOST_SKIPS = 20
_LOSS_SCALE_PATIENCE = 2000


def training_transform(recipe: Recipe, task: Task) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
    def transform(image: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        return recipe.augment(image, seed, task) if recipe.augment else recipe.preprocess(image, task)

    return transform


def batches_from(plan: Plan, position: RecipePosition, rank: int, size: int) -> Any:
    """An endless iterator of batches, which the caller closes."""
    return training_batches(
        plan.dataset.train,
        training_transform(plan.recipe, plan.task),
        rank=rank,
        size=size,
        global_batch=plan.global_batch,
        seed=plan.settings.seed,
        epoch=position.epoch,
        consumed=position.consumed,
        epoch_size=plan.epoch_size,
        slices=plan.slices,
    )


class Stepper:
    def __init__(self, train: TrainStep, position: RecipePosition) -> None:
        self.replica, self.position = train.replica, position
        self._train, self._plan, self._world = train, train.plan, train.replica.world
        self._began_at = position.step
        self.tracer = Tracer(self._world, train.plan.settings, train.strategy.meter)

    def meters(self) -> list[Meter]:
        return [self._train.strategy.meter]

    def step(self, batch: Iterator[Batch]) -> StepResult:
        """Train on the iterator's next batch."""
        number = self.position.step + 1
        self.tracer.before(number)
        began, rows, fed = time.perf_counter(), next(batch), time.perf_counter()
        outcome = self._train(rows, self.position)
        self.tracer.after(number, began, fed, outcome.marks, time.perf_counter())
        self._tally(outcome)
        self._note_skip(number, not outcome.applied)
        totals = outcome.totals
        count = max(totals.examples, 1) if totals.planned else math.nan  # the first totals may be under way
        return StepResult(
            steps=1,
            examples=outcome.examples,
            rate=outcome.rate,
            scores={
                "loss": totals.loss / count,
                "accuracy": totals.right / count,
                "skipped": int(not outcome.applied),
            },
            input_seconds=fed - began,
            # Totals from before a resume may still carry the signal that stopped the run then.
            interrupted=totals.interrupts > 0 and number > self._began_at + self._train.strategy.lag,
            clock=totals.clock,
        )

    def _tally(self, outcome: Outcome) -> None:
        position, totals = self.position, outcome.totals
        if position.consumed == 0:
            position.tally = Tally()
        corrupt = round(totals.planned - totals.examples)
        counted = outcome.applied and math.isfinite(totals.loss)
        added = (
            Tally(totals.loss, totals.right, totals.examples, corrupt) if counted else Tally(corrupt=corrupt)
        )
        position.tally = Tally(*(old + new for old, new in zip(position.tally, added, strict=True)))
        position.corrupt += corrupt
        position.consumed += outcome.examples
        if position.consumed == self._plan.epoch_size:
            position.epoch, position.consumed = position.epoch + 1, 0
        if corrupt:
            with self._world.raise_together():
                check_corrupt_share(round(position.tally.corrupt), self._plan.epoch_size)

    def _note_skip(self, step: int, skipped: bool) -> None:
        position, lag = self.position, self._train.strategy.lag
        position.skipped += skipped
        scaled = self._plan.settings.precision == "mixed_float16"
        position.loss_scale_age += scaled
        if scaled and skipped and position.loss_scale_age <= lag:
            return  # That step had left before the scale last changed.
        position.skipped_in_a_row = position.skipped_in_a_row + 1 if skipped else 0
        if scaled:
            if skipped or position.loss_scale_age >= _LOSS_SCALE_PATIENCE:
                position.loss_scale = max(1.0, position.loss_scale * (0.5 if skipped else 2))
                position.loss_scale_age = 0
        elif skipped and position.skipped_in_a_row == 1 and self._world.is_chief:
            log.warning("step %d had a non-finite gradient, which was skipped", step - lag)
        if position.skipped_in_a_row >= MOST_SKIPS:
            self.fail_on_skips(step)

    def fail_on_skips(self, step: int) -> None:
        """Collective."""
        with self._world.raise_together():
            raise Diverged(
                f"the last {self.position.skipped_in_a_row} steps, up to step {step}, all "
                "had non-finite gradients: the run has diverged. Try a lower --learning-rate or a longer "
                "--warmup-epochs. A rerun with those goes on from the last checkpoint"
            )
