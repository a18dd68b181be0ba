"""`doctor --self-test`: train a small model with each engine and format, and compare with one CPU."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from hvdtrain.cluster import World
from hvdtrain.errors import InputError
from hvdtrain.exchange.formats import FORMATS, WireFormat
from hvdtrain.parallel.replica import Replica, Sums, Update
from hvdtrain.parallel.tensorflow.devices import Devices
from hvdtrain.parallel.tensorflow.engines import open_engine

_STEPS, _ROWS, _RATE = 12, 16, 0.01
_SHAPES = ((3, 3, 8, 16), (16,), (1024, 8))
#: For each format, the largest allowed error in the change of the weights, relative to the change on one CPU.
#: Each is a few times the format's usual error.
LIMITS = {"none": 1e-3, "fp16": 2e-3, "bf16": 1e-2, "q16": 1e-3, "q8": 1e-2, "q4": 5e-2, "q2": 0.2}
_ONE_BIT_LIMIT = 0.6


@dataclass(frozen=True)
class Trial:
    engine: str
    wire: WireFormat | None
    #: Why the engine was not tried.
    skipped: str = ""
    #: The largest error and the longest time of a step, over all ranks.
    error: float = 0.0
    step_seconds: float = 0.0
    replicas_equal: bool = True

    @property
    def limit(self) -> float:
        return LIMITS.get(self.wire.name, _ONE_BIT_LIMIT) if self.wire else 0.0

    @property
    def passed(self) -> bool:
        return self.replicas_equal and self.error <= self.limit


def trials(world: World, devices: Devices) -> Iterator[Trial]:
    """Try each engine and format.

    Collective. A single rank exchanges nothing, so only its device is compared with the CPU.
    """
    # TF32 rounds as coarsely as fp16, and would hide a fault of that size.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    with world.long_phase("training the reference"), tf.device("CPU:0"):
        reference = _reference(world.size)
    for name in ("mpi", "nccl", "horovod") if world.size > 1 else ("mpi", "nccl"):
        try:
            engine = open_engine(world, name, devices)
        except InputError as error:
            # A missing NCCL fails the test on hosts where `auto` would choose it, because jobs would be slow.
            yield Trial(name, None, str(error), error=math.inf if name == "nccl" and devices.own_gpu else 0.0)
            continue
        replica = Replica(world, lambda engine=engine: engine)  # type: ignore[misc]
        for wire in list(FORMATS.values())[: None if world.size > 1 else 1]:
            with world.long_phase(f"training with {wire.label} on the {name} engine"):
                trial = _trial(replica, wire, reference)
            yield trial


def _trial(replica: Replica, wire: WireFormat, reference: np.ndarray) -> Trial:
    world, weights = replica.world, _weights()
    strategy = replica.strategy(weights, wire)

    def descend(sums: Sums) -> None:
        for weight, total in zip(weights, sums.values, strict=True):
            weight.assign_sub(_RATE / world.size * total)

    def step(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        return replica.step(strategy, Update(_gradients(weights, images, labels), descend)).finite

    change, seconds = _train(weights, step, [world.rank], compiled=replica.engine.name == "nccl")
    error = np.nan_to_num(np.linalg.norm(change - reference) / np.linalg.norm(reference), nan=np.inf)
    error, seconds = np.max(world.allgather((error, seconds)), axis=0).tolist()
    return Trial(replica.engine.name, wire, "", error, seconds, not any(replica.differing_ranks(weights)))


def _reference(ranks: int) -> np.ndarray:
    weights = _weights()

    def step(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        for weight, gradient in zip(weights, _gradients(weights, images, labels), strict=True):
            weight.assign_sub(_RATE * gradient)
        return tf.constant(True)

    return _train(weights, step, list(range(ranks)))[0]


def _train(
    weights: list[tf.Variable], step: Callable, ranks: list[int], *, compiled: bool = False
) -> tuple[np.ndarray, float]:
    """Take the steps on these ranks' data. Return the change of the weights, and the quickest step's time."""
    draws = [np.random.RandomState([1, rank]) for rank in ranks]
    images = np.concatenate([each.normal(size=(_ROWS, 8, 8, 8)) for each in draws], dtype=np.float32)
    batch = tf.constant(images), tf.constant(images[:, 0, 0].argmax(-1))
    before, times = np.concatenate([each.numpy().ravel() for each in weights]), []
    graph = tf.function(step, jit_compile=compiled or None, autograph=False).get_concrete_function(*batch)
    for _ in range(_STEPS):
        began = time.perf_counter()
        graph(*batch).numpy()
        times.append(time.perf_counter() - began)
    return np.concatenate([each.numpy().ravel() for each in weights]) - before, min(times)


def _weights() -> list[tf.Variable]:
    random = np.random.RandomState(0)
    return [tf.Variable(random.normal(0, 0.05, shape).astype(np.float32)) for shape in _SHAPES]


def _gradients(weights: list[tf.Variable], images: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
    kernel, bias, dense = weights
    with tf.GradientTape() as tape:
        features = tf.tanh(tf.nn.conv2d(images, kernel, 1, "SAME") + bias)
        logits = tf.reshape(features, [-1, dense.shape[0]]) @ dense
        loss = tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(tf.one_hot(labels, 8), logits))
    return tape.gradient(loss, weights)
