"""What a script's callbacks have changed in Python since their fit began. No method is asked of them."""

import io
import zlib
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.keras_client.resume.packing import packed, unpacked
from hvdtrain.keras_client.resume.reach import Reach
from hvdtrain.patches.keras_classes import classes

#: A container with more entries is taken to be unchanged for as long as its length is.
_MOST_ENTRIES = 20_000
#: Where a value's arrays hold more numbers than the first, each is known by a sample of the second size.
_MOST_VALUES, _SAMPLED = 1 << 20, 64
_MOST_DEPTH = 8
_CONTAINERS = (list, tuple, set, deque, dict)


class Memory:
    """Only values that have changed are stored, which leaves out a callback's settings and data."""

    def __init__(self, callbacks: Iterable[Any], saved_anyway: Callable[[], Iterable[Any]]) -> None:
        """Create it once `on_train_begin` has run. `saved_anyway` gives the model's own variables."""
        self._namespaces, self._list_saved = Reach(callbacks).namespaces, saved_anyway
        self._saved_anyway = set(map(id, saved_anyway()))
        #: Each value's mark and its id.
        self._at_first = {
            (each.name, key): (self._mark(value), id(value))
            for each in self._namespaces
            for key, value in each.read().items()
        }

    def capture(self, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
        """Return JSON, and add to `arrays`. Under `lost` are the names of what cannot be stored."""
        values: dict[str, dict[str, Any]] = {}
        lost, self._saved_anyway = [], set(map(id, self._list_saved()))
        for namespace in self._namespaces:
            for key, value in namespace.read().items():
                mark, identity = self._at_first.get((namespace.name, key), (None, None))
                if self._mark(value) == mark or isinstance(value, io.IOBase):
                    continue
                try:
                    # A rerun can fill a layer that it has, but cannot make one.
                    plain = self._as_plain(value) if id(value) == identity else value
                    plain = packed(plain, f"callbacks/{namespace.name}", arrays)
                    values.setdefault(namespace.name, {})[key] = plain
                except (TypeError, ValueError, RuntimeError):
                    lost.append(f"{key} in {namespace.owner}")
        return {"values": values, "lost": lost}

    def restore(self, saved: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        self._saved_anyway = set(map(id, self._list_saved()))
        for namespace in self._namespaces:
            now = namespace.read()
            for key, value in saved.get("values", {}).get(namespace.name, {}).items():
                namespace.write(key, self._filled(now.get(key), unpacked(value, arrays)))

    def _weights_of(self, thing: Any) -> list[Any] | None:
        """Those of a layer or a model that only a callback changes, such as an average of the weights."""
        if not isinstance(thing, classes("layers.Layer", "metrics.Metric")):
            return None
        return [each for each in thing.variables if _is_variable(each) and id(each) not in self._saved_anyway]

    def _as_plain(self, value: Any) -> Any:
        weights = self._weights_of(value)
        return value if weights is None else weights

    def _mark(self, value: Any, depth: int = 0, budget: int = _MOST_VALUES) -> Hashable:
        """Something that differs once the value has changed."""
        value = self._as_plain(value)
        if value is None or isinstance(value, str | int | float | np.generic):
            return repr(value)
        if isinstance(value, _CONTAINERS):
            if len(value) > _MOST_ENTRIES or depth > _MOST_DEPTH:
                return id(value), len(value)
            entries = list(value.items() if isinstance(value, dict) else value)
            return tuple(self._mark(each, depth + 1, budget // len(entries)) for each in entries), type(value)
        is_changeable = isinstance(value, np.ndarray) or (
            _is_variable(value) and id(value) not in self._saved_anyway
        )
        if not is_changeable:  # A pandas table can grow in place.
            return id(value), str(getattr(value, "shape", "") if hasattr(type(value), "to_numpy") else "")
        array = np.asarray(value)
        values = array if array.size <= budget else array.flat[:: array.size // _SAMPLED | 1]
        return array.shape, zlib.crc32(values.tobytes())

    def _filled(self, old: Any, new: Any) -> Any:
        """Return `new`, or `old` with its contents. The script may hold that object under other names."""
        if (weights := self._weights_of(old)) is not None:
            self._filled(weights, new)
        elif _is_variable(old) and np.shape(new) == tuple(old.shape):
            old.assign(new)
        elif isinstance(old, np.ndarray) and isinstance(new, np.ndarray) and old.shape == new.shape:
            if not (old.flags.writeable and old.dtype == new.dtype):
                return new
            old[...] = new
        elif isinstance(old, dict) and isinstance(new, dict):
            entries = {key: self._filled(old.get(key), value) for key, value in new.items()}
            old.clear()
            for key, value in entries.items():
                old[key] = value
        elif isinstance(old, list | deque) and isinstance(new, list | deque):
            is_alike = len(old) == len(new) and any(map(_is_variable, old))
            items = list(map(self._filled, old, new)) if is_alike else new
            old.clear()
            old.extend(items)
        elif isinstance(old, set) and isinstance(new, set):
            old.clear()
            old.update(new)
        else:
            return new
        return old


def _is_variable(value: Any) -> bool:
    return isinstance(value, tf.Variable | keras.Variable)
