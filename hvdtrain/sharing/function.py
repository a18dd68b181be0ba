"""`SharedFunction`: a function that the script has traced by itself, with its calls divided among the ranks.

Unlike a `SharedStep`, it is told nothing of a batch. It finds the rows, and judges whether a call is worth
sharing, from the graph alone. Only rank 0 has one, under `hvdtrain run`.
"""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import tensorflow as tf

from hvdtrain.errors import HvdtrainError
from hvdtrain.job import Job
from hvdtrain.patches import compat, function_internals
from hvdtrain.sharing import divisions
from hvdtrain.sharing.batches import Shard, edges_of, own_rows_of
from hvdtrain.sharing.delivery import Deliverer, as_it_is, run
from hvdtrain.sharing.divisions import Division, Shapes
from hvdtrain.sharing.graph import Block, read_graph
from hvdtrain.sharing.layouts import CannotConvert
from hvdtrain.sharing.lowering import op_for_rank_0_alone
from hvdtrain.sharing.program import Input, Plan, Program, Results, Trace, Variant
from hvdtrain.sharing.step import WELL_SHARED, TimingRun
from hvdtrain.sharing.streams import Streams, has_seeded_draws
from hvdtrain.sharing.summary import Summary, summarize
from hvdtrain.workers import CannotSend

#: If less than this fraction of a call's work would be shared, the gain does not pay for the messages.
_LEAST_SHARE = 0.25
#: Finding a division takes about as long as tracing, so each trace has a limit on searches and on programs.
_MOST_SEARCHES, _MOST_PROGRAMS = 16, 64
_MOST_SHAPES = 4096
#: A later call may be large enough to share, and must then continue the earlier calls' random numbers.
#: Tracking those slows a small call, so it is done only if a call this many times the first would be shared.
_MOST_GROWTH = 256


class Decision(NamedTuple):
    """The decision on how to run the calls that have certain input shapes."""

    #: None if rank 0 runs them alone.
    division: Division | None
    #: Why rank 0 runs them alone, worded to follow "because".
    reason: str = ""
    #: Whether the plan must split nothing that could not be gathered again.
    is_cautious: bool = False


TOO_SMALL = Decision(None, "it has too little arithmetic to gain from more ranks")
_TOO_VARIED = Decision(None, "each of its many sizes of batch would need a program of its own")


class Arguments(NamedTuple):
    """One call's tensors."""

    #: The tensors that are sent with each call.
    inputs: list[tf.Tensor]
    shapes: Shapes
    #: The variables and constants, which are part of a program.
    bound: list[tf.Tensor]


class Prepared(NamedTuple):
    """A call whose program is on every rank."""

    program: Program
    deliverer: Deliverer
    shard: Shard

    def __call__(self) -> list[tf.Tensor]:
        return self.deliverer.deliver([self.program], [self.shard], run)[0]


