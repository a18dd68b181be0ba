"""Draw two steps of a `--timeline` file as a picture."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

LANES = ("forward", "backprop", "encode", "transfer", "reduce", "decode", "wait and update")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("picture", type=Path)
    flags = parser.parse_args()
    events = [each for each in json.loads(flags.trace.read_bytes())["traceEvents"] if each["ph"] == "X"]
    steps = [each for each in events if each["cat"] == "step" and each["pid"] == 0][-3:]
    begin, end = steps[0]["ts"], steps[-1]["ts"]
    ranks = sorted({each["pid"] for each in events})
    figure = Figure((10, 1.9 * len(ranks) + 0.4), layout="constrained")
    for rank, axes in zip(ranks, figure.subplots(len(ranks), sharex=True, squeeze=False)[:, 0], strict=True):
        for row, lane in enumerate(LANES):
            own = [each for each in events if each["pid"] == rank and lane in (each["name"], each["cat"])]
            bars = [((each["ts"] - begin) / 1000, each["dur"] / 1000) for each in own]
            axes.broken_barh(bars, (row - 0.4, 0.8), color=f"C{row}", linewidth=0)
        axes.set(xlim=(0, (end - begin) / 1000), ylim=(len(LANES) - 0.5, -0.5), ylabel=f"rank {rank}")
        axes.set_yticks(range(len(LANES)), LANES)
    axes.set_xlabel("milliseconds")
    figure.savefig(flags.picture)


if __name__ == "__main__":
    main()
