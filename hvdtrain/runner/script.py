"""Runs the script on rank 0 as `python` would, while the other ranks serve as workers for its models."""

import functools
import inspect
import logging
import os
import random
import secrets
import signal
import sys
import threading
import traceback
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from hvdtrain import cluster
from hvdtrain.checkpoint import RunFolder, cloud
from hvdtrain.cluster import failure, signals, supervised
from hvdtrain.errors import EXIT_INTERRUPTED, HvdtrainError, InputError
from hvdtrain.parallel.tensorflow.quiet import without_startup_noise
from hvdtrain.runner import ending, stand_ins
from hvdtrain.runner.notebook import Notebook
from hvdtrain.runner.target import Target
from hvdtrain.trainer.settings import flag

if TYPE_CHECKING:
    from hvdtrain.job import Job

log = logging.getLogger(__name__)

#: The flags that still apply once a script has called hvd.init().
_FLAGS_OF_THE_JOB = ("engine", "stall_timeout", "seed")
_SEARCHES = ("optuna", "hyperopt")
#: These stacks are kept until the process ends, because garbage collection would undo their patches.
_KEPT_ALIVE: list[ExitStack] = []


def run_script(target: Target, chosen: dict[str, Any]) -> int:
    """Run the target with the flags in `chosen`. The script's `SystemExit` passes through this function."""
    ending.watch_from_a_parent()
    signals.survive_slurms_warning()  # Under a short time limit, it may come while TensorFlow loads.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    with without_startup_noise():
        from hvdtrain import job as jobs
        from hvdtrain.keras_client import api
        from hvdtrain.patches import late_choice

    flags, strategy = dict(chosen), chosen.get("strategy", "allreduce")
    engine = chosen.pop("engine", None if strategy == "allreduce" else "mpi")
    jobs.start(engine=engine, stall_timeout=chosen.pop("stall_timeout", cluster.STALL_SECONDS))
    job, end_the_job = jobs.current(), sys.excepthook
    job.world.on_chief(target.check)
    seed = job.world.on_chief(lambda: _choose_seed(chosen))
    is_seed_given = chosen.pop("seed", None) is not None
    if (bits := chosen.pop("quantization_bits", 32)) != 32:
        chosen["compression"] = f"q{bits}"
    options = api.make_options(chosen, flag)

    # `unaware` holds the patches for a script that knows nothing of ranks, and is undone if the script calls
    # hvd.init(). `lasting` holds those that stay even then.
    _KEPT_ALIVE.extend([unaware := ExitStack(), lasting := ExitStack()])
    on_init = functools.partial(_run_on_every_rank, job, target, unaware, flags)
    job.script = jobs.Script(options, seed, on_init, is_seed_given, target.can_run_again)
    stand_ins.put_on_path()
    if job.world.is_chief:
        if seed is not None:
            (lasting if is_seed_given else unaware).enter_context(_seeded(seed))
        _prepare_rank_0(job, unaware)
    else:
        _serve(job)
        if job.script:
            return 0
        if seed is not None and is_seed_given:
            lasting.enter_context(_seeded(seed))
    late_choice.watch_the_variable()
    try:
        _run_to_the_end(job, target, unaware)
    except BaseException as error:
        if status := _status_of(error):
            job.on_success.clear()
        # An error of ours is left to the supervisor, since it may be due to one host or to a lost peer.
        is_ours = isinstance(error, HvdtrainError)
        if is_ours or status == EXIT_INTERRUPTED or _is_from_mpi(error):
            ending.leave_to_the_supervisor()
        elif status and not job.script:
            supervised.tell("exiting", status=status)
        if not job.script and isinstance(target, Notebook):
            sys.excepthook = end_the_job  # After each cell, IPython restores the hook from before that cell.
        if not job.script or isinstance(error, SystemExit):
            raise
        _report(error, target)
        raise SystemExit(status) from None
    return 0


def _run_to_the_end(job: "Job", target: Target, unaware: ExitStack) -> None:
    """Run the target, and start it again if a rerun finds that it took a wrong path (see `ledger.py`)."""
    import keras

    from hvdtrain.keras_client.resume.ledger import StartAgain
    from hvdtrain.workers.script_code import script_modules

    folder = os.getcwd()
    while True:
        try:
            target.run()
            return
        except StartAgain as again:
            assert job.script
            job.script = replace(job.script, seed=again.seed)
        os.chdir(folder)
        for name in script_modules():
            sys.modules.pop(name, None)
        keras.utils.clear_session()
        unaware.enter_context(_seeded(job.script.seed))  # type: ignore[arg-type]


