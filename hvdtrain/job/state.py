"""This process's place in the job, from `init` to `shutdown`."""

import atexit
import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import keras
import tensorflow as tf
import wrapt

from hvdtrain import cluster
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.job.sync import END, Synchronizer
from hvdtrain.parallel.replica import Replica
from hvdtrain.parallel.sync_batch_norm import synchronize_batch_norm
from hvdtrain.parallel.tensorflow.base_engine import Engine
from hvdtrain.parallel.tensorflow.devices import devices_in_use, load_tensorflow
from hvdtrain.parallel.tensorflow.engines import ENGINES, open_engine
from hvdtrain.patches import compat, probes, table
from hvdtrain.workers import Workers, serve

T = TypeVar("T")


@dataclass
class RunningFit:
    """A call of `model.fit` that is under way."""

    model: keras.Model
    #: Whether it began from a checkpoint. Each rank then has its own state, which no broadcast may replace.
    resumed: bool = False
    #: True during the first call of its step, which a broadcast may follow. No replica check runs then.
    in_first_step: bool = False
    #: Whether the model's next `evaluate` is this fit's validation.
    validating: bool = False
    #: Whether that validation may end early, so that the run can save and stop.
    is_interruptible: bool = False


@dataclass(frozen=True)
class Script:
    """The settings of a script under `hvdtrain run`. `options` are every model's `DistributeOptions`."""

    options: Any
    seed: int | None
    #: Called by `hvd.init()`, with the options that it was given. It undoes the setup for a script that runs
    #: on rank 0 alone, and makes the workers start the script too.
    run_on_every_rank: Callable[[dict[str, Any]], None]
    #: Whether the user has chosen the seed, and whether the script can be restarted in this process.
    is_seed_given: bool = False
    can_start_again: bool = False


