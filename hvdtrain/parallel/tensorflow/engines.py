"""Choose and open an engine: `mpi` works on host memory, and `horovod` on any device."""

import importlib.util
import logging

from hvdtrain.cluster import World
from hvdtrain.errors import InputError
from hvdtrain.parallel.tensorflow import probes
from hvdtrain.parallel.tensorflow.base_engine import Engine
from hvdtrain.parallel.tensorflow.devices import Devices
from hvdtrain.parallel.tensorflow.mpi_engine import MpiEngine

log = logging.getLogger(__name__)

ENGINES = ("auto", "mpi", "horovod")


def open_engine(world: World, name: str, devices: Devices) -> Engine:
    """Collective. `auto` is `horovod` where every rank has its own GPU and Horovod has NCCL, else `mpi`.

    Both send the same bytes between hosts, so that choice rests on the way from a GPU to the network.
    """
    if name == "auto":
        name = _choose(world, devices)
    with world.raise_together():
        probes.check(probes.STEP_PROBES)
        if name == "horovod" and (problem := horovod_problem()):
            raise InputError(
                f"--engine horovod cannot run on {world.host}: {problem}. "
                "Run `hvdtrain build-horovod` there, or use --engine mpi."
            )
        if name == "horovod" and devices.shared_gpu and horovod_built("nccl"):
            raise InputError(
                "--engine horovod needs a GPU for each rank, as NCCL refuses two ranks on one. "
                "Start fewer ranks, or use --engine mpi."
            )
    if world.size == 1:
        return Engine(world, name)
    if name == "horovod":
        from hvdtrain.parallel.tensorflow.horovod_engine import HorovodEngine

        return HorovodEngine(world, devices)
    return MpiEngine(world, devices)


def _choose(world: World, devices: Devices) -> str:
    if world.size == 1 or not devices.own_gpu:
        return "mpi"
    if all(world.allgather(horovod_built("nccl"))):
        return "horovod"
    if world.is_chief:
        log.warning(
            "Every rank has a GPU, but Horovod with NCCL is missing, so gradients go through host memory. "
            "Run `hvdtrain build-horovod --nccl` for a faster exchange."
        )
    return "mpi"


def horovod_problem() -> str | None:
    try:
        horovod = importlib.import_module("horovod.tensorflow")
    except Exception as error:  # a build for another TensorFlow fails with TensorFlow's own error types
        return f"Horovod does not load ({error})"
    # A site's own build serves, unless it is one of these.
    if not hasattr(horovod, "Product"):
        return "its Horovod is older than 0.26"
    return None if horovod.mpi_built() else "its Horovod was built without MPI"


def horovod_built(feature: str) -> int:
    """What the installed Horovod says of `nccl`, `cuda` or `rocm`. It is 0 where none loads."""
    if not importlib.util.find_spec("horovod") or horovod_problem():
        return 0
    return getattr(importlib.import_module("horovod.tensorflow"), f"{feature}_built")()
