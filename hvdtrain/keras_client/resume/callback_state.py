"""What Keras's own callbacks remember, and any that have `get_state` and `set_state`.

`memory.py` finds the state of all the others.
"""

import numbers
import os
from collections import Counter
from contextlib import ExitStack
from typing import Any

import keras
import numpy as np

from hvdtrain.keras_client.resume.packing import packed, unpacked
from hvdtrain.parallel.replica import Arrays
from hvdtrain.patches.keras_classes import classes
from hvdtrain.patches.patching import replaced

_KINDS = tuple(
    f"callbacks.{name}"
    for name in ("CSVLogger", "EarlyStopping", "ModelCheckpoint", "ReduceLROnPlateau", "SwapEMAWeights")
)
#: A setting that Keras negates at the first epoch's end, in every process anew.
_NOT_STATE = "min_delta"


class CallbackState:
    """State is the numbers that have changed since the fit began. So a setting can be edited for a rerun."""

    def __init__(self, callbacks: list[Any]) -> None:
        self._given, self._named, seen = callbacks, {}, Counter[type]()
        for callback in callbacks:
            known = next((each for each in classes(*_KINDS) if isinstance(callback, each)), None)
            if kind := type(callback) if _keeps_state(callback) else known:
                seen[kind] += 1
                self._named[f"{kind.__name__}-{seen[kind]}"] = callback
        self._loggers = {
            k: v for k, v in self._named.items() if isinstance(v, classes("callbacks.CSVLogger"))
        }
        self._loggers = {name: each for name, each in self._loggers.items() if not _keeps_state(each)}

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

    def wait_for_saves(self) -> None:
        """An interrupted fit skips `on_train_end`, where `OrbaxCheckpoint` waits for its last save."""
        for callback in self._given:
            if wait := getattr(callback, "wait_until_finished", None):
                wait()

    @property
    def log_files(self) -> list[Any]:
        """Those of the CSVLoggers."""
        return [each.filename for each in self._loggers.values()]

    @property
    def others(self) -> list[Any]:
        """The callbacks that have no methods for their state."""
        return [each for each in self._given if not _keeps_state(each)]

    def early_stoppers(self) -> list[Any]:
        """Those that have ended the fit. Of a script's own callbacks, that cannot be told."""
        stoppers = (
            each for each in self._named.values() if isinstance(each, classes("callbacks.EarlyStopping"))
        )
        return [each for each in stoppers if each.stopped_epoch]

    def begin(self) -> None:
        self._at_first = {name: _numbers(callback) for name, callback in self._named.items()}

    def capture(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The part that is JSON, and the arrays."""
        saved: dict[str, Any] = {}
        arrays: dict[str, np.ndarray] = {}
        for name, callback in self._named.items():
            if _keeps_state(callback):
                saved[name] = {"state": _state_of(callback, name, arrays)}
                continue
            first = self._at_first[name]
            saved[name] = {k: v for k, v in _numbers(callback).items() if first.get(k) != v}
            for index, weight in enumerate(getattr(callback, "best_weights", None) or ()):
                arrays[f"callbacks/{name}/{index}"] = weight
        return saved | {name: {"size": _size(logger)} for name, logger in self._loggers.items()}, arrays

    def restore(self, saved: dict[str, Any], arrays: Arrays) -> None:
        for name in self._named.keys() - self._loggers.keys():
            if _keeps_state(self._named[name]):
                if "state" in saved.get(name, {}):
                    self._named[name].set_state(unpacked(saved[name]["state"], arrays))
                continue
            vars(self._named[name]).update(saved.get(name, {}))
            if count := sum(key.startswith(f"callbacks/{name}/") for key in arrays):
                self._named[name].best_weights = [arrays[f"callbacks/{name}/{i}"] for i in range(count)]


def _state_of(callback: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    state = callback.get_state()
    try:
        return packed(state, f"callbacks/{name}", arrays)
    except TypeError as error:
        raise TypeError(f"get_state of {name}: {error}. Use numbers, text, arrays, lists and dicts") from None


def _keeps_state(callback: Any) -> bool:
    return hasattr(callback, "get_state") and hasattr(callback, "set_state")


def as_json(logs: dict[str, Any] | None) -> dict[str, Any]:
    """The logs that are numbers, or arrays of them."""
    numeric = ((k, v) for k, v in (logs or {}).items() if isinstance(v, numbers.Real) or hasattr(v, "shape"))
    arrays = {name: np.asarray(value) for name, value in numeric}
    return {name: array.tolist() for name, array in arrays.items() if array.dtype.kind in "biuf"}


def from_json(logs: dict[str, Any]) -> dict[str, Any]:
    return {name: np.array(value) if isinstance(value, list) else value for name, value in logs.items()}


def _numbers(callback: Any) -> dict[str, Any]:
    own = vars(callback).items()
    return as_json({k: v for k, v in own if isinstance(v, numbers.Real) and k != _NOT_STATE})


def _size(logger: keras.callbacks.CSVLogger) -> int:
    return os.path.getsize(logger.filename) if os.path.isfile(logger.filename) else 0
