"""Divides the global batch into slices in proportion to each rank's speed."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.cluster import World
from hvdtrain.cluster.world import name_ranks
from hvdtrain.patches.compat import unwrapped

_MEASURING_SECONDS = 1.5
#: Ranks whose times are within this ratio count as equally fast.
_EQUAL_RATIO = 1.1


def measure_slices(
    world: World,
    model: keras.Model,
    inputs: Callable[[int], Any],
    total: int,
    least: int = 1,
    seconds_for: Callable[[list[int]], list[float]] | None = None,
) -> list[int]:
    """Return how many rows each rank should take of a batch of `total` rows. Collective.

    `inputs(n)` makes an input of n rows, and `least` is the smallest slice. If the other ranks have no model,
    pass `seconds_for`, which returns each rank's time for a pass over its slice.
    """
    backprop = tf.function(backprop_of(model), autograph=False)

    def time_own_slice(slices: list[int]) -> list[float]:
        given = inputs(max(slices[world.rank], 1))
        return time_each_rank(world, lambda: backprop(given).numpy())

    slices = in_proportion([1.0] * world.size, total, least)
    for _ in range(2):  # Measure twice, because a pass has a fixed cost that does not shrink with its rows.
        seconds = np.array((seconds_for or time_own_slice)(slices))
        if seconds.max() < _EQUAL_RATIO * seconds.min():
            break
        slices = in_proportion(np.maximum(slices, 1) / seconds, total, least)
    return slices


def backprop_of(model: keras.Model) -> Callable[[Any], tf.Tensor]:
    @tf.autograph.experimental.do_not_convert
    def backprop(given: Any) -> tf.Tensor:
        # Use `training=False`. Training would change statistics and seeds, and might wait for other ranks.
        with tf.GradientTape() as tape:
            outputs = [
                each for each in tf.nest.flatten(model(given, training=False)) if each.dtype.is_floating
            ]
        gradients = tape.gradient(outputs, list(map(unwrapped, model.trainable_weights)))
        return tf.linalg.global_norm([tf.cast(each, tf.float32) for each in gradients if each is not None])

    return backprop


def time_each_rank(world: World, work: Callable[[], object]) -> list[float]:
    """Return the seconds that `work` takes on each rank, while all run it at once. Collective."""
    work()
    world.barrier()
    began, passes = time.perf_counter(), 0
    while passes < 2 or time.perf_counter() - began < _MEASURING_SECONDS:
        work()
        passes += 1
    return world.allgather((time.perf_counter() - began) / passes)


def in_proportion(speeds: Sequence[float] | np.ndarray, total: int, least: int) -> list[int]:
    least = min(least, total // len(speeds))
    spare = np.maximum(total * np.divide(speeds, np.sum(speeds)) - least, 1e-9)
    ends = np.rint((total - least * len(speeds)) * np.cumsum(spare) / spare.sum())
    return [least + int(each) for each in np.diff(ends, prepend=0)]


def record(world: World, slices: Sequence[int] | None) -> dict[str, Any] | None:
    return {"hosts": list(world.hosts), "slices": list(slices)} if slices else None


def recorded(world: World, earlier: dict[str, Any] | None) -> list[int] | None:
    """Return the slices that `record` stored, if every rank is still on the same host.

    Reusing them keeps a resumed run exact.
    """
    return earlier["slices"] if earlier and earlier["hosts"] == list(world.hosts) else None


def describe_slices(world: World, slices: Sequence[int]) -> str:
    ranks = {rows: [rank for rank, each in enumerate(slices) if each == rows] for rows in slices}
    shares = (f"{rows} for {name_ranks(there, world.hosts)}" for rows, there in ranks.items())
    return f"of {sum(slices)} examples, {'; '.join(shares)}"
