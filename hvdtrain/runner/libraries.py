"""What a script meets under `hvdtrain run`: TensorFlow's own strategies, and a word on own loops."""

import functools
import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.keras_client.state import is_any_stepping
from hvdtrain.patches import patching
from hvdtrain.workers.script_code import script_line

log = logging.getLogger(__name__)


def stand_in_for_strategies(undo: ExitStack) -> None:
    """Each becomes the default strategy, of one replica. So the script's batch size stays the global one."""
    names = ("MirroredStrategy", "MultiWorkerMirroredStrategy")
    places = [(tf.distribute, name) for name in names] + [(tf.distribute.experimental, names[1])]
    for module, name in places:  # Keras asks whether a strategy is an instance of them.
        stand_in = type(name, (), {"__new__": lambda *args, **kwargs: tf.distribute.get_strategy()})
        undo.enter_context(patching.replaced(module, name, stand_in))


def warn_of_own_loops(undo: ExitStack) -> None:
    @functools.cache
    def warn() -> None:
        log.warning(
            "%s updates weights outside fit, so rank 0 does that alone, with no gain in speed. Move the step "
            "into a model's train_step and call fit, or use hvd.DistributedGradientTape (docs/api.md)",
            script_line(),
        )

    def apply(original: Callable, *args: Any, **kwargs: Any) -> Any:
        if not is_any_stepping() and threading.current_thread() is threading.main_thread():
            warn()
        return original(*args, **kwargs)

    undo.enter_context(patching.patched([(keras.Optimizer, "apply")], apply))
