"""What the trainer costs where the link is no limit: its exchange, and its step against Keras's `fit`.

    sudo .venv/bin/python -m benchmarks.overheads [--rounds 3]

Each host has one core. The runs are interleaved. Stop it at any time: the same command goes on.
"""

import argparse
import json
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import Record, launch, spread, table, two_hosts
from testbed.hosts import Hosts

#: The batch per rank, and the steps to time.
SIZES = {"cifar-cnn": (128, 40), "resnet": (128, 15), "resnet50": (8, 4)}
#: The number of ranks, and the command.
KINDS = {
    "pair": (2, "hvdtrain benchmark"),
    "alone": (1, "hvdtrain benchmark"),
    "fit": (1, "benchmarks.keras_fit"),
}


def measure(hosts: Hosts, output: Path, model: str, kind: str) -> dict[str, Any]:
    (batch, steps), (ranks, command) = SIZES[model], KINDS[kind]
    flags = f"--model {model} --batch-size {batch} --num-batches {steps} --num-warmup-batches 2"
    launch(hosts, "-m", *command.split(), *flags.split(), "--json", output, ranks=ranks)
    return json.loads(output.read_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--output-dir", type=Path, default=Path("runs/overheads"))
    flags = parser.parse_args()
    record, rows = Record(flags.output_dir), []
    with two_hosts() as hosts:
        for model in SIZES:
            run, efficiencies, ratios = partial(measure, hosts, record.folder / "launch.json", model), [], []
            for number in range(flags.rounds):
                pair, alone, fit = (
                    record.once(f"{model}/{kind}/{number}", partial(run, kind)) for kind in KINDS
                )
                efficiencies.append(pair["efficiency"])
                ratios.append(alone["images_per_second"] / fit["images_per_second"])
            rows.append([model, spread(efficiencies, ".0%"), spread(ratios, ".2f")])
    print(table(["model", "efficiency, unshaped fp32", "one rank / `fit`"], rows))


if __name__ == "__main__":
    main()
