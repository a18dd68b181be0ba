"""The hook on Keras 2's optimizers. It leads to the same markers and exchange as Keras 3's hooks do."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from hvdtrain.patches.keras_2 import optimizers
from hvdtrain.patches.optimizer_internals import result_of_apply
from hvdtrain.updates import marking
from hvdtrain.updates.gradients import merged
from hvdtrain.updates.keras_hooks import must_round_alike, refuse_low_bits_from_a_tape, updating
from hvdtrain.updates.optimizer import exchange_of, innermost, note_use


def apply_gradients(
    original: Callable, optimizer: Any, grads_and_vars: Any, *args: Any, **kwargs: Any
) -> Any:
    note_use(optimizer)
    pairs, update = list(grads_and_vars), partial(_update, original, args, kwargs)
    gradients, weights = [each for each, _ in pairs], [each for _, each in pairs]
    if trace := marking.current():
        return marking.apply(trace, update, optimizer, gradients, weights)
    if weights:
        refuse_low_bits_from_a_tape(innermost(optimizer), gradients, weights)
    if exchange := exchange_of(optimizer):
        exchange.apply(update, optimizer, gradients, weights)
        return result_of_apply(optimizer)
    return update(optimizer, gradients, weights)


def _update(
    original: Callable, args: tuple, kwargs: dict[str, Any], optimizer: Any, gradients: Any, weights: Any
) -> Any:
    pairs = list(zip(gradients, weights, strict=True))
    # Threads add repeated rows to a variable in any order, which would let the replicas drift.
    in_order = optimizers.merging_rows(optimizer, merged) if must_round_alike() else nullcontext()
    with updating(optimizer), optimizers.with_rate_override(optimizer), in_order:
        return original(optimizer, pairs, *args, **kwargs)
