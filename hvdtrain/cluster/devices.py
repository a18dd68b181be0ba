"""Start TensorFlow on this rank's share of the host."""

import contextlib
import logging
import os
import platform
import sys
from dataclasses import dataclass
from typing import Any, TypeVar

from hvdtrain.cluster import placement
from hvdtrain.cluster.launcher import find_launch
from hvdtrain.cluster.quiet import without_startup_noise
from hvdtrain.cluster.world import World, name_ranks
from hvdtrain.errors import InputError

T = TypeVar("T")
log = logging.getLogger(__name__)

# Loading TensorFlow's libraries holds the GIL, which silences the watchdog's thread.
_IMPORT_GRACE_SECONDS = 30.0
CUDA_CURE = (
    "Install CUDA's libraries (`pip install 'hvdtrain[cuda]'`) or load your site's CUDA and cuDNN modules. "
    "TF_CPP_MIN_LOG_LEVEL=0 shows what is missing, and CUDA_VISIBLE_DEVICES=-1 chooses the CPU."
)


@dataclass(frozen=True)
class Devices:
    """This rank's GPU by name, whether every rank has a GPU to itself, and this rank's CPU threads."""

    gpu: str | None
    own_gpu: bool
    threads: int


def load_tensorflow(world: World, *, deterministic: bool = False) -> Devices:
    """Import TensorFlow, and give it this rank's GPU and share of the cores. Collective."""
    threads = share_cores(world)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    if (sys.platform, platform.machine()) == ("linux", "x86_64"):
        # TensorFlow turns oneDNN on by itself only on recent Intel CPUs, though others gain from it too.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    world.progress.grace = _IMPORT_GRACE_SECONDS
    try:
        world.barrier()
        with world.slow("loading TensorFlow"), without_startup_noise():
            import keras
            import tensorflow as tf

            gpus = tf.config.list_physical_devices("GPU")
        world.require_same({"TensorFlow version": tf.__version__, "Keras version": keras.__version__})
    finally:
        world.progress.grace = 0.0

    # A script that has already run an operation keeps the threads that it started with.
    with contextlib.suppress(RuntimeError):
        tf.config.threading.set_intra_op_parallelism_threads(threads)
        # At least two, so that an operation that waits for the other ranks never holds up backprop.
        inter = int(os.environ.get("TF_NUM_INTEROP_THREADS") or min(max(threads, 2), 4))
        tf.config.threading.set_inter_op_parallelism_threads(inter)
    if deterministic:
        tf.config.experimental.enable_op_determinism()
    gpu, own_gpu = _take_gpu(world, tf, gpus)
    return Devices(gpu, own_gpu, threads)


def share_cores(world: World) -> int:
    """Return this rank's thread count, and warn of ranks that mpirun has pinned. Collective."""
    own = placement.usable_cpus()
    masks = _on_this_host(world, own)
    launch = find_launch()
    by_mpirun = launch is not None and launch.by_open_mpi
    _warn(
        world,
        by_mpirun and placement.is_pinned(own, masks, placement.usable_cpus(os.getppid())),
        "mpirun has pinned %s to one core each, and leaves the other cores idle. Add `--bind-to none`.",
    )
    chosen = int(os.environ.get("TF_NUM_INTRAOP_THREADS") or 0)
    return chosen or placement.fair_threads(own, masks, placement.cpu_quota())


def _take_gpu(world: World, tf: Any, gpus: list[Any]) -> tuple[str | None, bool]:
    with world.agree():
        if not gpus and placement.scheduler_gave_gpus():
            raise InputError(f"Slurm gave this job GPUs, but TensorFlow sees none. {CUDA_CURE}")
    unused = not gpus and placement.host_has_gpus()
    _warn(world, unused, f"The host has a GPU, but TensorFlow sees none for %s. {CUDA_CURE}")

    visible = _on_this_host(world, placement.gpu_identities(len(gpus)))
    choices = placement.assign_gpus(visible)
    taken = [seen[index] for seen, index in zip(visible, choices, strict=True) if index is not None]
    index = choices[world.local_rank]
    shared = index is not None and taken.count(visible[world.local_rank][index]) > 1
    _warn(world, shared, "There are fewer GPUs than ranks, so %s must share. One rank per GPU is faster.")
    if any(world.allgather(bool(gpus))):
        _warn(world, not gpus, "No GPU for %s: the other ranks will wait for the CPU at every step.")

    name, pinned = None, True
    if index is not None:
        name = tf.config.experimental.get_device_details(gpus[index]).get("device_name", gpus[index].name)
        try:
            tf.config.set_visible_devices(gpus[index], "GPU")
            tf.config.experimental.set_memory_growth(gpus[index], True)
        except RuntimeError:
            pinned = len(gpus) == 1
    _warn(world, not pinned, "TensorFlow had already started on %s, so the script must choose the GPU.")
    return name, all(world.allgather(name is not None and pinned and not shared))


def _on_this_host(world: World, value: T) -> list[T]:
    values = world.allgather(value)
    return [each for each, host in zip(values, world.hosts, strict=True) if host == world.host]


def _warn(world: World, applies: bool, message: str) -> None:
    """Warn once, on rank 0, naming the ranks for which `applies` is true."""
    ranks = [rank for rank, flag in enumerate(world.gather(applies)) if flag]
    if ranks:
        log.warning(message, name_ranks(ranks, world.hosts))
