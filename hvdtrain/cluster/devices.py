"""Start TensorFlow on this rank's share of the host."""

import os
from dataclasses import dataclass

from hvdtrain.cluster.world import World


@dataclass(frozen=True)
class Devices:
    gpu: str | None
    own_gpu: bool
    threads: int


def load_tensorflow(world: World, *, deterministic: bool = False) -> Devices:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    import tensorflow as tf

    threads = max(1, len(os.sched_getaffinity(0)) // world.local_size)
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    if deterministic:
        tf.config.experimental.enable_op_determinism()
    return Devices(None, False, threads)
