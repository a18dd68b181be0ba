"""Warns once, with the cause, when a model's training steps are limited by their input."""

import logging
from collections.abc import Callable

from hvdtrain.job import Job

log = logging.getLogger(__name__)

#: The warning needs this share of the time to go to waiting, over at least this many steps and seconds.
_SHARE, _STEPS, _SECONDS = 0.3, 20, 2.0
#: Sending rows no longer overlaps with the computation once it takes this share of a step.
_LINK_SHARE = 0.6
#: The slowest link that is plausible, in bytes a second. With less traffic, the link is not measured.
_SLOWEST_LINK = 1e6


class InputWatch:
    """Watches one source of data, over all its passes."""

    def __init__(
        self, job: Job, explain_the_wait: Callable[[], str], *, rows_come_again: bool = False
    ) -> None:
        self._job, self._explain_the_wait, self._rows_come_again = job, explain_the_wait, rows_come_again
        self._has_warned, self._passes = not job.world.is_chief, 0
        self._steps, self._seconds, self._waited, self._bytes = 0, 0.0, 0.0, 0

    def begin_pass(self) -> None:
        self._passes += 1

    def count(self, seconds: float, waited: float, bytes_sent: int) -> None:
        """Take note of a step, its wait for the batch, and the rows that went to other hosts."""
        if self._has_warned:
            return
        self._steps, self._seconds, self._waited = (
            self._steps + 1,
            self._seconds + seconds,
            self._waited + waited,
        )
        # Rows that a host caches cost nothing in later epochs, so the first two passes are not counted.
        self._bytes += 0 if self._rows_come_again and self._passes < 3 else bytes_sent
        if self._steps > _STEPS and self._seconds > _SECONDS and (message := self._message()):
            self._has_warned = True
            log.warning(message)

    def _message(self) -> str:
        if self._waited > max(_SHARE * self._seconds, _SECONDS) and (cause := self._explain_the_wait()):
            return f"the steps wait for the input, {cause}"
        workers, speed = self._job.workers, self._bytes / self._seconds
        if not (workers and speed > _LINK_SHARE * _SLOWEST_LINK and speed > _LINK_SHARE * workers.link_speed):
            return ""
        return (
            f"the steps wait for the link, over which rank 0 sends {self._bytes / self._steps / 1e6:.1f} MB "
            "of each batch. To send less, scale and augment the data in the model's layers, and keep images "
            "as uint8 until then. With hvd.distribute, every rank would read the data for itself"
        )
