"""How far a run has come, and the rules that stop it."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from hvdtrain.trainer.client import Position
from hvdtrain.trainer.settings import Settings

FIRST_LOSS_SCALE = 2.0**15


@dataclass(frozen=True)
class Scores:
    val_examples: int
    val_loss: float
    val_accuracy: float
    val_top5_accuracy: float


class Tally(NamedTuple):
    """Sums over the current epoch."""

    loss: float = 0.0
    right: float = 0.0
    examples: float = 0.0
    corrupt: float = 0.0


@dataclass
class RecipePosition(Position):
    skipped: int = 0
    skipped_in_a_row: int = 0
    #: The loss scale of mixed_float16, and the number of steps since it last changed.
    loss_scale: float = FIRST_LOSS_SCALE
    loss_scale_age: int = 0
    corrupt: int = 0
    tally: Tally = Tally()  # noqa: RUF009
    scores: Scores | None = None

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "RecipePosition":
        scores = stored["scores"] and Scores(**stored["scores"])
        return cls(**{**stored, "tally": Tally(*stored["tally"]), "scores": scores})

    @property
    def current_scores(self) -> Scores | None:
        """The scores of the weights as they are now, if those were evaluated."""
        return self.scores if self.evaluated_step == self.step else None

    def consume(self, examples: int, epoch_size: int) -> None:
        self.consumed += examples
        if self.consumed == epoch_size:
            self.epoch, self.consumed = self.epoch + 1, 0

    def epochs(self, epoch_size: int) -> float:
        return self.epoch + self.consumed / epoch_size


def stop_reason(position: RecipePosition, settings: Settings) -> str | None:
    """The name of the setting that ends the run here, if one does."""
    scores = position.current_scores
    if position.epoch >= settings.epochs:
        return "epochs"
    if settings.target_accuracy and scores and scores.val_accuracy >= settings.target_accuracy:
        return "target_accuracy"
    if settings.max_steps and position.step >= settings.max_steps:
        return "max_steps"
    if settings.time_limit and position.clock >= settings.time_limit:
        return "time_limit"
    return None


def total_steps(position: RecipePosition, settings: Settings, epoch_size: int, global_batch: int) -> int:
    """The step at which the run ends, unless it meets its target or its time limit first."""
    this_epoch = math.ceil((epoch_size - position.consumed) / global_batch)
    later = (settings.epochs - position.epoch - 1) * math.ceil(epoch_size / global_batch)
    total = position.step + this_epoch + later
    return max(position.step, min(total, settings.max_steps or total))
