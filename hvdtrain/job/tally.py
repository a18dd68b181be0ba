"""Tells the user whether the ranks helped: one line at a script's first step, and one at its end.

Whatever runs a script's steps reports each call, whether it was shared or not:

    began = tally().mark()
    ...  # Read the batch, and call the step.
    tally().count(began, Sharing("the train step", work=0.98, wire=FP32), input_seconds=waited)
"""

import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from hvdtrain.exchange.formats import WireFormat
from hvdtrain.exchange.meter import Meter
from hvdtrain.job import state as jobs
from hvdtrain.job.verdict import Ranks, Times, first_line, last_line

log = logging.getLogger(__name__)

#: About this much of each call goes on Python and messages, which more ranks do not shorten.
_FIXED_SECONDS = 0.001


class Sharing(NamedTuple):
    """How one step is shared."""

    #: What the step is called in messages.
    name: str
    #: The share of its arithmetic that is divided among the ranks. It is 0 if one rank runs the step alone.
    work: float
    #: The wire format of its gradients. None for a step that has no gradients, such as an evaluation.
    wire: WireFormat | None = None


class Mark(NamedTuple):
    clock: float
    waited: float


class Tally:
    """Where this rank's time has gone since the job began."""

    def __init__(self) -> None:
        self._job, self._times = jobs.current(), Times()
        self._has_announced = self._has_announced_training = False
        self._wire: WireFormat | None = None
        self._job.on_success.append(self._conclude)

    def mark(self) -> Mark:
        return Mark(time.perf_counter(), Meter.all_wait_seconds)

    def count(
        self,
        began: Mark,
        step: Sharing,
        *,
        input_seconds: float = 0.0,
        is_input_shared: bool = False,
        traced: bool = False,
    ) -> None:
        """Take note of a call that has just ended. `traced` says that it had to trace or build a program."""
        times, now = self._times, self.mark()
        seconds, waited = now.clock - began.clock, now.waited - began.waited
        self._wire = step.wire or self._wire
        if traced:
            times.tracing += seconds
        else:
            computing = max(seconds - waited - input_seconds, 0)
            divided = step.work * max(computing - _FIXED_SECONDS, 0)
            times.waiting_for_ranks += waited
            times.waiting_for_input += 0 if is_input_shared else input_seconds
            times.waiting_for_shared_input += input_seconds if is_input_shared else 0
            times.shared += divided
            times.unshared += (1 - step.work) * computing
            times.calling += step.work * computing - divided
        is_new = not self._has_announced or (step.wire and not self._has_announced_training)
        if is_new and self._job.world.size > 1:
            self._has_announced, self._has_announced_training = True, bool(step.wire)
            self._say(first_line(self._ranks(), *step))

    def _conclude(self) -> None:
        # A script that calls `hvd.init()` may have divided its work itself, so say nothing unless we have
        # seen one of its steps.
        if self._has_announced or self._job.script:
            seconds = time.perf_counter() - self._job.began
            self._say(last_line(self._ranks(), self._times, seconds, self._wire))

    def _ranks(self) -> Ranks:
        job, world = self._job, self._job.world
        return Ranks(world.size, len(set(world.hosts)), job.devices, has_flags=job.script is not None)

    def _say(self, line: str) -> None:
        if self._job.world.is_chief:
            log.info(line, extra={"is_aside": True})


tally: Callable[[], Tally] = jobs.per_job(Tally)
