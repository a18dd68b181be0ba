"""Engines move tensors between ranks: `mpi` on host memory, `horovod` on any device."""

from __future__ import annotations

import importlib
import logging
from typing import TYPE_CHECKING, Any, Protocol

from hvdtrain.errors import InputError

if TYPE_CHECKING:
    import numpy as np

    from hvdtrain.cluster import Devices, World
    from hvdtrain.exchange.codecs import Format
    from hvdtrain.exchange.engines.meter import Meter
    from hvdtrain.exchange.layout import Layout

log = logging.getLogger(__name__)

ENGINES = ("auto", "mpi", "horovod")

Tensor = Any


class Reducer(Protocol):
    """An engine's side of one `GradientExchange`. Residuals are flat, as the layout places them."""

    def sum(self, tensors: list[Tensor], exact: bool | Tensor) -> tuple[list[Tensor], Tensor]:
        """Return the flat sums of the layout's flat tensors, and whether they are finite."""

    def residual(self) -> np.ndarray: ...

    def load_residual(self, residual: np.ndarray) -> None: ...


class Engine(Protocol):
    name: str
    world: World

    def reducer(self, layout: Layout, wire: Format | None, meter: Meter) -> Reducer: ...

    def allreduce(self, tensor: Tensor) -> Tensor: ...

    def allgather(self, tensor: Tensor) -> Tensor: ...

    def broadcast(self, tensor: Tensor, root: int) -> Tensor: ...


def open_engine(world: World, name: str, devices: Devices) -> Engine:
    """Collective. `auto` is `horovod` where every rank has its own GPU and Horovod has NCCL, else `mpi`."""
    if name not in ENGINES:
        raise InputError(f"--engine must be one of {', '.join(ENGINES)}, not {name!r}")
    if name == "auto":
        name = _choose(world, devices)
    if name == "horovod":
        with world.agree():
            if problem := _horovod_problem():
                raise InputError(
                    f"--engine horovod cannot run on {world.host}: {problem}. "
                    "Run `hvdtrain build-horovod` there, or use --engine mpi."
                )

    if world.size == 1:
        from hvdtrain.exchange.engines.solo import SoloEngine

        return SoloEngine(world, name)
    if name == "horovod":
        from hvdtrain.exchange.engines.horovod import HorovodEngine

        return HorovodEngine(world, devices)
    from hvdtrain.exchange.engines.mpi import MpiEngine

    return MpiEngine(world, devices)


def _choose(world: World, devices: Devices) -> str:
    if world.size == 1 or not devices.own_gpu:
        return "mpi"
    if all(world.allgather(_has_nccl())):
        return "horovod"
    if world.is_chief:
        log.warning(
            "Every rank has a GPU, but Horovod with NCCL is missing, so gradients go through host memory. "
            "Run `hvdtrain build-horovod --nccl` for a faster exchange."
        )
    return "mpi"


def _horovod_problem() -> str | None:
    try:
        importlib.import_module("horovod.tensorflow")
    except Exception as error:  # a build for another TensorFlow fails with TensorFlow's own error types
        return f"Horovod does not load ({error})"
    return None


def _has_nccl() -> bool:
    return not _horovod_problem() and bool(importlib.import_module("horovod.tensorflow").nccl_built())
