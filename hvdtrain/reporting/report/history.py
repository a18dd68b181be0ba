"""Reads a run's history from its folder. The run may still be going, or may have been killed."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.checkpoint import RunFolder, cloud
from hvdtrain.errors import InputError
from hvdtrain.reporting.tables import COMMAND_COLUMNS, SCRIPT_COLUMNS, read_rows

Columns = dict[str, np.ndarray]
ACTIVITIES = {
    "compute_seconds": "computing",
    "exchange_seconds": "exchange wait",
    "input_seconds": "input wait",
}
#: A script with more fits than this is shown as one run. Such fits are mostly the rounds of one loop.
_MOST_FITS = 100


@dataclass(frozen=True)
class History:
    name: str
    #: The summary's status, or else `running` or `killed`.
    status: str
    config: dict[str, Any]
    steps: Columns
    evaluations: Columns
    #: For each rank and its host, the seconds spent on each of `ACTIVITIES`.
    times: dict[tuple[int, str], np.ndarray]

    @property
    def speeds(self) -> np.ndarray:
        """The examples per second of each step."""
        return self.steps["examples_per_second" if self.is_script else "images_per_second"]

    def fits(self) -> list["History"]:
        """Split a script's history by fit, with steps and seconds counted from each fit's start."""
        numbers = np.unique(np.nan_to_num(self.steps["fit"], nan=1)).tolist() if self.is_script else []
        if not 1 < len(numbers) <= _MOST_FITS:
            return [self]
        fits, before = [], {"step": 0.0, "seconds": 0.0}
        for number in numbers:
            steps, evaluations = (_of_fit(each, number, before) for each in (self.steps, self.evaluations))
            status = self.status if number == numbers[-1] else "ended"
            name = f"{self.name}, fit {number:.0f}"
            fits.append(replace(self, name=name, status=status, steps=steps, evaluations=evaluations))
            before = {column: before[column] + steps[column][-1] for column in before}
        return fits

    @property
    def is_script(self) -> bool:
        return bool(self.config.get("script"))

    @property
    def metrics(self) -> list[str]:
        """The names of the metrics that the run has recorded, in training or in validation."""
        if not self.is_script:
            return ["accuracy", "loss"]
        trained = [name for name in self.steps if name not in SCRIPT_COLUMNS[0]]
        validated = [name.removeprefix("val_") for name in self.evaluations if name.startswith("val_")]
        return list(dict.fromkeys([*trained, *validated, "loss"]))


def read_history(name: str) -> History:
    folder = RunFolder(cloud.readable(name))
    if not folder.path.is_dir():
        raise InputError(f"{name} is not a folder")
    if not folder.is_ours():
        inside = sorted(str(path.parent) for path in folder.path.glob("*/config.json"))
        hint = f". Did you mean {' '.join(inside[:3])}?" if inside else ""
        raise InputError(f"{name} is not a run folder: it has no config.json that hvdtrain wrote{hint}")
    status = folder.read_summary().get("status") or ("running" if folder.in_use() else "killed")
    times: dict[tuple[int, str], np.ndarray] = defaultdict(lambda: np.zeros(len(ACTIVITIES)))
    spent = _columns(folder.times, ["rank", *ACTIVITIES])
    for index, row in zip(range(len(spent["rank"])), read_rows(folder.times, ["host"]), strict=False):
        times[int(spent["rank"][index]), row["host"]] += [spent[each][index] for each in ACTIVITIES]
    config = folder.read_config()
    if config.get("script"):
        steps = _columns(folder.metrics, SCRIPT_COLUMNS[0], more=True)
        evaluations = _columns(folder.epochs, ["step", "fit", "seconds"], more=True)
    else:
        steps, evaluations = map(_columns, (folder.metrics, folder.epochs), COMMAND_COLUMNS)
    return History(name, status, config, steps, evaluations, dict(sorted(times.items())))


def _of_fit(table: Columns, number: float, before: dict[str, float]) -> Columns:
    rows = np.nan_to_num(table["fit"], nan=1) == number
    return {name: values[rows] - before.get(name, 0) for name, values in table.items()}


def _columns(path: Path, names: list[str], *, more: bool = False) -> Columns:
    """Read the named columns as numbers. With `more`, read all others too, and treat blanks as NaN."""
    if more:
        names = list(dict.fromkeys([*names, *filter(None, next(read_rows(path, names), ()))]))

    def numbers(row: dict[str, str]) -> tuple[float, ...]:
        try:
            return tuple(float(row.get(name) or "nan" if more else row[name]) for name in names)
        except (KeyError, ValueError) as error:
            raise InputError(f"{path} has been changed: the row of step {row['step']}: {error!r}") from None

    rows = np.fromiter(map(numbers, read_rows(path, names)), np.dtype((float, len(names))))
    return dict(zip(names, rows.T, strict=True))


def metrics_of(runs: Sequence[History]) -> list[str]:
    """Return the names of the metrics that any of the runs has, with accuracy and loss first."""
    names = dict.fromkeys(name for run in runs for name in run.metrics)
    return sorted(names, key=lambda name: (name != "accuracy", name != "loss"))
