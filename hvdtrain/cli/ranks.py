"""Run a command on every rank, so that bad usage is reported once."""

from collections.abc import Callable
from typing import Any, NoReturn

from hvdtrain import cluster
from hvdtrain.errors import HvdtrainError
from hvdtrain.reporting import logs
from hvdtrain.trainer.settings import Settings


def on_all_ranks(
    parse: Callable[[], tuple[Any, ...]],
    work: Callable[..., int],
    *,
    interruptible: bool = False,
    same_versions: bool = True,
) -> int:
    """Call `parse`, start MPI, and call `work` with the world and the values that `parse` has returned.

    If the last of those values has a `stall_timeout`, the watchdog uses it.

    Parsing comes first, so that `--help` starts no MPI. With `interruptible`, USR1, TERM and INT only set
    `world.interrupted`, which `work` must act on.
    """
    if interruptible:
        cluster.catch_signals()
    failure, stall_timeout = None, Settings.stall_timeout
    try:
        job = parse()
        stall_timeout = getattr(job[-1], "stall_timeout", stall_timeout)
    except HvdtrainError as error:
        # Exiting now would let the launcher kill rank 0 before it has printed the message.
        failure = error

    def main(world: cluster.World) -> int:
        with world.raise_together():
            if failure:
                raise failure
        return work(world, *job)

    logs.to_console(cluster.launched_rank())
    return cluster.run(main, stall_timeout=stall_timeout, same_versions=same_versions)


def refuse(error: HvdtrainError) -> int:
    """Report a usage error once, however many ranks were started, and return the exit status."""

    def parse() -> NoReturn:
        raise error

    return on_all_ranks(parse, lambda world: 0, interruptible=True)