class SharedFunction:
    def __init__(
        self, job: Job, function: Any, tensors: Sequence[Any], is_constant: Sequence[bool], *, restarts: bool
    ) -> None:
        """`tensors` are the first call's inputs, including the captured ones.

        `is_constant` says for each whether it stays the same in later calls. `restarts` says that the caller
        may restart the function's random numbers.
        """
        self._job, self._graph = job, function.graph
        self._outputs = function_internals.output_count(function)
        self._compiles = function_internals.is_compiled(function)
        is_bound = [stays or x.dtype == tf.resource for x, stays in zip(tensors, is_constant, strict=True)]
        self._bound = [place for place, bound in enumerate(is_bound) if bound]
        self._free = [place for place, bound in enumerate(is_bound) if not bound]
        declared = [self._graph.inputs[place].shape for place in self._free]
        self._may_vary = [
            not self._compiles and (each.rank is None or (each.rank > 0 and each[0] is None))
            for each in declared
        ]
        #: Whether all calls have the same shapes.
        self.is_static = all(each.is_fully_defined() for each in declared)
        block, self._first_shapes = self._read(), self.arguments(tensors).shapes
        self._obstacle = _obstacle_in(block)
        #: Whether it has seeded random ops to track. Under XLA it has none, as XLA's generator ignores seeds.
        self._has_streams = has_seeded_draws(block) and not (self._compiles or self._obstacle)
        #: What the first call does.
        self.survey = divisions.survey(block, self._first_shapes)
        self.streams = Streams(keeps_kernels=restarts or not self.is_static)
        may_grow = not self.is_static and self.survey.effort * _MOST_GROWTH >= divisions.least_work(
            job.devices
        )
        self._needs_streams = restarts or may_grow
        if self._has_streams and not (self.is_static or self._needs_streams):
            self._obstacle = "its seeded random numbers began there, in a far smaller call"
        self._decisions: dict[Shapes, Decision] = {}
        self._searched: dict[tuple, Decision] = {}
        self._programs: dict[tuple, tuple[Program, Deliverer]] = {}
        self._lone_programs: dict[tuple, Program] = {}
        #: Counts the searches and the programs, which take far longer than a call does.
        self.builds = 0

    @property
    def draws_from_streams(self) -> bool:
        """Whether a call that is not shared must use `run_alone`.

        TensorFlow's own kernels would draw other random numbers than those that `streams` has reached.
        """
        return self._has_streams and (self._needs_streams or bool(self._programs))

    def arguments(self, tensors: Sequence[Any]) -> Arguments:
        inputs = [tensors[place] for place in self._free]
        shapes: Any = tuple(map(compat.shape_tuple, inputs))
        return Arguments(inputs, shapes, [tensors[place] for place in self._bound])

    def is_too_small(self, call: Arguments) -> bool:
        """Assume that the work grows with the inputs, as a new survey would cost more than a small call."""
        work = self.survey.effort * _values_in(call.shapes) / _values_in(self._first_shapes)
        return work < divisions.least_work(self._job.devices)

    def judge(self, call: Arguments) -> Decision:
        if (decision := self._decisions.get(call.shapes)) is None:
            if len(self._decisions) >= _MOST_SHAPES:
                self._decisions.clear()
            try:
                with function_internals.outside_xla():
                    decision = self._judge(call)
            except HvdtrainError:
                raise
            except Exception as error:  # Nothing has run yet, and TensorFlow can still make the call.
                decision = Decision(None, cannot_read(error))
            self._decisions[call.shapes] = decision
        return decision

    def prepare(self, call: Arguments, decision: Decision) -> Prepared:
        """Build the call's program on every rank, unless it exists already.

        Raise `CannotSend` if the workers cannot run it. Later decisions then give that as their reason.
        """
        division = decision.division
        assert division
        kind = division if division.is_fixed else division.multiples
        key = kind, self._compiles and call.shapes, *map(id, call.bound)
        if key not in self._programs:
            if len(self._programs) >= _MOST_PROGRAMS:
                del self._programs[next(iter(self._programs))]
            self._programs[key] = (
                self._build(call, decision, Results.WHOLE, self.streams),
                Deliverer(self._job),
            )
        self._restart_if_reseeded()
        return Prepared(*self._programs[key], self._shard(call, division))

    def rehearsal(self, call: Arguments, decision: Decision) -> TimingRun:
        """Return a function with which every rank can run the call as far as its gradients, to time it."""
        assert decision.division
        program = self._build(call, decision, Results.GRADIENTS, Streams())
        shard = self._shard(call, decision.division)
        return TimingRun(Deliverer(self._job).deliver([program], [shard], as_it_is, keeps=True))

    def run_alone(self, call: Arguments) -> list[tf.Tensor]:
        """Run the call on rank 0 alone, with random numbers that continue those of the shared calls."""
        if (key := tuple(map(id, call.bound))) not in self._lone_programs:
            self.builds += 1
            edges = tuple(range(self._job.world.size + 1))
            variant = Variant(Results.WHOLE, edges, False, False, True, True, is_unshared=True)
            trace = Trace(self._read(is_marked=False), call.bound, [], [])
            inputs = [Input(shape, 0) for shape in call.shapes]
            self._lone_programs = {key: Program(self._job, trace, inputs, variant, self.streams, [], False)}
        self._restart_if_reseeded()
        return self._lone_programs[key](call.inputs)

    def _restart_if_reseeded(self) -> None:
        if self.streams.were_reseeded:
            self.streams.restart()

    def _read(self, *, is_marked: bool = True) -> Block:
        """Read the graph, and move the inputs that are sent with each call first, as a program expects."""
        block = read_graph(self._graph, in_xla=self._compiles, is_marked=is_marked)
        block.inputs = [block.inputs[place] for place in (*self._free, *self._bound)]
        if len(block.outputs) > self._outputs:
            del block.outputs[self._outputs :]
            block.prune()
        return block

    @cached_property
    def _fewest_rows(self) -> int:
        """The rules assume that a split axis is longer than 1."""
        return max(self._job.world.size, 2)

    def _judge(self, call: Arguments) -> Decision:
        if self.is_too_small(call):
            return TOO_SMALL
        if self._obstacle:
            return Decision(None, self._obstacle)
        ranks = tuple(map(len, call.shapes))
        for (their_ranks, _), earlier in self._searched.items():
            division = earlier.division and their_ranks == ranks and earlier.division.applied_to(call.shapes)
            if division and division.rows >= self._fewest_rows:
                return earlier._replace(division=division)
        if (key := (ranks, tuple(shape[:1] for shape in call.shapes))) not in self._searched:
            # A compiled function has no limit, because XLA compiles it for each size under plain `python`
            # too.
            if len(self._searched) >= _MOST_SEARCHES and not self._compiles:
                return _TOO_VARIED
            self._searched[key] = self._search(call)
        return self._searched[key]

    def _search(self, call: Arguments) -> Decision:
        """Plan one division after another, until one is good."""
        self.builds += 1
        is_first = call.shapes == self._first_shapes
        found = self.survey if is_first else divisions.survey(self._read(), call.shapes)
        best, best_summary = None, Summary(0.0, 0, [], "")
        for division in divisions.candidates(found, call.shapes, self._may_vary, self._fewest_rows):
            decision, summary = self._try(call, division)
            if best is None or summary.work > best_summary.work:
                best, best_summary = decision, summary
            if summary.work >= WELL_SHARED:
                break
        rows = max((shape for shape in call.shapes if shape), key=math.prod, default=(self._fewest_rows,))[0]
        if best and best_summary.work >= _LEAST_SHARE:
            return best
        if rows < self._fewest_rows:
            return Decision(None, f"its batch has fewer rows ({rows}) than there are ranks")
        if best_summary.cause:
            return Decision(None, f"every rank would run {best_summary.cause} on the whole batch")
        return Decision(None, "it has no batch that could be divided")

    def _try(self, call: Arguments, division: Division) -> tuple[Decision, Summary]:
        for is_cautious in (False, True):
            trace = Trace(self._read(), call.bound, [], [])
            try:
                Plan(self._job, trace, *self._describe(call, division, Results.WHOLE), [], is_cautious)
            except CannotConvert:
                continue
            is_worth_it = divisions.outweighs_the_sending(trace.block, len(call.inputs))
            decision = Decision(division, is_cautious=is_cautious) if is_worth_it else TOO_SMALL
            return decision, summarize(trace.block, 0)
        return TOO_SMALL, Summary(0.0, 0, [], "")

    def _edges(self, division: Division) -> tuple[int, ...]:
        return tuple(edges_of(division.rows, [1] * self._job.world.size))

    def _describe(self, call: Arguments, division: Division, results: Results) -> tuple[list[Input], Variant]:
        edges = self._edges(division) if division.is_fixed else None
        variant = Variant(results, edges, False, self._compiles, True, True, not any(division.multiples))
        return list(itertools.starmap(Input, zip(call.shapes, division.multiples, strict=True))), variant

    def _shard(self, call: Arguments, division: Division) -> Shard:
        edges, multiples = self._edges(division), division.multiples
        return Shard(edges, multiples, own_rows_of(call.inputs, edges, multiples, 0), call.inputs)

    def _build(self, call: Arguments, decision: Decision, results: Results, streams: Streams) -> Program:
        assert decision.division
        job, trace = self._job, Trace(self._read(), call.bound, [], [])
        self.builds += 1
        streams.create(trace.block)
        arguments: Any = job, trace, *self._describe(call, decision.division, results), streams, []
        try:
            with job.world.long_phase("sharing the step"), function_internals.outside_xla():
                return job.everywhere(Program, *arguments, decision.is_cautious, keeps=True, is_checked=True)
        except CannotSend as error:
            self._obstacle = str(error)
            self._decisions.clear()
            raise


def cannot_read(error: Exception) -> str:
    """Word the reason for not sharing a graph whose analysis has raised an error.

    The error is not passed on, because a script that works under `python` must still work.
    """
    return f"hvdtrain cannot follow its graph ({type(error).__name__}: {error})"


def _obstacle_in(block: Block) -> str:
    """Say why the workers could never run the block, if that is so."""
    if op := op_for_rank_0_alone(block, averages=False):
        return f"only rank 0 can run its op {op}"
    if any(each.is_list for each in (*block.inputs, *block.outputs)):
        return "it takes or returns a TensorArray or a data set, which cannot be sent"
    return ""


def _values_in(shapes: Shapes) -> int:
    return max(sum(map(math.prod, shapes)), 1)
