"""Reads a resumed fit's finished epochs again, so that its shuffles and streams go on where they were."""

import logging
import time
from typing import Any

from hvdtrain import job as jobs
from hvdtrain.job.sync import Request
from hvdtrain.keras_client.batches import gathered
from hvdtrain.keras_client.epochs import Call, Epochs
from hvdtrain.keras_client.validation import Validation

log = logging.getLogger(__name__)

#: After so long, an epoch is only opened, if that brings the data to the same place.
REPLAY_SECONDS = 20.0
#: A stream has no other way to its place than to be read. A requeued job must still get to train.
STREAM_REPLAY_SECONDS = 1800.0
_CALLS_PER_SYNC = 50


def read_again(data: Epochs, validation: Validation | None, epochs: range) -> tuple[Call, Any] | None:
    """Return the first call and its batch. Validation is read too, as it may draw on the same shuffle."""
    replay, first = _Replay(), None
    with jobs.current().world.long_phase("reading the finished epochs' data"):
        for epoch in epochs:
            first_of_the_epoch = replay.read_epoch(data)
            first = first or first_of_the_epoch
            if validation and validation.is_due(epoch):
                replay.read_epoch(validation_data := validation.data())
                validation_data.end()
    return first


class _Replay:
    def __init__(self) -> None:
        self._began, self._calls = time.monotonic(), 0
        #: The limits that have passed. All ranks agree on them.
        self._passed: set[float] = set()

    def read_epoch(self, data: Epochs) -> tuple[Call, Any] | None:
        """Return the epoch's first call and its batch. Collective."""
        limit, first = STREAM_REPLAY_SECONDS if data.is_stream else REPLAY_SECONDS, None
        for call in data.calls():
            if limit not in self._passed or call.first == 0:
                if not (batches := data.skip(call)):
                    break
                first = first or (call, gathered(batches[0]))
                self._look_at_the_clock(limit, is_stream=data.is_stream)
            elif data.leave_epoch(call):
                break
        data.end_epoch()
        return first

    def _look_at_the_clock(self, limit: float, *, is_stream: bool) -> None:
        self._calls += 1
        if limit in self._passed or self._calls % _CALLS_PER_SYNC:
            return
        job, is_late = jobs.current(), time.monotonic() > self._began + limit
        if job.synchronizer.sync(
            "reading data again", request=Request.STOP if is_late else Request.NONE
        ).requests:
            self._passed.add(limit)
            if is_stream and job.world.is_chief:
                log.warning("the data take too long to read again, so they go on from an earlier place")
