"""Project scaling efficiency to 8-512 ranks from the two-rank runs of `benchmarks.peers`.

    python -m benchmarks.projection [--results runs/peers] [--latency 1e-4]

With N hosts of one rank each, a step is taken to last

    max(busy, lead * alone + 2 (N - 1) / N * bytes / bandwidth) + 2 (N - 2) * latency

`alone` is the step with no exchange, and `busy` the step on an unshaped link, which adds the processor's
work for the exchange. Both are medians over all wire formats, which differ in them by less than the runs do.
`lead` is the share of a step in which nothing can travel, fitted for each model.
The last bucket goes round the ring in every format, and `busy` already holds two of its hops.
"""

import argparse
import statistics
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.harness import LINKS, RATES, Record, table
from benchmarks.peers import CONTENDERS, MODELS

OURS = [name for name in CONTENDERS if name.startswith("hvdtrain")]
WORLDS = (8, 32, 128, 512)
PROJECTED = {"10 Gbit/s": 1e10, **{LINKS[name]: rate for name, rate in RATES.items()}}


@dataclass(frozen=True)
class Measured:
    """The medians of one model in one wire format."""

    seconds: dict[str, float]
    bytes: float

    def step(self, lead: float, ranks: int, rate: float, latency: float = 0) -> float:
        transfer = 2 * (ranks - 1) / ranks * 8 * self.bytes / rate
        hops = 2 * (ranks - 2) * latency
        return max(self.seconds["unshaped"], lead * self.seconds["alone"] + transfer) + hops

    def errors(self, lead: float) -> list[float]:
        return [self.step(lead, 2, rate) / self.seconds[link] - 1 for link, rate in RATES.items()]


def medians(record: Record, model: str, name: str) -> Measured:
    def median(contender: str, phase: str, figure: str = "seconds") -> float:
        launches = (each for key, each in record.items() if each and key.startswith(f"{model}/{contender}"))
        return statistics.median(each[phase][figure] for each in launches)

    pooled = {phase: median("hvdtrain", phase) for phase in ("alone", "unshaped")}
    own = {link: median(f"{name}/", link) for link in RATES}
    return Measured(pooled | own, median(f"{name}/", "1gbit", "bytes"))


def project(model: str, formats: dict[str, Measured], latency: float) -> None:
    def errors(lead: float) -> np.ndarray:
        return np.abs([each.errors(lead) for each in formats.values()])

    lead = min(np.linspace(0, 1, 101), key=lambda lead: np.square(errors(lead)).sum())
    worst, usual = errors(lead).max(), np.median(errors(lead))
    print(f"{model}: lead {lead:.2f}; off the measured steps by {usual:.1%} (median), {worst:.1%} at most\n")
    rows = []
    for link, rate in PROJECTED.items():
        cells = [
            " / ".join(f"{each.seconds['alone'] / each.step(lead, n, rate, latency):.0%}" for n in WORLDS)
            for each in formats.values()
        ]
        rows.append([link, *cells])
    print(table([f"{model}, {' / '.join(map(str, WORLDS))} ranks", *formats], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--results", type=Path, default=Path("runs/peers"))
    parser.add_argument("--latency", type=float, default=1e-4, help="seconds for one hop of the ring")
    flags = parser.parse_args()
    record = Record(flags.results)
    if not (models := [model for model in MODELS if f"{model}/{OURS[-1]}/0" in record]):
        parser.error(f"{flags.results} has no results: run `python -m benchmarks.peers` first")
    for model in models:
        formats = {name.removeprefix("hvdtrain "): medians(record, model, name) for name in OURS}
        project(model, formats, flags.latency)


if __name__ == "__main__":
    main()
