"""Choose and open an engine: `mpi` works on host memory, `nccl` inside XLA, and `horovod` on any device."""

import logging
import os

from hvdtrain.cluster import World
from hvdtrain.cluster.world import agreed
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.parallel.tensorflow.base_engine import Engine
from hvdtrain.parallel.tensorflow.devices import Devices
from hvdtrain.parallel.tensorflow.installed_horovod import load_horovod
from hvdtrain.parallel.tensorflow.mpi_engine import MpiEngine
from hvdtrain.patches import probes

log = logging.getLogger(__name__)

ENGINES = ("auto", "mpi", "nccl", "horovod")


def open_engine(world: World, name: str, devices: Devices) -> Engine:
    """Open the named engine. Collective.

    `auto` means `nccl` if every rank has its own GPU and NCCL works there, and otherwise `mpi`.
    """
    may_share = all(world.allgather(os.environ.get("HVDTRAIN_SHARE_GPU") == "1"))
    suits_nccl = devices.own_gpu or (devices.shared_gpu and may_share)
    with world.raise_together():
        probes.check(probes.STEP_PROBES)
        if name == "horovod" and (problem := horovod_problem()):
            raise InputError(
                f"--engine horovod cannot run on {world.host}: {problem}. "
                "Run `hvdtrain build-horovod` there, or use --engine mpi."
            )
        uses_nccl = (name == "nccl" and not may_share) or (name == "horovod" and horovod_built("nccl"))
        if uses_nccl and devices.shared_gpu:
            raise InputError(
                f"--engine {name} needs a GPU for each rank, as NCCL refuses two ranks on one. "
                "Start fewer ranks, or use --engine mpi."
            )
    if name == "horovod" and world.size > 1:
        from hvdtrain.parallel.tensorflow.horovod_engine import HorovodEngine

        return HorovodEngine(world, devices)
    if world.size == 1:
        host = Engine(world, "horovod" if name == "horovod" else "mpi")
    else:
        host = MpiEngine(world, devices)
    if name == "nccl" or (name == "auto" and suits_nccl and world.size > 1):
        return _open_nccl(host, devices, is_required=name == "nccl")
    return host


def _open_nccl(host: Engine, devices: Devices, *, is_required: bool) -> Engine:
    """Open the nccl engine. If that fails and it is not required, warn and return the `host` engine."""
    from hvdtrain.parallel.tensorflow.nccl_start import start_nccl

    try:
        return start_nccl(host, devices)
    except HvdtrainError as error:
        if is_required:
            raise agreed(
                InputError(f"--engine nccl cannot run: {error}. --engine mpi needs no NCCL")
            ) from None
        if host.world.is_chief:
            log.warning(
                "the nccl engine cannot run, so gradients go through host memory, over MPI: %s", error
            )
        return host


def horovod_problem() -> str | None:
    try:
        horovod = load_horovod()
    except Exception as error:  # A build for another TensorFlow raises TensorFlow's own errors.
        return f"Horovod does not load ({error})"
    # Any build of Horovod will do, unless it is too old or lacks MPI.
    if not hasattr(horovod, "Product"):
        return "its Horovod is older than 0.26"
    return None if horovod.mpi_built() else "its Horovod was built without MPI"


def horovod_built(feature: str) -> int:
    """Return whether Horovod was built with `nccl`, `cuda` or `rocm`. It is 0 if Horovod is unusable."""
    if horovod_problem():
        return 0
    return getattr(load_horovod(), f"{feature}_built")()
