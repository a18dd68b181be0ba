"""Feeds the training step, and keeps the tallies. Training and the benchmark both use this."""

import logging
import math
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

from hvdtrain.data import check_corrupt_share
from hvdtrain.data.pipeline import Batch, training_batches
from hvdtrain.errors import Diverged
from hvdtrain.exchange.meter import Meter
from hvdtrain.parallel.tensorflow import transfers
from hvdtrain.recipe_client.backprop import training_transform
from hvdtrain.recipe_client.plan import RunPlan
from hvdtrain.recipe_client.position import RecipePosition, Tally
from hvdtrain.recipe_client.step import StepInput, TrainStep, TrainStepResult
from hvdtrain.recipe_client.tracing import Tracer
from hvdtrain.trainer.client import Report, StepResult

log = logging.getLogger(__name__)

#: The run fails after this many skipped steps in a row. That is enough for the loss scale of mixed_float16 to
#: fall from its first value to 1.
MOST_SKIPS = 20


def batches_from(plan: RunPlan, position: RecipePosition, rank: int, size: int) -> Any:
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


def step_inputs(
    train: TrainStep, position: RecipePosition, batches: Iterator[Batch]
) -> Generator[StepInput, None, None]:
    """The inputs of the steps from `position` on. Closing this closes the `batches`."""

    def made() -> Iterator[StepInput]:
        coming = replace(position)
        for batch in batches:
            coming.seconds = position.seconds
            yield (given := train.input_for(batch, coming))
            coming.step, coming.examples = coming.step + 1, coming.examples + given.examples
            coming.consume(given.examples, train.plan.epoch_size)

    with closing(batches):  # type: ignore[type-var]
        yield from transfers.ahead(map(transfers.to_device, made())) if train.runs_ahead else made()


class Stepper:
    def __init__(self, train: TrainStep, position: RecipePosition) -> None:
        self.replica, self.position = train.replica, position
        self.train, self._plan, self._world = train, train.plan, train.replica.world
        self._began_at = position.step
        if self._is_scaled():
            train.loss_scale.start_from(position.loss_scale, position.loss_scale_age)
        self.tracer = Tracer(self._world, train.plan.settings, train.strategy.meter)

    def meters(self) -> list[Meter]:
        return [self.train.strategy.meter]

    def step(self, batch: Iterator[StepInput]) -> StepResult:
        """Train on the iterator's next input."""
        number, opens_epoch = self.position.step + 1, self.position.consumed == 0
        self.tracer.before(number)
        began, given, fed = time.perf_counter(), next(batch), time.perf_counter()
        result = self.train(given)
        self.position.consume(given.examples, self._plan.epoch_size)
        is_late = self.train.runs_ahead and number > self._began_at + 1
        fetch = transfers.fetch_later(result).result if is_late else result.numpy

        def report() -> Report:
            outcome = TrainStepResult.of(fetch())
            self.tracer.after(number, began, fed, outcome.marks, time.perf_counter())
            self._tally(outcome, opens_epoch)
            self._note_skip(number, outcome)
            return self._report(number, outcome)

        return StepResult(1, given.examples, given.rate, fed - began, report if is_late else report())

    def _report(self, step: int, outcome: TrainStepResult) -> Report:
        totals = outcome.totals
        # Under an asynchronous strategy, the first steps' totals may not have arrived yet.
        count = max(totals.examples, 1) if totals.planned else math.nan
        scores = {
            "loss": totals.loss / count,
            "accuracy": totals.right / count,
            "skipped": int(not outcome.applied),
        }
        # Totals from before a resume may still carry the signal that stopped the run then.
        interrupted = totals.interrupts > 0 and step > self._began_at + self.train.strategy.lag
        return Report(scores, interrupted, totals.clock)

    def _tally(self, outcome: TrainStepResult, opens_epoch: bool) -> None:
        position, totals = self.position, outcome.totals
        if opens_epoch:
            position.tally = Tally()
        corrupt = round(totals.planned - totals.examples)
        counted = outcome.applied and math.isfinite(totals.loss)
        added = (
            Tally(totals.loss, totals.right, totals.examples, corrupt) if counted else Tally(corrupt=corrupt)
        )
        position.tally = Tally(*(old + new for old, new in zip(position.tally, added, strict=True)))
        position.corrupt += corrupt
        if corrupt:
            with self._world.raise_together():
                check_corrupt_share(round(position.tally.corrupt), self._plan.epoch_size)

    def _note_skip(self, step: int, outcome: TrainStepResult) -> None:
        position, skipped = self.position, not outcome.applied
        position.skipped += skipped
        if self._is_scaled():
            position.loss_scale, position.loss_scale_age = outcome.loss_scale, outcome.loss_scale_age
            if skipped and outcome.loss_scale_age:
                return  # This step began before the scale last changed, so its overflow does not count.
        position.skipped_in_a_row = position.skipped_in_a_row + 1 if skipped else 0
        if position.skipped_in_a_row == 1 and not self._is_scaled() and self._world.is_chief:
            log.warning(
                "step %d had a non-finite gradient, which was skipped", step - self.train.strategy.lag
            )
        if position.skipped_in_a_row >= MOST_SKIPS:
            self.fail_on_skips(step)

    def _is_scaled(self) -> bool:
        return self._plan.settings.precision == "mixed_float16"

    def fail_on_skips(self, step: int) -> None:
        """Raise `Diverged` for the steps that were skipped in a row. Collective."""
        with self._world.raise_together():
            raise Diverged(
                f"the last {self.position.skipped_in_a_row} steps, up to step {step}, all "
                "had non-finite gradients: the run has diverged. Try a lower --learning-rate or a longer "
                "--warmup-epochs. A rerun with those goes on from the last checkpoint"
            )