def _prepare_rank_0(job: "Job", unaware: ExitStack) -> None:
    from hvdtrain.job.tally import tally
    from hvdtrain.loop_client import share_own_loops
    from hvdtrain.patches import compat, patching
    from hvdtrain.runner import gpus, libraries
    from hvdtrain.sharing.writes import watch_writes
    from hvdtrain.workers import settings

    gpus.keep_own_gpu(unaware, job)
    libraries.stand_in_for_strategies(unaware)
    unaware.enter_context(patching.replaced(sys, "excepthook", sys.__excepthook__))
    job.begin_serving()
    if job.workers:
        watch_writes(unaware, job.workers)
        unaware.enter_context(patching.patched([compat.LOAD_OP_LIBRARY], settings.note_op_library))
    share_own_loops(unaware, job)
    tally()  # Start the tally now, so that even a script that shares no step gets its report.
    ending.note_that_the_script_runs()


def _serve(job: "Job") -> None:
    """Serve rank 0's calls. Signals are left to the script, whose handler may still need the workers."""
    earlier = {signal.SIGINT: signal.signal(signal.SIGINT, signal.SIG_IGN)}
    earlier |= cluster.catch_signals([signal.SIGUSR1, signal.SIGTERM])  # type: ignore[arg-type]
    job.begin_serving()
    if not job.script:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _run_on_every_rank(
    job: "Job", target: Target, unaware: ExitStack, flags: dict[str, Any], options: dict[str, Any]
) -> None:
    """`flags` are those of `hvdtrain run`, and `options` are those of the script's `hvd.init`."""
    if target.why_not_on_every_rank:
        raise InputError(target.why_not_on_every_rank)
    for name, value in options.items():
        if flags.get(name, "auto") not in ("auto", value):
            raise InputError(
                f"{flag(name, flags[name])} conflicts with the script's hvd.init({name}={value!r}): "
                "leave one of them out"
            )
    job.reconfigure(options)
    if unused := [flag(name) for name in flags if name not in _FLAGS_OF_THE_JOB]:
        log.warning(
            "ignoring %s: a script that calls hvd.init() chooses its own compression, checkpoints and so on. "
            "Give such options to hvd.distribute, DistributedOptimizer or CheckpointCallback in the script",
            ", ".join(unused),
        )
    job.everywhere(setattr, job, "script", None)
    job.end_serving()
    unaware.close()
    ending.leave_to_the_supervisor()


def _status_of(error: BaseException) -> int:
    if isinstance(error, SystemExit):
        return error.code if isinstance(error.code, int) else int(error.code is not None)
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT
    return error.exit_code if isinstance(error, HvdtrainError) else 1


def _is_from_mpi(error: BaseException) -> bool:
    return "mpi4py.MPI.Exception" in f"{type(error).__module__}.{type(error).__name__} {error}"


def _report(error: BaseException, target: Target) -> None:
    if isinstance(error, HvdtrainError):
        failure.report(failure.explain(error, "")[0])
    elif isinstance(target, Notebook):
        # Before Python 3.13, the default hook shows source lines only from files, which cells are not.
        traceback.print_exception(failure.in_the_script(error))
    else:
        sys.excepthook(type(error), failure.in_the_script(error), error.__traceback__)


def _choose_seed(chosen: dict[str, Any]) -> int | None:
    """Return the seed, or None. A stored run needs one, so that a relaunch or a rerun gets the same data."""
    folder, given = chosen.get("output_dir"), supervised.supervision()
    stored = RunFolder(cloud.readable(folder)).read_config().get("seed") if folder else None
    if "seed" not in chosen:
        if not folder:
            return None
        fresh = zlib.crc32(given.supervisor.encode()) >> 1 if given else secrets.randbelow(2**31)
        return fresh if stored is None else stored
    if stored not in (None, chosen["seed"]) and not chosen.get("restart"):
        raise InputError(
            f"{folder} holds a different run: --seed was {stored}, and is now {chosen['seed']}. To start "
            "afresh, give another --output-dir, or --restart, which moves the old run aside."
        )
    return chosen["seed"]


def _is_a_search_drawing() -> bool:
    """Whether the caller is a hyperparameter search, which if seeded would repeat its trials in a rerun."""
    packages = (each.frame.f_globals.get("__name__", "").partition(".")[0] for each in inspect.stack(0))
    return next((each for each in packages if each not in ("hvdtrain", "numpy")), "") in _SEARCHES


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed Python, NumPy and TensorFlow, and also any `default_rng()` that is given no seed."""
    import keras
    import tensorflow as tf

    from hvdtrain.patches import compat, patching

    keras.utils.set_random_seed(seed)
    entropy, pid = random.Random(seed), os.getpid()

    def draw(original: Callable[[int], int], bits: int) -> int:
        is_script = threading.current_thread() is threading.main_thread() and os.getpid() == pid
        return entropy.getrandbits(bits) if is_script and not _is_a_search_drawing() else original(bits)

    with patching.patched([(np.random.bit_generator, "randbits")], draw):
        yield
    # The script has called hvd.init(), so the workers start it with no seed, and `distribute` treats a seeded
    # shuffle differently. The other generators stay as they are, since the script may have seeded them.
    if compat.global_seed() == seed:
        tf.random.set_seed(None)
