"""`--compression auto`: the mildest wire format whose transfer fits under backprop."""

import logging
import math
import time
from collections.abc import Callable

import keras
import tensorflow as tf

from hvdtrain.exchange import collectives
from hvdtrain.exchange.engines import Engine
from hvdtrain.training.backprop import Backprop, Batch
from hvdtrain.training.plan import Plan

log = logging.getLogger(__name__)

#: Bytes on the wire as a share of fp32's, levels included, mildest first.
_SHARES = {"none": 1.0, "fp16": 0.5, "q8": 0.26, "q4": 0.135, "q2": 0.07, "q1": 0.04}
#: Backprop is about two thirds of a step, and the first bucket is not ready at its start.
_HIDDEN_SHARE = 0.5
_PROBE_VALUES = 2**20


def mildest_wire(fp32_seconds: float, step_seconds: float, *, low_bits: bool) -> str:
    last = "q1" if low_bits else "q4"
    hidden = _HIDDEN_SHARE * step_seconds
    return next(wire for wire, share in _SHARES.items() if wire == last or share * fp32_seconds <= hidden)


def measure_and_choose(model: keras.Model, plan: Plan, engine: Engine) -> str:
    """Collective. Leaves the model as it was."""
    world, side = engine.world, plan.task.image_size
    rows = math.ceil(plan.global_batch / world.size)
    example = plan.recipe.preprocess(tf.zeros((side, side, 3), tf.uint8), plan.task)
    batch = Batch(
        tf.random.stateless_normal((rows, *example.shape), (0, 0)), tf.zeros(rows, tf.int32), tf.ones(rows)
    )
    backprop, statistics = Backprop(model, plan), [each.numpy() for each in model.non_trainable_weights]
    passes = tf.function(lambda batch: backprop(batch, tf.constant(1.0), tf.constant(1.0)), autograph=False)
    values = sum(math.prod(weight.shape) for weight in backprop.weights)
    probe = tf.zeros(min(values, _PROBE_VALUES))

    def quickest(work: Callable[[], tf.Tensor]) -> float:
        times = []
        for _ in range(3):
            world.barrier()
            began = time.perf_counter()
            work().numpy()
            times.append(time.perf_counter() - began)
        return max(world.allgather(min(times)))

    step = quickest(lambda: passes(batch).sums)
    transfer = quickest(lambda: collectives.allreduce(engine, probe)) * values / len(probe)
    for variable, value in zip(model.non_trainable_weights, statistics, strict=True):
        variable.assign(value)
    wire = mildest_wire(transfer, step, low_bits=plan.settings.suits_low_bits)
    log.info(
        "--compression auto: a step computes for %.0f ms and an fp32 exchange takes %.0f ms, so it is %s",
        *(1000 * step, 1000 * transfer, "fp32" if wire == "none" else wire),
    )
    return wire
