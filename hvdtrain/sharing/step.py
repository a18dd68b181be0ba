"""`SharedStep`: any traced function of a batch, with its work divided among the ranks."""

import itertools
import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.job import Job
from hvdtrain.patches import compat
from hvdtrain.sharing import markers
from hvdtrain.sharing.batches import BatchSharder, Shard, concatenate, tensors_of
from hvdtrain.sharing.delivery import Deliverer, PerBatch, as_it_is, run, send_ahead
from hvdtrain.sharing.layouts import CannotConvert
from hvdtrain.sharing.lowering import op_for_rank_0_alone
from hvdtrain.sharing.program import Input, Program, Results, Trace, Variant
from hvdtrain.sharing.streams import Streams
from hvdtrain.sharing.summary import Summary
from hvdtrain.workers import CannotSend

log = logging.getLogger(__name__)

#: If less than this fraction of a step's work is shared, a warning says why.
WELL_SHARED = 0.9
#: Building a program for each shape of a row must raise the shared fraction of the work by this much.
_WORTH_A_PROGRAM = 0.25
#: The most batch shapes whose programs are cached. Texts may come in any number of lengths.
_MOST_SHAPES = 4096
_RESULTS = tuple(Results)


@dataclass(frozen=True)
class SharingOptions:
    #: What the step is called in messages.
    name: str = "the step"
    #: Whether XLA is to compile it.
    compiles: bool = False
    #: Whether to wait for the whole batch's statistics. If not, a rank estimates them from its own rows.
    waits: bool = True
    #: The proportions in which the ranks share a batch's rows. By default they are equal.
    shares: Sequence[int] | None = None
    #: Returns the variables that only accumulate, as a metric's do. Under `Results.ESTIMATES`, each rank adds
    #: to its own copy until `SharedStep.flush`.
    accumulators: Callable[[], Sequence[tf.Variable]] = list
    #: Returns a context to enter around each trace. The shard says whether each rank has a batch of its own.
    #: See `markers.py`.
    tracing: Callable[[Shard], AbstractContextManager] = lambda shard: nullcontext()
    #: Called with the summary of how well each trace is shared.
    on_summary: Callable[[Summary], object] = lambda summary: None


@dataclass(frozen=True)
class OwnRows:
    """This rank's rows of one result, under `Results.OWN_ROWS`. `join_rows` makes it whole."""

    outputs: PerBatch
    batch: int
    index: int

    @property
    def rows(self) -> tf.Tensor:
        return self.outputs[self.batch][self.index]


