"""Takes a client's steps under the watchdog, and counts their time and bytes."""

import time
from contextlib import nullcontext
from typing import Any

from hvdtrain.trainer.client import Stepping
from hvdtrain.trainer.records import Step, TimeSpent


class StepTimer:
    def __init__(self, client: Stepping) -> None:
        self._client, self._world = client, client.replica.world
        self._spent = TimeSpent(rank=self._world.rank, host=self._world.host)
        #: How often this process has called the step.
        self.calls = 0
        #: Whether any rank has been asked to stop.
        self.interrupted = False

    def step(self, batch: Any) -> Step | None:
        position, (sent, waited) = self._client.position, self._read_meters()
        epoch, began = position.epoch + 1, time.perf_counter()
        self._world.heartbeat("training")
        with nullcontext() if self.calls else self._world.long_phase("the first step"):
            if (result := self._client.step(batch)) is None:
                return None
        seconds, (sent_now, waited_now) = time.perf_counter() - began, self._read_meters()
        if self.calls:  # Tracing the graph is no sign of where the time goes.
            self._spent.input_seconds += result.input_seconds
            self._spent.exchange_seconds += waited_now - waited
            self._spent.compute_seconds += seconds - result.input_seconds - (waited_now - waited)
        self.calls, self.interrupted = self.calls + 1, result.interrupted
        position.step += result.steps
        position.examples += result.examples
        position.seconds += seconds
        position.bytes_sent += sent_now - sent
        position.clock = max(position.clock, result.clock)
        return Step(
            step=position.step,
            epoch=epoch,
            learning_rate=result.rate,
            step_seconds=seconds,
            images_per_second=result.examples / seconds,
            bytes_sent=sent_now - sent,
            seconds=position.seconds,
            scores=result.scores,
        )

    def time_spent(self) -> list[TimeSpent]:
        """On rank 0, every rank's time since the last call. Collective."""
        spent, self._spent = self._spent, TimeSpent(rank=self._world.rank, host=self._world.host)
        spent.step = self._client.position.step
        return self._world.gather(spent)

    def _read_meters(self) -> tuple[int, float]:
        meters = self._client.meters()
        return sum(each.bytes_sent for each in meters), sum(each.wait_seconds for each in meters)
