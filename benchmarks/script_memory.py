"""How much more memory a script takes with a large array than with a tiny one, under `hvdtrain run`.

    python -m benchmarks.script_memory [--ranks 4] [--gigabytes 1]

The figure is the peak of the sum over all the job's processes of their proportional set size, in which a page
that several of them share counts once.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.harness import table

ROW_BYTES, BATCH = 4096, 512
SCRIPT = f"""
import sys
import keras, numpy as np

x = np.random.default_rng(0).random((int(sys.argv[1]), {ROW_BYTES // 4}), np.float32)
model = keras.Sequential([keras.Input(x.shape[1:]), keras.layers.Dense(16), keras.layers.Dense(1)])
model.compile("adam", "mse")
model.fit(x, x[:, 0], {BATCH}, epochs=3, validation_split=0.25, verbose=0)
"""


def peak_bytes(command: list[str]) -> int:
    process, peak = psutil.Popen(command, stdin=subprocess.DEVNULL), 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(
                peak, sum(x.memory_full_info().pss for x in (process, *process.children(recursive=True)))
            )
        time.sleep(0.2)
    if process.returncode:
        sys.exit(f"{command} has failed")
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--gigabytes", type=float, default=1.0)
    flags = parser.parse_args()
    contenders = {"python": [], "hvdtrain run": ["-m", "hvdtrain", "run", "-np", str(flags.ranks)]}
    rows, count = [], int(flags.gigabytes * 1e9 / ROW_BYTES)
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "train.py")).write_text(SCRIPT)
        for name, words in contenders.items():
            tiny, large = (
                peak_bytes([sys.executable, *words, str(script), str(x)]) for x in (4 * BATCH, count)
            )
            rows.append(
                (name, f"{tiny / 1e6:.0f}", f"{large / 1e6:.0f}", f"{(large - tiny) / count / ROW_BYTES:.2f}")
            )
    print(table(["contender", "MB, tiny array", "MB, large array", "more, in arrays"], rows))


if __name__ == "__main__":
    main()
