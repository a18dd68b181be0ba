"""Watch each rank's resident memory over a long run, with its evaluations and checkpoints.

python -m benchmarks.memory [--steps 5000] [training flags]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

TRAINING = "resnet --dataset digits --depth 8 --image-size 8 --batch-size 8 -q 1 --epochs 100000"
#: Growth from the second tenth of the run to the last. The first is when caches and pools fill.
MOST_GROWTH = 0.02


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    flags, extra = parser.parse_known_args()
    tenths: dict[int, list[list[int]]] = {}
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder, "metrics.csv")
        command = ["mpirun", "-np", "2", sys.executable, "-m", "hvdtrain", *TRAINING.split(), *extra]
        command += ["--max-steps", str(flags.steps), "--output-dir", folder]
        job = psutil.Popen(command, stdout=subprocess.DEVNULL)
        while job.poll() is None:
            step = metrics.read_bytes().count(b"\n") - 1 if metrics.exists() else 0
            if 0 < step < flags.steps:
                sizes = [rank.memory_info().rss for rank in job.children()]
                tenths.setdefault(10 * step // flags.steps, []).append(sizes)
            time.sleep(0.25)
    if job.returncode:
        sys.exit(job.returncode)
    medians = {n: [statistics.median(rank) for rank in zip(*rows, strict=True)] for n, rows in tenths.items()}
    for tenth, sizes in medians.items():
        print(f"up to step {(tenth + 1) * flags.steps // 10:>6}:", *(f"{x / 2**20:7.1f} MiB" for x in sizes))
    growth = max(last / first - 1 for first, last in zip(medians[1], medians[9], strict=True))
    print(f"the largest growth after the first tenth is {growth:.2%}")
    sys.exit(growth > MOST_GROWTH)


if __name__ == "__main__":
    main()
