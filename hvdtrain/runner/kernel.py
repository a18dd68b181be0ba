"""Runs a Jupyter kernel under `hvdtrain run`. Rank 0 is the kernel, and its cells are the script."""

import logging
import os
import signal
import sys
from typing import Any

from hvdtrain.cluster import signals, supervised
from hvdtrain.errors import InputError
from hvdtrain.runner.notebook import require_the_extra
from hvdtrain.runner.target import Target, put_first_on_path

log = logging.getLogger(__name__)


class Kernel(Target):
    """`name` is the connection file, in which Jupyter has written the kernel's ports and key."""

    FLAG = "--kernel"
    why_not_on_every_rank = (
        "hvd.init() needs every rank to run the code, and a kernel's cells run only on rank 0. Leave out "
        "Horovod's lines, as fit is shared without them, or run the file with `hvdtrain run NOTEBOOK.ipynb`"
    )

    can_run_again = False

    @property
    def words(self) -> list[str]:
        return [self.FLAG, self.name, *self.arguments]

    def check(self) -> None:
        require_the_extra("a Jupyter kernel")
        if not os.path.isfile(self.name):
            raise InputError(f"there is no connection file {self.name}: rank 0 must be on Jupyter's host")

    def run(self) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # ipykernel handles it while a cell runs.
        # Jupyter killed the supervisor so early that its agents found no ranks to end.
        if supervised.has_gone():
            return
        from ipykernel.kernelapp import IPKernelApp

        sys.argv[:] = ["hvdtrain-kernel", "-f", self.name, *self.arguments]
        put_first_on_path("")
        app: Any = IPKernelApp.instance()
        app.initialize(sys.argv[1:])
        app.shell.events.register("pre_run_cell", lambda cell: signals.clear_stop_request())
        app.shell.events.register("post_run_cell", _after_a_cell)
        app.start()


def _after_a_cell(result: Any) -> None:
    from hvdtrain import job as jobs

    if not jobs.is_initialized():
        return
    job = jobs.current()
    job.world.pause_watchdog()  # The wait for the next cell is not a stall, however this one ended.
    if job.has_lost_its_workers and job.is_first_warning("a kernel's lost workers"):
        log.warning("after an error within a step, the other ranks come back only when the kernel restarts")
