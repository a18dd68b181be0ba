"""Copies rank 0's seeds, lookup tables and plain tensors, which are not weights, to the other ranks."""

import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.errors import InputError
from hvdtrain.job import drift
from hvdtrain.patches import compat, fit_internals
from hvdtrain.patches.keras_classes import classes

#: A value's name, the value as NumPy data, and a function that sets it, or None if it cannot be set.
_Held = tuple[str, Any, Callable[[Any], object] | None]


def bare_variables(model: keras.Model) -> list[tf.Variable]:
    """Return the `tf.Variable` attributes of the layers that Keras does not track."""
    found = (each.state if isinstance(each, tf.random.Generator) else each for *_, each in _attributes(model))
    bare = {id(each): each for each in found if isinstance(each, tf.Variable)}
    tracked = set(map(id, fit_internals.tracked_variables(model)))
    return [each for key, each in bare.items() if key not in tracked]


def copy_untracked_from_chief(model: keras.Model) -> bool:
    """Return whether any value differed, in which case existing traces are out of date. Collective."""
    world = jobs.current().world
    held = {name: (value, assign) for name, value, assign in _untracked(model)}
    digests = world.allgather({name: _digest(value) for name, (value, _) in held.items()})
    differing = [
        name for name, first in digests[0].items() if any(each.get(name, first) != first for each in digests)
    ]
    for name in differing:
        value, assign = held.get(name, (None, lambda value: None))
        with world.raise_together():
            if assign is None:
                raise InputError(
                    f"the ranks hold different lookup tables in {name}. Build them in one order, "
                    "as with sorted(words) in place of a set"
                )
        chiefs = world.broadcast(value)
        if digests[world.rank].get(name) != digests[0][name]:
            assign(chiefs)
    return bool(differing)


def _untracked(model: keras.Model) -> Iterator[_Held]:
    for index, variable in enumerate(
        drift.shared([*fit_internals.seed_variables(model), *bare_variables(model)])
    ):
        yield f"variable {index}", variable.numpy(), variable.assign
    for variable in compat.global_seed_states():
        yield "the global seed", variable.numpy(), variable.assign
    for index, layer in enumerate(compat.layers_of(model)):
        if isinstance(layer, classes("layers.StringLookup", "layers.IntegerLookup")):
            weights = (
                layer.idf_weights_const.numpy() if layer.output_mode == "tf_idf" and layer.built else None
            )
            yield f"vocabulary {index}", (layer.get_vocabulary(), weights), partial(_set_vocabulary, layer)
        elif isinstance(layer, classes("layers.Discretization")):
            yield f"bins {index}", layer.bin_boundaries, partial(setattr, layer, "bin_boundaries")
    for name, layer, attribute, value in _attributes(model):
        if isinstance(layer, classes("layers.StringLookup", "layers.IntegerLookup")):
            continue
        if isinstance(value, tf.lookup.StaticHashTable):
            yield name, sorted(zip(*(each.numpy().tolist() for each in value.export()), strict=True)), None
        elif attribute and _is_constant(value):
            yield name, value, partial(vars(layer).__setitem__, attribute)


def _attributes(model: keras.Model) -> Iterator[tuple[str, keras.Layer, str | None, Any]]:
    """Yield (description, layer, attribute, value). The attribute is None for a tensor in a list or dict."""
    for index, layer in enumerate(compat.layers_of(model)):
        for attribute, value in sorted(vars(layer).items()):
            name = f"layer {index} ({type(layer).__name__}.{attribute})"
            if isinstance(value, list | tuple | dict):
                members = value.values() if isinstance(value, dict) else value
                tensors = ((i, each) for i, each in enumerate(members) if tf.is_tensor(each))
                yield from ((f"{name}[{i}]", layer, None, each) for i, each in tensors)
            else:
                yield name, layer, attribute, value


def _is_constant(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf"
    return isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value) and value.dtype.is_numeric


def _set_vocabulary(layer: Any, chiefs: tuple[list[Any], Any]) -> None:
    layer.set_vocabulary(*chiefs)


def _digest(value: Any) -> int:
    if isinstance(value, list | tuple):
        return zlib.crc32(
            repr([each.tolist() if isinstance(each, np.ndarray) else each for each in value]).encode()
        )
    array = np.asarray(value)
    return zlib.crc32(repr(array.tolist()).encode() if array.dtype.kind == "O" else array.tobytes())
