"""Horovod's `SyncBatchNormalization` and `load_model`. Both return plain Keras objects."""

import logging
import os
from collections.abc import Iterable, Mapping
from typing import Any

import h5py
import keras

from hvdtrain.horovod_api import keras_2
from hvdtrain.horovod_api.arguments import refuse
from hvdtrain.horovod_api.optimizer import DistributedOptimizer
from hvdtrain.job.compression import Compression, Compressor, checked_wire

log = logging.getLogger(__name__)


def SyncBatchNormalization(fused: bool | None = False, **kwargs: Any) -> keras.layers.BatchNormalization:
    """Return a Keras `BatchNormalization` that trains on the statistics of all ranks' examples."""
    refuse(
        "SyncBatchNormalization", fused=(fused, False), synchronized=(kwargs.pop("synchronized", True), True)
    )
    return keras_2.keras_of_the_caller().layers.BatchNormalization(synchronized=True, **kwargs)


def load_model(
    filepath: str | os.PathLike[str],
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    compression: Compressor = Compression.none,
    legacy_opts: bool = False,
) -> keras.Model:
    """Load a model, and wrap its optimizer, state included, in `DistributedOptimizer`. Not collective."""
    package = keras_2.keras_of_the_caller()
    if package is keras:  # Keras 2 reads from the file whether the optimizer is a legacy one.
        refuse("load_model", legacy_opts=(legacy_opts, False))
    checked_wire(compression)
    objects = {**{each.__name__: each for each in custom_optimizers or ()}, **(custom_objects or {})}
    model = package.models.load_model(filepath, custom_objects=objects)
    if getattr(model, "optimizer", None) is not None:
        if package is keras and h5py.is_hdf5(filepath):
            _load_optimizer_from_h5(model, filepath, objects)
        DistributedOptimizer(model.optimizer, compression=compression)
    return model


def _load_optimizer_from_h5(model: keras.Model, path: Any, objects: dict[str, Any]) -> None:
    """Rebuild the optimizer of a model that was loaded from an .h5 file, and restore its state.

    Keras 3 builds that optimizer without the layers' weights, so it loses its state and cannot train.
    """
    with h5py.File(path) as file:
        group = file.get("optimizer_weights")
        values = [group[name][()] for name in group.attrs["weight_names"]] if group else []
    optimizer = keras.optimizers.deserialize(keras.optimizers.serialize(model.optimizer), objects)
    optimizer.build(model.trainable_variables)
    if [value.shape for value in values] == [tuple(each.shape) for each in optimizer.variables]:
        for variable, value in zip(optimizer.variables, values, strict=True):
            variable.assign(value)
    elif any(value.shape for value in values):
        log.warning("the optimizer's state in %s does not fit this Keras, so it starts afresh", path)
    model.optimizer = optimizer
