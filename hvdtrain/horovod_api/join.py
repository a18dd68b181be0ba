"""`join`: a barrier at which ranks with no more data send zeros until the others are done."""

import functools
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.cluster.world import name_ranks
from hvdtrain.horovod_api.variables import broadcast_variables
from hvdtrain.job import drift
from hvdtrain.job.sync import JOIN, JoinFiller, describe
from hvdtrain.parallel.tensorflow.graph_errors import on_host
from hvdtrain.patches.compat import variable_id
from hvdtrain.patches.optimizer_internals import updated_ids
from hvdtrain.updates.optimizer import shared_state, used_optimizers


@tf.autograph.experimental.do_not_convert
def join() -> tf.Tensor:
    """Wait for all ranks, adding zeros to their allreduces and gradients. Return the rank that came last.

    A rank that has missed updates then takes the weights and the optimizers' state of one that made them all.
    For a rank that has never taken a step, the script must broadcast them, or it fails at its end.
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
    if job.checks_replicas:
        _note_idle_ranks()
    return tf.constant(min(range(len(everyone)), key=lambda rank: everyone[rank][0]))


def _note_idle_ranks() -> None:
    """Record the variables that have been trained since the last `join`, but never on some of the ranks."""
    world = jobs.current().world
    everyone, has_idle = world.allgather(drift.watch_counts()), False
    for watch in drift.watches().copy().values():
        layout, number = watch.identity
        idle = [rank for rank, counts in enumerate(everyone) if counts[layout] < number]
        if idle and watch.exchanges > watch.exchanges_at_join:
            ids, has_idle = map(variable_id, watch.variables), True
            drift.doubts().stale.update(dict.fromkeys(ids, name_ranks(idle, world.hosts)))
        watch.exchanges_at_join = watch.exchanges
    if any(world.allgather(has_idle)):
        drift.check_before_shutdown()


def _catch_up(variables: list[tf.Variable], root: int) -> None:
    broadcast_variables(variables, root)
    ids = set(map(variable_id, variables))
    own = {
        number: optimizer
        for optimizer, number in list(used_optimizers().items())
        if ids & updated_ids(optimizer)
    }
    states = {number: shared_state(own[number]) for number in sorted(own)}
    everyone = jobs.current().world.allgather({number: describe(each) for number, each in states.items()})
    # The numbers differ if some rank has used an optimizer alone, so pair the optimizers by their order. That
    # fails only if a discarded one has been collected on some ranks and not on others.
    are_paired = len({tuple(each.values()) for each in everyone}) == 1
    for number, state in states.items():
        if are_paired or all(number in each for each in everyone):
            broadcast_variables(state, root)
