"""Compiles a sliced step's pass apart from its exchange, which XLA cannot do."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.horovod_api import session as sessions
from hvdtrain.keras_client.ways import known
from hvdtrain.parallel import share as shares
from hvdtrain.parallel.share import Rows, Share
from hvdtrain.parallel.tensorflow import compat, patching

log = logging.getLogger(__name__)


def is_wanted(model: keras.Model) -> bool:
    """Whether plain Keras would compile the step."""
    given = compat.compiled_with(model).get("jit_compile")
    chosen = compat.would_choose_xla(model) if given == "auto" else bool(given)
    return chosen and not tf.executing_eagerly()


def compiled(
    model: keras.Model,
    kind: str,
    share: Share,
    batch: Any,
    own: Rows | None,
    take_rows: Callable[[Share, Any, Rows | None], Any],
) -> Callable[[], Any] | None:
    """The step, or None if it is the script's own, or communicates within its pass."""
    if known.overrides(model, f"{kind}_step"):
        _explain(model, f"its {kind}_step is the script's own")
        return None
    variables: list[Any] = []

    def one_pass(batch: Any, own: Rows | None) -> tuple[Any, list[Any]]:
        inner = replace(share, key=object(), compiles=True)
        gradients: list[Any] = []

        def keep(pairs: Any) -> None:
            gradients[:], variables[:] = zip(*pairs, strict=True)

        rows = take_rows(inner, batch, own)
        with shares.using(inner), patching.replaced(model.optimizer or model, "apply_gradients", keep):
            return getattr(model, f"{kind}_step")(rows), gradients

    function = tf.function(one_pass, jit_compile=True, autograph=False).get_concrete_function(batch, own)
    ops = compat.ops_in(function.graph)
    if any("PyFunc" in name or name.startswith("Horovod") for name in ops):
        _explain(model, "the ranks exchange batch statistics or counts within the pass")
        return None

    def step() -> Any:
        logs, gradients = function(batch, own)
        if variables:
            with shares.using(replace(share, compiles=True)):
                model.optimizer.apply_gradients(zip(gradients, variables, strict=True))
        return logs

    return step


def _explain(model: keras.Model, reason: str) -> None:
    if model not in sessions.current().uncompiled:
        sessions.current().uncompiled.add(model)
        if sessions.rank() == 0:
            log.info("%s runs without XLA, as %s", model.name, reason)
