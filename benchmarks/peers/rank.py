"""One rank of one contender: `rank MODEL CONTENDER FOLDER`. It shapes its own host's link."""

import importlib
import json
import os
import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable
from pathlib import Path

from benchmarks.harness import RATES
from benchmarks.peers import CONTENDERS, MODELS
from testbed.hosts import shaping

#: Enough for graphs to be traced, DDP to rebuild its buckets and PowerSGD to start.
WARMUP = 3
#: Where the link needs longer than this for all the steps, fewer are timed.
SECONDS = 3


def shape(rate: str | None) -> None:
    subprocess.run(["tc", "qdisc", "del", "dev", "eth0", "root"], capture_output=True)
    if rate:
        subprocess.run(shaping(rate), check=True)


def timed(step: Callable[[], object], steps: int) -> dict[str, float]:
    counter = Path("/sys/class/net/eth0/statistics/tx_bytes")
    sent = int(counter.read_text())
    seconds = statistics.median(timeit.repeat(step, "gc.enable()", number=1, repeat=steps))
    return {"steps": steps, "seconds": seconds, "bytes": (int(counter.read_text()) - sent) / steps}


def main(model_name: str, name: str, folder: str) -> None:
    model, contender = MODELS[model_name], CONTENDERS[name]
    module = importlib.import_module(f"benchmarks.peers.{contender.module}")
    shape(None)
    steps, results = getattr(module, contender.function)(model_name, contender.variant), {}
    for phase in ("alone", "unshaped"):
        step = next(steps)
        timed(step, 1 if phase == "alone" else WARMUP)
        results[phase] = timed(step, model.steps)
    for rate, bits_per_second in RATES.items():
        shape(rate)
        affordable = int(SECONDS * bits_per_second / (8e6 * model.megabytes * contender.share))
        if affordable:
            step()  # TCP finds the new rate
        results[rate] = timed(step, min(model.steps, max(affordable, 1 if model.megabytes > 100 else 2)))
    Path(folder, f"rank-{os.environ['OMPI_COMM_WORLD_RANK']}.json").write_text(json.dumps(results))
    next(steps, None)


if __name__ == "__main__":
    main(*sys.argv[1:])
