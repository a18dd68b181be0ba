"""Runs one call of a traced function: on all ranks if that is faster, and otherwise on rank 0."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import tensorflow as tf

from hvdtrain.exchange.formats import WireFormat
from hvdtrain.job import Job
from hvdtrain.job.tally import Sharing, tally
from hvdtrain.loop_client.reports import Reports
from hvdtrain.loop_client.tracing import Tracing
from hvdtrain.parallel.replica import Replica
from hvdtrain.patches import compat, function_internals
from hvdtrain.sharing.function import TOO_SMALL, Arguments, Decision, Prepared, SharedFunction
from hvdtrain.sharing.markers import markers_in
from hvdtrain.sharing.step import TimingRun
from hvdtrain.sharing.summary import Summary
from hvdtrain.sharing.writes import inputs_written_by
from hvdtrain.trainer import tuning
from hvdtrain.trainer.settings import flag
from hvdtrain.workers import CannotSend

#: The ranks compare their weights after this many calls of a training step, and at each doubling of that.
_FIRST_CHECK = 16
_MOST_SMALL_SHAPES = 4096
_ONE_RANK = Decision(None, "there are no other ranks")
_LOST = Decision(None, "the other ranks cannot go on after the error in a step")


class Loop:
    """What the steps of one trace have in common.

    A trace that reads a data set by itself has several steps.
    """

    def __init__(self, job: Job, tracing: Tracing, reports: Reports, function: Any) -> None:
        self.job, self.tracing, self.reports = job, tracing, reports
        self.report = reports.of(function.graph.name)
        self.weights: list[tf.Variable] = []
        with suppress(AssertionError):  # A concrete function may outlive a variable, and still run.
            self.weights += function.trainable_variables


class Step:
    def __init__(
        self,
        loop: Loop,
        function: Any,
        tensors: Sequence[Any],
        is_constant: Sequence[bool],
        *,
        restarts: bool,
    ) -> None:
        """`SharedFunction` describes the arguments."""
        self._loop, self._job = loop, loop.job
        self._shared = shared = SharedFunction(loop.job, function, tensors, is_constant, restarts=restarts)
        written = {id(tensors[place]) for place in inputs_written_by(function.graph)}
        moves_weights = any(id(each.handle) in written for each in loop.weights)
        self._trains = shared.survey.has_a_tape or bool(shared.survey.work and moves_weights)
        self._has_outer_markers = bool(markers_in(function.graph))
        self._wire: WireFormat | None = None
        self._calls = 0
        #: The argument shapes of the calls that were too small to share or to report.
        self._small: set[tuple] = set()
        self._arguments = len(tensors) - len(function.captured_inputs)
        #: `SharedFunction.builds` after the last call. It starts at -1, so that the first call counts as
        #: tracing.
        self._builds = -1
        stays_small = not shared.survey.work or (
            shared.is_static and shared.is_too_small(shared.arguments(tensors))
        )
        #: Whether TensorFlow can be left to run every call, with nothing to report.
        self.is_negligible = stays_small and not (self._trains or shared.draws_from_streams)

    def __call__(self, function: Any, tensors: Sequence[tf.Tensor], plain: Callable[[], Any]) -> Any:
        """Run one call. `plain` makes the call as TensorFlow would."""
        shared, report = self._shared, self._loop.report
        began, call = tally().mark(), shared.arguments(tensors)
        decision, prepared = self._prepare(call)
        if prepared:
            self._loop.reports.before_shared_call(report, decision, prepared.program.summary, self._wire)
            result = function_internals.packed_outputs(function, prepared())
            self._check_replicas()
        elif decision is TOO_SMALL and not self._trains:
            if not shared.draws_from_streams and len(self._small) < _MOST_SMALL_SHAPES:
                self._small.add(tuple(map(compat.shape_tuple, tensors[: self._arguments])))
            return self._run_alone(function, call, plain)
        else:
            self._report_alone(decision)
            result = self._run_alone(function, call, plain)
        work = prepared.program.summary.work if prepared else 0.0
        is_new, self._builds = shared.builds != self._builds, shared.builds
        tally().count(began, Sharing(report.name, work, self._wire), traced=is_new)
        return result

    def is_known_to_be_small(self, arguments: Sequence[tf.Tensor]) -> bool:
        """Whether such a call was too small before. This must be quick, as a script may make millions."""
        return bool(self._small) and tuple(map(compat.shape_tuple, arguments)) in self._small

    def restart_draws(self) -> None:
        self._shared.streams.restart()

    def _run_alone(self, function: Any, call: Arguments, plain: Callable[[], Any]) -> Any:
        if self._shared.draws_from_streams and self._job.workers:
            return function_internals.packed_outputs(function, self._shared.run_alone(call))
        return plain()

    def _prepare(self, call: Arguments) -> tuple[Decision, Prepared | None]:
        shared, tracing, workers = self._shared, self._loop.tracing, self._job.workers
        decision, prepared = _ONE_RANK, None
        if workers:
            decision = _LOST if workers.have_failed and not shared.is_too_small(call) else shared.judge(call)
        try:
            if decision.division and tracing.wire is None and self._has_outer_markers:
                values = sum(math.prod(each.shape) for each in self._loop.weights)
                rehearsal = shared.rehearsal(call, decision)
                tracing.decide(self._job.everywhere(_choose_wire, self._job, rehearsal, values))
            prepared = shared.prepare(call, decision) if decision.division else None
        except CannotSend:
            decision = shared.judge(call)
        if self._trains and shared.builds != self._builds:
            self._wire = tracing.wire_of(shared.survey.markers)
        return decision, prepared

    def _report_alone(self, decision: Decision) -> None:
        work = self._shared.survey.work
        summary = Summary(0.0, 0, [name for name, _ in work.most_common()], "") if self._trains else None
        self._loop.reports.before_lone_call(self._loop.report, decision, summary)

    def _check_replicas(self) -> None:
        job, loop, self._calls = self._job, self._loop, self._calls + 1
        is_due = self._trains and self._calls >= _FIRST_CHECK and self._calls.bit_count() == 1
        weights = job.on_all_ranks(loop.weights) if is_due and job.checks_replicas else []
        if weights and (count := job.everywhere(_restore_replicas, job.replica, weights)):
            loop.reports.drifted(loop.report, count)


def _choose_wire(job: Job, backprop: TimingRun, values: int) -> WireFormat:
    """Choose the format for `auto`.

    Low-bit codes are left out, because they need the optimizer to run first, and the trace has been made
    already.
    """
    return tuning.choose_wire(job.replica.engine, backprop, values, [], flag, low_bits=False)


def _restore_replicas(replica: Replica, weights: list[tf.Variable]) -> int:
    """Copy rank 0's weights, which are the script's, over any that differ. Return how many did."""
    if differing := replica.differing(weights):
        replica.copy_from_chief(differing)
    return len(differing)
