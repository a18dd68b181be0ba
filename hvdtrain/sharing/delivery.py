"""How each rank comes by the arguments of a step's program. Under `hvdtrain run`, rank 0 supplies them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from hvdtrain.cluster import World
from hvdtrain.job import Job
from hvdtrain.sharing.batches import Shard, concatenate, joined, own_rows_of, tensors_of
from hvdtrain.sharing.program import Program
from hvdtrain.workers import Workers, rows

#: Fewer bytes than this for a worker go with the announcement of their step, and not ahead of it.
_LEAST_AHEAD = 1 << 16
#: Rows that travel ahead wait so long for the step before them to be announced, which they would hold up.
_YIELDING_SECONDS = 0.1


class Outputs(list):
    """A program's results on one rank. Unlike a list, it can stand for the workers' results in a call."""


class Call(NamedTuple):
    """A program with one rank's arguments."""

    program: Program
    arguments: list[tf.Tensor]


class _Order(NamedTuple):
    """What all ranks are told of one call of a step."""

    #: One for all ranks, or one for each.
    programs: Sequence[Program]
    edges: tuple[int, ...]
    multiples: tuple[int, ...]
    #: Returns the batch, if each rank has made its own rows of it.
    held: Callable[[], Any] | None


def deliver(
    job: Job, programs: Sequence[Program], shard: Shard, then: Callable[[Call], Any], *, keeps: bool = False
) -> Any:
    """Give every rank its arguments, and have it call `then`. Return this rank's result. Collective."""
    if not (workers := job.workers):
        return then(_own_call(job.world, programs[0], shard))
    supply, wanted = shard.supply, programs[0].whole_inputs
    ahead = supply.ahead if supply.ahead and supply.ahead.whole_inputs == wanted else None
    pack = None if supply.held or ahead else _packer(workers, shard, wanted)
    number = ahead.use() if ahead else None

    def own(rank: int) -> Any:
        return shard if rank == 0 else pack(rank) if pack else number

    order = _Order(programs, shard.edges, shard.multiples, supply.held)
    return workers.call(_receive, job.world, order, then, own=own, keeps=keeps)


def is_worth_sending_ahead(workers: Workers, batch: Any) -> bool:
    numbers = (each for each in tensors_of(batch) if isinstance(each, tf.Tensor) and each.dtype.is_numeric)
    return sum(x.shape.num_elements() * x.dtype.size for x in numbers) >= _LEAST_AHEAD * workers.world.size


def send_ahead(workers: Workers, shard: Shard, whole_inputs: list[int]) -> Shard:
    """From another thread, during a step: send the workers their rows of the next batch."""
    if not is_worth_sending_ahead(workers, shard.whole):
        return shard
    workers.announced.wait(_YIELDING_SECONDS)
    ahead, pack = rows.SentAhead(workers.errands, whole_inputs), _packer(workers, shard, whole_inputs)
    for rank in range(1, workers.world.size):
        ahead.send(rank, pack(rank))
    return shard._replace(supply=shard.supply._replace(ahead=ahead))


def whole_batch(job: Job, shard: Shard) -> Any:
    """All ranks' rows of a batch. Collective."""
    if shard.whole is not None:
        return shard.whole
    if shard.supply.batches:
        return concatenate(shard.supply.batches)
    if held := shard.supply.held:
        return job.everywhere(_join_held, job.world, _Order((), shard.edges, shard.multiples, held))
    return joined(job.world, shard.own)


def _packer(workers: Workers, shard: Shard, whole_inputs: list[int]) -> Callable[[int], list[Any]]:
    """Return a function that makes a worker's parcel: its own tensors, and then the `whole_inputs`."""
    supply, edges = shard.supply, shard.edges
    pack = functools.partial(workers.rows.pack, come_again=supply.come_again)
    if batches := supply.batches:
        return lambda rank: pack(
            rank, list(map(np.asarray, tensors_of(batches[min(rank, len(batches) - 1)])))
        )
    leaves = zip(tf.nest.flatten(shard.whole), shard.multiples, strict=True)
    arrays = [(np.asarray(each), k) for leaf, k in leaves for each in tensors_of(leaf)]

    def parcel(rank: int) -> list[Any]:
        own = [each[k * edges[rank] : k * edges[rank + 1]] if k else each for each, k in arrays]
        return pack(rank, own + [arrays[index][0] for index in whole_inputs])

    return parcel


def _receive(world: World, order: _Order, then: Callable[[Call], Any], own: Any) -> Any:
    program = order.programs[world.rank % len(order.programs)]
    if world.is_chief:
        return then(_own_call(world, program, own))
    tensors = tensors_of(_held_rows(world, order)) if order.held else rows.unpack(own)
    return then(_completed(world, program, tensors, order.edges))


def _held_rows(world: World, order: _Order) -> Any:
    assert order.held
    return own_rows_of(order.held(), order.edges, order.multiples, world.rank)


def _join_held(world: World, order: _Order) -> Any:
    return joined(world, _held_rows(world, order))


def _own_call(world: World, program: Program, shard: Shard) -> Call:
    tensors = tensors_of(shard.own)
    if program.whole_inputs and shard.whole is not None:
        tensors += map(tensors_of(shard.whole).__getitem__, program.whole_inputs)
    return _completed(world, program, tensors, shard.edges)


def _completed(world: World, program: Program, tensors: list[tf.Tensor], edges: tuple[int, ...]) -> Call:
    """Add the edges, and the whole inputs unless the tensors end with those."""
    if program.whole_inputs and len(tensors) == program.input_count:
        tensors += joined(world, [tensors[index] for index in program.whole_inputs])
    return Call(program, [*tensors, _edges_tensor(edges)] if program.takes_edges else tensors)


@functools.lru_cache(1024)
def _edges_tensor(edges: tuple[int, ...]) -> tf.Tensor:
    with tf.device("CPU:0"):
        return tf.constant(edges)
