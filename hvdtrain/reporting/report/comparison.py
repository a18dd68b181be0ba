"""The tables that compare runs, as rows of plain text with a header first."""

from collections.abc import Sequence

import numpy as np
from tqdm import tqdm

from hvdtrain.exchange.formats import FORMATS
from hvdtrain.reporting.classes import Rows
from hvdtrain.reporting.console import size
from hvdtrain.reporting.report.history import History, metrics_of
from hvdtrain.trainer.settings import DECLARED, flag


def outcomes(runs: Sequence[History]) -> Rows:
    has_scripts = any(run.is_script for run in runs)
    speed, accuracy = ("examples/s", "val accuracy") if has_scripts else ("images/s", "top-1")
    header = ["run", "status", "ranks", "exchange", "steps", "time", speed, "sent", "val loss"]
    for name in metrics_of(runs):
        header += {"loss": [], "accuracy": [accuracy, f"best {accuracy}"]}.get(name, [f"val {name}"])
    cells = [_outcome(run, speed) | _scores(run, accuracy) for each in runs for run in each.fits()]
    return [header, *([each.get(name, "-") for name in header] for each in cells)]


def _outcome(run: History, speed: str) -> dict[str, str]:
    config, steps = run.config, run.steps
    exchange = FORMATS[config["compression"]].label
    if config["settings"]["strategy"] != "allreduce":
        exchange += f", {config['settings']['strategy']}"
    cells = {"run": run.name, "status": run.status, "ranks": str(config["world_size"]), "exchange": exchange}
    if not len(steps["step"]):
        return cells | {"steps": "0"}
    seconds, examples = steps["seconds"][-1], run.speeds @ steps["step_seconds"]
    cells |= {"steps": f"{steps['step'][-1]:.0f}", "time": tqdm.format_interval(seconds)}
    return cells | {speed: f"{examples / seconds:,.0f}", "sent": size(steps["bytes_sent"].sum())}


def _scores(run: History, accuracy: str) -> dict[str, str]:
    """Return the latest validation score of each metric, skipping a script's epochs without validation."""
    cells = {}
    for name in run.metrics:
        scores = run.evaluations.get(f"val_{name}", np.empty(0))
        if len(scores := scores[~np.isnan(scores)] if run.is_script else scores):
            cells[f"val {name}"] = f"{scores[-1]:.4f}"
            if name == "accuracy":
                cells |= {accuracy: f"{scores[-1]:.2%}", f"best {accuracy}": f"{scores.max():.2%}"}
    return cells


def differences(runs: Sequence[History]) -> Rows:
    """Return the table of the settings that differ between the runs, or an empty list if none do."""
    described = [_describe(run) for run in runs]
    names = dict.fromkeys(name for each in described for name in each)
    differing = (name for name in names if len({each[name] for each in described if name in each}) > 1)
    rows = [[name, *(each.get(name, "-") for each in described)] for name in differing]
    return [["setting", *(run.name for run in runs)], *rows] if rows else []


def _describe(run: History) -> dict[str, str]:
    config, data = run.config, run.config.get("data")
    facts = {
        "recipe": config["recipe"],
        "ranks": config["world_size"],
        "hosts": len(set(config["hosts"])),
        "global batch": config["global_batch_size"],
        **({"training images": data["train_examples"], "classes": len(data["classes"])} if data else {}),
        **config.get("hyperparameters", {}),
        **{
            flag(name): config["settings"].get(name)
            for name in DECLARED
            if name not in ("output_dir", "restart") and (name in config["settings"] or not run.is_script)
        },
        **{f"{name} version": version for name, version in config["versions"].items()},
    }
    return {name: "-" if value is None else str(value) for name, value in facts.items()}
