"""Start TensorFlow on this rank's share of the host."""

import contextlib
import logging
import os
from dataclasses import dataclass
from typing import Any

from hvdtrain.cluster import placement
from hvdtrain.cluster.world import World, name_ranks
from hvdtrain.errors import InputError
from hvdtrain.parallel.tensorflow.quiet import without_startup_noise

log = logging.getLogger(__name__)

# Loading TensorFlow's libraries holds the GIL, which silences the watchdog's thread.
_IMPORT_GRACE_SECONDS = 30.0
CUDA_ADVICE = (
    "Install CUDA's libraries (`pip install 'hvdtrain[cuda]'`) or load your site's CUDA and cuDNN modules. "
    "TF_CPP_MIN_LOG_LEVEL=0 TF_CPP_MAX_VLOG_LEVEL=1 shows what is missing, and CUDA_VISIBLE_DEVICES=-1 "
    "chooses the CPU."
)


@dataclass(frozen=True)
class Devices:
    """This rank's GPU by name, whether every rank has a GPU to itself, and this rank's CPU threads."""

    gpu: str | None
    own_gpu: bool
    threads: int
    #: Whether any two ranks share one GPU.
    shared_gpu: bool = False
    #: CUDA's own number for this rank's card. TensorFlow calls that card GPU:0, whatever this number is.
    cuda_index: int | None = None
    #: For example (8, 0). It is None unless the card is NVIDIA's.
    compute_capability: tuple[int, int] | None = None

    @property
    def label(self) -> str:
        return self.gpu or f"CPU, {self.threads} thread{'s' * (self.threads > 1)}"


def load_tensorflow(world: World, *, deterministic: bool = False) -> Devices:
    """Import TensorFlow, and give it this rank's GPU and share of the cores. Collective."""
    threads = placement.share_cores(world)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    if deterministic:
        # NCCL otherwise chooses among algorithms that add in different orders.
        os.environ.setdefault("NCCL_ALGO", "Ring")
    world.progress.grace = _IMPORT_GRACE_SECONDS
    try:
        world.barrier()
        with world.long_phase("loading TensorFlow"), without_startup_noise():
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
    devices = _take_gpu(world, tf, gpus, threads)
    from hvdtrain.parallel.tensorflow import cpu_kernels

    cpu_kernels.use_on_this_rank(on_cpu=devices.gpu is None)
    return devices


def devices_in_use(world: World, devices: Devices) -> Devices:
    """Describe the devices again, since a script may have chosen another GPU, or none. Collective."""
    import tensorflow as tf

    from hvdtrain.parallel.tensorflow import cpu_kernels

    now = _describe(world, tf, devices.threads)
    moved_together = now.shared_gpu and not devices.shared_gpu
    if moved_together and world.is_chief:
        log.warning(
            "The script has put several ranks on one GPU. One rank per GPU is faster: "
            "choose gpus[hvd.local_rank()], or leave the choice to hvd.init()."
        )
    _require_gpus_on_all_or_none(world, now.gpu is not None, "Hide the GPUs from all ranks, or from none.")
    cpu_kernels.use_on_this_rank(on_cpu=now.gpu is None)
    return now


def _require_gpus_on_all_or_none(world: World, has_gpu: bool, advice: str) -> None:
    without = [rank for rank, has in enumerate(world.allgather(has_gpu)) if not has]
    with world.raise_together():
        if 0 < len(without) < world.size:
            raise InputError(
                f"TensorFlow sees no GPU for {name_ranks(without, world.hosts)}, though the other ranks have "
                f"one. A CPU and a GPU round differently, so the replicas would drift apart. {advice}"
            )


def _take_gpu(world: World, tf: Any, gpus: list[Any], threads: int) -> Devices:
    with world.raise_together():
        if not gpus and placement.scheduler_gave_gpus():
            raise InputError(f"Slurm gave this job GPUs, but TensorFlow sees none. {CUDA_ADVICE}")
    _require_gpus_on_all_or_none(world, bool(gpus), CUDA_ADVICE)
    unused = not gpus and placement.host_has_gpus()
    world.warn(unused, f"The host has a GPU, but TensorFlow sees none for %s. {CUDA_ADVICE}")

    visible = world.allgather_on_host(placement.gpu_identities(len(gpus)))
    choices = placement.assign_gpus(visible)
    taken = [seen[index] for seen, index in zip(visible, choices, strict=True) if index is not None]
    index = choices[world.local_rank]
    shared = index is not None and taken.count(visible[world.local_rank][index]) > 1
    world.warn(shared, "There are fewer GPUs than ranks, so %s must share. One rank per GPU is faster.")

    pinned = True
    if index is not None:
        try:
            tf.config.set_visible_devices(gpus[index], "GPU")
            tf.config.experimental.set_memory_growth(gpus[index], True)
        except RuntimeError:
            pinned = len(tf.config.get_visible_devices("GPU")) <= 1
        except ValueError:  # The script has set a memory limit, which rules out growth.
            pass
    world.warn(not pinned, "TensorFlow had already started on %s, so the script must choose the GPU.")
    return _describe(world, tf, threads)


def _describe(world: World, tf: Any, threads: int) -> Devices:
    """Find the card on which TensorFlow places this rank's ops, and whether ranks share one. Collective."""
    gpus, visible = tf.config.list_physical_devices("GPU"), tf.config.get_visible_devices("GPU")
    # TensorFlow lists the cards in CUDA's order, and the first visible one becomes GPU:0.
    index = min(map(gpus.index, visible), default=None)
    name = identity = capability = None
    if index is not None:
        details = tf.config.experimental.get_device_details(gpus[index])
        name, capability = details.get("device_name", gpus[index].name), details.get("compute_capability")
        identity = placement.gpu_identities(len(gpus))[index]
    on_host = world.allgather_on_host(identity)
    shared = identity is not None and on_host.count(identity) > 1
    # NCCL does not work on the MIG slices of a card.
    own = name is not None and "MIG" not in name and not shared
    owns, shares = zip(*world.allgather((own, shared)), strict=True)
    return Devices(name, all(owns), threads, any(shares), index, capability)
