"""The private names of Keras's optimizers.

Each function that dispatches on its first argument has a variant for Keras 2, in `keras_2/optimizers.py`.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import singledispatch
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from hvdtrain.patches.compat import variable_id
from hvdtrain.patches.patching import replaced

#: The part of an optimizer's `apply` that changes the weights, after clipping and before constraints. It gets
#: the gradients, the weights and the learning rate.
Move: TypeAlias = Callable[[Sequence[Any], Sequence[Any], Any], None]


@singledispatch
def moving_with(
    optimizer: keras.Optimizer, move: Callable[[Any, Any, Any, Move], None]
) -> AbstractContextManager:
    """Within the block, the optimizer calls `move` to update the weights.

    `move` gets the arguments of a `Move`, followed by the optimizer's original `Move`.
    """
    plain = optimizer._backend_update_step
    return replaced(
        optimizer,
        "_backend_update_step",
        lambda gradients, weights, rate: move(gradients, weights, rate, plain),
    )


@singledispatch
def build(optimizer: keras.Optimizer, weights: list[Any]) -> None:
    """Create the optimizer's variables, unless it has them. That cannot be done inside a branch."""
    if not optimizer.built:
        with keras.name_scope(optimizer.name, caller=optimizer):
            optimizer.build(weights)


@singledispatch
def variables_of(optimizer: keras.Optimizer) -> list[Any]:
    """Return all its variables. A `LossScaleOptimizer`'s own come before those of its inner optimizer."""
    return optimizer.variables


@singledispatch
def overrides_apply(optimizer: keras.Optimizer) -> bool:
    """Whether a subclass overrides `apply_gradients`, and so may change the gradients before the update."""
    return type(optimizer).apply_gradients is not keras.Optimizer.apply_gradients


@singledispatch
def has_momentum(sgd: keras.Optimizer) -> bool:
    return bool(sgd.momentum)


@singledispatch
def updated_ids(optimizer: keras.Optimizer) -> set[str]:
    """The ids of the weights that the optimizer has been built for."""
    return set(map(variable_id, updated_variables(optimizer)))


@singledispatch
def has_state(optimizer: keras.Optimizer) -> bool:
    """Whether it has been built, or has been restored from a file."""
    return getattr(optimizer, "built", False)


@singledispatch
def slots_for(optimizer: keras.Optimizer, ids: set[str]) -> list[Any]:
    """The optimizer's state for the weights that have these ids."""
    weights = (each for each in updated_variables(optimizer) if variable_id(each) in ids)
    return [slot for weight in weights for slot in slots_of(optimizer, weight)]


def slots_of(optimizer: keras.Optimizer, weight: Any) -> list[keras.Variable]:
    """The optimizer's state for one weight, which Keras names after it."""
    prefix = (getattr(weight, "path", None) or weight.name).replace("/", "_").replace(":", "_")
    return [slot for slot in optimizer.variables if slot.name.startswith(f"{prefix}_")]


@singledispatch
def slots_at(optimizer: keras.Optimizer, weights: list[Any]) -> list[list[tf.Variable]]:
    """For these weights, Adam's first and second moments, or SGD's velocities."""
    is_sgd = isinstance(optimizer, keras.optimizers.SGD)
    kinds = [optimizer.momentums] if is_sgd else [optimizer._momentums, optimizer._velocities]
    return [[slots[optimizer._get_variable_index(weight)].value for weight in weights] for slots in kinds]


def updated_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return optimizer._trainable_variables


@singledispatch
def given_rate(optimizer: keras.Optimizer) -> Any:
    """The variable, schedule or function that the optimizer takes its learning rate from."""
    return optimizer._learning_rate


@singledispatch
def updates_of(optimizer: keras.Optimizer) -> keras.Variable:
    return optimizer._iterations


@singledispatch
def result_of_apply(optimizer: keras.Optimizer) -> Any:
    """What `apply_gradients` returns."""
    return updates_of(optimizer)


@singledispatch
def rate_at(optimizer: keras.Optimizer, step: Any) -> Any:
    """The optimizer's rate, with a schedule at this step."""
    if isinstance(schedule := given_rate(optimizer), keras.optimizers.schedules.LearningRateSchedule):
        return schedule(step)
    return type(optimizer)._get_current_learning_rate(optimizer)


@singledispatch
def take_rate_from(optimizer: keras.Optimizer, rate: Callable[[], Any]) -> None:
    vars(optimizer)["_get_current_learning_rate"] = rate


@singledispatch
def velocities(optimizer: keras.Optimizer) -> list[keras.Variable | None]:
    """The momentum slots whose values include the learning rate as a factor."""
    if isinstance(optimizer, keras.optimizers.SGD):
        return optimizer.momentums
    return optimizer._momentums if isinstance(optimizer, keras.optimizers.RMSprop) else []
