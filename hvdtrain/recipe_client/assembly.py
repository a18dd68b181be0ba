"""Put a training step together from a plan: the model, its first weights, the engine and the wire format."""

import logging
import math
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.cluster import World
from hvdtrain.exchange.formats import FP32, WireFormat
from hvdtrain.parallel.fused_batch_norm import fuse_batch_norm
from hvdtrain.parallel.replica import Replica, refresh_copies
from hvdtrain.parallel.sync_batch_norm import synchronize_batch_norm
from hvdtrain.parallel.tensorflow.base_engine import Engine
from hvdtrain.parallel.tensorflow.devices import Devices
from hvdtrain.parallel.tensorflow.engines import open_engine
from hvdtrain.recipe_client.acceleration import advise_precision, choose_xla_and_batch_norm
from hvdtrain.recipe_client.backprop import Backprop, example_batch
from hvdtrain.recipe_client.models import build_model, freeze, initialize_from, input_shape, weight_shapes
from hvdtrain.recipe_client.plan import RunPlan
from hvdtrain.recipe_client.step import TrainStep
from hvdtrain.trainer import tuning
from hvdtrain.trainer.settings import flag

log = logging.getLogger(__name__)


def assemble(
    world: World, devices: Devices, plan: RunPlan, earlier: dict[str, Any] | None = None
) -> TrainStep:
    """Build the training step. Collective.

    `earlier` describes the run that is being resumed, if any. The caller loads its weights.
    """
    settings = plan.settings
    engine = open_engine(world, settings.engine, devices)
    replica = Replica(world, lambda: engine)
    with world.long_phase("building the model"):
        with world.raise_together():
            model = build_model(plan.recipe, plan.task, seed=settings.seed, precision=settings.precision)
        world.require_same({"the shapes of the model's weights": weight_shapes(model)})
        if source := None if earlier else world.broadcast(settings.init_from):
            log.info(world.on_chief(lambda: initialize_from(model, source, plan.task)))
        if settings.freeze:
            freeze(model)
        if not earlier:
            replica.copy_from_chief(model.weights)
            refresh_copies(model)
        settings = choose_xla_and_batch_norm(plan, model, engine, devices)
        plan = replace(plan, settings=settings)
        if world.is_chief:
            advise_precision(settings, devices)
        if settings.sync_batch_norm and world.size > 1:
            synchronize_batch_norm(replica, model)
        else:
            fuse_batch_norm(model)

        if settings.wire or world.size == 1:
            wire = settings.wire or FP32
        else:
            wire = tuning.earlier_wire(earlier, flag) or _choose_wire(model, plan, engine)
        if wire.low_bit and not settings.suits_low_bits and world.is_chief and world.size > 1:
            log.warning(
                "%s may train worse with %s than with momentum or adam, as it mistakes their error "
                "for variance. If they do, use -q 4",
                *(wire.label, settings.optimizer),
            )
        if settings.balance and world.size > 1:
            plan = replace(plan, slices=_choose_slices(world, model, plan, earlier))
        return TrainStep(replica, model, plan, wire)


def _choose_slices(
    world: World, model: keras.Model, plan: RunPlan, earlier: dict[str, Any] | None
) -> list[int]:
    shape, passes = input_shape(plan.recipe, plan.task), plan.settings.accumulate

    def inputs(rows: int) -> tf.Tensor:
        # Time only the rows of one pass, as those of a whole step may not fit in memory.
        return tf.random.stateless_normal((math.ceil(rows / passes), *shape), (0, 0))

    return tuning.choose_slices(world, earlier, model, inputs, plan.global_batch, passes)


def _choose_wire(model: keras.Model, plan: RunPlan, engine: Engine) -> WireFormat:
    rows = math.ceil(plan.global_batch / engine.world.size)
    batch, backprop = example_batch(plan, rows), Backprop(model, plan)
    passes = tf.function(lambda batch: backprop(batch, tf.constant(1.0), tf.constant(1.0)), autograph=False)
    return tuning.choose_wire(
        engine,
        lambda: passes(batch).gradients[-1].numpy(),
        sum(math.prod(weight.shape) for weight in backprop.weights),
        model.non_trainable_weights,
        flag,
        low_bits=plan.settings.suits_low_bits,
    )
