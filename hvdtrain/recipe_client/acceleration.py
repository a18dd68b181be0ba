"""A command's defaults for speed on a GPU, and its advice on the choices that it leaves to the user."""

import logging
import time
from dataclasses import replace

import keras
import tensorflow as tf

from hvdtrain.cluster import World
from hvdtrain.errors import InputError
from hvdtrain.parallel.tensorflow import xla
from hvdtrain.parallel.tensorflow.base_engine import Engine
from hvdtrain.parallel.tensorflow.devices import Devices
from hvdtrain.patches.compat import layers_of
from hvdtrain.recipe_client.backprop import Backprop, example_batch
from hvdtrain.recipe_client.plan import RunPlan
from hvdtrain.trainer.settings import FEW_ROWS, Settings

log = logging.getLogger(__name__)

#: The compute capabilities from which cards multiply float16, and bfloat16, on tensor cores.
_FAST_FLOAT16, _FAST_BFLOAT16 = (7, 0), (8, 0)
#: A smaller speed-up is not worth the change in results that 16 bits would bring.
_NOTABLE_GAIN = 1.25


def choose_xla_and_batch_norm(
    plan: RunPlan, model: keras.Model, engine: Engine, devices: Devices
) -> Settings:
    """Choose XLA and synchronized batch norm, unless the user has. Collective.

    The two go together only on an engine whose collectives XLA can compile.
    """
    settings, world = plan.settings, engine.world
    synchronized, compiled = settings.sync_batch_norm, settings.xla
    if synchronized is None:
        has_few_rows = world.size > 1 and plan.global_batch // settings.accumulate // world.size < FEW_ROWS
        synchronized = has_few_rows and (engine.compiles or not compiled)
    if compiled is None:
        # Keras, too, leaves XLA off when kernels must be repeatable.
        compiled = bool(devices.gpu) and not settings.deterministic and (engine.compiles or not synchronized)
        compiled = compiled and _can_compile(world, plan, model)
    with world.raise_together():
        if compiled and synchronized and not engine.compiles:
            raise InputError(
                "--sync-batch-norm communicates inside the forward pass, which --xla cannot compile on the "
                f"{engine.name} engine: use --engine nccl, or leave out --xla"
            )
        pools = any(isinstance(layer, keras.layers.MaxPooling2D) for layer in layers_of(model))
        if compiled and settings.deterministic and devices.gpu and pools:
            raise InputError(
                "--deterministic cannot go with --xla on a GPU for this model, as XLA has no repeatable "
                "gradient of max pooling: leave out one of them"
            )
    return replace(settings, sync_batch_norm=synchronized, xla=compiled)


def _can_compile(world: World, plan: RunPlan, model: keras.Model) -> bool:
    obstacle = next(filter(None, world.allgather(_obstacle_to_xla(plan, model))), None)
    if obstacle:
        log.info("training without XLA, which is slower, as %s", obstacle)
    return not obstacle


def _obstacle_to_xla(plan: RunPlan, model: keras.Model) -> str | None:
    if layer := next((each for each in layers_of(model) if not each.supports_jit), None):
        return f"Keras does not compile the layer {layer.name}"
    try:
        # This needs CUDA's assembler and its library of mathematical functions, which a site may lack.
        xla.compiled(tf.exp).get_concrete_function(tf.TensorSpec([2]))(tf.zeros([2])).numpy()
        if plan.is_users_recipe:
            # Lowering the pass to HLO finds any op that XLA lacks, and is much quicker than compiling it.
            one_pass, batch = xla.compiled(Backprop(model, plan).one_pass), example_batch(plan, 2)
            one_pass.experimental_get_compiler_ir(batch, tf.constant(2.0), tf.constant(1.0))(stage="hlo")
    except (tf.errors.OpError, ValueError) as error:
        return f"it fails here: {' '.join(getattr(error, 'message', str(error)).split())[:300]}"
    return None


def advise_precision(settings: Settings, devices: Devices) -> None:
    """Tell a float32 run how much faster this card multiplies in 16 bits."""
    capability = devices.compute_capability or (0, 0)
    if settings.precision != "float32" or capability < _FAST_FLOAT16:
        return
    half = tf.bfloat16 if capability >= _FAST_BFLOAT16 else tf.float16
    if (gain := _seconds_to_multiply(tf.float32) / _seconds_to_multiply(half)) >= _NOTABLE_GAIN:
        log.info(
            "this %s multiplies matrices %.1f times as fast in 16 bits as in float32. "
            "--precision mixed_%s uses that, and halves the memory of the activations",
            *(devices.gpu, gain, half.name),
        )


def _seconds_to_multiply(dtype: tf.DType) -> float:
    matrix, times = tf.ones([4096, 4096], dtype), []
    for _ in range(3):  # The first round loads the kernels.
        began = time.perf_counter()
        for _ in range(16):
            product = matrix @ matrix
        product[0, 0].numpy()
        times.append(time.perf_counter() - began)
    return min(times)
