"""Runs a Keras optimizer before quantization: each rank computes its own step, and the steps are averaged.

Keras unscales, clips and decays as it always does, on this rank's estimate of the gradient. Constraints and
the moving average come afterwards, and so act on the same weights on every rank.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.parallel.tensorflow.directions import LocalAdam, LocalMomentum, runs_before
from hvdtrain.patches import compat, optimizer_internals
from hvdtrain.patches.keras_classes import classes
from hvdtrain.patches.optimizer_internals import Move
from hvdtrain.updates.fused_adam import is_fusable
from hvdtrain.updates.gradients import GradientReducer, fits_buckets, is_overwritten, scaled

Tensors = list[tf.Tensor]


class LocalRule(NamedTuple):
    """How each rank runs an optimizer on its own gradients."""

    #: Advances the optimizer's state, and returns a direction for each weight and the rate to apply it with.
    #: It takes the optimizer, its ordinary update function, the gradients, the weights and the learning rate.
    propose: Callable[
        [keras.Optimizer, Move, Tensors, list[tf.Variable], Any], tuple[Sequence[tf.Tensor], Any]
    ]
    residual_name: str


def local_rule_for(
    optimizer: keras.Optimizer, reducer: GradientReducer, variables: Sequence[Any]
) -> LocalRule | None:
    """Return the optimizer's local rule, or None if the gradients should be summed before it runs."""
    is_sgd = type(optimizer) in classes("optimizers.SGD", "optimizers.legacy.SGD")
    has_momentum = is_sgd and optimizer_internals.has_momentum(optimizer)
    wanted = runs_before(reducer.wire, momentum=is_sgd) and (has_momentum or not is_sgd)
    shared = [compat.unwrapped(each) for each in variables if not reducer.is_local(each)]
    # An optimizer that combines several others never updates a weight itself.
    possible = shared and all(map(fits_buckets, shared)) and not hasattr(optimizer, "optimizers")
    possible = possible and not optimizer_internals.overrides_apply(optimizer)
    # Ftrl computes the weights anew from its own sums, which would erase the other ranks' steps.
    is_ftrl = isinstance(optimizer, classes("optimizers.Ftrl", "optimizers.legacy.Ftrl"))
    possible = possible and not (is_ftrl or any(map(is_overwritten, variables)))
    strategy = reducer.async_strategy or {}
    if not (possible and (wanted or strategy.get("stand_in") or strategy.get("name") == "local")):
        return None
    if all(each.dtype == tf.float32 for each in shared):
        if has_momentum and type(optimizer) in classes("optimizers.SGD"):
            return LocalRule(_momentum, LocalMomentum.residual_name)
        if is_fusable(optimizer):
            return LocalRule(_adam, LocalAdam.residual_name)
    return LocalRule(_any_other, "change-residual")


def step(
    rule: LocalRule,
    optimizer: keras.Optimizer,
    reducer: GradientReducer,
    gradients: Sequence[Any],
    variables: Sequence[Any],
    apply: Callable[[Sequence[Any]], None],
) -> None:
    """Take one step with a local rule.

    `apply` is the optimizer's own method, and gets this rank's gradients.
    """
    ranks = jobs.size()
    # Backprop yields the last layer's gradient first.
    shared = [compat.unwrapped(each) for each in reversed(variables) if not reducer.is_local(each)]
    given = dict(zip(map(compat.variable_id, variables), gradients, strict=True))
    own = reducer.completed([_dense(given[compat.variable_id(each)]) for each in shared], shared)
    weight = reducer.weight() * ranks
    estimates = {compat.variable_id(v): scaled(g, weight) for v, g in zip(shared, own, strict=True)}

    def move(clipped: Sequence[Any], moved: Sequence[Any], rate: Any, move_plainly: Move) -> None:
        by_id = dict(zip(map(compat.variable_id, moved), clipped, strict=True))
        if local := [each for each in moved if reducer.is_local(each)]:
            move_plainly([by_id[compat.variable_id(each)] for each in local], local, rate)
        weights = [each for each in shared if compat.variable_id(each) in by_id]
        taken = [by_id[compat.variable_id(each)] for each in weights]
        directions, rate = rule.propose(optimizer, move_plainly, taken, weights, tf.cast(rate, tf.float32))

        def descend(sums: Tensors) -> None:
            for variable, total in zip(weights, sums, strict=True):
                alpha, delta = tf.cast(rate / ranks, variable.dtype), tf.cast(total, variable.dtype)
                tf.raw_ops.ResourceApplyGradientDescent(var=variable.handle, alpha=alpha, delta=delta)

        reducer.exchange(directions, weights, descend, shared, units=rule.residual_name)

    local_scale = 1 / ranks if reducer.scale_local else 1
    with optimizer_internals.moving_with(optimizer, move):
        apply([estimates[key] if key in estimates else scaled(g, local_scale) for key, g in given.items()])


def _momentum(
    optimizer: Any, move: Move, gradients: Tensors, weights: list[tf.Variable], rate: Any
) -> tuple[Any, Any]:
    """Take a step of SGD with momentum.

    Keras keeps the learning rate inside the velocity. It is divided out again, so that the residual has the
    same units as a command's.
    """
    (velocities,) = optimizer_internals.slots_at(optimizer, weights)
    local = LocalMomentum(list, velocities, optimizer.momentum, nesterov=optimizer.nesterov)
    changes, commit = local.propose([-rate * each for each in gradients])
    commit()
    unit = tf.where(rate == 0, 1.0, rate)
    return [change * (-1 / unit) for change in changes], unit


def _adam(
    optimizer: Any, move: Move, gradients: Tensors, weights: list[tf.Variable], rate: Any
) -> tuple[Any, Any]:
    first, second = optimizer_internals.slots_at(optimizer, weights)
    betas, updates = (float(optimizer.beta_1), float(optimizer.beta_2)), tf.identity(optimizer.iterations)
    local = LocalAdam(list, first, second, updates, jobs.size(), betas, float(optimizer.epsilon))
    directions, commit = local.propose(gradients)
    commit()
    return directions, rate


def _any_other(
    optimizer: Any, move: Move, gradients: Tensors, weights: list[tf.Variable], rate: Any
) -> tuple[Any, Any]:
    """Let the optimizer update the weights, measure the change, and then restore them."""
    before = [weight.read_value() for weight in weights]
    move(gradients, weights, rate)
    changes = [old - weight for old, weight in zip(before, weights, strict=True)]
    for weight, old in zip(weights, before, strict=True):
        weight.assign(old, read_value=False)
    return changes, 1.0


def _dense(gradient: Any) -> tf.Tensor | None:
    return None if gradient is None else tf.convert_to_tensor(gradient)
