"""Checks at each step that the ranks hold the same batch, and passes on their requests, such as to stop."""

import logging
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from hvdtrain.cluster.world import agreed
from hvdtrain.errors import InputError
from hvdtrain.job import Job
from hvdtrain.job.sync import Request, SyncResult
from hvdtrain.keras_client.batches import fingerprint, without_pixels
from hvdtrain.keras_client.epochs import Source
from hvdtrain.patches import compat

log = logging.getLogger(__name__)

_MISMATCH = (
    "the ranks have different batches, so they cannot share them: {}. Under distribute every rank passes "
    "all of the data, in the same order. If each is meant to have its own, pass sharded=True to distribute"
)
READ_MORE_OFTEN = "they were equal at first, so one rank has read the data more often than another"
_DIFFER_LATER = "their first batch was the same, so the ranks' data differ further on"


def mismatch(cause: str) -> Exception:
    return agreed(InputError(_MISMATCH.format(cause)))


class Agreement:
    """Compares the ranks' batches during one pass over the data."""

    def __init__(self, job: Job, kind: str, source: Source) -> None:
        self._job, self._kind, self._source = job, kind, source
        #: Whether each rank has been found to augment the images in its own way.
        self.augments = False
        #: Whether the ranks' batches have differed in another way, so that rank 0 had to broadcast its own.
        self.differs = False
        self._has_compared = False
        self._pending: Future[SyncResult] | None = None
        #: A checksum of the batches whose comparison was postponed to the end of the pass.
        self._unsynced = 0
        self._requests, self._chief_seconds = Request.NONE, 0.0

    def take_results(self) -> tuple[Request, float]:
        """Return the requests of all ranks since the last call, and rank 0's latest training time."""
        requests, self._requests = self._requests, Request.NONE
        return requests, self._chief_seconds

    def sync(self, value: Any, request: Request, clock: float) -> bool:
        """Wait for all ranks, and return whether they have given the same value."""
        self._finish()
        return self._note(self._job.synchronizer.sync(**self._arguments(value, request, clock)))

    def begin(self, shapes: Any, value: Any, request: Request, clock: float) -> None:
        """Like `sync`, but overlapped with the step. A batch that differs is found too late, and is an error.

        Ranks whose batches differ in `shapes` may send messages of different sizes during the step, so the
        sync treats them as being at different calls.
        """
        self._finish()
        synchronizer, arguments = self._job.synchronizer, self._arguments(value, request, clock)
        arguments["place"] += f" on a batch of {shapes}"
        # Only the mpi engine can overlap the sync. Horovod's and NCCL's ops cannot stop waiting for a rank
        # that turns out to be at another call.
        if self._job.replica.engine.name == "mpi" and self._job.world.size > 1:
            self._pending = synchronizer.begin(**arguments)
        elif not self._note(synchronizer.sync(**arguments)):
            raise mismatch(_DIFFER_LATER)

    def postpone(self, value: Any) -> None:
        """Leave the comparison to the end of the pass."""
        self._unsynced = hash((self._unsynced, value))

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Wrap a step, so that during a long wait the pending sync can report a rank at another call."""
        world = self._job.world
        world.on_long_wait = self._job.synchronizer.finish if self._pending else None
        try:
            yield
        finally:
            world.on_long_wait = None
            self._finish()  # If both the sync and the step have failed, this raises the sync's error.

    def end(self) -> None:
        self._job.world.pause_watchdog()
        self._finish()
        if not self._job.synchronizer.sync(f"the last {self._kind} batch", value=self._unsynced).same:
            raise mismatch(_DIFFER_LATER)

    def agree_on(self, batches: list[Any], request: Request, clock: float) -> list[Any]:
        """Compare the batches before their step, and return those to use: this rank's, or else rank 0's."""
        is_first, self._has_compared = not self._has_compared, True
        if self.sync(self._fingerprint(batches), request, clock):
            return batches
        world, source = self._job.world, self._source
        labels = [without_pixels(each) for each in batches]
        own = fingerprint(labels if all(labels) else batches), source.randomness, compat.global_seed()
        marks, causes, seeds = map(set, zip(*world.allgather(own), strict=True))
        # If the first batch was identical on all ranks, a later difference is not due to augmentation.
        is_augmented = len(marks) == 1 and source.may_augment
        if is_augmented and is_first and self._kind == "train":
            self.augments = True
            return batches
        if not (is_augmented or (len(causes) == 1 and source.randomness)):
            raise mismatch(_cause(seeds))
        if source.decoder and source.decoder.decodes_own_rows:
            raise mismatch(READ_MORE_OFTEN)
        if world.is_chief and self._job.is_first_warning("unequal batches"):
            cause = source.randomness.partition("\n")[0] or "they are made at random"
            log.warning(
                "the ranks' batches differ, as %s. All ranks use rank 0's, which it sends to them", cause
            )
        self.differs = True
        with world.long_phase("sending rank 0's batch"):
            return world.broadcast(batches)

    def _fingerprint(self, batches: list[Any]) -> Any:
        return fingerprint(list(map(without_pixels, batches)) if self.augments else batches)

    def _arguments(self, value: Any, request: Request, clock: float) -> dict[str, Any]:
        request |= Request.INTERRUPT if self._job.world.interrupted else Request.NONE
        return {"place": f"a {self._kind} step", "value": value, "request": request, "clock": clock}

    def _note(self, synced: SyncResult) -> bool:
        self._requests, self._chief_seconds = self._requests | synced.requests, synced.clock
        return synced.same

    def _finish(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            self._job.synchronizer.finish()
            if not self._note(pending.result()):
                raise mismatch(_DIFFER_LATER)


def _cause(seeds: set[int | None]) -> str:
    if seeds == {None}:
        return "if they are made at random, call keras.utils.set_random_seed(0) first"
    if len(seeds) > 1:
        return "keras.utils.set_random_seed was given a different seed on each rank"
    return (
        "set_random_seed was given the same seed on all ranks, so their data or some other seed must differ"
    )
