"""The private names of Keras 2's two families of optimizers: the current one, and `legacy`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import tensorflow as tf
import tf_keras
from tf_keras.src.mixed_precision.loss_scale_optimizer import LossScaleOptimizer, LossScaleOptimizerV3

from hvdtrain.patches import optimizer_internals
from hvdtrain.patches.optimizer_internals import Move
from hvdtrain.patches.patching import replaced

Optimizer, Legacy = tf_keras.optimizers.Optimizer, tf_keras.optimizers.legacy.Optimizer
Schedule = tf_keras.optimizers.schedules.LearningRateSchedule

#: The classes that define `apply_gradients`, and do not inherit it.
WITH_OWN_APPLY = (Optimizer, Legacy, LossScaleOptimizerV3, LossScaleOptimizer)
#: The attribute that holds a function whose result replaces the optimizer's learning rate.
_RATE = "_hvdtrain_rate"


def _for_both(function: Any) -> Callable[[Callable], Callable]:
    return lambda variant: function.register(Legacy, function.register(Optimizer, variant))


@optimizer_internals.build.register(Optimizer)
def _build(optimizer: Any, weights: list[Any]) -> None:
    with tf.init_scope():
        optimizer.build(weights)


@optimizer_internals.build.register(Legacy)
def _build_legacy(optimizer: Any, weights: list[Any]) -> None:
    with tf.name_scope(optimizer._name), tf.init_scope():
        _inner(optimizer)._create_all_weights(weights)


@optimizer_internals.variables_of.register(Optimizer)
def _variables_of(optimizer: Any) -> list[tf.Variable]:
    """Add the learning rate, which Keras 2 leaves out. It comes first, so that new slots do not move it."""
    rates = [vars(optimizer).get(name) for name in ("_learning_rate", "_current_learning_rate")]
    return [*_variables_among(rates), *optimizer.variables]


@optimizer_internals.variables_of.register(Legacy)
def _variables_of_legacy(optimizer: Any) -> list[tf.Variable]:
    with tf.init_scope():
        optimizer._create_hypers()
        count = optimizer.iterations
    settings = _variables_among([value for _, value in sorted(optimizer._hyper.items())])
    # A checkpoint creates the slots in a different order than a step does, so they are sorted by the serial
    # number at the end of each weight's id.
    weights = sorted(optimizer._slots, key=lambda key: int(key.rpartition("_")[2]))
    slots = [slot for key in weights for _, slot in sorted(optimizer._slots[key].items())]
    return list({id(each): each for each in [*settings, count, *slots, *optimizer.weights]}.values())


@optimizer_internals.variables_of.register(LossScaleOptimizer)
@optimizer_internals.variables_of.register(LossScaleOptimizerV3)
def _variables_with_the_scale(optimizer: Any) -> list[tf.Variable]:
    scale = [optimizer._loss_scale.current_loss_scale, optimizer.dynamic_counter] if optimizer.dynamic else []
    return [*scale, *optimizer_internals.variables_of(optimizer.inner_optimizer)]


def _variables_among(values: list[Any]) -> list[tf.Variable]:
    return [each for each in values if isinstance(each, tf.Variable)]


@_for_both(optimizer_internals.updated_ids)
def _updated_ids(optimizer: Any) -> set[str]:
    attributes = vars(_inner(optimizer))
    return set(attributes.get("_index_dict") or attributes.get("_slots") or ())


def _inner(optimizer: Any) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer)


@_for_both(optimizer_internals.has_state)
def _has_state(optimizer: Any) -> bool:
    """A checkpoint restores the step count at once, but the slots only when they are built."""
    return bool(_updated_ids(optimizer) or _updates_of(optimizer).numpy())


@optimizer_internals.slots_for.register(Optimizer)
def _slots_for(optimizer: Any, ids: set[str]) -> list[tf.Variable]:
    """Each kind of slot is a list with an entry for each weight."""
    attributes = vars(_inner(optimizer))
    places = attributes.get("_index_dict", {})
    kinds = [each for name, each in attributes.items() if isinstance(each, list) and name != "_variables"]
    kinds = [each for each in kinds if len(each) == len(places)]
    return _variables_among([slots[places[key]] for key in ids & places.keys() for slots in kinds])


@optimizer_internals.slots_for.register(Legacy)
def _slots_for_legacy(optimizer: Any, ids: set[str]) -> list[tf.Variable]:
    return [slot for key in ids for slot in _inner(optimizer)._slots.get(key, {}).values()]


@_for_both(optimizer_internals.velocities)
def _velocities(optimizer: Any) -> list[tf.Variable]:
    legacy = tf_keras.optimizers.legacy
    if isinstance(optimizer, legacy.SGD | legacy.RMSprop):
        return [slots["momentum"] for slots in optimizer._slots.values() if "momentum" in slots]
    if isinstance(optimizer, tf_keras.optimizers.SGD):
        return getattr(optimizer, "momentums", [])
    return getattr(optimizer, "_momentums", []) if isinstance(optimizer, tf_keras.optimizers.RMSprop) else []


@_for_both(optimizer_internals.updates_of)
def _updates_of(optimizer: Any) -> tf.Variable:
    with tf.init_scope():
        return optimizer.iterations


@optimizer_internals.result_of_apply.register(Legacy)
def _result_of_apply(optimizer: Any) -> Any:
    """Return an op, because a loss scale makes this call in a branch whose other side returns one."""
    return tf.no_op()


@_for_both(optimizer_internals.overrides_apply)
def _overrides_apply(optimizer: Any) -> bool:
    return type(optimizer).apply_gradients not in (Optimizer.apply_gradients, Legacy.apply_gradients)


@optimizer_internals.has_momentum.register(Legacy)
def _has_momentum(sgd: Any) -> bool:
    return sgd._momentum


@optimizer_internals.slots_at.register(Optimizer)
def _slots_at(optimizer: Any, weights: list[Any]) -> list[list[tf.Variable]]:
    is_sgd = isinstance(optimizer, tf_keras.optimizers.SGD)
    kinds = [optimizer.momentums] if is_sgd else [optimizer._momentums, optimizer._velocities]
    return [[slots[optimizer._index_dict[optimizer._var_key(each)]] for each in weights] for slots in kinds]


@_for_both(optimizer_internals.given_rate)
def _given_rate(optimizer: Any) -> Any:
    return (
        optimizer._hyper.get("learning_rate") if isinstance(optimizer, Legacy) else optimizer._learning_rate
    )


@_for_both(optimizer_internals.rate_at)
def _rate_at(optimizer: Any, step: Any) -> Any:
    rate = _given_rate(optimizer)
    if isinstance(rate, Schedule):  # A legacy optimizer counts its steps in floats.
        return rate(tf.cast(step, tf.float32) if isinstance(optimizer, Legacy) else step)
    return rate() if callable(rate) else rate


@_for_both(optimizer_internals.take_rate_from)
def _take_rate_from(optimizer: Any, rate: Callable[[], Any]) -> None:
    vars(optimizer)[_RATE] = rate


@contextmanager
def with_rate_override(optimizer: Any) -> Iterator[None]:
    """Within an update, use the rate from `take_rate_from`.

    Keras 2 has no single method that gives the rate, so the attribute that holds it is replaced.
    """
    with ExitStack() as stack:
        if take := vars(optimizer).get(_RATE):
            if isinstance(optimizer, Legacy):
                _variables_of_legacy(optimizer)
                settings = {**optimizer._hyper, "learning_rate": tf.convert_to_tensor(take())}
                stack.enter_context(replaced(optimizer, "_hyper", settings))
            else:
                stack.enter_context(replaced(optimizer, "_learning_rate", tf.convert_to_tensor(take())))
        yield


def merging_rows(optimizer: Any, merged: Callable[[Any], Any]) -> AbstractContextManager:
    """Within an update, merge a sparse gradient's repeated rows.

    Only the legacy SGD does not do so itself.
    """
    if not isinstance(optimizer, tf_keras.optimizers.legacy.SGD):
        return nullcontext()
    plain = optimizer._resource_apply_sparse_duplicate_indices

    def apply_rows(rows: Any, weight: Any, indices: Any, **options: Any) -> Any:
        slices = merged(tf.IndexedSlices(rows, indices))
        return plain(slices.values, weight, slices.indices, **options)

    return replaced(optimizer, "_resource_apply_sparse_duplicate_indices", apply_rows)


@optimizer_internals.moving_with.register(Optimizer)
@contextmanager
def _moving_with(optimizer: Any, move: Callable[[Any, Any, Any, Move], None]) -> Iterator[None]:
    count_and_average = optimizer._internal_apply_gradients

    def move_plainly(gradients: Any, weights: Any, rate: Any) -> None:
        for gradient, weight in zip(gradients, weights, strict=True):
            optimizer._update_step(gradient, weight)

    def apply(pairs: list[tuple[Any, Any]]) -> Any:
        gradients, weights = zip(*pairs, strict=True)
        move(gradients, weights, optimizer.learning_rate, move_plainly)
        with replaced(optimizer, "_update_step", _no_update), replaced(optimizer, "jit_compile", False):
            return count_and_average(pairs)

    with replaced(optimizer, "_internal_apply_gradients", apply):
        yield


@optimizer_internals.moving_with.register(Legacy)
@contextmanager
def _moving_with_legacy(optimizer: Any, move: Callable[[Any, Any, Any, Move], None]) -> Iterator[None]:
    constrain_and_count = optimizer._distributed_apply

    def apply(strategy: Any, pairs: Any, apply_state: Any, name: Any) -> Any:
        state = {"apply_state": apply_state} if "apply_state" in optimizer._dense_apply_args else {}

        def move_plainly(gradients: Any, weights: Any, rate: Any) -> None:
            for gradient, weight in zip(gradients, weights, strict=True):
                optimizer._resource_apply_dense(gradient, weight, **state)

        gradients, weights = zip(*pairs, strict=True)
        move(gradients, weights, 1.0, move_plainly)
        with replaced(optimizer, "_resource_apply_dense", _no_update):
            return constrain_and_count(strategy, pairs, apply_state, name)

    with replaced(optimizer, "_distributed_apply", apply):
        yield


def _no_update(*arguments: Any, **options: Any) -> Any:
    return tf.no_op()
