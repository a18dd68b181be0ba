"""What a `fit` measures before its first step, under `auto` and `balance`."""

import logging
import math
import timeit
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.errors import InputError
from hvdtrain.exchange.formats import FP32, WireFormat
from hvdtrain.job import Job
from hvdtrain.keras_client.replicas import bare_variables
from hvdtrain.keras_client.state import ModelState
from hvdtrain.parallel import balance
from hvdtrain.patches import compat, fit_internals
from hvdtrain.patches.keras_classes import classes
from hvdtrain.patches.weights import only_variables
from hvdtrain.sharing import Results, Shard, SharedStep, SharingOptions
from hvdtrain.sharing.batches import Supply, rows_in
from hvdtrain.sharing.step import TimingRun
from hvdtrain.trainer import tuning
from hvdtrain.trainer.settings import keyword
from hvdtrain.workers import CannotSend

log = logging.getLogger(__name__)

#: Synchronized batch norm is too slow if its round trips exceed both this share of a step and this time.
_MOST_SYNC_SHARE, _BEARABLE_SECONDS = 0.25, 0.02
_LATENCY_PROBES = 10


def choose_slices(job: Job, model: keras.Model, earlier: dict[str, Any] | None, batch: Any) -> list[int]:
    with job.script_world.raise_together():
        if type(model).call in (each.call for each in classes("Model")):
            raise InputError("balance times the model's call method, and this model has none")

    def inputs(rows: int) -> Any:
        def first_rows(part: Any) -> Any:
            if isinstance(part, tf.SparseTensor):
                return tf.sparse.slice(part, [0] * part.shape.rank, [rows, *part.dense_shape[1:]])
            return part[:rows] if tf.is_tensor(part) and part.shape.rank else part

        return tf.nest.map_structure(first_rows, keras.utils.unpack_x_y_sample_weight(batch)[0])

    if not job.workers:
        return tuning.choose_slices(job.world, earlier, model, inputs, rows_in(batch))
    step = SharedStep(job, balance.backprop_of(model), SharingOptions(waits=False))

    def seconds_for(slices: list[int]) -> list[float]:
        """Time backprop on each rank. The workers have no model, so they run a traced program of it."""
        own = [inputs(max(rows, 1)) for rows in slices]
        leaves, edges = len(tf.nest.flatten(own[0])), tuple(range(len(own) + 1))
        shard = Shard(edges, (0,) * leaves, own[0], is_unjoined=True, supply=Supply(batches=own))
        try:
            return job.everywhere(balance.time_each_rank, job.world, step.rehearsal(shard, Results.WHOLE))
        except CannotSend:
            return [1.0] * len(slices)

    return tuning.choose_slices(job.world, earlier, model, inputs, rows_in(batch), seconds_for=seconds_for)


def choose_format(
    job: Job,
    model: keras.Model,
    state: ModelState,
    backprop: Callable[[], TimingRun],
    retrace: Callable[[], None],
) -> None:
    """Choose the wire format under `auto`, and whether batch norm stays synchronized.

    `backprop` returns a function that runs the step as far as its gradients.
    """
    changed = [*only_variables(model.non_trainable_weights), *fit_internals.seed_variables(model)]
    changed += [*bare_variables(model), *compat.global_seed_states()]
    before = [variable.numpy() for variable in changed]
    has_a_choice = state.may_use_own_statistics and _has_batch_norm(model)
    if has_a_choice and not job.everywhere(_can_afford_sync_batch_norm, job, backprop()):
        state.syncs_batch_norm = False
        retrace()
    size = sum(math.prod(weight.shape) for weight in model.trainable_weights)
    wire = job.everywhere(_choose_wire, job, backprop(), size)
    for variable, value in zip(changed, before, strict=True):
        variable.assign(value)
    state.decide(wire)
    # With a low-bit format the optimizer may run before the encoding, which changes the step.
    if wire != FP32:
        retrace()


def _choose_wire(job: Job, backprop: TimingRun, size: int) -> WireFormat:
    return tuning.choose_wire(job.replica.engine, backprop, size, [], keyword, low_bits=True)


def _has_batch_norm(model: keras.Model) -> bool:
    layers = compat.layers_of(model)
    return any(isinstance(each, classes("layers.BatchNormalization")) and each.trainable for each in layers)


def _best_seconds(job: Job, work: Callable[[], object], times: int) -> float:
    """The slowest rank's best time, in seconds."""
    return max(job.world.allgather(min(timeit.repeat(work, repeat=times, number=1))))


def _latency(job: Job) -> float:
    probe = tf.zeros(1)
    return _best_seconds(job, lambda: job.replica.engine.allreduce(probe).numpy(), _LATENCY_PROBES)


def _can_afford_sync_batch_norm(job: Job, backprop: Callable[[], int]) -> bool:
    waiting, step = backprop() * _latency(job), _best_seconds(job, backprop, 2)
    if waiting <= max(_MOST_SYNC_SHARE * step, _BEARABLE_SECONDS):
        return True
    log.info(
        "%s: sharing batch norm's statistics would wait %.0f ms of a step's %.0f ms for the link, so each "
        "rank uses the statistics of its own rows. %s keeps those of the whole batch",
        *(keyword("compression", "auto"), 1000 * waiting, 1000 * step, keyword("sync_batch_norm", True)),
    )
    return False
