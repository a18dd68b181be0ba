"""What this rank is doing. The main thread writes it, and the watchdog reads it."""

from collections.abc import Iterator
from contextlib import contextmanager


class Progress:
    def __init__(self) -> None:
        self.phase = "start-up"
        self.beats = 0
        # Counts every sign of progress: a heartbeat, a finished collective, the start or end of slow work.
        self.events = 0
        self.is_waiting = False
        self.paused = False
        self.slow_work: list[str] = []
        # Extra seconds without a report to allow, while work that holds the GIL keeps the watchdog from
        # running.
        self.grace = 0.0
        # The ranks whose data have arrived since the watchdog last looked.
        self.senders: set[int] = set()
        # Whether this rank only serves rank 0's calls. Its watchdog then tells rank 0 if a signal has
        # arrived.
        self.is_worker = False
        self.worker_interrupted = False

    def heartbeat(self, phase: str) -> None:
        """Tell the watchdog that one more step or batch of `phase` is under way."""
        self.phase = phase
        self.paused = False
        self.beats += 1
        self.events += 1

    def received_from(self, rank: int) -> None:
        """Count a part of a long transfer as progress.

        It also shows that the sender is alive, even though its reports are queued behind the transfer.
        """
        self.events += 1
        self.senders.add(rank)

    def pause_watchdog(self) -> None:
        """Expect no progress until the next heartbeat, because the user's own code may take any time.

        A frozen process is still detected, because its watchdog stops reporting.
        """
        self.paused = True

    @contextmanager
    def long_phase(self, work: str) -> Iterator[None]:
        """Mark a block as slow work, which gets a much longer timeout before it counts as a stall."""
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
