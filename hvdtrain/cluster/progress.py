"""What this rank is doing. The program writes it and the watchdog reads it."""

from collections.abc import Iterator
from contextlib import contextmanager


class Progress:
    def __init__(self) -> None:
        self.phase = "start-up"
        self.beats = 0
        # Grows with every sign of progress: a beat, a finished collective, an edge of slow work.
        self.events = 0
        self.is_waiting = False
        self.resting = False
        self.slow_work: list[str] = []
        # Extra seconds of silence to allow, for work that holds the GIL.
        self.grace = 0.0
        # The ranks whose data have arrived since the watchdog last looked.
        self.senders: set[int] = set()
        # Whether this rank only serves rank 0's calls. Its reports then pass on a request to stop.
        self.is_worker = False
        self.worker_interrupted = False

    def heartbeat(self, phase: str) -> None:
        """Tell the watchdog that one more step or batch of `phase` is under way."""
        self.phase = phase
        self.resting = False
        self.beats += 1
        self.events += 1

    def received_from(self, rank: int) -> None:
        """A long transfer is no stall. It also speaks for its sender, whose reports queue behind it."""
        self.events += 1
        self.senders.add(rank)

    def pause_watchdog(self) -> None:
        """Expect no progress until the next beat, as a user's own code runs. Freezing is still a stall."""
        self.resting = True

    @contextmanager
    def long_phase(self, work: str) -> Iterator[None]:
        """Mark a block as long work that is no stall."""
        self.slow_work.append(work)
        self.events += 1
        try:
            yield
        finally:
            self.events += 1
            self.slow_work.pop()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Mark this rank as waiting for the others, and so not the cause of a stall."""
        self.is_waiting = True
        try:
            yield
        finally:
            self.events += 1
            self.is_waiting = False
