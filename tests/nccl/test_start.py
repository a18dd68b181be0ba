"""The choice of the engine, and its check of itself. The ranks are real, and their GPUs simulated."""

import dataclasses
import threading
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.errors import InputError
from hvdtrain.exchange.nccl.over_mpi import OverMpi
from hvdtrain.parallel.tensorflow import custom_calls, engines, nccl_start, xla
from tests.ranks import Ranks, on

pytestmark = [on(Ranks(2, "mpi")), pytest.mark.extra]


def opened(world, name, **changes):
    with mock.patch.object(engines, "log") as log:
        engine = engines.open_engine(world, name, dataclasses.replace(jobs.current().devices, **changes))
    assert engine.allreduce(world.rank + 1.0) == 3
    return engine.name, str(log.warning.call_args or "")


def test_auto_is_nccl_where_every_rank_has_its_own_gpu(world):
    assert opened(world, "auto", own_gpu=True) == ("nccl", "")
    assert opened(world, "auto", own_gpu=False) == opened(world, "auto", shared_gpu=True) == ("mpi", "")
    with mock.patch.dict("os.environ", HVDTRAIN_SHARE_GPU="1"):
        assert opened(world, "auto", shared_gpu=True) == ("nccl", "")


def wrong_on_rank_1(world):
    def allreduce(self, source, result, count, type, operator, *_):
        real(self, source, result, count, type, operator if world.is_chief else 1)

    real = OverMpi._allreduce
    return mock.patch.object(OverMpi, "_allreduce", allreduce)


def no_registry_on_rank_1(world):
    return mock.patch.object(custom_calls, "_REGISTRY", custom_calls._REGISTRY + "_gone" * world.rank)


def never_connected(world):
    return mock.patch.multiple(
        nccl_start, CONNECT_SECONDS=0.2, OverMpi=lambda _: mock.Mock(connect=threading.Event().wait)
    )


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (wrong_on_rank_1, "known values gives a wrong result"),
        (no_registry_on_rank_1, "rank 1 on"),
        (never_connected, "NCCL_SOCKET_IFNAME"),
    ],
)
def test_after_a_failed_check_auto_takes_mpi_and_says_why(world, fault, reason):
    with fault(world):
        name, warning = opened(world, "auto", own_gpu=True)
        with pytest.raises(InputError, match=f"--engine nccl cannot run: .*{reason}"):
            opened(world, "nccl")
    assert name == "mpi" and (reason in warning) == world.is_chief


def test_a_failed_call_fails_the_program_with_its_message(world):
    engine = engines.open_engine(world, "nccl", jobs.current().devices)
    failure = OSError("the link is down, " + "and stays down " * 10)
    with mock.patch.object(OverMpi, "_fill", side_effect=failure), pytest.raises(tf.errors.OpError) as raised:
        xla.compiled(engine.allreduce)(np.float32(1))
    assert str(failure) in raised.value.message
