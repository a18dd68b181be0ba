"""Keras's logs as the numbers in a run's tables."""

import math
from typing import Any

import keras
import numpy as np

from hvdtrain.horovod_api.fit_callbacks import Logs
from hvdtrain.keras_client.resume.callback_state import as_json
from hvdtrain.patches.keras_classes import classes


class StepScores:
    """Keras logs the epoch's running means. The tables have each step's own values, as a command's do."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._sums: dict[str, tuple[float, float]] = {}

    def of(self, logs: Logs, batch: int) -> dict[str, float]:
        scores, earlier, self._sums = scalars(logs), self._sums if batch else {}, {}
        for metric in (
            each for outer in self._model.metrics for each in getattr(outer, "metrics", None) or [outer]
        ):
            if isinstance(metric, classes("metrics.Mean")) and metric.name in scores:
                total, count = self._sums[metric.name] = (
                    float(metric.total.numpy()),
                    float(metric.count.numpy()),
                )
                total_before, count_before = earlier.get(metric.name, (0.0, 0.0))
                if count > count_before and math.isclose(total / count, scores[metric.name], rel_tol=1e-4):
                    scores[metric.name] = (total - total_before) / (count - count_before)
        return scores


def rate_of(model: keras.Model) -> float:
    """Return the learning rate, or NaN if there is no single one, as with an optimizer made of several."""
    try:
        return float(np.asarray(model.optimizer.learning_rate))
    except (AttributeError, TypeError, ValueError):
        return math.nan


def losses_in(logs: Any) -> list[np.ndarray]:
    return [
        np.asarray(value, np.float32)
        for name, value in (logs or {}).items()
        if "loss" in name and hasattr(value, "shape")
    ]


def scalars(logs: Logs) -> dict[str, float]:
    """A metric with a value for each class is recorded as their mean."""
    return {name: float(np.mean(value)) for name, value in as_json(logs).items() if np.size(value)}
