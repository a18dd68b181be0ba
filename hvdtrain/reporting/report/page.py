"""Renders the report as one self-contained HTML file, which needs no network."""

from collections.abc import Sequence

import jinja2
from plotly.offline import get_plotlyjs

from hvdtrain.masking import masked_command
from hvdtrain.reporting.report.charts import charts
from hvdtrain.reporting.report.comparison import differences, outcomes
from hvdtrain.reporting.report.confusion import read_confusion
from hvdtrain.reporting.report.history import History

#: Marks a file as a report, which a newer one may replace.
SIGNATURE = '<meta name="generator" content="hvdtrain report">'


def render(runs: Sequence[History]) -> str:
    loader = jinja2.PackageLoader(__package__, "")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.get_template("page.html").render(
        signature=SIGNATURE,
        runs=runs,
        masked=masked_command,
        outcomes=outcomes(runs),
        differences=differences(runs),
        charts=[(title, figure.to_plotly_json()) for title, figure in charts(runs)],
        confusions=list(filter(None, (read_confusion(run.name) for run in runs))),
        plotly=get_plotlyjs(),
    )
