"""MPI's life cycle, launcher checks, placement, signals and the watchdog. Importing this starts nothing."""

from hvdtrain.cluster.launcher import launched_rank
from hvdtrain.cluster.lifecycle import STALL_SECONDS, abandon, run, set_stall_timeout, start, stop
from hvdtrain.cluster.signals import catch_signals
from hvdtrain.cluster.world import World

__all__ = [
    "STALL_SECONDS",
    "World",
    "abandon",
    "catch_signals",
    "launched_rank",
    "run",
    "set_stall_timeout",
    "start",
    "stop",
]
