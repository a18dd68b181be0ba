"""What the codes cost in final accuracy, on real ranks of this machine.

    python -m benchmarks.accuracy MODEL [--ranks 8] [--data-dir CIFAR_10]

The image models see CIFAR-10 at 16 pixels, and the transformer is examples/char_transformer.py.
Stop it at any time: the same command goes on.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import ROOT, table
from hvdtrain.exchange.formats import FORMATS, WireFormat

IMAGES = "--image-size 16 --global-batch-size 256 --lr-schedule cosine --progress none"
RECIPES = {"cifar-cnn": f"cifar-cnn {IMAGES}", "resnet": f"resnet --depth 8 --warmup-epochs 0.2 {IMAGES}"}


def command(model: str, wire: WireFormat, data: str, epochs: int, flags: list[str]) -> list[str]:
    flags = [*wire.flag.split(), *flags]
    if model in RECIPES:
        return [*RECIPES[model].split(), *flags, "--data-dir", data, f"--epochs={epochs}"]
    return ["run", *flags, str(ROOT / "examples/char_transformer.py"), f"--epochs={epochs}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=[*RECIPES, "transformer"])
    parser.add_argument("--data-dir")
    parser.add_argument(
        "--formats", nargs="+", choices=FORMATS, default=["none", "q4", "q2", "q1", "rotated"]
    )
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--output-dir", type=Path, default=Path("runs/accuracy"))
    flags = parser.parse_args()
    if flags.model in RECIPES and not flags.data_dir:
        parser.error(f"{flags.model} needs --data-dir")
    launcher = ["mpirun", "-np", str(flags.ranks), "--oversubscribe", "--bind-to", "none"]
    score = "val_accuracy" if flags.model in RECIPES else "val_loss"
    scores: dict[str, list[float]] = {name: [] for name in flags.formats}
    for seed in range(flags.seeds):
        for name, found in scores.items():
            folder = flags.output_dir / f"{flags.model}-{flags.ranks}x{flags.epochs}-{name}-{seed}"
            if not (folder / "summary.json").exists():
                own = [f"--seed={seed}", f"--output-dir={folder}"]
                words = command(flags.model, FORMATS[name], flags.data_dir, flags.epochs, own)
                subprocess.run([*launcher, sys.executable, "-m", "hvdtrain", *words], check=True)
            found.append(json.loads((folder / "summary.json").read_text())[score])
    rows = [
        (FORMATS[name].label, ", ".join(f"{each:.4f}" for each in found), f"{statistics.mean(found):.4f}")
        for name, found in scores.items()
    ]
    print(table(["format", f"{score} by seed", "mean"], rows))


if __name__ == "__main__":
    main()
