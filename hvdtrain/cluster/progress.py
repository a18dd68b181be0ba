"""What this rank is doing. The program writes it and the watchdog reads it."""

from collections.abc import Iterator
from contextlib import contextmanager


class Progress:
    def __init__(self) -> None:
        self.phase = "start-up"
        self.beats = 0
        # Grows with every sign of progress: a beat, a finished collective, an edge of slow work.
        self.events = 0
        self.waiting = False
        # True while a user's own code runs, which owes the watchdog no beats.
        self.resting = False
        self.slow_work: list[str] = []
        # Extra seconds of silence to allow, for work that holds the GIL.
        self.grace = 0.0

    def beat(self, phase: str) -> None:
        self.phase = phase
        self.resting = False
        self.beats += 1
        self.events += 1

    @contextmanager
    def slow(self, work: str) -> Iterator[None]:
        self.slow_work.append(work)
        self.events += 1
        try:
            yield
        finally:
            self.events += 1
            self.slow_work.pop()

    @contextmanager
    def wait(self) -> Iterator[None]:
        """Mark this rank as waiting for the others, and so not the cause of a stall."""
        self.waiting = True
        try:
            yield
        finally:
            self.events += 1
            self.waiting = False
