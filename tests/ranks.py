"""Call functions on real ranks that stay up from test to test, since a launch costs more than most tests.

A test that takes `world` and is marked with `@on(Ranks(2))` runs on every rank of such a launch, in an empty
folder. After any failure the ranks are killed, and the next test gets new ones.
"""

import contextlib
import faulthandler
import gc
import os
import select
import socket
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait

import pytest

from tests.launch import ROOT, start_ranks

_TIMEOUT = 240
#: Once a rank has failed, the others may be waiting for it in a collective.
_TIMEOUT_AFTER_A_FAILURE = 3


@dataclass(frozen=True)
class Ranks:
    """A kind of launch. With an engine, the ranks have loaded TensorFlow and called `hvd.init`."""

    size: int
    engine: str = ""
    #: One inter-op thread, with which an op that blocks at the wrong time is a deadlock.
    one_thread: bool = False
    #: Rank 0 runs scripts alone there, which leaves the ranks in states that no other test could use.
    with_workers: bool = False

    def __str__(self):
        return f"{self.engine or 'numpy'}-{self.size}{'-one-thread' * self.one_thread}"

    def call(self, function, *args, cwd=ROOT, **kwargs):
        """Return `function(world, *args, **kwargs)` from each rank."""
        if self not in _launches:
            _launches[self] = _Launch(self)
        try:
            return _launches[self].call((function, args, kwargs, cwd))
        except BaseException:
            _launches.pop(self).kill()
            raise


def on(*launches):
    """Run a test on each of these. An entry is a `Ranks`, or a `pytest.param` of one."""
    return pytest.mark.parametrize("world", launches, ids=str)


def extra(*values):
    return pytest.param(*values, marks=pytest.mark.extra)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def end_launches(engine=None, *, only_with_workers=False):
    """End them, or those of one kind, and check that they end cleanly."""
    with contextlib.ExitStack() as stack:
        for ranks in [each for each in _launches if engine in (None, each.engine)]:
            if ranks.with_workers or not only_with_workers:
                stack.callback(_launches.pop(ranks).end)


class _Launch:
    def __init__(self, ranks):
        self._stack = contextlib.ExitStack()
        self.kill = self._stack.close
        self._size, self._pipes = ranks.size, []
        address = f"{self._stack.enter_context(tempfile.TemporaryDirectory())}/socket"
        self._server = self._stack.enter_context(socket.socket(socket.AF_UNIX))
        self._server.bind(address)
        self._server.listen(ranks.size)
        env = {"PYTHONPATH": ROOT, **({"TF_NUM_INTEROP_THREADS": 1} if ranks.one_thread else {})}
        command = [sys.executable, "-m", "tests.ranks", address, ranks.engine or "-"]
        self._job = self._stack.enter_context(start_ranks(ranks.size, *command, env=env))

    def call(self, request):
        while len(self._pipes) < self._size:
            self._job.wait_until(lambda: select.select([self._server], [], [], 0)[0], _TIMEOUT)
            self._pipes.append(self._stack.enter_context(Connection(self._server.accept()[0].detach())))
        for pipe in self._pipes:
            pipe.send(request)
        results, failures, pending = {}, [], list(self._pipes)
        deadline = time.monotonic() + _TIMEOUT
        while pending and (ready := wait(pending, deadline - time.monotonic())):
            pending.remove(ready[0])
            try:
                rank, results[rank], failure = ready[0].recv()
            except (EOFError, ConnectionError):
                failure = "A rank died."
            if failure:
                failures.append(failure)
                deadline = time.monotonic() + _TIMEOUT_AFTER_A_FAILURE
        if failures or pending:
            said = [
                *failures,
                f"{len(pending)} of {self._size} ranks did not answer.",
                self._job.output()[-5000:],
            ]
            pytest.fail("\n".join(said), pytrace=False)
        return [results[rank] for rank in range(self._size)]

    def end(self):
        with self._stack:
            for pipe in self._pipes:
                pipe.send(None)
            assert self._job.wait().returncode == 0, self._job.output()[-5000:]


_launches = {}


def forget_doubts():
    """Many tests leave weights that differ, for which the end of a script would raise an error."""
    from hvdtrain.job import drift

    drift.doubts().differing.clear()
    drift.doubts().stale.clear()


def _serve(address, engine):
    """What each rank runs."""
    from hvdtrain import cluster

    world = cluster.start()
    if engine:
        from hvdtrain.parallel.tensorflow.devices import load_tensorflow

        # A command loads TensorFlow in the first way, and a script that starts with hvdtrain in the second.
        if engine == "mpi":
            load_tensorflow(world)
        import hvdtrain.tensorflow as hvd
        from hvdtrain import job as jobs

        hvd.init(engine=engine)
        assert jobs.current().replica.engine.name == engine
    gc.freeze()  # Else each full collection walks all of TensorFlow's objects.
    client = socket.socket(socket.AF_UNIX)
    client.connect(address)
    with Connection(client.detach()) as pipe:
        while True:
            world.pause_watchdog()
            faulthandler.cancel_dump_traceback_later()
            try:
                if (request := pipe.recv()) is None:
                    break
                function, args, kwargs, folder = request
                os.chdir(folder)
                if engine:  # Each test stands for a script of its own.
                    jobs.current().has_distributed = False
                    forget_doubts()
                faulthandler.dump_traceback_later(_TIMEOUT - 5)  # so that a hang says where it is
                pipe.send((world.rank, function(world, *args, **kwargs), None))
            except BaseException:
                pipe.send((world.rank, None, f"Rank {world.rank}: {traceback.format_exc()}"))
    if engine:
        assert engine == "horovod" or "horovod" not in sys.modules, "the mpi engine must not need Horovod"
        forget_doubts()
        hvd.shutdown()
        assert not hvd.is_initialized()


if __name__ == "__main__":
    _serve(sys.argv[1], sys.argv[2].strip("-"))
