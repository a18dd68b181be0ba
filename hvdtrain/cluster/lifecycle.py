"""Start the job, and end it: in good order when all ranks agree, and by Abort when one fails."""

import atexit
import sys
import traceback
from collections.abc import Callable

from hvdtrain.cluster import library
from hvdtrain.cluster.launcher import find_launch
from hvdtrain.cluster.signals import catch_signals
from hvdtrain.cluster.world import World, is_agreed
from hvdtrain.errors import HvdtrainError

_world: World | None = None


def start(*, stall_timeout: float = 300) -> World:
    """Join the job, once."""
    global _world
    if _world is None:
        _world = World(library.initialize() if find_launch() else None)
        atexit.register(stop)
    return _world


def stop() -> None:
    """Meet the other ranks, run the shutdown hooks and end MPI."""
    global _world
    world, _world = _world, None
    if world is not None:
        world.barrier()
        world.run_shutdown_hooks()
        if world.comm is not None:
            library.finalize()


def run(main: Callable[[World], int], *, stall_timeout: float = 300) -> int:
    """Call `main` on this rank of the job, and return the exit status."""
    catch_signals()
    world = start(stall_timeout=stall_timeout)
    try:
        status = main(world)
    except HvdtrainError as error:
        status = error.exit_code
        if world.is_chief or not is_agreed(error):
            print(f"hvdtrain: {error}", file=sys.stderr, flush=True)
        if world.size > 1 and not is_agreed(error):
            world.comm.Abort(status)
    except Exception:
        if world.size == 1:
            raise
        traceback.print_exc()
        world.comm.Abort(1)
    stop()
    return status
