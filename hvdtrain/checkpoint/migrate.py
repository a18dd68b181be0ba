"""Upgrades what earlier formats stored to the current one. It works in memory, and changes no file."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

#: A script's tables had the commands' name for this column, up to format 3.
RENAMED_COLUMNS = {"images_per_second": "examples_per_second"}


def upgrade_info(version: int, step: int, score: float | None, info: dict[str, Any]) -> dict[str, Any]:
    if version < 3 and "per_rank" in info:
        info = _to_format_3(step, score, info)
    return _to_format_4(info) if version < 4 and "fit" in info else info


def _to_format_4(info: dict[str, Any]) -> dict[str, Any]:
    """Earlier formats knew less of a script's fit. What they lack is left empty, and so is not compared."""
    fit = {"memory": {}, "files": {}, "draws": [], "read": {}, **info["fit"]}
    # An old stopping rule was a callback's name and a list of unnamed numbers. Their meaning is known only
    # for Keras's own EarlyStopping.
    found = (re.match(r"EarlyStopping\[([-+.e\d]+), (\d+),", each) for each in fit.get("rules", ()))
    rules = ((float(each[1]), float(each[2])) for each in found if each)
    fit["rules"] = [{"callback": "EarlyStopping", "min_delta": a, "patience": b} for a, b in rules]
    if identity := info.get("identity"):
        # Earlier formats summarized an array by its rows, mean and deviation, and a weighted sum of a sample.
        # That sum cannot be compared with the present one, so it is dropped.
        data = {name: [[*each[:3], None] for each in arrays] for name, arrays in identity["data"].items()}
        unknown = dict.fromkeys(("place", "stoppers", "weights", "initializers"))
        identity = identity | unknown | {"modules": {}, "details": {}, "data": data}
    return {"world_size": info.get("per_rank", {}).get("ranks")} | info | {"fit": fit, "identity": identity}


def _to_format_3(step: int, score: float | None, info: dict[str, Any]) -> dict[str, Any]:
    # Format 1 stored the means over the ranks among the shared arrays, and each rank's part beside them.
    per_rank = {"ranks": 0, "averaged": [], "parts": {}, **info["per_rank"]}
    info = {**info, "per_rank": {**per_rank, "layout": _layout(per_rank["layout"])}}
    return _of_a_script(step, info) if "fit" in info else _of_a_command(score, info)


def wrote_the_model(info: dict[str, Any], summary: dict[str, Any]) -> bool:
    """Whether hvdtrain wrote the model.keras of a run in an earlier format, which kept no checksum of it.

    It always did for a command. For a script, it did once the run had ended.
    """
    has_ended = summary.get("status", "interrupted") != "interrupted"
    return "frozen" not in info and ("fit" not in info or has_ended)


def is_past_fit_start(info: dict[str, Any], first_epoch: int) -> bool:
    """Whether a format 1 checkpoint lies past the start of the fit that begins at `first_epoch`.

    In that format all fits shared the first one's checkpoints, and `initial_epoch` told them apart.
    """
    fit = info.get("fit", {})
    return bool(fit.get("shared_series")) and (fit["epoch"], info["position"]["consumed"]) > (first_epoch, 0)


def structure(info: dict[str, Any], now: Mapping[str, str]) -> dict[str, str]:
    """Return a script's stored structure. Optimizers that earlier formats did not record come from `now`."""
    shared = info["fit"].get("shared_series")
    listed = {k: v for k, v in now.items() if k.startswith("adopted[") or ("[" in k and shared)}
    return listed | info["structure"]


def strategy_state(arrays: Mapping[str, np.ndarray], stands_for: int) -> dict[str, np.ndarray]:
    """Add the two arrays that format 1 lacks for each part that was still being sent.

    In that format a rank had already applied what it sent, `stands_for` times, and a sum counted in full.
    """
    added: dict[str, np.ndarray] = {}
    for name, sent in arrays.items():
        if name.endswith("/sent"):
            part = name.removesuffix("sent")
            added |= {f"{part}applied": stands_for * sent, f"{part}share": np.ones(1)}
    return added | dict(arrays)


def residuals(
    arrays: Mapping[str, np.ndarray], split: Callable[[np.ndarray], list[np.ndarray]]
) -> list[np.ndarray]:
    """Return a format 1 rank's residual for each weight, if it has one.

    That format kept one flat array, in the order of unscaled buckets, which `split` cuts by weight.
    """
    return split(arrays["exchange/residual"]) if "exchange/residual" in arrays else []


def _layout(text: str) -> dict[str, Any]:
    if found := re.fullmatch(r"(\d+) ranks", text):
        return {"ranks": int(found[1])}
    if found := re.fullmatch(r"(\S+) under (.*) on hosts (.*)", text):
        return {"wire": found[1], "strategy": found[2], "hosts": json.loads(found[3])}
    found = re.fullmatch(r"(\S+) (\S+) on hosts (.*)", text)
    assert found is not None
    hosts = json.loads(f"[{found[3]}]")
    return {"ranks": len(hosts), "engine": found[1], "wire": found[2], "hosts": hosts}


def _of_a_command(score: float | None, info: dict[str, Any]) -> dict[str, Any]:
    position = dict(info["position"])
    epoch_size = info["settings"]["epoch_size"] or info["data"]["train_examples"]
    best = position.pop("best_accuracy")
    position["examples"] = position["epoch"] * epoch_size + position["consumed"]
    return {**info, "position": position | {"score": score, "best_score": best if best >= 0 else None}}


def _of_a_script(step: int, info: dict[str, Any]) -> dict[str, Any]:
    fit = {"step": step, "stopped": False, "history": [], "callbacks": {}, **info["fit"]}
    fit["shared_series"] = "history" not in info["fit"]
    position, run = {"consumed": fit.pop("batches")}, {"settings": {}, **info.pop("run", {})}
    if totals := run.pop("totals", None):
        position |= {name: totals[name] for name in ("seconds", "bytes_sent", "evaluated_step")}
        position |= {
            "epoch": totals["epochs"],
            "examples": round(totals["examples"]),
            "clock": totals["seconds"],
        }
        # A resume under `auto` keeps the stored wire format, whichever it was.
        run["settings"] = {"compression": "auto"}
        info["per_rank"]["layout"].setdefault("wire", run["compression"])
    return {**info, **run, "fit": fit, "position": position}
