"""Run a command on every rank, so that bad usage is reported once."""

from collections.abc import Callable
from typing import TypeVar

from hvdtrain import cluster
from hvdtrain.errors import HvdtrainError
from hvdtrain.reporting import logs
from hvdtrain.trainer.settings import Settings

Job = TypeVar("Job")


def on_all_ranks(
    parse: Callable[[], tuple[Job, float]],
    work: Callable[[cluster.World, Job], int],
    *,
    interruptible: bool = True,
    same_versions: bool = True,
) -> int:
    """`parse` returns the job and its stall timeout. It runs first, so that `--help` starts no MPI."""
    if interruptible:
        cluster.catch_signals()
    failure, stall_timeout = None, Settings.stall_timeout
    try:
        job, stall_timeout = parse()
    except HvdtrainError as error:
        # Exiting now would let the launcher kill rank 0 before it has printed the message.
        failure = error

    def main(world: cluster.World) -> int:
        with world.raise_together():
            if failure:
                raise failure
        return work(world, job)

    logs.to_console(cluster.launched_rank())
    return cluster.run(
        main, stall_timeout=stall_timeout, interruptible=interruptible, same_versions=same_versions
    )
