"""A small job with no TensorFlow, in which one rank can be told to misbehave at one point."""

import ctypes
import os
import signal
import sys
import time

from hvdtrain import cluster
from hvdtrain.errors import EXIT_INTERRUPTED, InputError


def command(fault="none", where="nowhere", rank=1, stall_timeout=300):
    return [sys.executable, __file__, fault, where, rank, stall_timeout]


def say(text):
    os.write(1, f"{text}\n".encode())


def reach(point):
    if point != WHERE or CULPRIT not in ("all", str(cluster.launched_rank())):
        return
    say(f"fault at {time.time()}")
    if FAULT == "raise":
        raise ValueError("the planted bug")
    if FAULT == "input":
        raise InputError("the planted bad file")
    if FAULT == "memory":
        bytearray(1 << 60)
    if FAULT == "exit":
        sys.exit(3)
    if FAULT == "hang":
        time.sleep(1000)
    if FAULT == "hold-gil":
        ctypes.PyDLL(None).sleep(1000)
    if FAULT == "dawdle":
        time.sleep(3 * STALL_TIMEOUT)
    if FAULT == "import":
        for name in ("this_is_slow", "and_this", "and_so", "on", "for_three", "timeouts"):
            time.sleep(STALL_TIMEOUT / 2)
            sys.modules[name] = sys
    if FAULT == "pause":
        time.sleep(2)
    while FAULT == "gate" and not os.path.exists("gate-is-open"):
        time.sleep(0.05)
    if FAULT.startswith("SIG"):
        os.kill(os.getpid(), signal.Signals[FAULT])


def step(world):
    with world.waiting():
        return any(world.allgather(world.interrupted))


def main(world):
    world.on_shutdown(lambda: reach("hook"))
    with world.long_phase("the first step"):
        reach("first-step")
        step(world)
    say(f"rank {world.rank} is training")
    for number in range(10**9 if FAULT == "endless" else 20):
        world.heartbeat("training")
        if number == 5:
            reach("step")
        if step(world):
            say(f"rank {world.rank} saved at step {number}")
            return EXIT_INTERRUPTED
        time.sleep(0.01)
    for _ in range(3 - world.rank % 2):
        world.heartbeat("evaluation")
        reach("evaluation")
    world.barrier()
    world.on_chief(lambda: reach("save"))
    if WHERE == "mpi-finalize":
        finalize = cluster.library.finalize
        cluster.library.finalize = lambda: (reach("mpi-finalize"), finalize())
    reach("end")
    return 0


if __name__ == "__main__":
    FAULT, WHERE, CULPRIT, STALL_TIMEOUT = sys.argv[1], sys.argv[2], sys.argv[3], float(sys.argv[4])
    cluster.catch_signals()
    reach("start-up")
    sys.exit(cluster.run(main, stall_timeout=STALL_TIMEOUT))
