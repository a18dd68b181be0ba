"""What callbacks remember between epochs: Keras's own, and any with `get_state` and `set_state`."""

import numbers
import os
from collections import Counter
from contextlib import ExitStack
from inspect import signature
from typing import Any

import keras
import numpy as np

from hvdtrain.parallel.replica import Arrays
from hvdtrain.patches.keras_classes import classes, is_stock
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
                saved[name] = {"state": _packed(callback.get_state(), f"callbacks/{name}", arrays)}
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
                    self._named[name].set_state(_unpacked(saved[name]["state"], arrays))
                continue
            vars(self._named[name]).update(saved.get(name, {}))
            if count := sum(key.startswith(f"callbacks/{name}/") for key in arrays):
                self._named[name].best_weights = [arrays[f"callbacks/{name}/{i}"] for i in range(count)]


def stopping_rules(callbacks: list[Any]) -> list[str]:
    """The callbacks that may end a fit, each with the settings that its constructor took."""

    def rule(callback: Any) -> str:
        given: dict[str, Any] = {k: getattr(callback, k, None) for k in signature(type(callback)).parameters}
        given |= {_NOT_STATE: abs(given[_NOT_STATE])} if given.get(_NOT_STATE) else {}
        return f"{type(callback).__name__}{[v for v in given.values() if isinstance(v, numbers.Real)]}"

    def may_stop(callback: Any) -> bool:
        is_own = not (is_stock(type(callback)) or type(callback).__module__.startswith("hvdtrain."))
        return is_own or isinstance(callback, classes("callbacks.EarlyStopping"))

    return list(map(rule, filter(may_stop, callbacks)))


def _keeps_state(callback: Any) -> bool:
    return hasattr(callback, "get_state") and hasattr(callback, "set_state")


def _packed(value: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    """As JSON, with a reference in place of each array, which is added to `arrays`."""
    if isinstance(value, dict):
        return {"items": [_packed(list(each), name, arrays) for each in value.items()]}
    if isinstance(value, list | tuple):
        return [_packed(each, name, arrays) for each in value]
    if value is None or isinstance(value, str | int | float):
        return value
    if (array := np.array(value)).dtype.kind in "OSU":
        raise TypeError(
            f"get_state of {name} holds a {type(value).__name__}: use numbers, text, arrays, lists and dicts"
        )
    arrays[key := f"{name}/{len(arrays)}"] = array
    return {"array": key}


def _unpacked(value: Any, arrays: Arrays) -> Any:
    if isinstance(value, list):
        return [_unpacked(each, arrays) for each in value]
    if isinstance(value, dict):
        return arrays[value["array"]] if "array" in value else dict(_unpacked(value["items"], arrays))
    return value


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
