"""The learning rate: a pure function of the settings, the global batch and the examples seen."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hvdtrain.training.settings import Settings

_NUMBER = r"(?:\d+\.?\d*|\.\d+)"
_POWERS = {"linear": 1.0, "sqrt": 0.5, "none": 0.0}


def decay(schedule: str) -> Callable[[float, int], float]:
    """Turn a `--lr-schedule` into a factor, given the epochs done and the run's length."""
    if schedule == "constant":
        return lambda done, total: 1.0
    if schedule == "cosine":
        return lambda done, total: 0.5 * (1 + math.cos(math.pi * done / total))
    if re.fullmatch(rf"steps:{_NUMBER}%?(,{_NUMBER}%?)*", schedule):
        drops = schedule.removeprefix("steps:").split(",")
        return lambda done, total: 0.1 ** sum(done >= _epoch_of(drop, total) for drop in drops)
    found = re.fullmatch(rf"exponential:({_NUMBER})/({_NUMBER})", schedule)
    if found and 0 < float(found[1]) <= 1 and float(found[2]) > 0:
        factor, every = float(found[1]), float(found[2])
        return lambda done, total: factor ** (done // every)
    raise ValueError("expected constant, cosine, steps:30,60,80, steps:50%,75% or exponential:0.94/2")


def _epoch_of(drop: str, total: int) -> float:
    return float(drop[:-1]) * total / 100 if drop.endswith("%") else float(drop)


def parse_schedule(text: str) -> str:
    schedule = "".join(text.lower().split())
    decay(schedule)
    return schedule


def batch_scale(settings: Settings, global_batch: int, reference_batch: int) -> float:
    return float((global_batch / reference_batch) ** _POWERS[settings.scaling])


def learning_rate(settings: Settings, scale: float, epochs_done: float) -> float:
    """Ramp from the unscaled rate to the scaled one over the warm-up, as Goyal et al. do, and decay."""
    if epochs_done < settings.warmup_epochs and scale > 1:
        scale = 1 + (scale - 1) * epochs_done / settings.warmup_epochs
    return settings.learning_rate * scale * decay(settings.lr_schedule)(epochs_done, settings.epochs)
