"""Collect `--timeline`'s spans on a common clock, and run TensorFlow's profiler for `--profile`."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import tensorflow as tf

from hvdtrain.checkpoint import RunFolder, cloud
from hvdtrain.cluster import World
from hvdtrain.exchange.meter import Meter
from hvdtrain.trainer.records import Span
from hvdtrain.trainer.settings import Settings

log = logging.getLogger(__name__)

#: A timeline covers this many steps, so that it stays small enough for a viewer.
TIMELINE_STEPS = 100
_CLOCK_TAG = 31000


class Tracer:
    def __init__(self, world: World, settings: Settings, meter: Meter) -> None:
        self._world, self._settings, self._meter = world, settings, meter
        self._spans: list[Span] = []
        self._steps_left = TIMELINE_STEPS if settings.timeline else 0
        self._offset = _clock_offset(world) if settings.timeline else 0.0
        self._profiling = False

    def before(self, step: int) -> None:
        self._meter.trace = [] if self._steps_left else None
        profile = self._settings.profile
        if profile and profile[0] <= step <= profile[1] and not self._profiling and self._world.is_chief:
            with self._writing_profile():
                tf.profiler.experimental.start(str(self._profile_folder))
                self._profiling = True

    def after(self, step: int, began: float, fed: float, marks: list[float], ended: float) -> None:
        if self._settings.profile and step >= self._settings.profile[1]:
            self._stop_profile()
        if not self._steps_left:
            return
        self._steps_left -= 1
        forward, backward = marks
        spans = [
            ("step", f"step {step}", began, ended),
            ("compute", "input wait", began, fed),
            ("compute", "forward", fed, min(forward, backward)),
            ("compute", "backprop", min(forward, backward), backward),
            ("compute", "wait and update", backward, ended),
        ]
        spans += [(name, f"{name} {bucket}", a, b) for name, bucket, a, b in self._meter.trace or ()]
        for lane, name, start, end in spans:
            self._spans.append(Span(self._world.rank, lane, name, start + self._offset, end + self._offset))

    def finish(self) -> list[Span]:
        """On rank 0, every rank's spans. Collective."""
        self._stop_profile()
        return [span for spans in self._world.gather(self._spans) for span in spans]

    @property
    def _profile_folder(self) -> Path:
        return RunFolder(cloud.readable(self._settings.output_dir)).tensorboard

    def _stop_profile(self) -> None:
        if self._profiling:
            self._profiling = False
            with self._writing_profile():
                tf.profiler.experimental.stop()
                log.info("wrote TensorFlow's profile of rank 0 under %s", self._profile_folder)

    @contextmanager
    def _writing_profile(self) -> Iterator[None]:
        try:
            with self._world.long_phase("writing the profile"):
                yield
        except (tf.errors.OpError, OSError) as error:
            self._settings = replace(self._settings, profile=None)
            reason = getattr(error, "message", error)
            log.warning(
                "--profile cannot write to %s, and training goes on: %s", self._profile_folder, reason
            )


def _clock_offset(world: World) -> float:
    """What to add to this rank's clock to get rank 0's, from the quickest of several round trips."""
    stamp, trips = np.zeros(1), [(np.inf, 0.0)]
    for rank in range(1, world.size):
        world.barrier()
        for _ in range(8):
            if world.is_chief:
                world.comm.Recv(stamp, rank, _CLOCK_TAG)
                world.comm.Send(np.array([time.perf_counter()]), rank, _CLOCK_TAG)
            elif world.rank == rank:
                asked = time.perf_counter()
                world.comm.Send(stamp, 0, _CLOCK_TAG)
                world.comm.Recv(stamp, 0, _CLOCK_TAG)
                answered = time.perf_counter()
                trips.append((answered - asked, stamp[0] - (asked + answered) / 2))
    return float(min(trips)[1])