class SharedStep:
    """Every rank makes one, and calls it with the same batches. Each gets the results that one machine would.

    The function is traced on the whole batch, just as `tf.function(reduce_retracing=True)` would trace it.
    Under `hvdtrain run` only rank 0 makes one, and the workers get its programs. A step that they cannot run
    raises `CannotSend`.
    """

    def __init__(self, job: Job, function: Callable[[Any], Any], options: SharingOptions) -> None:
        self._job, self._options = job, options
        #: Indexed by `Shard.is_unjoined`, because a trace for separate batches marks its gradients
        #: differently.
        self._functions = [
            tf.function(function, reduce_retracing=True, jit_compile=options.compiles) for _ in (False, True)
        ]
        #: Takes a whole batch, and returns this rank's `Shard` of it.
        self.cut = BatchSharder(job.world, options.shares)
        self._deliver = Deliverer(job).deliver
        self._streams: dict[Any, Streams] = {}
        #: A checkpoint's random positions for the traces not yet made, and the seeding under which they
        #: apply.
        self._resumed_draws: tuple[list[Any], object] = [], None
        self._programs: dict[tuple, Program] = {}
        self._gains_nothing_from_sizes: set[Any] = set()
        self._by_shapes: dict[tuple, tuple[Any, Program]] = {}
        self._unsummed: Sequence[tf.Variable] = ()
        self._whole_inputs: list[int] = []
        self._summaries: dict[Any, Summary] = {}
        #: How many more calls have been poorly shared than well shared.
        self._poor_calls, self._has_explained = 0, False

    @property
    def summaries(self) -> list[Summary]:
        """One for each trace that has run."""
        return list(self._summaries.values())

    @property
    def draws(self) -> list[Any]:
        """The position of each trace's stateful random ops, for a checkpoint."""
        return [each.positions() for each in self._streams.values()] + self._later_draws()

    def resume_draws(self, draws: list[Any]) -> None:
        """Restore `draws`, which are matched with the traces in the order of their making. Collective."""
        self._resumed_draws = draws, compat.latest_seeding()
        for streams, positions in zip(self._streams.values(), draws, strict=False):
            self._job.everywhere(streams.resume, positions)

    def _later_draws(self) -> list[Any]:
        draws, seeding = self._resumed_draws
        return draws[len(self._streams) :] if seeding is compat.latest_seeding() else []

    def __call__(self, batch: Any, results: Results = Results.WHOLE, spec: Any = None) -> Any:
        """Run on a whole batch of eager tensors, or on a `Shard`.

        A `spec` is traced instead of its shapes.
        """
        return self.call_on_each([batch if isinstance(batch, Shard) else self.cut(batch)], results, spec)[0]

    def call_on_each(self, shards: Sequence[Shard], results: Results, spec: Any = None) -> list[Any]:
        """Return the results for several batches.

        Consecutive batches with the same program and edges reach the workers in one message.
        """

        def kind(prepared: tuple[tuple[Any, Program], Shard]) -> tuple:
            made, shard = prepared
            return made, shard.edges, id(shard) if shard.is_unjoined or shard.supply.held else None

        groups = itertools.groupby([(self.prepare(each, results, spec), each) for each in shards], kind)
        packed = []
        for ((trace, program), *_), group in groups:
            packed += self._call(trace, program, [shard for _, shard in group], results, spec)
        return packed

    def rehearsal(self, shard: Shard, results: Results, spec: Any = None) -> "TimingRun":
        """Return a function with which every rank can repeat this call, to time it. Collective."""
        programs = self._programs_for(shard, results, spec) or [self.prepare(shard, results, spec)[1]]
        return TimingRun(self._deliver(programs, [shard], as_it_is, keeps=True))

    def send_ahead(self, shard: Shard) -> Shard:
        """Send the workers their rows for the next call. Another thread calls this during a call."""
        workers = self._job.workers
        return send_ahead(workers, shard, self._whole_inputs) if workers else shard

    def is_prepared(self, shard: Shard, results: Results) -> bool:
        """Whether a call would run at once, with nothing to trace or build."""
        return _key(shard, results) in self._by_shapes

    def has_traced(self, shard: Shard) -> bool:
        *batch, _ = _key(shard, Results.WHOLE)
        return any((*batch, results) in self._by_shapes for results in _RESULTS)

    def trace(self, shard: Shard, spec: Any = None) -> Any:
        """Return the step's concrete function for such a batch. The first trace may create variables."""
        with markers.marking(), self._options.tracing(shard):
            function = self._functions[shard.is_unjoined]
            return function.get_concrete_function(_whole_spec(shard) if spec is None else spec)

    def prepare(self, shard: Shard, results: Results, spec: Any = None) -> tuple[Any, Program]:
        """Return the trace and the program for such a batch, and make them if need be. Collective."""
        if (key := _key(shard, results)) not in self._by_shapes:
            if len(self._by_shapes) >= _MOST_SHAPES:
                self._by_shapes.clear()
            trace = self.trace(shard, spec)
            self._by_shapes[key] = trace, self._program(trace, shard, results)
        return self._by_shapes[key]

    def flush(self) -> None:
        """Give every rank the accumulators' true values, after calls for `Results.ESTIMATES`. Collective."""
        average_variables(self._job, self._unsummed)
        self._unsummed = ()

    def _call(
        self, trace: Any, program: Program, shards: list[Shard], results: Results, spec: Any
    ) -> list[Any]:
        if not set(map(id, self._unsummed)) <= set(map(id, program.unsummed)):
            self.flush()
        self._unsummed, self._whole_inputs = program.unsummed, program.whole_inputs
        if self._streams[trace].were_reseeded:
            self._job.everywhere(self._streams[trace].restart)
        programs = self._programs_for(shards[0], results, spec) or [program]
        keeps = results is Results.OWN_ROWS
        outputs = self._deliver(programs, shards, run, keeps=keeps)
        if results is Results.GRADIENTS:
            return outputs
        packed = []
        for batch, (shard, flat) in enumerate(zip(shards, outputs, strict=True)):
            self._explain_if_slow(program.summary, shard)
            if keeps:
                flat = [
                    OwnRows(outputs, batch, i) if i in program.own_results else x for i, x in enumerate(flat)
                ]
            packed.append(_packed(trace.structured_outputs, flat))
        return packed

    def _program(self, trace: Any, shard: Shard, results: Results) -> Program:
        """Return the program for a trace, with the sizes of a row fixed if that shares much more work.

        Keras 2 traces a generator's batches with all sizes unknown, and the planner may then lose track of
        the rows in a reshape. A program for each shape of a row, from the same trace, avoids that.
        """
        program = self._planned(trace, shard, results, fixes_sizes=False)
        is_poor = program.summary.work < WELL_SHARED and not self._options.compiles
        if is_poor and trace not in self._gains_nothing_from_sizes and _has_open_sizes(trace, shard):
            fixed = self._planned(trace, shard, results, fixes_sizes=True)
            if fixed.summary.work > program.summary.work + _WORTH_A_PROGRAM:
                program = fixed
            else:
                self._gains_nothing_from_sizes.add(trace)
        if results is not Results.GRADIENTS:
            self._record(trace, program.summary, shard)
        return program

    def _planned(self, trace: Any, shard: Shard, results: Results, *, fixes_sizes: bool) -> Program:
        options, inputs = self._options, _inputs(shard)
        # Rows that are static in the trace are static in the program. XLA needs all sizes to be.
        split = [tensor for tensor, each in zip(trace.inputs, inputs, strict=False) if each.multiple]
        is_static = options.compiles or not split or any(each.shape[0] is not None for each in split)
        edges = shard.edges if is_static and not shard.is_unjoined else None
        job = self._job
        variant = Variant(
            results, edges, shard.is_unjoined, options.compiles, options.waits, bool(job.workers)
        )
        variant = replace(variant, fixes_sizes=fixes_sizes)
        row_shapes = tuple(each.shape[1:] for each in inputs if fixes_sizes and each.multiple)
        key = (
            trace,
            variant,
            tuple(each if options.compiles else each.multiple for each in inputs),
            row_shapes,
        )
        if key not in self._programs:
            if trace not in self._streams:
                later = self._later_draws()
                self._streams[trace] = job.everywhere(Streams, keeps=True)
                for positions in later[:1]:
                    job.everywhere(self._streams[trace].resume, positions)
            is_trial = results is Results.GRADIENTS
            streams = job.everywhere(Streams, keeps=True) if is_trial else self._streams[trace]
            try:
                program = self._build(trace, inputs, variant, streams, is_cautious=False)
            except CannotConvert:
                program = self._build(trace, inputs, variant, streams, is_cautious=True)
            self._programs[key] = program
        return self._programs[key]

    def _build(
        self, function: Any, inputs: list[Input], variant: Variant, streams: Streams, *, is_cautious: bool
    ) -> Program:
        job, trace = self._job, Trace.read(function, in_xla=variant.compiles)
        job.replica.engine  # noqa: B018  Opening it is a call of its own.
        if job.workers and (op := op_for_rank_0_alone(trace.block, averages=variant.averages)):
            raise CannotSend(f"only rank 0 can run its op {op}")
        arguments = job, trace, inputs, variant, streams, self._options.accumulators(), is_cautious
        with job.world.long_phase("sharing the step"):
            return job.everywhere(Program, *arguments, keeps=True, is_checked=True)

    def _programs_for(self, shard: Shard, results: Results, spec: Any) -> list[Program]:
        """Return a program for each rank, if rank 0 supplies separate batches, whose shapes may differ."""
        if not (shard.is_unjoined and (batches := shard.supply.batches)):
            return []
        own = (batches[min(rank, len(batches) - 1)] for rank in range(self._job.world.size))
        return [self.prepare(shard._replace(own=each), results, spec)[1] for each in own]

    def _record(self, trace: Any, summary: Summary, shard: Shard) -> None:
        if shard.is_unjoined:
            summary = Summary(1.0, summary.round_trips, [], "")
        elif self._summaries and not _is_all_split(shard):  # An epoch's last batch may be atypical.
            return
        if trace not in self._summaries:
            self._summaries[trace] = summary
            self._options.on_summary(summary)

    def _explain_if_slow(self, summary: Summary, shard: Shard) -> None:
        """Warn once, when most calls so far have been poorly shared.

        One poorly shared call is no cause for a warning, as it may be an epoch's small last batch.
        """
        is_poor = summary.work < WELL_SHARED and any(shard.multiples)
        self._poor_calls += 1 if is_poor else -1
        if self._poor_calls > 0 and not self._has_explained:
            self._has_explained = True
            if self._job.world.is_chief:
                log.warning(
                    "only %.0f%% of the work of %s is shared, because every rank runs %s on the whole batch",
                    *(100 * summary.work // 1, self._options.name, summary.cause),
                )


@dataclass(frozen=True)
class TimingRun:
    calls: PerBatch

    def __call__(self) -> int:
        """Run the program, wait for it to end, and return its number of round trips."""
        run(call := self.calls[0])
        tf.test.experimental.sync_devices()  # The call returns once a GPU's kernels are queued.
        return call.program.summary.round_trips


def join_rows(job: Job, results: Sequence[OwnRows]) -> list[tf.Tensor]:
    """Return each result with all ranks' rows, on the ranks that run the script. Collective."""
    return job.everywhere(_join_rows, job, results)


def _join_rows(job: Job, results: Sequence[OwnRows]) -> list[tf.Tensor]:
    collect = job.world.gather if job.script else job.world.allgather
    everyone = collect([each.rows for each in results])
    return concatenate(everyone) if everyone else []


def average_variables(job: Job, variables: Sequence[tf.Variable]) -> None:
    """Set variables to their mean over the ranks, in one exchange and in float64. Collective."""
    if variables:
        job.everywhere(_average_variables, job, variables)


def _average_variables(job: Job, variables: Sequence[tf.Variable]) -> None:
    own = [np.asarray(each, np.float64).ravel() for each in variables]
    means = np.asarray(job.replica.engine.allreduce(np.concatenate(own))) / job.world.size
    for variable, mean in zip(variables, np.split(means, np.cumsum(list(map(len, own)))), strict=False):
        mean = np.rint(mean) if variable.dtype.is_integer else mean
        variable.assign(tf.cast(mean.reshape(variable.shape), variable.dtype))


def _has_open_sizes(trace: Any, shard: Shard) -> bool:
    """Whether the trace leaves any size but the first unknown in an input that is split."""
    split = (tensor for tensor, each in zip(trace.inputs, _inputs(shard), strict=False) if each.multiple)
    return any(not tensor.shape[1:].is_fully_defined() for tensor in split)


def _is_all_split(shard: Shard) -> bool:
    leaves = zip(tf.nest.flatten(shard.own), shard.multiples, strict=True)
    return all(multiple for leaf, multiple in leaves if isinstance(leaf, tf.Tensor) and leaf.shape.rank)


def _whole_shape(shard: Shard, leaf: tf.Tensor, multiple: int) -> tuple[int, ...]:
    shape = compat.shape_tuple(leaf)
    assert shape is not None
    return (multiple * shard.edges[-1], *shape[1:]) if multiple else shape


def _inputs(shard: Shard) -> list[Input]:
    leaves = zip(tf.nest.flatten(shard.own), shard.multiples, strict=True)
    return [Input(_whole_shape(shard, each, k), k) for leaf, k in leaves for each in tensors_of(leaf)]


def _whole_spec(shard: Shard) -> Any:
    leaves = zip(tf.nest.flatten(shard.own), shard.multiples, strict=True)
    specs = [tf.TensorSpec(_whole_shape(shard, leaf, k), leaf.dtype) if k else leaf for leaf, k in leaves]
    return tf.nest.pack_sequence_as(shard.own, specs)


def _key(shard: Shard, results: Results) -> tuple:
    return _signature(shard.own), shard.edges, shard.multiples, shard.is_unjoined, results


def _signature(part: Any) -> Hashable:
    """Return a batch's structure, types and shapes. `tf.nest` would take longer than a small step does."""
    if isinstance(part, tf.Tensor):
        return part.dtype.name, compat.shape_tuple(part)
    if isinstance(part, Mapping):
        return type(part), *((name, _signature(each)) for name, each in part.items())
    if isinstance(part, tuple | list):
        return type(part), *map(_signature, part)
    return part if part is None else (tf.type_spec_from_value(part), *map(_signature, tensors_of(part)))


def _packed(structure: Any, outputs: Sequence[Any]) -> Any:
    flat = iter(outputs)
    leaves = [
        None if each is None else next(flat) for each in tf.nest.flatten(structure, expand_composites=True)
    ]
    return tf.nest.pack_sequence_as(structure, leaves, expand_composites=True)
