"""`auto` compression: time a step and the link, and choose the wire format from them."""

import time
from collections.abc import Callable

import tensorflow as tf

from hvdtrain.exchange.formats import WireFormat, choose_format, suits_local_steps
from hvdtrain.parallel.tensorflow.base_engine import Engine

#: The sizes of the test allreduces, in values. Testing stops at the first size whose transfer takes
#: `_ENOUGH_SECONDS`, because that is enough to measure a slow link.
_PROBES, _ENOUGH_SECONDS = (2**16, 2**18, 2**20), 0.3


def measure_and_choose(
    engine: Engine, backprop: Callable[[], object], values: int, *, low_bits: bool
) -> tuple[WireFormat, str]:
    """Return the format for a gradient with this many `values`, and the reason in words. Collective."""
    world = engine.world

    def quickest(work: Callable[[], object]) -> float:
        times = []
        for _ in range(3):
            world.barrier()
            began = time.perf_counter()
            work()
            times.append(time.perf_counter() - began)
        return max(world.allgather(min(times)))

    def summing(size: int) -> float:
        probe = tf.zeros(size)
        # Fetching one value waits for the sum. Fetching all would also time the copy from the GPU.
        return quickest(lambda: engine.allreduce(probe)[:1].numpy())

    step = quickest(backprop)
    latency, per_value = fit_link(summing, values)
    transfer = per_value * values
    wire = choose_format(transfer, step, low_bits=low_bits, latency=latency, overlaps=engine.overlaps)
    reason = (
        f"a step computes for {1000 * step:.0f} ms and an fp32 exchange takes {1000 * transfer:.0f} ms, "
        f"after {1000 * latency:.0f} ms of latency, so it is {wire.name if wire.compressed else 'fp32'}"
    )
    if len(set(world.hosts)) > 1 and suits_local_steps(
        wire, transfer, step, latency, overlaps=engine.overlaps
    ):
        reason += ". Each step will still wait for the link: try the strategy local"
    return wire, reason


def fit_link(summing: Callable[[int], float], values: int) -> tuple[float, float]:
    """Return the latency of an allreduce, and its seconds per value. `summing(n)` times one of n values."""
    points = [(1, latency := summing(1))]
    for size in _PROBES:
        points.append((size, summing(size)))
        if size >= values or points[-1][1] > latency + _ENOUGH_SECONDS:
            break
    (small, quick), (large, slow) = points[-2:]
    return latency, max(slow - quick, 0) / (large - small)
