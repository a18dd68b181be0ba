"""`join`: a barrier at which ranks with no more data send zeros until the others are done."""

import functools
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.horovod_api.variables import broadcast_variables
from hvdtrain.job import drift
from hvdtrain.job.sync import JOIN, JoinFiller
from hvdtrain.parallel.tensorflow.graph_errors import on_host
from hvdtrain.patches.compat import variable_id
from hvdtrain.patches.optimizer_internals import updated_ids
from hvdtrain.updates.optimizer import shared_state, used_optimizers


@tf.autograph.experimental.do_not_convert
def join() -> tf.Tensor:
    """Wait for all ranks, adding zeros to their allreduces and gradients. Return the rank that came last.

    A rank that has missed updates then takes the weights and the optimizers' state of one that made them all.
    """
    job = jobs.current()
    # Opening the engine is collective, and the ranks that are still training may be about to do it.
    job.replica.engine  # noqa: B018
    if tf.executing_eagerly():
        return _join()
    earlier = [op for op in tf.compat.v1.get_default_graph().get_operations() if op.op_def.is_stateful]
    with tf.control_dependencies(earlier):
        return tf.reshape(on_host(_join, [], tf.int32, "join"), [])


def _join() -> tf.Tensor:
    job, began, missed = jobs.current(), time.monotonic(), 0
    counts = {watch.identity: watch.exchanges for watch in drift.watches().copy().values()}

    @functools.cache
    def prepared(filler: JoinFiller) -> Callable[[], Any]:
        call = functools.partial(filler.function, *filler.arguments)
        return tf.function(lambda: call(), autograph=False).get_concrete_function() if filler.traced else call

    job.world.pause_watchdog()
    while filler := job.synchronizer.sync(JOIN).filler:
        prepared(filler)()
        missed += 1
    everyone = job.world.allgather(((missed, time.monotonic() - began), counts))
    for watch in sorted(drift.watches().copy().values(), key=lambda watch: watch.identity):
        taken = [theirs.get(watch.identity, -1) for _, theirs in everyone]
        if -1 not in taken and len(set(taken)) > 1:
            watch.exchanges = max(taken)
            _catch_up(watch.variables, taken.index(watch.exchanges))
    return tf.constant(min(range(len(everyone)), key=lambda rank: everyone[rank][0]))


def _catch_up(variables: list[tf.Variable], root: int) -> None:
    broadcast_variables(variables, root)
    ids = set(map(variable_id, variables))
    own = {
        number: optimizer
        for optimizer, number in list(used_optimizers().items())
        if ids & updated_ids(optimizer)
    }
    # Use only the optimizers that every rank has. A discarded one may have been collected on some ranks only.
    for number in sorted(set.intersection(*jobs.current().world.allgather(set(own)))):
        broadcast_variables(shared_state(own[number]), root)
