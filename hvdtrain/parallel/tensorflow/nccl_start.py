"""Start the nccl engine, and prove on known values that it works, before any gradient depends on it."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

import numpy as np
import tensorflow as tf

from hvdtrain.cluster import World
from hvdtrain.errors import HvdtrainError
from hvdtrain.exchange.nccl.dispatch import Communicator
from hvdtrain.exchange.nccl.library import Nccl
from hvdtrain.exchange.nccl.over_mpi import OverMpi
from hvdtrain.parallel.tensorflow import xla
from hvdtrain.parallel.tensorflow.base_engine import Engine
from hvdtrain.parallel.tensorflow.custom_calls import CustomCalls
from hvdtrain.parallel.tensorflow.devices import Devices
from hvdtrain.parallel.tensorflow.nccl_engine import NcclEngine
from hvdtrain.parallel.tensorflow.nccl_ops import NcclOps

#: The time limit for starting. NCCL waits for ever for a rank that it cannot reach, as on the wrong network.
CONNECT_SECONDS = 120.0


def start_nccl(host: Engine, devices: Devices) -> NcclEngine:
    """Collective. If the engine fails on any rank, every rank raises an `HvdtrainError` with the reason."""
    world, on_gpu = host.world, devices.gpu is not None
    # Run the local checks first. If one fails, no other rank is then left waiting for this one inside NCCL.
    with _failing_together(world):
        custom_calls = CustomCalls(on_gpu=on_gpu)
        _check_custom_calls(custom_calls)
    communicator: Communicator = (
        Nccl(world, devices.cuda_index or 0, shares_gpu=devices.shared_gpu)
        if on_gpu
        else OverMpi(host.channel)
    )

    def connect_and_check() -> NcclEngine:
        communicator.connect()
        engine = NcclEngine(
            host, custom_calls, NcclOps(communicator, custom_calls, world.size, on_gpu=on_gpu)
        )
        _check_collectives(engine)
        return engine

    try:
        with _failing_together(world):
            engine = _with_timeout(connect_and_check)
    except HvdtrainError:
        communicator.abort()
        raise

    def close() -> None:
        custom_calls.token.numpy()  # This waits until the device has done the last call.
        communicator.close()

    world.on_shutdown(close)
    return engine


@contextmanager
def _failing_together(world: World) -> Iterator[None]:
    with world.raise_together():
        try:
            with world.long_phase("starting NCCL"):
                yield
        except Exception as error:  # ctypes, Numba and TensorFlow each raise their own kinds.
            text = error.message if isinstance(error, tf.errors.OpError) else str(error)
            raise HvdtrainError(" ".join(text.split())[-400:] or type(error).__name__) from error


def _with_timeout(work: Callable[[], NcclEngine]) -> NcclEngine:
    outcome: Future[NcclEngine] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    # This is a daemon thread, because Python would wait at its exit for a stuck thread of an executor.
    thread = threading.Thread(target=run, name="hvdtrain-nccl-start", daemon=True)
    thread.start()
    thread.join(CONNECT_SECONDS)
    if not outcome.done():
        raise HvdtrainError(
            f"NCCL has not reached the other ranks in {CONNECT_SECONDS:g} s. NCCL_SOCKET_IFNAME names the "
            "network that it uses, and NCCL_DEBUG=INFO shows what it tries"
        )
    return outcome.result()


def _check_custom_calls(custom_calls: CustomCalls) -> None:
    called = threading.Event()
    with tf.device(custom_calls.device):
        xla.compiled(lambda: custom_calls.call_python(called.set)).get_concrete_function()()
    custom_calls.token.numpy()
    if not called.is_set():
        raise HvdtrainError(f"the XLA of TensorFlow {tf.__version__} does not make custom calls")


def _check_collectives(engine: NcclEngine) -> None:
    """Try each kind of collective, in one XLA program and eagerly, on values that differ by rank."""
    rank, ranks = engine.world.rank, engine.world.size
    everyone = np.arange(2 * ranks * ranks, dtype=np.float32).reshape(ranks, ranks, 2)
    own = tf.constant(everyone[rank])

    def collectives() -> dict[str, tf.Tensor]:
        return {
            "allreduce": engine.allreduce(own),
            "allgather": engine.allgather(own),
            "broadcast": engine.broadcast(own, ranks - 1),
            "alltoall": engine.alltoall(own)[0],
        }

    expected = everyone.sum(0), np.concatenate(everyone), everyone[-1], everyone[:, rank]
    # All calls come before any comparison, so that a rank which finds a fault leaves no other waiting.
    for results in (xla.compiled(collectives).get_concrete_function()(), collectives()):
        for name, right in zip(("allreduce", "allgather", "broadcast", "alltoall"), expected, strict=True):
            if not np.array_equal(results[name], right):
                raise HvdtrainError(f"its {name} of known values gives a wrong result")