class Job:
    """This rank's world, devices, replica and synchronization. A feature keeps its state with `per_job`."""

    def __init__(self, world: cluster.World, engine: str, checks_replicas: bool = True) -> None:
        self.checks_replicas = checks_replicas and world.size > 1
        self.world, self.pid, self._engine_name = world, os.getpid(), engine
        self.devices = load_tensorflow(world)
        wanted = os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1" and not self.devices.gpu
        world.warn(
            wanted and not compat.uses_onednn(),
            "TensorFlow was loaded without oneDNN on %s, which can halve the speed. "
            "Import hvdtrain before keras and tensorflow, or set TF_ENABLE_ONEDNN_OPTS=1.",
        )
        self.synchronizer = Synchronizer(world, lambda: self.replica.engine)
        self.replica = Replica(world, self._open_engine, self.synchronizer.before)
        #: The calls of `fit` that are under way. If they are nested, the innermost is last.
        self.fits: list[RunningFit] = []
        #: The ids of the variables that the script has declared to be each rank's own.
        self.local_ids: set[str] = set()
        #: Whether any model has been distributed. The models themselves may have been collected since.
        self.has_distributed = False
        #: A seed that all ranks have, for shuffles that the script has left unseeded.
        self.common_seed = 0
        self.script: Script | None = None
        #: On rank 0 under `hvdtrain run`, the other ranks. They serve its calls, and do not run the script.
        self.workers: Workers | None = None
        #: Whether it had workers, and has gone on without them after an error in a step.
        self.has_left_its_workers = False
        #: The ranks that run the script.
        self.script_world = world
        self._serving = contextlib.ExitStack()
        #: The subjects of the once-only warnings that have been given.
        self._warnings: set[str] = set()
        #: What is to be done when the job ends without an error.
        self.on_success: list[Callable[[], None]] = []
        synchronize_batch_norm(self.replica)
        table.install(table.PATCHES)
        wrapt.register_post_import_hook(_adapt_keras_2, "tf_keras")
        self.began = time.perf_counter()

    @property
    def shares_steps(self) -> bool:
        """Whether steps are rewritten for sharing among ranks.

        A single rank does that only under `--engine nccl`, so that its cost can be measured.
        """
        return self.world.size > 1 or self._engine_name == "nccl"

    @property
    def is_alone(self) -> bool:
        """Whether the caller is the script on rank 0, and the workers are not running the same code."""
        return self.workers is not None and not self.workers.is_calling

    def everywhere(self, function: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Call a function that all ranks must call together. `Workers.call` describes the options."""
        if self.workers and not self.workers.is_calling:
            return self.workers.call(function, *arguments, **options)
        return function(*arguments)

    def clean_up(self, function: Callable[..., object], *arguments: Any) -> None:
        """Like `everywhere`, for a function that waits for no other rank.

        If the workers have been lost, it still runs on this rank.
        """
        if self.workers and self.workers.have_failed:
            function(*arguments)
        else:
            self.everywhere(function, *arguments)

    def on_all_ranks(self, variables: Iterable[T]) -> list[T]:
        """Return those of the variables that every rank has. A worker has only those that its steps use."""
        if not self.workers:
            return list(variables)
        return [each for each in variables if self.workers.originals.has_copy(compat.unwrapped(each).handle)]

    def begin_serving(self) -> None:
        """Make the other ranks rank 0's workers. On those, this returns only after `end_serving`."""
        if self.world.size == 1:
            return
        self._serving.enter_context(self.synchronizer.suspended())
        self._serving.callback(synchronize_batch_norm, self.replica)
        synchronize_batch_norm(None)
        if self.world.is_chief:
            self.workers = Workers(self.world, [self, self.replica])
            self.script_world = cluster.World(None, self.world.progress)
        else:
            serve(self.world, [self, self.replica])
            self._serving.close()

    def end_serving(self) -> None:
        if self.workers:
            self.workers.release()
            self.workers, self.script_world = None, self.world
            self._serving.close()

    @property
    def has_lost_its_workers(self) -> bool:
        return self.has_left_its_workers or bool(self.workers and self.workers.have_failed)

    def leave_workers(self) -> None:
        """Become a job of one rank. The workers are stuck in a collective, and the launcher will end them."""
        self.world, self.workers, self.has_left_its_workers = self.script_world, None, True
        self._engine_name, self.checks_replicas = "mpi", False
        self.synchronizer = Synchronizer(self.world, lambda: self.replica.engine)
        self.replica = Replica(self.world, self._open_engine, self.synchronizer.before)

    def fit_of(self, model: keras.Model) -> RunningFit | None:
        return next((fit for fit in reversed(self.fits) if fit.model is model), None)

    def has_resumed(self, model: keras.Model) -> bool:
        return any(fit.model is model and fit.resumed for fit in self.fits)

    def is_first_warning(self, subject: str) -> bool:
        """Return True only the first time that this job is asked about `subject`."""
        is_first = subject not in self._warnings
        self._warnings.add(subject)
        return is_first

    def prefer_engine(self, name: str) -> None:
        """Use this engine in place of `auto`, unless a collective has opened another already."""
        self._engine_name = name if self._engine_name == "auto" else self._engine_name

    def reconfigure(self, options: dict[str, Any]) -> None:
        """Apply the options of an `hvd.init` that is called after `hvdtrain run` has begun the job."""
        if engine := options.get("engine"):
            if engine not in ENGINES:
                raise InputError(f"hvd.init's engine must be one of {', '.join(ENGINES)}, not {engine!r}")
            if self.replica.has_opened_its_engine and self.replica.engine.name != engine:
                raise InputError(
                    f"hvd.init(engine={engine!r}) comes too late, as the {self.replica.engine.name} engine "
                    "is in use. Call hvd.init before any training, and give no --strategy"
                )
        self.everywhere(Job._take_options, self, options)

    def _take_options(self, options: dict[str, Any]) -> None:
        self._engine_name = options.get("engine", self._engine_name)
        self.checks_replicas = options.get("check_replicas", self.checks_replicas) and self.world.size > 1
        if "stall_timeout" in options:
            cluster.set_stall_timeout(options["stall_timeout"])

    def _open_engine(self) -> Engine:
        if self.is_alone:
            probes.check(probes.WORKER_PROBES)
            return self.everywhere(getattr, self.replica, "engine")
        self.synchronizer.sync("the first collective on tensors")
        with self.world.raise_together():
            probes.check(probes.SCRIPT_PROBES)
        self.devices = devices_in_use(self.world, self.devices)
        return open_engine(self.world, self._engine_name, self.devices)


def _adapt_keras_2(package: Any) -> None:
    from hvdtrain.patches import keras_2

    if not keras_2.probe_signatures():
        raise HvdtrainError(
            f"tf_keras {package.__version__} has changed the arguments of fit, save or apply_gradients. "
            "Upgrade hvdtrain, or install the versions in its constraints.txt"
        )
    table.install(keras_2.PATCHES)


_job: Job | None = None
_mpi_has_ended = False


def current() -> Job:
    if _job is None:
        raise ValueError("hvdtrain has not been initialized; use hvd.init()")
    return _job


def per_job(make: Callable[[], T]) -> Callable[[], T]:
    """Return a function that gives the current job's own value, which `make` creates at its first use.

    A module keeps its registries in this way, so that they end with the job and `Job` need not know them.
    """
    values: WeakKeyDictionary[Job, T] = WeakKeyDictionary()

    @tf.autograph.experimental.do_not_convert
    def value() -> T:
        job = current()
        return values[job] if job in values else values.setdefault(job, make())

    return value


def is_distributed() -> bool:
    return _job is not None and _job.world.size > 1


def start(
    comm: Any = None,
    *,
    engine: str | None = None,
    stall_timeout: float = cluster.STALL_SECONDS,
    check_replicas: bool | None = None,
) -> None:
    """Join the job, unless this process has done so already. `hvd.init` describes the arguments."""
    global _job
    if _job is not None:
        if _job.script and _job.pid == os.getpid():
            options = {
                "engine": None if engine == "auto" else engine,
                "stall_timeout": None if stall_timeout == cluster.STALL_SECONDS else stall_timeout,
                "check_replicas": check_replicas,
            }
            _job.script.run_on_every_rank({name: x for name, x in options.items() if x is not None})
        return
    if _mpi_has_ended:
        raise HvdtrainError("hvd.init() cannot follow hvd.shutdown(): MPI starts only once in a process")
    if keras.backend.backend() != "tensorflow":
        raise InputError(f"Keras uses {keras.backend.backend()}: set KERAS_BACKEND=tensorflow")
    engine = engine or os.environ.get("HVDTRAIN_ENGINE") or "auto"
    if check_replicas is None:
        given = os.environ.get("HVDTRAIN_CHECK_REPLICAS", "")
        check_replicas = given.lower() not in ("0", "false", "no", "off")
    if isinstance(comm, Iterable):
        comm = list(map(int, comm)) or None
    world = cluster.start(stall_timeout=stall_timeout, members=comm)
    with world.raise_together():
        if engine not in ENGINES:
            raise InputError(
                f"the engine (HVDTRAIN_ENGINE) must be one of {', '.join(ENGINES)}, not {engine!r}"
            )
    world.require_same({"engine": engine, "check_replicas": check_replicas})
    _job = Job(world, engine, check_replicas)
    atexit.register(_at_exit)


def shutdown() -> None:
    """Wait for all ranks, and end MPI. This happens by itself when the script ends."""
    global _job, _mpi_has_ended
    if _job is None or _job.pid != os.getpid():  # A forked child is not a rank.
        return
    if _job.has_lost_its_workers:
        _job = None
        cluster.abandon()
        return
    for function in _job.on_success:
        function()
    _job.end_serving()
    job, _job = _job, None
    synchronize_batch_norm(None)
    _mpi_has_ended = job.world.comm is not None
    job.synchronizer.sync(END)
    cluster.stop()


def _at_exit() -> None:
    try:
        shutdown()
    except HvdtrainError as error:
        # It is too late to set this rank's exit status. The ranks that were left waiting set theirs.
        with contextlib.suppress(SystemExit):
            sys.excepthook(type(error), error, None)


def barrier() -> None:
    """Wait for all ranks."""
    current().synchronizer.sync("hvd.barrier()")


def is_initialized() -> bool:
    return _job is not None


def rank() -> int:
    return current().world.rank


def size() -> int:
    return current().world.size
