"""What a run folder says of its run, which may still be going or may have been killed."""

from collections import defaultdict
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.checkpoint import RunFolder
from hvdtrain.errors import InputError
from hvdtrain.reporting.tables import read_rows
from hvdtrain.training.records import Evaluation, Step

Columns = dict[str, np.ndarray]
ACTIVITIES = {
    "compute_seconds": "computing",
    "exchange_seconds": "exchange wait",
    "input_seconds": "input wait",
}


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


def read_history(name: str) -> History:
    folder = RunFolder(name)
    if not folder.path.is_dir():
        raise InputError(f"{name} is not a folder")
    if not folder.is_ours():
        inside = sorted(str(path.parent) for path in folder.path.glob("*/config.json"))
        hint = f". Did you mean {' '.join(inside[:3])}?" if inside else ""
        raise InputError(f"{name} is no run folder: it has no config.json that hvdtrain wrote{hint}")
    status = folder.read_summary().get("status") or ("running" if folder.in_use() else "killed")
    times: dict[tuple[int, str], np.ndarray] = defaultdict(lambda: np.zeros(len(ACTIVITIES)))
    spent = _columns(folder.times, ["rank", *ACTIVITIES])
    for index, row in zip(range(len(spent["rank"])), read_rows(folder.times), strict=False):
        times[int(spent["rank"][index]), row["host"]] += [spent[each][index] for each in ACTIVITIES]
    steps = _columns(folder.metrics, [each.name for each in fields(Step)])
    evaluations = _columns(folder.epochs, [each.name for each in fields(Evaluation)])
    return History(name, status, folder.read_config(), steps, evaluations, dict(sorted(times.items())))


def _columns(path: Path, names: list[str]) -> Columns:
    def numbers(row: dict[str, str]) -> tuple[float, ...]:
        try:
            return tuple(float(row[name]) for name in names)
        except (KeyError, ValueError) as error:
            raise InputError(f"{path} has been changed: the row of step {row['step']}: {error!r}") from None

    rows = np.fromiter(map(numbers, read_rows(path, strict=True)), np.dtype((float, len(names))))
    return dict(zip(names, rows.T, strict=True))
