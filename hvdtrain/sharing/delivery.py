"""Delivers the arguments of a step's program to each rank. Under `hvdtrain run`, rank 0 sends them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from hvdtrain.cluster import World
from hvdtrain.job import Job
from hvdtrain.patches import compat
from hvdtrain.sharing.batches import Shard, concatenate, joined, own_rows_of, tensors_of
from hvdtrain.sharing.program import Program
from hvdtrain.workers import Workers, rows

#: If a worker's rows have fewer bytes than this, they are sent with their step's announcement, not ahead.
_LEAST_AHEAD = 1 << 16
#: Rows that are sent ahead would delay the current step's announcement, so they wait up to this long for it.
_ANNOUNCEMENT_WAIT_SECONDS = 0.1


class PerBatch(list):
    """A result for each batch.

    It is a subclass because a plain list cannot be kept by the ranks, to stand for each rank's own results in
    a later call.
    """


class Call(NamedTuple):
    """A program with one rank's arguments."""

    program: Program
    arguments: list[tf.Tensor]


def run(call: Call) -> Any:
    return call.program(call.arguments)


def as_it_is(call: Call) -> Call:
    return call


@dataclass(frozen=True)
class _CallSpec:
    """The part of a step's call that is the same on all ranks.

    Each rank calls this object with what it has been sent for each batch.
    """

    world: World
    #: One program for all ranks, or one for each rank.
    programs: tuple[Program, ...]
    edges: tuple[int, ...]
    multiples: tuple[int, ...]
    then: Callable[[Call], Any]
    #: Returns the batch, if each rank has loaded its own rows of it. See `Supply.held`.
    held: Callable[[], Any] | None = None

    def __call__(self, sent: Sequence[Any]) -> PerBatch:
        return PerBatch(map(self._call, sent))

    def _call(self, own: Any) -> Any:
        world, program = self.world, self.programs[self.world.rank % len(self.programs)]
        if world.is_chief:
            return self.then(_own_call(world, program, own))
        if self.held:
            tensors = tensors_of(own_rows_of(self.held(), self.edges, self.multiples, world.rank))
        else:
            tensors = rows.unpack(own)
        return self.then(_completed(world, program, tensors, self.edges))


class Deliverer:
    """Gives every rank the arguments for one step's programs."""

    def __init__(self, job: Job) -> None:
        self._job = job
        #: The specs that the workers already hold, keyed by their fields. Most steps can reuse one.
        self._specs: dict[tuple, _CallSpec] = {}

    def deliver(
        self,
        programs: Sequence[Program],
        shards: Sequence[Shard],
        then: Callable[[Call], Any],
        *,
        keeps: bool = False,
    ) -> PerBatch:
        """Have every rank call `then` with its `Call` for each batch.

        All batches must have the same edges.
        """
        world, workers, first = self._job.world, self._job.workers, shards[0]
        if not workers:
            return PerBatch(then(_own_call(world, programs[0], each)) for each in shards)
        packers = [_sent_or_packer(workers, each, programs[0].whole_inputs) for each in shards]

        def own(rank: int) -> Sequence[Any]:
            return [pack(rank) for pack in packers] if rank else shards

        fields = world, tuple(programs), first.edges, first.multiples, then
        spec = _CallSpec(*fields, first.supply.held) if first.supply.held else self._specs.get(fields)
        if spec is None:
            spec = self._specs[fields] = workers.call(_CallSpec, *fields, keeps=True)
        joins_inputs = programs[0].whole_inputs and first.whole is None
        waits = bool(joins_inputs or first.supply.held or any(each.communicates for each in programs))
        return workers.call(spec, own=own, keeps=keeps, waits=waits)


def is_worth_sending_ahead(workers: Workers, batch: Any) -> bool:
    numbers = (each for each in tensors_of(batch) if isinstance(each, tf.Tensor) and each.dtype.is_numeric)
    return sum(x.shape.num_elements() * x.dtype.size for x in numbers) >= _LEAST_AHEAD * workers.world.size


def send_ahead(workers: Workers, shard: Shard, whole_inputs: list[int]) -> Shard:
    """Send the workers their rows of the next batch. Another thread calls this while a step runs."""
    if not is_worth_sending_ahead(workers, shard.whole):
        return shard
    workers.announced.wait(_ANNOUNCEMENT_WAIT_SECONDS)
    ahead, pack = rows.SentAhead(workers.errands, whole_inputs), _packer(workers, shard, whole_inputs)
    for rank in range(1, workers.world.size):
        ahead.send(rank, pack(rank))
    return shard._replace(supply=shard.supply._replace(ahead=ahead))


def whole_batch(job: Job, shard: Shard) -> Any:
    """Return the batch with all ranks' rows. Collective."""
    if shard.whole is not None:
        return shard.whole
    if shard.supply.batches:
        return concatenate(shard.supply.batches)
    if held := shard.supply.held:
        return job.everywhere(_join_held, job.world, held, shard.edges, shard.multiples)
    return joined(job.world, shard.own)


def _sent_or_packer(workers: Workers, shard: Shard, whole_inputs: list[int]) -> Callable[[int], Any]:
    """Return a function from a worker's rank to what it must be sent with this batch's announcement."""
    held, ahead = shard.supply.held, shard.supply.ahead
    if held or (ahead and ahead.whole_inputs == whole_inputs):
        number = None if held else ahead.use()
        return lambda rank: number
    return _packer(workers, shard, whole_inputs)


def _packer(workers: Workers, shard: Shard, whole_inputs: list[int]) -> Callable[[int], list[Any]]:
    """Return a function that packs a worker's part of each input, followed by the `whole_inputs`."""
    supply, edges = shard.supply, shard.edges
    pack = functools.partial(workers.rows.pack, are_cacheable=supply.are_cacheable)
    if batches := supply.batches:
        return lambda rank: pack(
            rank, list(map(compat.array_of, tensors_of(batches[min(rank, len(batches) - 1)])))
        )
    leaves = zip(tf.nest.flatten(shard.whole), shard.multiples, strict=True)
    arrays = [
        (compat.array_of(each), k) for leaf, k in leaves for each in ([leaf] if k else tensors_of(leaf))
    ]

    def parcel(rank: int) -> list[Any]:
        own = [each[k * edges[rank] : k * edges[rank + 1]] if k else each for each, k in arrays]
        return pack(rank, own + [arrays[index][0] for index in whole_inputs])

    return parcel


def _join_held(world: World, held: Callable[[], Any], edges: Sequence[int], multiples: Sequence[int]) -> Any:
    return joined(world, own_rows_of(held(), edges, multiples, world.rank))


def _own_call(world: World, program: Program, shard: Shard) -> Call:
    tensors = tensors_of(shard.own)
    if program.whole_inputs and shard.whole is not None:
        tensors += map(tensors_of(shard.whole).__getitem__, program.whole_inputs)
    return _completed(world, program, tensors, shard.edges)


def _completed(world: World, program: Program, tensors: list[tf.Tensor], edges: tuple[int, ...]) -> Call:
    """Complete a program's arguments with the whole inputs, unless `tensors` has them, and the edges."""
    if program.whole_inputs and len(tensors) == program.input_count:
        tensors += joined(world, [tensors[index] for index in program.whole_inputs])
    return Call(program, [*tensors, _edges_tensor(edges)] if program.takes_edges else tensors)


@functools.lru_cache(1024)
def _edges_tensor(edges: tuple[int, ...]) -> tf.Tensor:
    with tf.device("CPU:0"):
        return tf.constant(edges)
