"""Which classes a model confuses, and the images about which it is most confidently wrong."""

from __future__ import annotations

import base64
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from hvdtrain.data import Examples
from hvdtrain.data.images import CorruptImage

WORST_KEPT = 24
_THUMBNAIL = (96, 96)


class Mistake(NamedTuple):
    probability: float
    example: int
    predicted: int


class ClassScore(NamedTuple):
    label: int
    examples: int
    #: Precision is None if the class was never predicted, and recall if the class has no examples.
    precision: float | None
    recall: float | None


@dataclass
class Mistakes:
    #: The count for each (true class, predicted class). It is sparse, as there may be a million classes.
    counts: Counter[tuple[int, int]] = field(default_factory=Counter)
    worst: list[Mistake] = field(default_factory=list)

    def add(
        self, examples: np.ndarray, labels: np.ndarray, predicted: np.ndarray, chances: np.ndarray
    ) -> None:
        wrong = (labels != predicted) & np.isfinite(chances)
        rows = zip(*(each[wrong].tolist() for each in (chances, examples, predicted)), strict=True)
        counts = Counter(zip(labels.tolist(), predicted.tolist(), strict=True))
        self.merge(Mistakes(counts, [Mistake(*row) for row in rows]))

    def merge(self, other: Mistakes) -> None:
        self.counts.update(other.counts)
        self.worst = sorted(self.worst + other.worst, key=lambda m: (-m.probability, m.example))[:WORST_KEPT]

    def by_class(self, classes: int) -> list[ClassScore]:
        actual, taken = np.zeros((2, classes), int)
        for (label, predicted), count in self.counts.items():
            actual[label] += count
            taken[predicted] += count
        rows = enumerate(zip(actual.tolist(), taken.tolist(), strict=True))
        return [
            ClassScore(i, a, *(self.counts[i, i] / n if n else None for n in (t, a))) for i, (a, t) in rows
        ]

    def confusions(self) -> list[tuple[int, int, int]]:
        """The true class, the predicted class and the count of each kind of mistake, commonest first."""
        wrong = [(*pair, count) for pair, count in self.counts.items() if pair[0] != pair[1]]
        return sorted(wrong, key=lambda row: (-row[2], row))

    def record(self, step: int, classes: Sequence[str], examples: Examples) -> dict[str, Any]:
        """Return the contents of mistakes.json, from which the report is drawn without the data set."""
        return {
            "step": step,
            "classes": list(classes),
            "counts": [[*pair, count] for pair, count in sorted(self.counts.items())],
            "worst": [
                {
                    "image": examples.name(each.example),
                    "label": int(examples.labels[each.example]),
                    "predicted": each.predicted,
                    "probability": each.probability,
                    "thumbnail": _thumbnail(examples, each.example),
                }
                for each in self.worst
            ],
        }


def _thumbnail(examples: Examples, example: int) -> str:
    """Return a JPEG in base 64, or "" if the image can no longer be read."""
    try:
        image, buffer = Image.fromarray(examples.pixels(example)), io.BytesIO()
    except CorruptImage:
        return ""
    image.thumbnail(_THUMBNAIL)
    image.save(buffer, "JPEG", quality=90)
    return base64.b64encode(buffer.getvalue()).decode()
