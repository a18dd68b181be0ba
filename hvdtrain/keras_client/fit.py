"""`fit`: Keras's arguments become a client of the loop."""

import warnings
from typing import Any

import keras

from hvdtrain import job as jobs
from hvdtrain.keras_client.callbacks import callback_list
from hvdtrain.keras_client.client import FitClient
from hvdtrain.keras_client.data_read import DataRead
from hvdtrain.keras_client.epochs import Epochs, iterator_for
from hvdtrain.keras_client.fitting import fitting
from hvdtrain.keras_client.resume.identity import FitIdentity
from hvdtrain.keras_client.scale_up import scaled_rate
from hvdtrain.keras_client.state import ModelState
from hvdtrain.keras_client.validation import Validation
from hvdtrain.patches import fit_internals
from hvdtrain.trainer.run import RunOptions
from hvdtrain.updates.optimizer import optimizers_of


def fit(
    model: keras.Model,
    state: ModelState | None,
    options: RunOptions | None,
    checks_replicas: bool,
    loading: dict[str, Any],
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: Any = "auto",
    callbacks: Any = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: bool = True,
    class_weight: Any = None,
    sample_weight: Any = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: Any = 1,
) -> Any:
    fit_internals.require_compiled(model, "fit")
    if (most := getattr(keras.config, "max_epochs", lambda: None)()) and most < epochs:
        warnings.warn(f"Limiting epochs to {most}", stacklevel=2)
        epochs = most
    if validation_split and validation_data is None:
        (x, y, sample_weight), validation_data = fit_internals.split_off_validation(
            model, (x, y, sample_weight), validation_split
        )
    validation = None
    if validation_data is not None:
        unpacked = keras.utils.unpack_x_y_sample_weight(validation_data)
        validation = dict(zip(("x", "y", "sample_weight"), unpacked, strict=True))
        validation |= {
            "batch_size": validation_batch_size or batch_size,
            "steps": validation_steps,
            **loading,
        }
    given = {"x": x, "y": y, "sample_weight": sample_weight, "class_weight": class_weight, "shuffle": shuffle}
    given |= {"batch_size": batch_size, "steps_per_epoch": steps_per_epoch}
    job, planned = jobs.current(), range(initial_epoch, epochs)
    # A fit within a callback is a part of that callback's work, and is not stored.
    options = options if len(job.fits) == 1 else None
    read = {"batches": DataRead(), "validation batches": DataRead()} if options else {}
    data = Epochs(
        model,
        state,
        iterator_for(model, state, "train", read.get("batches"), planned=planned, **given, **loading),
        "train",
    )

    job.synchronizer.sync("the start of fit")
    # Callbacks that follow an epoch's progress must agree on its length.
    is_sharded = bool(state and state.options.is_sharded("train"))
    lengths = job.script_world.allgather(data.length) if is_sharded else [data.length]
    steps = None if None in lengths else max(filter(None, lengths), default=0)
    if state and state.options.scale_up:
        for optimizer in optimizers_of(model).values():
            scaled_rate(optimizer, steps)
        steps = data.batches_per_epoch
    callbacks = callback_list(model, callbacks, verbose, add_history=True, epochs=epochs, steps=steps)
    validates = validation and Validation(
        model, state, validation, validation_freq, read.get("validation batches")
    )
    client = FitClient(model, state, callbacks, data, planned, validates or None, checks_replicas)
    if read:
        client.data_read = read
        arguments = {key: given[key] for key in ("batch_size", "shuffle", "class_weight", "steps_per_epoch")}
        arguments |= {"epochs": epochs, "validates": bool(validation), "validation_steps": validation_steps}
        arguments |= {"validation_split": validation_split, "validation_freq": validation_freq}
        parts = {"inputs": x, "labels": y, "sample weights": sample_weight}
        if validation:
            parts |= {"validation inputs": validation["x"], "validation labels": validation["y"]}
        shared = bool(state) and not is_sharded
        client.identity = FitIdentity(model, arguments, callbacks.callbacks, parts, shared=shared)
    with fitting(client, options) as loop:
        loop.train()
    return model.history
