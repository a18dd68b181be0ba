"""Makes Keras's losses and metrics, which see one rank's rows, give those of the global batch.

The hooks act only inside a step on a share. The step's loss then means: the sum
over the ranks of each one's loss times its weight. A metric's state is global after every update.
"""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.horovod_api import session as sessions
from hvdtrain.parallel import share as shares
from hvdtrain.parallel.tensorflow import compat

#: A script's own metric is given the whole batch if no argument has more values than this for each example.
MOST_JOINED = 4096

#: During the outermost update of a metric: each variable to be summed, with its value before, by its id.
_before: ContextVar[dict[int, tuple[Any, tf.Tensor] | None] | None] = ContextVar("before", default=None)
_hooked: weakref.WeakSet[type] = weakref.WeakSet()


def hook_metrics() -> None:
    """Each class has an `update_state` of its own, and a script may define another at any time."""
    for kind in _subclasses(keras.Metric):
        if "update_state" in vars(kind) and kind not in _hooked:
            _hooked.add(kind)
            compat.around((kind, "update_state"))(partial(_update, not kind.__module__.startswith("keras.")))
    compat.install_patches()


def summed(tensors: Sequence[Any], weight: Any = 1.0) -> list[tf.Tensor]:
    """The sums over the ranks of each one's tensors times its weight, in one exchange and in float64."""
    flat = tf.concat([tf.reshape(tf.cast(each, tf.float64), [-1]) for each in tensors], 0)
    total = sessions.current().replica.engine.allreduce(
        tf.math.multiply_no_nan(tf.stop_gradient(flat), tf.cast(weight, tf.float64))
    )
    pieces = tf.split(total, [math.prod(each.shape) for each in tensors])
    return [tf.reshape(piece, each.shape) for piece, each in zip(pieces, tensors, strict=True)]


@compat.around((keras.losses.Loss, "__call__"))
def _loss(original: Callable, loss: keras.losses.Loss, *args: Any, **kwargs: Any) -> Any:
    if not shares.current():
        return original(loss, *args, **kwargs)
    with compat.replaced(loss, "call", partial(_per_example_or_whole, loss.call)):
        return original(loss, *args, **kwargs)


@compat.around(compat.LOSS_REDUCTION)
def _reduce(
    original: Callable, values: Any, sample_weight: Any = None, mask: Any = None, **options: Any
) -> Any:
    """A rank's mean counts by its share of the rows, which is wrong for a sum or a masked mean."""
    value, share = original(values, sample_weight, mask, **options), shares.current()
    reduction = options.get("reduction", "mean")
    if not share or reduction in (None, "none"):
        return value
    weight = tf.cast(share.weight, value.dtype)
    if reduction == "sum":
        is_whole = sample_weight is None and mask is None and tf.convert_to_tensor(values).shape.rank == 0
        return value if is_whole else tf.math.divide_no_nan(value, weight)
    counted = sample_weight if reduction == "mean_with_sample_weight" else None
    if not share.synchronous or (mask is None and counted is None):
        return value
    first, second = (counted, None) if mask is None else (tf.cast(mask, tf.float32), counted)
    count = original(first, second, reduction="sum", dtype="float32")
    (total,) = summed([count], share.counts())
    return value * tf.math.divide_no_nan(tf.cast(count, value.dtype), tf.cast(total, value.dtype) * weight)


def _per_example_or_whole(function: Callable, *args: Any, **kwargs: Any) -> Any:
    """A function that gives one number for a batch, as Dice does, may be no mean. It gets all rows."""
    share = shares.current()
    with shares.using(None):
        values = function(*args, **kwargs)
    if not (share and share.joinable and tf.is_tensor(values) and values.shape.rank == 0 and _has_rows(args)):
        return values
    whole = _joined(args)
    with shares.using(None):
        return function(*whole, **kwargs)


def _update(is_custom: bool, original: Callable, metric: keras.Metric, *args: Any, **kwargs: Any) -> Any:
    if not (share := shares.current()):
        return original(metric, *args, **kwargs)
    outermost = (before := _before.get()) is None
    token = _before.set(before := {} if before is None else before)
    try:
        for variable in metric.variables:
            _remember(variable)
        result = _update_here(is_custom and share.joinable, original, metric, args, kwargs)
    finally:
        _before.reset(token)
    if outermost and (pairs := list(filter(None, before.values()))):
        changes = [tf.cast(variable.value, tf.float64) - tf.cast(old, tf.float64) for variable, old in pairs]
        counts = share.counts(tf.float64)
        changes = summed(changes, counts) if share.synchronous else [each * counts for each in changes]
        for (variable, old), change in zip(pairs, changes, strict=True):
            variable.assign(tf.cast(tf.cast(old, tf.float64) + change, variable.dtype))
    return result


def _update_here(may_join: bool, original: Callable, metric: keras.Metric, args: tuple, kwargs: dict) -> Any:
    if may_join and _has_rows((args, kwargs), MOST_JOINED):
        # Its state may be no sum over the examples, as a maximum is not.
        args, kwargs = _joined((args, kwargs))
        with shares.using(None):
            result = original(metric, *args, **kwargs)
        (_before.get() or {}).update(dict.fromkeys(map(id, metric.variables)))
        return result
    if isinstance(metric, keras.metrics.MeanMetricWrapper):
        function = getattr(metric, compat.METRIC_FUNCTION)
        if getattr(function, "func", None) is not _per_example_or_whole:
            with compat.replaced(metric, compat.METRIC_FUNCTION, partial(_per_example_or_whole, function)):
                return original(metric, *args, **kwargs)
    return original(metric, *args, **kwargs)


@compat.around((keras.metrics.Mean, "update_state"))
def _mean(original: Callable, metric: keras.Metric, values: Any, sample_weight: Any = None) -> Any:
    """One number for a batch counts once, of which this rank has its share."""
    if (share := shares.current()) and sample_weight is None and tf.convert_to_tensor(values).shape.rank == 0:
        sample_weight = share.weight
    return original(metric, values, sample_weight)


@compat.around((keras.Metric, "add_variable"))
def _add_variable(original: Callable, *args: Any, **kwargs: Any) -> Any:
    """Some metrics are built in their first update."""
    _remember(variable := original(*args, **kwargs))
    return variable


def _remember(variable: Any) -> None:
    if (before := _before.get()) is not None and id(variable) not in before:
        before[id(variable)] = variable, variable.value.read_value()


def _has_rows(arguments: Any, most: float | None = None) -> bool:
    """Whether the tensors among them are dense, have rows, and have at `most` so many values in each."""
    tensors = list(filter(tf.is_tensor, tf.nest.flatten(arguments)))
    dense = (isinstance(each, tf.Tensor) and each.shape.rank and each.dtype != tf.string for each in tensors)
    if not (tensors and all(dense)):
        return False
    return most is None or all((each.shape[1:].num_elements() or math.inf) <= most for each in tensors)


def _joined(arguments: Any) -> Any:
    engine, share = sessions.current().replica.engine, shares.current()
    assert share is not None

    def join(own: Any) -> Any:
        return (
            shares.gather(engine, own[: tf.shape(own)[0] * share.counts(tf.int32)])
            if tf.is_tensor(own)
            else own
        )

    return tf.nest.map_structure(join, arguments)


def _subclasses(kind: Any) -> Iterator[type]:
    for each in kind.__subclasses__():
        yield each
        yield from _subclasses(each)
