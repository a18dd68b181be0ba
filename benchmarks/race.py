"""The time of the whole command until cifar-cnn reaches 65%, on two test hosts with one core each.

    .venv/bin/pip install -r benchmarks/requirements.txt
    sudo .venv/bin/python -m benchmarks.race --data-dir CLASS_FOLDERS [--rounds 3] [--only far/local ...]

Each round runs every entry once, in turn. Stop it at any time: the same command goes on.
"""

import argparse
import json
import shutil
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import Record, launch, spread, table, two_hosts

#: Each link's rate, and its round trip in milliseconds.
LINKS = {"unshaped": (None, 0), "slow": ("100mbit", 0), "far": ("10mbit", 50)}
OURS = "-m hvdtrain cifar-cnn"
RACERS = {
    "fp32": OURS,
    "q2": f"{OURS} -q 2",
    "rotated": f"{OURS} --compression rotated",
    "partial": f"{OURS} -q 2 --strategy partial --partitions 8 --staleness 2",
    "local": f"{OURS} -q 2 --strategy local",
    "powersgd": "-m benchmarks.peers.race",
}
ENTRIES = ["unshaped/fp32", "slow/q2", "far/rotated", "far/local", "far/partial", "far/powersgd"]


def run(entry: str, data: Path, folder: Path, limit: float) -> dict[str, Any]:
    link, racer = entry.split("/")
    rate, round_trip = LINKS[link]
    shutil.rmtree(folder, ignore_errors=True)
    goal = ("--target-accuracy", 0.65, "--eval-every", 50, "--time-limit", limit)
    with two_hosts(rate) as hosts:
        if round_trip:
            hosts.delay(round_trip)
        began = time.monotonic()
        launch(hosts, *RACERS[racer].split(), *goal, "--data-dir", data, "--output-dir", folder)
        whole = {"command_seconds": time.monotonic() - began, "link_bytes": hosts.bytes_sent("b")}
    return json.loads((folder / "summary.json").read_bytes()) | whole


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data-dir", type=Path, required=True, help="CIFAR-10, as train/ and test/ folders")
    parser.add_argument("--output-dir", type=Path, default=Path("runs/race"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--time-limit", type=float, default=900, help="seconds of training")
    entries = [f"{link}/{racer}" for link in LINKS for racer in RACERS]
    parser.add_argument("--only", nargs="+", choices=entries, default=ENTRIES, metavar="LINK/RACER")
    flags = parser.parse_args()
    record, results = Record(flags.output_dir), {entry: [] for entry in flags.only}
    for number in range(flags.rounds):
        for entry, runs in results.items():
            measure = partial(run, entry, flags.data_dir.resolve(), record.folder / entry, flags.time_limit)
            runs.append(record.once(f"{entry}/{number}", measure))
    rows = [
        [
            entry,
            spread([each["command_seconds"] for each in runs], ".0f"),
            spread([each["seconds"] for each in runs], ".0f"),
            runs[0]["steps"],
            f"{runs[0]['link_bytes'] / 1e6:,.0f}",
            f"{runs[0]['val_accuracy']:.1%}",
        ]
        for entry, runs in results.items()
    ]
    print(table(["entry", "whole command, s", "in steps, s", "steps", "MB from one host", "accuracy"], rows))


if __name__ == "__main__":
    main()
