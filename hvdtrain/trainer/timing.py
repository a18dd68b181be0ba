"""Takes a client's steps under the watchdog, and counts their time and bytes."""

import time
from contextlib import nullcontext
from typing import Any, NamedTuple

from hvdtrain.cluster import World
from hvdtrain.exchange.meter import Meter
from hvdtrain.trainer.client import Report, Stepping, StepResult
from hvdtrain.trainer.records import Step, TimeSpent


class _Taken(NamedTuple):
    """A step whose record has yet to be made."""

    result: StepResult
    step: int
    epoch: int
    bytes_sent: int
    #: How long the call of the step took. The wait for its report is still to be added.
    seconds: float


class StepTimer:
    """Takes steps, and makes a record of each.

    A client may return while its step is still running on the device. That step's record is then made after
    the next step has been launched.
    """

    def __init__(self, client: Stepping) -> None:
        self._client, self._world = client, client.replica.world
        self._spent = TimeSpent(rank=self._world.rank, host=self._world.host)
        self._running: _Taken | None = None
        #: How often this process has called the step.
        self.calls = 0
        #: Whether any rank has been asked to stop.
        self.interrupted = False

    def step(self, batch: Any) -> list[Step] | None:
        """Take a step, and return any record that has become ready. None means that the data have ended."""
        position, before = self._client.position, self._read_meters()
        epoch, began = position.epoch + 1, time.perf_counter()
        self._world.heartbeat("training")
        with nullcontext() if self.calls else self._world.long_phase("the first step"):
            if (result := self._client.step(batch)) is None:
                return None
        seconds, (sent, waited) = time.perf_counter() - began, self._metered_since(before)
        position.step += result.steps
        position.examples += result.examples
        position.bytes_sent += sent
        self._count(seconds, result.input_seconds, waited)
        records = self.finish()
        self._running = _Taken(result, position.step, epoch, sent, seconds)
        if isinstance(result.report, Report):
            records += self.finish()
        self.calls += 1
        return records

    def finish(self) -> list[Step]:
        """Wait for the step that is still running, if there is one, and return its record. Collective."""
        taken, self._running = self._running, None
        if taken is None:
            return []
        position, result, began = self._client.position, taken.result, time.perf_counter()
        report = result.report if isinstance(result.report, Report) else result.report()
        self._count(waited := time.perf_counter() - began)
        self.interrupted, position.clock = report.interrupted, max(position.clock, report.clock)
        seconds = taken.seconds + waited
        record = Step(
            step=taken.step,
            epoch=taken.epoch,
            learning_rate=result.rate,
            step_seconds=seconds,
            images_per_second=result.examples / seconds,
            bytes_sent=taken.bytes_sent,
            seconds=position.seconds,
            scores=report.scores,
        )
        return [record]

    def time_spent(self, world: World) -> list[TimeSpent]:
        """On rank 0, the time since the last call for each rank that runs the loop. Collective."""
        spent, self._spent = self._spent, TimeSpent(rank=self._world.rank, host=self._world.host)
        spent.step = self._client.position.step
        return world.gather(spent)

    def _count(self, seconds: float, input_seconds: float = 0.0, exchange_seconds: float = 0.0) -> None:
        self._client.position.seconds += seconds
        if self.calls:  # Leave out the first step, whose time is mostly tracing.
            self._spent.input_seconds += input_seconds
            self._spent.exchange_seconds += exchange_seconds
            self._spent.compute_seconds += seconds - input_seconds - exchange_seconds

    def _read_meters(self) -> dict[Meter, tuple[int, float]]:
        return {each: (each.bytes_sent, each.wait_seconds) for each in self._client.meters()}

    def _metered_since(self, before: dict[Meter, tuple[int, float]]) -> tuple[int, float]:
        """The bytes sent and the seconds waited. A step that is traced anew may bring a new meter."""
        sent, waited = 0, 0.0
        for meter in self._client.meters():
            sent_before, waited_before = before.get(meter, (0, 0.0))
            sent += meter.bytes_sent - sent_before
            waited += meter.wait_seconds - waited_before
        return sent, waited
