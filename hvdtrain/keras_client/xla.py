"""Keeps XLA for as much of a step in Horovod's style as it can compile, wherever plain Keras would use it.

On the nccl engine that is usually the whole step. Otherwise the forward and backward pass is compiled
separately from the update, with the exchange between them. A step that allows neither runs without XLA.
"""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any
from weakref import WeakSet

import keras
import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.keras_client.steps import overrides
from hvdtrain.parallel.tensorflow import xla
from hvdtrain.patches import compat, fit_internals, patching
from hvdtrain.updates.optimizer import exchange_of, exchanges_of

log = logging.getLogger(__name__)


def _pass_and_update(
    model: keras.Model, kind: str, step: Callable[..., Any], *arguments: Any
) -> Callable[[], Any] | None:
    """Return a call of `step` whose pass and update are each compiled, or None if that cannot be.

    The pass is traced at once, so any variables that it creates exist before the call.
    """
    if kind != "predict" and overrides(model, f"{kind}_step"):
        _explain(model, f"its {kind}_step is the script's own")
        return None
    variables: list[Any] = []

    def one_pass(*given: Any) -> tuple[Any, list[Any]]:
        gradients: list[Any] = []

        def keep(pairs: Any, name: Any = None) -> None:
            gradients[:], variables[:] = zip(*pairs, strict=True)

        with patching.replaced(getattr(model, "optimizer", None) or model, "apply_gradients", keep):
            return step(*given), gradients

    function, obstacle = xla.try_to_compile(one_pass, *arguments)
    if obstacle:
        _explain(model, obstacle)
        return None

    def call() -> Any:
        logs, gradients = function(*arguments)
        if variables:
            exchange = exchange_of(model.optimizer)
            with patching.replaced(exchange, "compiles_update", True) if exchange else nullcontext():
                model.optimizer.apply_gradients(zip(gradients, variables, strict=True))
        return logs

    return call


def _compile_what_can_be(model: keras.Model, kind: str, step: Callable[[Any], Any], data: Any) -> Any:
    if tf.executing_eagerly():
        return step(data)
    exchanges = kind == "train" and exchanges_of(model)
    if not exchanges or jobs.current().replica.engine.compiles:
        function, obstacle = xla.try_to_compile(step, data)
        if not obstacle:
            return function(data)
        if not exchanges or overrides(model, "train_step"):
            _explain(model, obstacle)
            return step(data)
    call = _pass_and_update(model, kind, step, data)
    return call() if call else step(data)


def make_function(kind: str, original: Callable, model: keras.Model) -> None:
    """Have Keras trace our partly compiled step outside XLA, since it would compile all of it or fail."""
    if not (jobs.is_distributed() and model.jit_compile):
        original(model, True)
        return
    step = partial(_compile_what_can_be, model, kind, getattr(model, f"{kind}_step"))
    with compat.without_xla(model), patching.replaced(model, f"{kind}_step", step):
        original(model, True)
    function = getattr(model, f"{kind}_function")

    def call(data: Any) -> Any:
        """Keep our step in place: Keras looks up a predict step, and Keras 2 any step, as it traces."""
        with compat.without_xla(model), patching.replaced(model, f"{kind}_step", step):
            return function(data)

    if kind == "predict" or fit_internals.reads_in_its_graph(model):
        setattr(model, f"{kind}_function", call)


#: The models that the user has been told run without XLA.
uncompiled: Callable[[], WeakSet[keras.Model]] = jobs.per_job(WeakSet)


def _explain(model: keras.Model, reason: str) -> None:
    if model not in uncompiled():
        uncompiled().add(model)
        if jobs.rank() == 0:
            log.info("%s runs without XLA, as %s", model.name, reason)
