"""What an exchange has cost this rank so far."""

import numpy as np

Span = tuple[str, int, float, float]  # name, bucket, start, end; times are time.perf_counter's


class Meter:
    #: The waits of all this process's meters, including those that have since been collected.
    all_wait_seconds = 0.0

    def __init__(self) -> None:
        #: The bytes sent, in memory that compiled code can add to.
        self.counter = np.zeros(1, np.int64)
        self.wait_seconds = 0.0
        self.trace: list[Span] | None = None

    @property
    def bytes_sent(self) -> int:
        return int(self.counter[0])

    @bytes_sent.setter
    def bytes_sent(self, count: int) -> None:
        self.counter[0] = count

    def add_wait(self, seconds: float) -> None:
        self.wait_seconds += seconds
        Meter.all_wait_seconds += seconds

    def record(self, name: str, bucket: int, start: float, end: float) -> None:
        if (trace := self.trace) is not None:
            trace.append((name, bucket, start, end))
