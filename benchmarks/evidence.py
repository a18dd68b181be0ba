"""Which exchange reaches an accuracy soonest, and what the codes cost in final accuracy.

    sudo .venv/bin/python -m benchmarks.evidence --data-dir cifar10-jpeg [race] [accuracy]

`race` trains cifar-cnn to 65% on two test hosts with one core each. `accuracy` trains ResNet-20 for ten
epochs. Stop it at any time: the same command goes on, also from the middle of a run.
"""

import argparse
import json
import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import LINKS, RATES, Record, launch, table, two_hosts
from hvdtrain.reporting.tables import read_rows
from testbed.hosts import Hosts

RACE = "cifar-cnn --target-accuracy 0.65 --eval-every 25"
PARTIAL = "--strategy partial --partitions 4 --staleness 1"
RACERS = {
    "fp32": "",
    "fp16": "--compression fp16",
    "8 bits": "-q 8",
    "4 bits": "-q 4",
    "2 bits": "-q 2",
    "1 bit": "-q 1",
    "partial": PARTIAL,
    "partial, stand-in": f"{PARTIAL} --stand-in",
    "partial, stand-in, 4 bits": f"{PARTIAL} --stand-in -q 4",
}
#: On the slow link these run for a few steps only, unless --in-full is given. A run is reproducible and
#: takes the same steps on any link, so its time is those steps times the step time.
BASELINES = {"fp32": 12, "fp16": 20, "8 bits": 30, "partial": 100, "partial, stand-in": 100}
ACCURACY = "resnet --depth 20 --epochs 10 --global-batch-size 128"
FINALISTS = {"fp32": "", "4 bits": "-q 4", "1 bit": "-q 1", "fp32, second seed": "--seed 1"}


def train(hosts: Hosts, data: Path, folder: Path, command: str) -> dict[str, Any]:
    resumed, started = folder.exists(), time.monotonic()
    launch(hosts, "-m", "hvdtrain", *command.split(), "--data-dir", data, "--output-dir", folder)
    whole = None if resumed else time.monotonic() - started
    summary = json.loads((folder / "summary.json").read_bytes())
    first, *rest = (float(row["step_seconds"]) for row in read_rows(folder / "metrics.csv"))
    return {
        **summary,
        "first_step_seconds": first,
        "step_seconds": statistics.fmean(rest),
        "command_seconds": whole,  # with start-up, evaluation and checkpoints, which `seconds` leaves out
    }


def race(
    hosts: Hosts, record: Record, data: Path, chosen: list[str], *, in_full: bool
) -> dict[str, dict[str, dict[str, Any]]]:
    racers = {name: flags for name, flags in RACERS.items() if name in ("fp32", *chosen)}
    results: dict[str, dict[str, dict[str, Any]]] = {name: {} for name in racers}
    for rate in RATES:
        hosts.shape(rate)
        for name, flags in racers.items():
            computed = rate == "100mbit" and name in BASELINES and not in_full
            key = "-".join([rate, *name.replace(",", "").split(), *["sample"] * computed])
            command = f"{RACE} {flags}"
            if computed:
                command = f"cifar-cnn {flags} --max-steps {BASELINES[name]}"
            run = record.once(key, partial(train, hosts, data, record.folder / key, command))
            if computed:
                whole = results[name]["1gbit"]
                seconds = run["first_step_seconds"] + (whole["steps"] - 1) * run["step_seconds"]
                run = {**whole, "seconds": seconds, "command_seconds": None}
            results[name][rate] = {**run, "computed": computed}
    return results


def race_table(results: dict[str, dict[str, dict[str, Any]]]) -> str:
    def cell(name: str, rate: str) -> str:
        run, baseline = results[name][rate], results["fp32"][rate]
        if run["stop_reason"] != "target_accuracy":
            return f"not reached in {run['seconds']:.0f} s"
        notes = [f"{baseline['seconds'] / run['seconds']:.1f}x", *["computed"] * run["computed"]]
        return f"{run['seconds']:.0f} s ({', '.join(notes)})"

    rows = []
    for name, runs in results.items():
        steps, sent = runs["1gbit"]["steps"], runs["1gbit"]["bytes_sent"]
        whole = (runs[rate].get("command_seconds") for rate in RATES)
        commands = " / ".join(f"{seconds:.0f} s" if seconds else "-" for seconds in whole)
        times = (cell(name, rate) for rate in RATES)
        rows.append([name, steps, f"{sent / steps / 1e6:.2f}", *times, commands])
    links = (LINKS[rate] for rate in RATES)
    return table(["exchange", "steps", "MB per step", *links, "whole command"], rows)


def race_chart(results: dict[str, dict[str, dict[str, Any]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 3.8), layout="constrained")
    figure.suptitle("cifar-cnn on two hosts: training time to 65% test accuracy (hatched: computed)")
    for axes, rate in zip(figure.subplots(1, len(RATES), sharey=True), RATES, strict=True):
        runs = [each[rate] for each in results.values()]
        hatches = ["//" * run["computed"] for run in runs]
        bars = axes.barh(list(results), [run["seconds"] for run in runs], hatch=hatches, edgecolor="white")
        axes.bar_label(bars, fmt="%.0f", padding=2)
        axes.set(title=LINKS[rate], xlabel="seconds", ylim=(len(runs) - 0.5, -0.5))
        axes.margins(x=0.12)
    figure.savefig(path)


def accuracy(hosts: Hosts, record: Record, data: Path) -> str:
    hosts.shape(None)
    rows = []
    for name, flags in FINALISTS.items():
        key = "-".join(["resnet", *name.replace(",", "").split()])
        run = record.once(key, partial(train, hosts, data, record.folder / key, f"{ACCURACY} {flags}"))
        rows.append([name, f"{run['val_accuracy']:.2%}", f"{run['bytes_sent'] / 1e6:,.0f}"])
    return table(["exchange", "test accuracy", "MB sent by rank 0"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["race", "accuracy"], metavar="race|accuracy")
    parser.add_argument("--data-dir", type=Path, required=True, help="CIFAR-10, in any format")
    parser.add_argument("--output-dir", type=Path, default=Path("runs/evidence"))
    parser.add_argument("--racers", nargs="+", choices=RACERS, default=list(RACERS), help="besides fp32")
    parser.add_argument("--in-full", action="store_true", help="compute nothing: run the slow baselines too")
    flags = parser.parse_args()
    if unknown := set(flags.parts) - {"race", "accuracy"}:
        parser.error(f"no part is called {unknown.pop()}")
    record, data = Record(flags.output_dir), flags.data_dir.resolve()
    with two_hosts() as hosts:
        if "race" in flags.parts:
            results = race(hosts, record, data, flags.racers, in_full=flags.in_full)
            print(race_table(results))
            race_chart(results, record.folder / "race.png")
        if "accuracy" in flags.parts:
            print(accuracy(hosts, record, data))


if __name__ == "__main__":
    main()
