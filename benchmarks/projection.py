"""What one step's exchange would cost on many hosts, from the simulator's counts.

    sudo .venv/bin/python -m benchmarks.projection [--model alexnet] [--ranks 8 64 512] [--latency 1e-4]

The routes run on simulated ranks, which count the messages, bytes and rounds of the busiest one. What a
message costs the processor is measured on two test hosts. The exchange is taken to last

    messages x cost + bytes / bandwidth + rounds x latency
"""

import argparse
import math
import os
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

# The simulated ranks' buffers are never filled. With huge pages, their headers alone would take 20 GB.
os.environ["NUMPY_MADVISE_HUGEPAGE"] = "0"

import numpy as np

from benchmarks.harness import launch, table, two_hosts
from hvdtrain.exchange.buckets import Exchange
from hvdtrain.exchange.formats import FORMATS, WireFormat
from hvdtrain.exchange.layout import Layout
from hvdtrain.exchange.meter import Meter
from hvdtrain.exchange.transport.channel import Channel
from testbed.simulated import SimulatedNetwork

RATES = {"10 Gbit/s": 1e10, "1 Gbit/s": 1e9}


class Counts(NamedTuple):
    messages: int
    bytes_sent: int
    rounds: int


def sizes_of(model: str) -> list[int]:
    from hvdtrain import Task
    from hvdtrain.recipes import load_recipe

    recipe = load_recipe(model)
    shape = {name: recipe.defaults.get(name) for name in ("image_size", "depth")}
    built = recipe.build(Task(num_classes=1000, **shape))
    return [math.prod(weight.shape) for weight in reversed(built.trainable_weights)]


def count(sizes: list[int], wire: WireFormat, ranks: int) -> Counts:
    """With one rank on each host."""
    network = SimulatedNetwork([f"host{rank}" for rank in range(ranks)], dry=True)
    layout = Layout(sizes, 6, compress=wire.compressed, ranks=ranks)
    source = np.zeros(layout.size, np.float32)
    exchanges = [Exchange(transport, layout, wire, Meter()) for transport in network.ranks]
    for handle in [
        each.start(bucket, source[bucket.span]) for bucket in layout.buckets for each in exchanges
    ]:
        handle.wait()
    return Counts(*(max(getattr(each, name) for each in network.ranks) for name in Counts._fields))


def time_messages(output: Path) -> None:
    """Run on each of two ranks: the time to send and receive one short message, among many."""
    from hvdtrain import cluster
    from hvdtrain.exchange.transport.mpi import MpiTransport

    world, data, times = cluster.start(), np.zeros((2, 100, 256), np.float32), []
    transport, peer = MpiTransport(world, 1), 1 - world.rank
    channels = [Channel(transport, world.ring, transport.new_tag(), Meter()) for _ in data[0]]
    for _ in range(50):
        began, rows = time.perf_counter(), zip(channels, *data, strict=True)
        for future in [transport.start(c.transfer(send={peer: a}, receive={peer: b})) for c, a, b in rows]:
            transport.wait(future)
        times.append((time.perf_counter() - began) / len(channels))
    if world.is_chief:
        output.write_text(str(np.median(times)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="alexnet")
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 512])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["none", "q1"])
    parser.add_argument("--latency", type=float, default=1e-4, help="seconds for one hop")
    parser.add_argument("--as-rank", type=Path, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.as_rank:
        return time_messages(flags.as_rank)
    with tempfile.TemporaryDirectory() as folder, two_hosts() as hosts:
        launch(hosts, "-m", "benchmarks.projection", "--as-rank", output := Path(folder, "cost"))
        cost = float(output.read_text())
    sizes, rows = sizes_of(flags.model), []
    for wire in map(FORMATS.__getitem__, flags.formats):
        for ranks in flags.ranks:
            messages, sent, rounds = count(sizes, wire, ranks)
            seconds = (messages * cost + 8 * sent / rate + rounds * flags.latency for rate in RATES.values())
            rows.append(
                [wire.label, ranks, messages, f"{sent / 1e6:.1f}", rounds, *(f"{s:.2f} s" for s in seconds)]
            )
    print(f"A message costs {1e6 * cost:.0f} µs.\n")
    print(table(["format", "ranks", "messages", "MB", "rounds", *RATES], rows))


if __name__ == "__main__":
    main()
