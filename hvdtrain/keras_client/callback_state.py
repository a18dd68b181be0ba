"""What Keras's own callbacks remember from one epoch to the next."""

import numbers
import os
from collections import Counter
from contextlib import ExitStack
from typing import Any

import keras
import numpy as np

from hvdtrain.parallel.replica import Arrays
from hvdtrain.parallel.tensorflow.compat import replaced

_KINDS = (
    keras.callbacks.CSVLogger,
    keras.callbacks.EarlyStopping,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ReduceLROnPlateau,
    keras.callbacks.SwapEMAWeights,
)
#: A setting that Keras negates at the first epoch's end, in every process anew.
_NOT_STATE = "min_delta"


class CallbackState:
    """State is the numbers that have changed since the fit began. So a setting can be edited for a rerun."""

    def __init__(self, callbacks: list[Any]) -> None:
        self._given, self._named, seen = callbacks, {}, Counter[type]()
        for callback in callbacks:
            if kind := next((each for each in _KINDS if isinstance(callback, each)), None):
                seen[kind] += 1
                self._named[f"{kind.__name__}-{seen[kind]}"] = callback
        self._loggers = {k: v for k, v in self._named.items() if isinstance(v, keras.callbacks.CSVLogger)}

    def keep_logs(self, saved: dict[str, Any], stack: ExitStack, *, finished: bool, cut: bool) -> None:
        """Before a resumed fit begins, when a CSVLogger would empty its file. `cut` drops later rows."""
        for name, logger in self._loggers.items():
            if finished:
                self._given.remove(logger)
                continue
            stack.enter_context(replaced(logger, "append", True))
            stack.enter_context(replaced(logger, "append_header", True))
            if cut and (size := saved.get(name, {}).get("size")) is not None and _size(logger) > size:
                os.truncate(logger.filename, size)

    def begin(self) -> None:
        self._at_first = {name: _numbers(callback) for name, callback in self._named.items()}

    def capture(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The part that is JSON, and the arrays."""
        saved, arrays = {}, {}
        for name, callback in self._named.items():
            first = self._at_first[name]
            saved[name] = {k: v for k, v in _numbers(callback).items() if first.get(k) != v}
            for index, weight in enumerate(getattr(callback, "best_weights", None) or ()):
                arrays[f"callbacks/{name}/{index}"] = weight
        return saved | {name: {"size": _size(logger)} for name, logger in self._loggers.items()}, arrays

    def restore(self, saved: dict[str, Any], arrays: Arrays) -> None:
        for name in self._named.keys() - self._loggers.keys():
            vars(self._named[name]).update(saved.get(name, {}))
            if count := sum(key.startswith(f"callbacks/{name}/") for key in arrays):
                self._named[name].best_weights = [arrays[f"callbacks/{name}/{i}"] for i in range(count)]


def as_json(logs: dict[str, Any] | None) -> dict[str, Any]:
    """The logs that are numbers, or arrays of them."""
    arrays = {
        k: np.asarray(v)
        for k, v in (logs or {}).items()
        if isinstance(v, numbers.Real) or hasattr(v, "shape")
    }
    return {name: array.tolist() for name, array in arrays.items() if array.dtype.kind in "biuf"}


def from_json(logs: dict[str, Any]) -> dict[str, Any]:
    return {name: np.array(value) if isinstance(value, list) else value for name, value in logs.items()}


def _numbers(callback: Any) -> dict[str, Any]:
    return as_json(
        {k: v for k, v in vars(callback).items() if isinstance(v, numbers.Real) and k != _NOT_STATE}
    )


def _size(logger: keras.callbacks.CSVLogger) -> int:
    return os.path.getsize(logger.filename) if os.path.isfile(logger.filename) else 0
