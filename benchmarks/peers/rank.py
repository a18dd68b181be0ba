"""One rank of one contender: `rank MODEL CONTENDER OUTPUT`. It shapes its own host's link."""

import importlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.harness import RATES
from benchmarks.peers import CONTENDERS, MODELS
from testbed.hosts import shaping

#: Enough for graphs to be traced, DDP to rebuild its buckets and PowerSGD to start.
WARMUP = 4
#: Where the link needs longer than this for all the steps, fewer are timed.
SECONDS = 3


def shape(rate: str | None) -> None:
    subprocess.run(["tc", "qdisc", "del", "dev", "eth0", "root"], capture_output=True)
    if rate:
        subprocess.run(shaping(rate), check=True)


def timed(step: Callable[[], object], steps: int) -> dict[str, float]:
    counter = Path("/sys/class/net/eth0/statistics/tx_bytes")
    sent, began = int(counter.read_text()), time.perf_counter()
    for _ in range(steps):
        step()
    seconds = time.perf_counter() - began
    return {"steps": steps, "seconds": seconds / steps, "bytes": (int(counter.read_text()) - sent) / steps}


def main(model_name: str, name: str, output: str) -> None:
    model, contender = MODELS[model_name], CONTENDERS[name]
    module = importlib.import_module(f"benchmarks.peers.{contender.module}")
    shape(None)
    steps, results = getattr(module, contender.function)(model_name, contender.variant), {}
    for phase in ("alone", "unshaped"):
        step = next(steps)
        timed(step, WARMUP)
        results[phase] = timed(step, model.steps)
    for rate, bits_per_second in RATES.items():
        shape(rate)
        affordable = int(SECONDS * bits_per_second / (8e6 * model.megabytes * contender.share))
        if affordable:
            step()  # TCP finds the new rate
        results[rate] = timed(step, min(model.steps, max(affordable, 1 if model.megabytes > 100 else 3)))
    if os.environ["OMPI_COMM_WORLD_RANK"] == "0":
        Path(output).write_text(json.dumps(results))
    next(steps, None)


if __name__ == "__main__":
    main(*sys.argv[1:])
