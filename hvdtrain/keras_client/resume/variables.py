"""All that a `fit` carries from one step to the next, as named arrays."""

from collections.abc import Collection, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.checkpoint import Checkpoint, Checkpoints, State
from hvdtrain.keras_client.replicas import bare_variables
from hvdtrain.parallel.replica import Replica, Variables, frozen_weights, refresh_copies
from hvdtrain.patches import compat, fit_internals
from hvdtrain.patches.compat import variable_id
from hvdtrain.patches.optimizer_internals import updated_ids, variables_of
from hvdtrain.patches.weights import only_variables
from hvdtrain.updates.local_optimizer import local_rule_for
from hvdtrain.updates.optimizer import exchange_of, innermost, optimizers_of

WEIGHTS, METRICS = "weights", "metrics"


def variable_groups(model: keras.Model) -> dict[str, list[Any]]:
    """Variables go by their place in a group, since Keras's names depend on what else has been built."""
    groups = {
        WEIGHTS: only_variables(model.weights),
        "seeds": fit_internals.seed_variables(model),
        "seeds.global": compat.global_seed_states(),
        "bare": bare_variables(model),
        METRICS: fit_internals.metric_variables(model),
    }
    for name, optimizer in optimizers_of(model).items():
        inner = innermost(optimizer)
        groups[name] = variables_of(inner)
        if inner is not optimizer:
            groups[f"{name}.loss_scale"] = variables_of(optimizer)[: -len(groups[name])]
        if exchange := exchange_of(optimizer):
            groups[f"{name}.passes"] = exchange.variables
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
            if not name.startswith((METRICS, "seeds", "bare")) and ".passes/" not in name
        },
    }


def differences(saved: Mapping[str, str], now: Mapping[str, str], *, only_weights: bool) -> list[str]:
    """The first, as the later variables then mostly differ too."""
    names = (name for name in {**saved, **now} if name.startswith(WEIGHTS) or not only_weights)
    changed = [name for name in names if saved.get(name) != now.get(name)]
    return [
        f"{name} was {saved.get(name, 'absent')}, and is now {now.get(name, 'absent')}"
        for name in changed[:1]
    ]


def residual_names(model: keras.Model) -> dict[str, Any]:
    """A residual's name tells its units, so that no other optimizer or format takes it for its own."""
    units, everything = dict[str, str](), only_variables(model.weights)
    for optimizer in map(innermost, optimizers_of(model).values()):
        updated, exchange = updated_ids(optimizer), exchange_of(optimizer)
        weights = [each for each in everything if variable_id(each) in updated]
        if exchange and (rule := local_rule_for(optimizer, exchange.reducer, weights)):
            units |= dict.fromkeys(map(variable_id, weights), rule.residual_name)
    names = (units.get(variable_id(weight), "residual") for weight in everything)
    return {f"{name}/{i}": weight for i, (name, weight) in enumerate(zip(names, everything, strict=True))}


def capture(model: keras.Model, *, with_metrics: bool, own_seeds: bool = True) -> State:
    """A script does not say which state is each rank's own, so the ranks compare theirs. Collective."""
    job, frozen = jobs.current(), frozen_weights(model)
    named = {k: v for k, v in named_variables(model).items() if with_metrics or not k.startswith(METRICS)}
    state = job.everywhere(_capture, job.replica, named, residual_names(model), own_seeds, keeps=True)
    state.frozen = {name for name, each in named.items() if id(each) in frozen and name in state.replicated}
    return state


def _capture(replica: Replica, named: Variables, residuals: Variables, own_seeds: bool) -> State:
    differs = zip(named, replica.differing_ranks(named.values()), strict=True)
    own = {name for name, ranks in differs if ranks or (own_seeds and name.startswith("seeds"))}
    without_mean = {name for name in own if not tf.as_dtype(named[name].dtype).is_floating}
    return replica.state(named, residuals, own, without_mean)


class Restored:
    """A checkpoint's arrays as one rank has them, until the variables exist for all of them."""

    def __init__(self, checkpoints: Checkpoints, found: Checkpoint, layout: dict[str, Any]) -> None:
        """Collective."""
        self.arrays = checkpoints.restore(found, layout)

    def drop(self, names: Collection[str]) -> None:
        self.arrays = {name: each for name, each in self.arrays.items() if name not in names}

    def keep_values_of(self, variables: Variables) -> None:
        self.arrays |= {name: np.asarray(each) for name, each in variables.items()}

    def load(self, replica: Replica, variables: Variables, residuals: Variables) -> None:
        replica.load_state(self.arrays, variables, residuals)


def assign(model: keras.Model, restored: Restored) -> dict[str, Any]:
    """Restore the variables and residuals that exist so far, and return those variables. Collective."""
    job, arrays, named = jobs.current(), restored.arrays, named_variables(model).items()
    saved = {k: v for k, v in named if k in arrays and arrays[k].shape == tuple(v.shape)}
    job.everywhere(restored.load, job.replica, saved, residual_names(model))
    refresh_copies(model)
    return saved
