"""`distribute`."""

import os
import signal
from pathlib import Path
from typing import Any, TypeVar

import keras

from hvdtrain import cluster
from hvdtrain.errors import InputError
from hvdtrain.horovod_api import keras_2
from hvdtrain.horovod_api import session as sessions
from hvdtrain.horovod_api.compression import Compression, Compressor, checked_wire
from hvdtrain.keras_client import hooks  # noqa: F401
from hvdtrain.keras_client.state import ModelState, Options
from hvdtrain.reporting import logs
from hvdtrain.trainer.run import RunOptions
from hvdtrain.trainer.settings import DECLARED, Settings, keyword, settle_strategy, strategy_options

Model = TypeVar("Model", bound=keras.Model)


def distribute(
    model: Model,
    *,
    compression: Compressor | str = Compression.none,
    output_dir: str | os.PathLike[str] | None = None,
    sharded: bool = False,
    balance: bool = False,
    sync_batch_norm: bool = True,
    strategy: str = "allreduce",
    partitions: int | None = None,
    staleness: int | None = None,
    stand_in: bool | None = None,
    average_every: int | None = None,
    local_steps: int | None = None,
    outer_momentum: float | None = None,
    checkpoint_every: int | str | None = None,
    keep_checkpoints: int = 3,
) -> Model:
    """Make `model.fit`, `evaluate` and `predict` share each batch among the ranks, and return the model.

    Every rank passes all of the data, and a batch size is the global one. If `sharded`, each passes its own.
    With `output_dir`, the script writes a run folder there, and goes on from it when it is run again. The
    other options are the commands' flags of the same names.
    """
    given = {name: value for name, value in locals().items() if name in DECLARED and value is not None}
    keras_2.check_model(distribute, model)
    chosen = {name: _parsed(name, value) for name, value in given.items() if name != "compression"}
    settings = settle_strategy(Settings(**chosen), chosen, keyword)
    if checkpoint_every and not output_dir:
        raise ValueError("checkpoint_every needs an output_dir")
    if settings.balance and sharded:
        raise ValueError("balance cuts a batch that all ranks hold, so it cannot go with sharded")
    session = sessions.current()
    strategy_settings = {"name": settings.strategy, **strategy_options(settings)}
    folder = Path(output_dir or "").expanduser()
    run = RunOptions(
        folder=folder, every=settings.checkpoint_every, keep=settings.keep_checkpoints, spell=keyword
    )
    options = Options(
        wire=None if compression == "auto" else checked_wire(compression),
        sharded=bool(sharded),
        balance=settings.balance,
        sync_batch_norm=settings.sync_batch_norm,
        async_strategy=strategy_settings
        if settings.strategy != "allreduce" and session.world.size > 1
        else None,
        run=run if output_dir else None,
    )
    session.lockstep.meet("hvd.distribute()")
    # Only rank 0's folder matters.
    session.world.require_same({**vars(options), "run": options.run and (run.every, run.keep)})
    if options.async_strategy:
        session.prefer_engine("mpi")
    if options.async_strategy and session.replica.engine.name != "mpi":
        with session.world.raise_together():
            raise InputError(
                f'strategy="{settings.strategy}" runs on the mpi engine: use hvd.init(engine="mpi")'
            )
    if output_dir:
        cluster.catch_signals([signal.SIGUSR1])  # One that comes between fits stops the next.
    if model in session.models:
        session.models[model].configure(options)
    else:
        session.models[model] = ModelState(options)
    model.train_function = model.test_function = model.predict_function = None
    logs.to_console(session.world.rank)
    return model


def _parsed(name: str, value: Any) -> Any:
    try:
        return DECLARED[name]["parse"](str(value))
    except ValueError as error:
        raise ValueError(f"distribute got {name}={value!r}: {error}") from None
