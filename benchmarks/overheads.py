"""What the trainer costs where the link is no limit: the exchange, real data, and against Keras's `fit`.

    sudo .venv/bin/python -m benchmarks.overheads --cifar DIR --imagenet DIR [--rounds 3]

Each host has one core. The runs are interleaved. Stop it at any time: the same command goes on.
"""

import argparse
import json
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import Record, launch, spread, table, two_hosts
from benchmarks.peers import MODELS
from testbed.hosts import Hosts

WARMUP = 3
#: The batch per rank, and the steps to time.
SIZES = {"resnet": (128, 30), "resnet50": (8, 8)}


def run(hosts: Hosts, output: Path, *command: Any, ranks: int) -> dict[str, float]:
    launch(hosts, "-m", *command, "--json", output, ranks=ranks)
    return json.loads(output.read_bytes())


def commands(data: dict[str, Path]) -> dict[str, tuple[int, list[Any]]]:
    """The number of ranks and the command of each measurement."""
    found = {}
    for model, (batch, steps) in {**SIZES, "cifar-cnn": (MODELS["cifar-cnn"].batch, 100)}.items():
        flags = ["--model", model, "--batch-size", batch, "--num-batches", steps]
        ours = ["hvdtrain", "benchmark", *flags, "--num-warmup-batches", WARMUP]
        if model in data:
            found[f"{model}/synthetic"] = 2, ours
            found[f"{model}/real"] = 2, [*ours, "--data-dir", data[model]]
        found[f"{model}/alone"] = 1, ours
        found[f"{model}/fit"] = 1, ["benchmarks.keras_fit", *flags, "--num-warmup-batches", WARMUP]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cifar", type=Path, required=True, help="real data for resnet")
    parser.add_argument("--imagenet", type=Path, required=True, help="real data for resnet50")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--output-dir", type=Path, default=Path("runs/overheads"))
    flags = parser.parse_args()
    record = Record(flags.output_dir)
    planned = commands({"resnet": flags.cifar.resolve(), "resnet50": flags.imagenet.resolve()})
    results: dict[str, list[dict[str, float]]] = {name: [] for name in planned}
    with two_hosts() as hosts:
        for number in range(flags.rounds):
            for name, (ranks, command) in planned.items():
                measure = partial(run, hosts, record.folder / "launch.json", *command, ranks=ranks)
                results[name].append(record.once(f"{name}/{number}", measure))

    def ratio(above: str, below: str) -> str:
        pairs = zip(results.get(above, ()), results.get(below, ()), strict=True)
        ratios = [a["images_per_second"] / b["images_per_second"] for a, b in pairs]
        return spread(ratios, ".2f") if ratios else ""

    rows = []
    for model in (*SIZES, "cifar-cnn"):
        efficiencies = [each["efficiency"] for each in results.get(f"{model}/synthetic", ())]
        ratios = ratio(f"{model}/real", f"{model}/synthetic"), ratio(f"{model}/alone", f"{model}/fit")
        rows.append([model, spread(efficiencies, ".0%") if efficiencies else "", *ratios])
    print(table(["model", "efficiency, unshaped fp32", "real data / synthetic", "one rank / `fit`"], rows))


if __name__ == "__main__":
    main()
