"""All that a `fit` carries from one step to the next, as named arrays."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from hvdtrain.checkpoint import State
from hvdtrain.errors import InputError
from hvdtrain.exchange import collectives
from hvdtrain.library import session as sessions
from hvdtrain.library.callbacks import optimizers_of
from hvdtrain.library.exchanges import identity
from hvdtrain.library.optimizer import distribution_of, innermost
from hvdtrain.library.replicas import differing_ranks

Arrays = Mapping[str, np.ndarray]
WEIGHTS, METRICS = "weights", "metrics"


def variable_groups(model: keras.Model) -> dict[str, list[Any]]:
    """Variables go by their place in a group, since Keras's names depend on what else has been built."""
    weights = set(map(id, model.weights))
    groups = {
        WEIGHTS: model.weights,
        "seeds": [variable for variable in model.variables if id(variable) not in weights],
        METRICS: model.metrics_variables,
    }
    for name, optimizer in optimizers_of(model).items():
        inner = innermost(optimizer)
        groups[name] = inner.variables
        if inner is not optimizer:
            groups[f"{name}.loss_scale"] = optimizer.variables[: -len(inner.variables)]
        if distribution := distribution_of(optimizer):
            groups[f"{name}.passes"] = distribution.variables
    return groups


def named_variables(model: keras.Model) -> dict[str, Any]:
    groups = variable_groups(model)
    return {f"{name}/{i}": variable for name, group in groups.items() for i, variable in enumerate(group)}


def structure(model: keras.Model) -> dict[str, str]:
    """What must not differ between a checkpoint and the model that resumes from it."""
    optimizers = optimizers_of(model).items()
    return {
        **{name: type(innermost(optimizer)).__name__ for name, optimizer in optimizers},
        **{
            name: str(tuple(variable.shape))
            for name, variable in named_variables(model).items()
            if not name.startswith((METRICS, "seeds")) and ".passes/" not in name
        },
    }


def check_structure(model: keras.Model, saved: Mapping[str, str], folder: object, *, only: str = "") -> None:
    now = structure(model)
    for name in {**saved, **now}:
        if name.startswith(only) and saved.get(name) != now.get(name):
            raise InputError(
                f"the checkpoint in {folder} is of another model or optimizer: {name} was "
                f"{saved.get(name, 'absent')}, and is now {now.get(name, 'absent')}. Use another directory"
            )


def capture(model: keras.Model, *, with_metrics: bool) -> State:
    """Sort the state by whether the ranks hold the same values. Collective."""
    arrays = {
        name: np.asarray(variable.numpy())
        for name, variable in named_variables(model).items()
        if with_metrics or not name.startswith(METRICS)
    }
    residuals = sessions.current().exchanges.residuals()
    for index, weight in enumerate(model.weights):
        if identity(weight) in residuals:
            arrays[f"residual/{index}"] = residuals[identity(weight)]
    state = State()
    for (name, array), ranks in zip(arrays.items(), differing_ranks(arrays.values()), strict=True):
        if not ranks and not name.startswith("seeds"):
            state.replicated[name] = array
        else:
            (state.per_rank if array.dtype.kind == "f" else state.exact)[name] = array
    return state


def mean(arrays: Arrays) -> Arrays:
    session = sessions.current()
    return {
        name: (collectives.allreduce(session.engine, array) / session.world.size).numpy()
        for name, array in arrays.items()
    }


def assign(model: keras.Model, arrays: Arrays) -> list[Any]:
    """Restore the variables and residuals that exist so far, and return those variables."""
    restored = []
    for name, variable in named_variables(model).items():
        if name in arrays and arrays[name].shape == tuple(variable.shape):
            variable.assign(arrays[name])
            restored.append(variable)
    sessions.current().exchanges.load_residuals(
        {
            identity(weight): arrays.get(f"residual/{i}", np.zeros(()))
            for i, weight in enumerate(model.weights)
        }
    )
    return restored
