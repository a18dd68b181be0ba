"""Python's plain values as JSON and arrays, which is all that a checkpoint holds. Nothing is pickled."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "deque": deque}


def packed(value: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    """Return JSON, and add each array to `arrays` under a key that starts with `name`.

    Raise TypeError for a value of any other kind.
    """
    if isinstance(value, dict):
        return {"items": [packed(list(each), name, arrays) for each in value.items()]}
    if isinstance(value, list):
        return [packed(each, name, arrays) for each in value]
    for label, kind in _SEQUENCES.items():
        if isinstance(value, kind):
            return {label: packed(list(value), name, arrays)}  # type: ignore[call-overload]
    if value is None or (isinstance(value, str | int | float) and not isinstance(value, np.generic)):
        return value
    is_array = isinstance(value, np.ndarray | np.generic) or hasattr(type(value), "numpy")
    if not is_array or (array := np.array(value)).dtype.kind in "OSUMmc":
        raise TypeError(f"it holds a {type(value).__name__}")
    kind_of_array = {"tensor": True} if isinstance(value, tf.Tensor) else {}
    if not (array.shape or isinstance(value, np.ndarray)):  # A list of each batch's loss may be very long.
        return {"scalar": array.item(), "type": array.dtype.name, **kind_of_array}
    arrays[key := f"{name}/{len(arrays)}"] = array
    return {"array": key, **kind_of_array}


def unpacked(value: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    if isinstance(value, list):
        return [unpacked(each, arrays) for each in value]
    if not isinstance(value, dict):
        return value
    if "items" in value:
        return dict(unpacked(value["items"], arrays))
    for label, kind in _SEQUENCES.items():
        if label in value:
            return kind(unpacked(value[label], arrays))
    array = (
        np.array(arrays[value["array"]])
        if "array" in value
        else np.dtype(value["type"]).type(value["scalar"])
    )
    return tf.constant(array) if value.get("tensor") else array
