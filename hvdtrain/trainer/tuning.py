"""What a run measures before its first step: the wire format under `auto`, and the slices under `balance`.

`earlier` describes the run that is being resumed. Its choices are reused, which keeps the resume exact.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import keras

from hvdtrain.cluster import World
from hvdtrain.exchange.formats import FORMATS, WireFormat
from hvdtrain.parallel import balance
from hvdtrain.parallel.tensorflow.auto_wire import measure_and_choose
from hvdtrain.parallel.tensorflow.base_engine import Engine

log = logging.getLogger(__name__)


def earlier_wire(earlier: dict[str, Any] | None, format_option: Callable[..., str]) -> WireFormat | None:
    if not (earlier and earlier["settings"].get("compression") == "auto" and earlier["world_size"] > 1):
        return None
    log.info("%s keeps its earlier choice, %s", format_option("compression", "auto"), earlier["compression"])
    return FORMATS[earlier["compression"]]


def choose_wire(
    engine: Engine,
    backprop: Callable[[], object],
    values: int,
    changed: Sequence[Any],
    format_option: Callable[..., str],
    *,
    low_bits: bool,
) -> WireFormat:
    """Choose the wire format by timing `backprop`, and the link for a gradient with this many `values`.

    `changed` lists the variables that `backprop` writes. Their values are restored afterwards.
    """
    before = [variable.numpy() for variable in changed]
    wire, reason = measure_and_choose(engine, backprop, values, low_bits=low_bits)
    for variable, value in zip(changed, before, strict=True):
        variable.assign(value)
    log.info("%s: %s", format_option("compression", "auto"), reason)
    return wire


def choose_slices(
    world: World,
    earlier: dict[str, Any] | None,
    model: keras.Model,
    inputs: Callable[[int], Any],
    total: int,
    least: int = 1,
    seconds_for: Callable[[list[int]], list[float]] | None = None,
) -> list[int]:
    """Each rank's rows of a batch of `total`. `balance.measure_slices` describes the arguments."""
    slices = balance.recorded(world, (earlier or {}).get("balance"))
    if not slices or sum(slices) != total or min(slices) < min(least, total // world.size):
        slices = balance.measure_slices(world, model, inputs, total, least, seconds_for)
    log.info("balance: %s", balance.describe_slices(world, slices))
    return slices
