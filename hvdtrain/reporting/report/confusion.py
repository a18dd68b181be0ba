"""The report's section on one run's classes: the confusion matrix, two tables and the worst mistakes."""

import json
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from plotly import graph_objects as go

from hvdtrain.checkpoint import RunFolder, cloud
from hvdtrain.errors import InputError
from hvdtrain.reporting import classes as tables
from hvdtrain.reporting.mistakes import Mistakes
from hvdtrain.reporting.report.charts import as_label, new_figure

_LONGEST_NAME = 22
#: A larger matrix has no room for numbers in its cells.
_MOST_WITH_NUMBERS = 16


@dataclass(frozen=True)
class Confusion:
    run: str
    step: int
    caption: str
    matrix: dict[str, Any]
    tables: list[tables.Rows]
    worst: list[dict[str, Any]]


def read_confusion(run: str) -> Confusion | None:
    path = RunFolder(cloud.readable(run)).mistakes
    if not path.exists():
        return None
    try:
        record = json.loads(path.read_bytes())
        names = record["classes"]
        mistakes = Mistakes(Counter({(label, taken): count for label, taken, count in record["counts"]}))
        worst = [each | {key: names[each[key]] for key in ("label", "predicted")} for each in record["worst"]]
        shown = _shown(mistakes, len(names))
        caption = "Confusion matrix"
        caption += f" of the {len(shown)} most confused classes" if len(shown) < len(names) else ""
        rows = [tables.confusions(mistakes, names), tables.scores(mistakes, names)]
        matrix = _matrix(mistakes, names, shown).to_plotly_json()
        return Confusion(run, record["step"], caption, matrix, list(filter(None, rows)), worst)
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{path} has been changed ({error!r}): delete it, or run `hvdtrain evaluate --save`"
        ) from None


def _shown(mistakes: Mistakes, classes: int) -> list[int]:
    """Choose the matrix's classes. If there are too many, take the most confused pairs, side by side."""
    if classes <= tables.MOST_CLASSES:
        return list(range(classes))
    confused = [label for *pair, _ in mistakes.confusions() for label in pair]
    return list(dict.fromkeys([*confused, *range(classes)]))[: tables.MOST_CLASSES]


def _matrix(mistakes: Mistakes, names: list[str], shown: list[int]) -> go.Figure:
    counts = np.array([[mistakes.counts[label, taken] for taken in shown] for label in shown])
    scores = mistakes.by_class(len(names))
    shares = counts / np.maximum([[scores[label].examples] for label in shown], 1)
    labels = [as_label(names[label]) for label in shown]
    figure = new_figure().add_heatmap(
        # Take the square root. On a linear scale, the large diagonal would make every mistake look white.
        z=np.sqrt(shares).round(3).tolist(),
        text=[[str(count or "") for count in row] for row in counts.tolist()],
        texttemplate="%{text}" if len(shown) <= _MOST_WITH_NUMBERS else None,
        hovertext=[
            [
                f"{true} taken for {taken}: {counts[i, j]:,} ({shares[i, j]:.1%})"
                for j, taken in enumerate(labels)
            ]
            for i, true in enumerate(labels)
        ],
        hoverinfo="text",
        colorscale="Blues",
        zmin=0,
        zmax=1,
        showscale=False,
    )
    short = [
        as_label(name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…")
        for name in (names[i] for i in shown)
    ]
    ticks = {"tickvals": list(range(len(shown))), "ticktext": short, "showgrid": False, "zeroline": False}
    figure.update_xaxes(title="predicted", **ticks).update_yaxes(title="true", autorange="reversed", **ticks)
    return figure.update_layout(height=max(360, 160 + 16 * len(shown)), showlegend=False)
