"""`distribute`, and the checks of its options."""

import os
import secrets
import signal
from collections.abc import Callable
from typing import Any, TypeVar

import keras

from hvdtrain import cluster
from hvdtrain import job as jobs
from hvdtrain.errors import InputError
from hvdtrain.horovod_api import keras_2
from hvdtrain.job.compression import Compression, Compressor, checked_wire
from hvdtrain.keras_client.resume.ledger import watch_files
from hvdtrain.keras_client.state import DistributeOptions, ModelState, model_states
from hvdtrain.reporting import logs
from hvdtrain.trainer.run import RunOptions
from hvdtrain.trainer.settings import DECLARED, Settings, keyword, strategy_options, validate_strategy

Model = TypeVar("Model", bound=keras.Model)


def distribute(
    model: Model,
    *,
    compression: Compressor | str = Compression.none,
    output_dir: str | os.PathLike[str] | None = None,
    sharded: bool = False,
    scale_up: bool = False,
    balance: bool = False,
    sync_batch_norm: bool | None = None,
    strategy: str = "allreduce",
    partitions: int | None = None,
    staleness: int | None = None,
    stand_in: bool | None = None,
    average_every: int | None = None,
    local_steps: int | None = None,
    outer_momentum: float | None = None,
    checkpoint_every: int | str | None = None,
    keep_checkpoints: int = 3,
    restart: bool = False,
) -> Model:
    """Make `model.fit`, `evaluate` and `predict` share each batch among the ranks, and return the model.

    Every rank passes all of the data, and a batch size is the global one. With `sharded`, each rank passes
    its own part of the data. With `scale_up`, the ranks take whole batches in turn, and the learning rate is
    scaled for the larger global batch.

    With `output_dir`, the script writes a run folder there, and resumes from it when it is run again. The
    other options are the commands' flags of the same names.
    """
    given = {name: value for name, value in locals().items() if name != "model" and value is not None}
    job = jobs.current()
    keras_2.check_model("distribute", model)
    options = make_options(given, keyword)
    job.has_distributed = True
    if model in model_states():
        model_states()[model].configure(options)
    else:
        model_states()[model] = ModelState(jobs.current(), options)
    model.train_function = model.test_function = model.predict_function = None
    return model


def make_options(given: dict[str, Any], format_option: Callable[..., str]) -> DistributeOptions:
    """Check the arguments of `distribute` or the flags of `hvdtrain run`, and prepare the job. Collective."""
    compression, sharded = given.get("compression", "none"), bool(given.get("sharded"))
    unparsed = ("compression", "sharded", "scale_up", "output_dir")
    chosen = {name: _parsed(name, value) for name, value in given.items() if name not in unparsed}
    scale_up = bool(given.get("scale_up"))
    settings = validate_strategy(Settings(**chosen), chosen, format_option)
    folder = os.fspath(given.get("output_dir") or "")
    if (settings.checkpoint_every or settings.restart) and not folder:
        raise ValueError(f"{'restart' if settings.restart else 'checkpoint_every'} needs an output_dir")
    for name in [name for name in ("balance", "scale_up", "sharded") if given.get(name)][:-1]:
        other = "sharded" if sharded else "scale_up"
        raise ValueError(f"{name} divides data that all ranks hold, so it cannot go with {other}")
    job, world = jobs.current(), jobs.current().world
    strategy = {"name": settings.strategy, **strategy_options(settings)}
    saves = dict(every=settings.checkpoint_every, keep=settings.keep_checkpoints, restart=settings.restart)
    options = DistributeOptions(
        wire=None if compression == "auto" else checked_wire(compression),
        sharded=sharded,
        scale_up=scale_up and world.size > 1,
        balance=settings.balance,
        sync_batch_norm=chosen.get("sync_batch_norm"),
        async_strategy=strategy if settings.strategy != "allreduce" and world.size > 1 else None,
        run=RunOptions(folder=folder, format_option=format_option, **saves) if folder else None,  # type: ignore[arg-type]
    )
    job.synchronizer.sync("hvd.distribute()")
    job.script_world.require_same({**vars(options), "run": folder and saves})  # Only rank 0's folder matters.
    job.common_seed = job.common_seed or job.script_world.broadcast(1 + secrets.randbelow(2**30))
    if options.async_strategy:
        job.prefer_engine("mpi")
        if job.replica.engine.name == "horovod":
            with world.raise_together():
                raise InputError(
                    f"{format_option('strategy', settings.strategy)} runs on the mpi engine: use "
                    'hvd.init(engine="mpi")'
                )
    if run := options.run:
        job.script_world.on_chief(lambda: watch_files(run.folder))
        cluster.catch_signals([signal.SIGUSR1])  # A signal that arrives between two fits stops the second.
    logs.to_console(world.rank)
    return options


def _parsed(name: str, value: Any) -> Any:
    try:
        return DECLARED[name]["parse"](str(value))
    except ValueError as error:
        raise ValueError(f"distribute got {name}={value!r}: {error}") from None
