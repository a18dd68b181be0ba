"""Runs a function as `hvdtrain run` does a script, on ranks that stay up from test to test."""

import logging
from contextlib import ExitStack, contextmanager
from unittest import mock

import keras
import numpy as np

from hvdtrain import job as jobs
from hvdtrain.keras_client.api import make_options
from hvdtrain.sharing.writes import watch_writes
from hvdtrain.trainer.settings import flag
from tests.library.test_distribute import flat
from tests.ranks import Ranks


def ranks(size, engine="mpi", **options):
    return Ranks(size, engine, with_workers=True, **options)


def as_a_script(script, **flags):
    """Return the result on rank 0. The other ranks serve it meanwhile, and get None."""
    job = jobs.current()
    options = make_options(flags, flag)
    with mock.patch.object(job, "script", jobs.Script(options, None, None)), ExitStack() as undo:
        job.begin_serving()
        if not job.workers:
            return None
        watch_writes(undo, job.workers)
        result = script()
        job.end_serving()
        return result


def assert_like_plain_keras(script, tolerance=1e-4, **flags):
    """`script` returns numbers in any structure. Return the warnings that it gets."""

    def seeded():
        keras.utils.set_random_seed(0)
        return flat(script())

    world = jobs.current().world
    expected = world.on_chief(seeded)
    with warnings() as said:
        results = as_a_script(seeded, **flags)
    if world.is_chief:
        np.testing.assert_allclose(results, expected, rtol=tolerance, atol=tolerance)
    return world.broadcast(said)


@contextmanager
def warnings():
    said = []
    with mock.patch.object(logging.Logger, "warning", autospec=True) as warning:
        yield said
    ours = (call.args for call in warning.call_args_list if call.args[0].name.startswith("hvdtrain"))
    said += [message % tuple(rest) if rest else message for _, message, *rest in ours]


@contextmanager
def workers_on_another_host(world):
    """They only go by another name, which makes rank 0 treat them as it would there."""
    hosts = (world.host, *["far"] * (world.size - 1))
    with mock.patch.object(world, "hosts", hosts), mock.patch.object(world, "host", hosts[world.rank]):
        yield
