"""The changes that `init` makes to Keras's optimizers, where Keras offers no hook."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.cluster.world import agreed
from hvdtrain.errors import InputError
from hvdtrain.exchange.formats import FP32
from hvdtrain.job.sync import has_synced_in_xla
from hvdtrain.parallel.tensorflow import xla
from hvdtrain.patches import compat, optimizer_internals, patching
from hvdtrain.patches.keras_classes import classes
from hvdtrain.updates import marking
from hvdtrain.updates.gradients import merged
from hvdtrain.updates.optimizer import exchange_of, note_use
from hvdtrain.updates.taped import taped_wires

_is_updating: ContextVar[bool] = ContextVar("is_updating", default=False)


def is_updating() -> bool:
    """Whether the caller is within an optimizer's `apply`."""
    return _is_updating.get()


def exchange_before_the_overflow_check(original: Callable, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """The hook on `LossScaleOptimizer`, which `compile` adds by itself.

    Without the hook, a rank whose gradients overflow would skip its inner optimizer, and so miss the
    exchange.
    """
    note_use(optimizer)
    if trace := marking.current():
        return marking.apply(trace, original, optimizer, *args, **kwargs)
    if exchange := exchange_of(optimizer):
        return exchange.apply(original, optimizer, *args, **kwargs)
    return original(optimizer, *args, **kwargs)


def apply(original: Callable, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """The hook on every optimizer.

    It records the optimizer's use, because `join` must find the one that a distributed tape's gradients go
    to.
    """
    note_use(optimizer)
    if trace := marking.current():
        return marking.apply(trace, partial(_update, original), optimizer, *args, **kwargs)
    refuse_low_bits_from_a_tape(optimizer, *args, **kwargs)
    return _update(original, optimizer, *args, **kwargs)


def _update(original: Callable, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    with updating(optimizer):
        return original(optimizer, *args, **kwargs)


def must_round_alike() -> bool:
    """Whether the update must be made to round identically on all ranks.

    In a shared step, `sharing/rounding.py` sees to that instead.
    """
    return jobs.is_distributed() and not (marking.current() or jobs.current().is_alone)


@contextmanager
def updating(optimizer: Any) -> Iterator[None]:
    """Enter this around an optimizer's own update. It sets `is_updating`, and fixes the rounding."""
    with ExitStack() as stack:
        stack.callback(_is_updating.reset, _is_updating.set(True))
        if must_round_alike():
            stack.enter_context(_sums_in_float64())
            stack.enter_context(_products_outside_xla())
            for name in ("assign_add", "assign_sub") if isinstance(optimizer, keras.Optimizer) else ():
                scatter = partial(_scatter_in_a_fixed_order, getattr(optimizer, name))
                stack.enter_context(patching.replaced(optimizer, name, scatter))
        yield


def refuse_low_bits_from_a_tape(optimizer: Any, grads: Any, trainable_variables: Any = None) -> None:
    if not jobs.is_distributed() or isinstance(optimizer, classes("optimizers.SGD", "optimizers.legacy.SGD")):
        return
    taped, variables = taped_wires(), trainable_variables or optimizer_internals.updated_variables(optimizer)
    if any(taped.get(compat.variable_id(each), FP32).low_bit for each in variables):
        raise agreed(
            InputError(
                f"{type(optimizer).__name__} takes the error of a tape's 1 or 2-bit codes for variance, and "
                "trains badly. Give the tape 4 bits or more, or use a plain tape and give the codes to "
                "DistributedOptimizer, which runs the optimizer first"
            )
        )


def _sums_in_float64() -> AbstractContextManager:
    """Have the optimizer sum in float64.

    The last bit of a float32 norm depends on the number of threads, which would make ranks on different hosts
    drift apart.
    """

    def widened(original: Callable, values: Any, *args: Any, **kwargs: Any) -> Any:
        if not (tf.is_tensor(values) and values.dtype == tf.float32):
            return original(values, *args, **kwargs)
        return tf.cast(original(tf.cast(values, tf.float64), *args, **kwargs), tf.float32)

    return patching.patched(compat.SUMS, widened)


def _products_outside_xla() -> AbstractContextManager:
    """Keep an optimizer that multiplies matrices out of XLA. XLA picks a product's kernel by timing several,
    so two ranks may round it differently.
    """

    def noted(original: Callable, *args: Any, **kwargs: Any) -> Any:
        reason = "its optimizer multiplies matrices, which XLA may round differently on each rank"
        (xla.refuse if has_synced_in_xla() else xla.avoid)(reason)
        return original(*args, **kwargs)

    return patching.patched([*compat.PRODUCTS, compat.EINSUM], noted) if compat.in_xla() else nullcontext()


def _scatter_in_a_fixed_order(original: Callable, variable: Any, value: Any) -> Any:
    """Merge repeated rows first. Threads would add them in any order, and the replicas would drift."""
    return original(variable, merged(value) if isinstance(value, tf.IndexedSlices) else value)
