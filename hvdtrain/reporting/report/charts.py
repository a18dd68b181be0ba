"""The report's charts, as Plotly figures."""

import html
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle

import numpy as np
from plotly import graph_objects as go
from plotly.colors import qualitative

from hvdtrain.reporting.report.history import ACTIVITIES, History, metrics_of

#: A longer curve is averaged down to this many points, so that the page does not grow with the run.
MOST_POINTS = 300
_AXES = {"step": "step", "seconds": "wall time in training steps (s)"}


def charts(folders: Sequence[History]) -> Iterator[tuple[str, go.Figure]]:
    """Yield (title, chart) pairs. Each of a script's fits has its own curve."""
    runs = [fit for each in folders for fit in each.fits()]
    for column in metrics_of(runs):
        for axis, against in (("step", "steps"), ("seconds", "time")):
            figure = _curves(runs, axis, partial(_trained, column), f"val_{column}")
            figure.update_yaxes(tickformat=".0%" if column == "accuracy" else "")
            yield f"{column[:1].upper()}{column[1:]} against {against}", figure
    rate = _curves(runs, "step", lambda run: run.steps["learning_rate"])
    yield "Learning rate", rate.update_yaxes(rangemode="tozero")
    throughput = _curves(runs, "step", lambda run: run.speeds)
    unit = "Examples" if any(run.is_script for run in runs) else "Images"
    yield f"{unit} per second", throughput.update_yaxes(rangemode="tozero")
    sent = _curves(runs, "step", lambda run: run.steps["bytes_sent"].cumsum())
    yield "Bytes sent by rank 0", sent.update_yaxes(tickformat="~s", ticksuffix="B")
    yield "Where the time went", _times(folders)


def thinned(values: np.ndarray) -> list[float | None]:
    """Average the finite values down to at most `MOST_POINTS`. A stretch with none gives None, a gap."""
    stretches = np.array_split(values, min(len(values), MOST_POINTS)) if len(values) else []
    finite = (each[np.isfinite(each)] for each in stretches)
    return [float(f"{each.mean():.6g}") if len(each) else None for each in finite]


def _trained(metric: str, run: History) -> np.ndarray:
    return run.steps.get(metric, np.empty(0))


def _curves(
    runs: Sequence[History], axis: str, values: Callable[[History], np.ndarray], validation: str | None = None
) -> go.Figure:
    figure = new_figure().update_xaxes(title=_AXES[axis])
    for index, (run, colour) in enumerate(zip(runs, cycle(qualitative.D3), strict=False)):
        style = {"name": as_label(run.name), "legendgroup": index, "line": {"color": colour, "width": 1.5}}
        faint = {"opacity": 0.35, "showlegend": False} if validation else {}
        figure.add_scatter(x=thinned(run.steps[axis]), y=thinned(values(run)), mode="lines", **style, **faint)
        if validation:
            # An empty trace would lose its place in the legend.
            scores = run.evaluations.get(validation, np.full_like(run.evaluations[axis], np.nan))
            x, y = (each[~np.isnan(scores)].tolist() or [None] for each in (run.evaluations[axis], scores))
            figure.add_scatter(x=x, y=y, mode="lines+markers", marker_size=5, **style)
    return figure


def _times(runs: Sequence[History]) -> go.Figure:
    rows = [(run.name, *place, spent) for run in runs for place, spent in run.times.items()]
    labels = [as_label(f"{name}: rank {rank} on {host}") for name, rank, host, _ in rows]
    figure = new_figure().update_layout(barmode="stack", legend_traceorder="normal")
    for index, (activity, colour) in enumerate(zip(ACTIVITIES.values(), qualitative.Set2, strict=False)):
        seconds = [float(spent[index]) for *_, spent in rows]
        figure.add_bar(x=seconds, y=labels, name=activity, orientation="h", marker_color=colour)
    figure.update_layout(height=max(figure.layout.height, math.ceil(100 + 16 * len(rows))))
    return figure.update_xaxes(title="seconds, up to the last epoch's end").update_yaxes(autorange="reversed")


def new_figure() -> go.Figure:
    margin = {"l": 10, "r": 35, "t": 10, "b": 10}
    legend = {"orientation": "h", "y": 1, "yanchor": "bottom"}
    figure = go.Figure(layout={"template": "plotly_white", "height": 310, "margin": margin, "legend": legend})
    # Along the top, the mode bar would cover the legend.
    return figure.update_layout(showlegend=True, modebar_orientation="v", hoverlabel_namelength=-1)


def as_label(name: str) -> str:
    """Escape a name, because Plotly interprets HTML tags and entities in every label."""
    return html.escape(name, quote=False)
