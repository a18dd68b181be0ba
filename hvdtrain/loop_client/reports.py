"""Tells the user what of their own loop is not shared, and which flags do not apply to it."""

import logging
from dataclasses import dataclass

import tensorflow as tf

from hvdtrain.exchange.formats import FP32, WireFormat
from hvdtrain.job import Job
from hvdtrain.keras_client.state import DistributeOptions
from hvdtrain.loop_client.run_folder import LoopFolder
from hvdtrain.loop_client.tracing import Tracing
from hvdtrain.sharing.function import Decision, cannot_read
from hvdtrain.sharing.step import WELL_SHARED
from hvdtrain.sharing.summary import Summary
from hvdtrain.workers.script_code import script_line

log = logging.getLogger(__name__)

#: A function that only evaluates gets a warning after this many unshared calls, because scripts often try a
#: model on a single example.
_GRACE_CALLS = 16


@dataclass(eq=False)
class Report:
    """What is known of one of the script's functions, over all its traces."""

    #: Its name, and the line of the script that first called it.
    name: str
    #: How many more calls have been poorly shared, or not at all, than well shared.
    poor_calls: int = 0
    has_explained: bool = False
    #: The number of rows in the last training call that has an entry in config.json. 0 if it was not shared.
    recorded_rows: int | None = None
    latest: Summary | None = None


class Reports:
    def __init__(self, job: Job, options: DistributeOptions, tracing: Tracing) -> None:
        self._job, self._options, self._tracing = job, options, tracing
        self._folder = LoopFolder(job, options) if options.run else None
        self._reports: dict[str, Report] = {}
        self._latest: Report | None = None
        self._subjects: set[str] = set()

    def of(self, name: str) -> Report:
        place = f"{name} ({script_line()})"
        return self._reports.setdefault(place, Report(place))

    def before_shared_call(
        self, report: Report, decision: Decision, summary: Summary, wire: WireFormat | None
    ) -> None:
        """Give any warnings, and update config.json. `wire` is None unless the call trains."""
        if report is not self._latest:
            self._latest = report
            self._tracing.resend_statistics()
        if self._is_time_to_explain(report, is_poor=summary.work < WELL_SHARED):
            log.warning(
                "only %.0f%% of the work of %s is shared, because every rank runs %s on the whole batch",
                *(100 * summary.work // 1, report.name, summary.cause),
            )
        if wire and summary is not report.latest and decision.division:
            report.latest = summary
            self._explain_wire(report, wire)
            self._record(report, summary, decision.division.rows, wire)

    def before_lone_call(self, report: Report, decision: Decision, summary: Summary | None) -> None:
        """Report a call that rank 0 will run alone. `summary` is None unless the call trains."""
        grace = 0 if summary else _GRACE_CALLS
        if self._job.workers and self._job.workers.have_failed:  # No later call will be shared.
            report.poor_calls = grace
        if self._job.workers and self._is_time_to_explain(report, is_poor=True, grace=grace):
            unused = self._unused_flags() if summary else ""
            log.warning("rank 0 runs %s alone, because %s%s", report.name, decision.reason, unused)
        if summary and report.recorded_rows is None:
            self._record(report, summary, 0, FP32)

    def eager_loop(self) -> None:
        place = script_line()
        cure = "Put @tf.function on the function that makes one step"
        cure += ", and leave out run_functions_eagerly" * tf.config.functions_run_eagerly()
        if self._job.workers:
            log.warning(
                "%s computes gradients eagerly, so rank 0 does that alone%s. %s (docs/own-loops.md)",
                *(place, self._unused_flags(), cure),
            )
        self._explain_flags(f"the loop at {place}")
        if self._folder:
            self._folder.write(None, FP32)

    def unreadable(self, report: Report, error: Exception) -> None:
        if self._job.workers and self._is_first(f"the graph of {report.name}"):
            log.warning(
                "rank 0 runs %s alone, because %s%s", report.name, cannot_read(error), self._unused_flags()
            )

    def drifted(self, report: Report, count: int) -> None:
        if self._is_first("drift"):
            log.warning(
                "after %s, %d weights differed between the ranks. All ranks now have rank 0's values",
                report.name,
                count,
            )

    def _is_first(self, subject: str) -> bool:
        is_first = subject not in self._subjects
        self._subjects.add(subject)
        return is_first

    def _is_time_to_explain(self, report: Report, *, is_poor: bool, grace: int = 0) -> bool:
        """Count a call, and return True once, when most calls so far have been poorly shared.

        One such call is no cause for a warning, as it may be an epoch's small last batch.
        """
        report.poor_calls += 1 if is_poor else -1
        is_time = report.poor_calls > grace and not report.has_explained
        report.has_explained |= is_time
        return is_time

    def _record(self, report: Report, summary: Summary, rows: int, wire: WireFormat) -> None:
        """Add an entry to config.json, unless the batch is no larger than before, as at an epoch's end."""
        if report.recorded_rows is None or rows > report.recorded_rows:
            report.recorded_rows = rows
            self._explain_flags(report.name)
            if self._folder:
                self._folder.write(summary, wire)

    def _unused_flags(self) -> str:
        """Return a clause on the flags that an unshared loop ignores, to end its warning with."""
        return "" if self._options.wire == FP32 else ", and --compression and -q do not apply to it"

    def _explain_wire(self, report: Report, wire: WireFormat) -> None:
        wanted = self._tracing.wire
        if wire == wanted or not self._is_first(report.name):
            return
        if wanted is None:
            reason = (
                "auto cannot time gradients that come from no GradientTape, or from within a loop or a branch"
            )
        elif wire == FP32:
            reason = "they come from no GradientTape"
        else:
            reason = "fewer bits work only if they go straight to a Keras optimizer, with no loss scaling"
        log.warning("the gradients of %s travel as %s, because %s", report.name, wire.label, reason)

    def _explain_flags(self, name: str) -> None:
        options = self._options
        if not self._is_first("flags"):
            return
        strategy = options.async_strategy and f"--strategy {options.async_strategy['name']}"
        given = [strategy, options.scale_up and "--scale-up", options.balance and "--balance"]
        if flags := [each for each in given if isinstance(each, str)]:
            log.warning(
                "only fit follows %s. In %s, the ranks share each batch equally and wait for each other",
                *(" and ".join(flags), name),
            )
        if options.run:
            log.warning(
                "only fit saves checkpoints in --output-dir%s. For %s, the folder gets only config.json, "
                "and a rerun resumes from the script's own checkpoints, if it has any",
                *(" and follows --checkpoint-every" * (options.run.every is not None), name),
            )
