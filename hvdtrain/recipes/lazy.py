"""TensorFlow and Keras, imported on first use. A rank chooses its GPU and threads after its recipe loads."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["keras", "layers", "ops", "tf"]


class _Module:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self._name), attribute)


if TYPE_CHECKING:
    import keras
    import tensorflow as tf
    from keras import layers, ops
else:
    keras, layers, ops, tf = map(_Module, ("keras", "keras.layers", "keras.ops", "tensorflow"))
