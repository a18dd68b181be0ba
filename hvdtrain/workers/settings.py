"""The TensorFlow settings that the script has made on rank 0, which must apply on the workers too."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from hvdtrain.patches import compat

_op_libraries: list[str] = []


class Settings(NamedTuple):
    uses_gpu: bool
    is_deterministic: bool
    uses_tensor_float_32: bool
    clustering: str
    graph_options: dict[str, Any]
    op_libraries: tuple[str, ...]


def note_op_library(original: Callable, path: Any) -> Any:
    """The hook on `tf.load_op_library`, through which packages such as TensorFlow Text add their ops."""
    library = original(path)
    _op_libraries.append(os.path.abspath(path))
    return library


def current() -> Settings:
    return Settings(
        bool(tf.config.get_visible_devices("GPU")),
        compat.is_deterministic(),
        tf.config.experimental.tensor_float_32_execution_enabled(),
        tf.config.optimizer.get_jit(),
        tf.config.optimizer.get_experimental_options(),
        tuple(_op_libraries),
    )


def adopt(settings: Settings) -> None:
    if not settings.uses_gpu and tf.config.get_visible_devices("GPU"):
        tf.config.set_visible_devices([], "GPU")
    if settings.is_deterministic:
        tf.config.experimental.enable_op_determinism()
    tf.config.experimental.enable_tensor_float_32_execution(settings.uses_tensor_float_32)
    if settings.clustering != tf.config.optimizer.get_jit():
        tf.config.optimizer.set_jit(settings.clustering or False)
    if settings.graph_options != tf.config.optimizer.get_experimental_options():
        tf.config.optimizer.set_experimental_options(settings.graph_options)
    for path in settings.op_libraries:
        # A library may be missing on this host. Rank 0 gets an error later if a step needs one of its ops.
        with contextlib.suppress(tf.errors.OpError, OSError):
            tf.load_op_library(path)
