"""Describes what determines a run's result, as labelled values that a rerun can compare with its own."""

import hashlib
import json
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from hvdtrain.masking import masked, without_arguments
from hvdtrain.patches import compat

#: Keys of Keras's configs to leave out: they depend on the process or on line numbers, or are described
#: separately.
_IGNORED = {
    *("name", "seed", "module", "registered_name", "shared_object_id", "build_config", "compile_config"),
    *("code", "closure", "layers", "input_layers", "output_layers"),
}
_LONGEST = 80


def of_model(model: keras.Model) -> dict[str, Any]:
    layers = compat.layers_of(model)
    # Keras builds the layers inside some of its own only at their first call.
    inner = {id(each) for layer in layers if _is_opaque(layer) for each in compat.layers_of(layer)[1:]}
    layers = [
        each for each in layers if id(each) not in inner and not isinstance(each, keras.layers.InputLayer)
    ]
    described: dict[str, Any] = {"the number of layers": len(layers) - 1}
    for index, layer in enumerate(layers):
        label = f"layer {index}" if index else "the model"
        described |= {label: type(layer).__name__, f"{label}'s trainable": layer.trainable}
        if isinstance(layer, keras.Function):
            described[f"{label}'s wiring"] = _wiring(layer)
        elif not isinstance(layer, keras.Sequential):
            described |= of_object(label, layer)
    return described


def of_object(label: str, thing: Any) -> dict[str, Any]:
    """Return an object's config as flat labelled values, or nothing if Keras cannot serialize it.

    In that case only the probe, which compares the model's outputs, can notice a change.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return dict(_flat(label, keras.saving.serialize_keras_object(thing)))
    except Exception:
        return {}


def differences(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Describe each value that has changed.

    A label that only one side has is ignored: it comes from another version of Keras, or belongs to an object
    whose change is reported under another label.
    """
    changed = [label for label, value in earlier.items() if label in now and not _same(value, now[label])]
    return [f"{label} was {_shown(earlier[label])}, and is now {_shown(now[label])}" for label in changed]


def probe_weights(weights: list[Any]) -> Iterator[np.ndarray]:
    """Yield fixed weights, the same in every process, so that a probe's outputs depend on the code alone."""
    for index, weight in enumerate(weights):
        shape = tuple(weight.shape)
        values = np.random.default_rng(index).random(shape, np.float32)
        yield (values - 0.5) * (3 / math.sqrt(math.prod(shape[:-1]))) if len(shape) > 1 else values / 2 + 0.25


def probes_differ(earlier: Any, now: Any, tolerance: float = 5e-3) -> bool:
    """Whether two probes differ by more than another machine's rounding. An older run may have no probe."""
    if earlier is None or now is None:
        return False
    return len(earlier) != len(now) or not np.allclose(earlier, now, tolerance, 1e-6, equal_nan=True)


def _is_opaque(layer: keras.Layer) -> bool:
    return type(layer).__module__.startswith("keras.") and not isinstance(layer, keras.Model)


def _wiring(model: keras.Function) -> str:
    calls = compat.inputs_of_operations(model)
    places = {id(operation): index for index, (operation, _) in enumerate(calls)}
    edges = [
        (type(operation).__name__, [places.get(id(compat.producer_of(each))) for each in inputs])
        for operation, inputs in calls
    ]
    return _digest(repr(edges))


def _flat(label: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and str(value.get("class_name")).startswith("__"):
        value = value.get("config") if value["class_name"] != "__lambda__" else "a lambda"
    if isinstance(value, dict) and "class_name" in value and "config" in value:
        config = value["config"]
        yield label, value["class_name"] if isinstance(config, dict) else config
        value = config if isinstance(config, dict) else {}
    if isinstance(value, dict):
        for key, each in value.items():
            if key not in _IGNORED:
                yield from _flat(f"{label} {key}" if "'s " in label else f"{label}'s {key}", each)
    elif (
        isinstance(value, list | tuple) and 0 < len(value) < 50 and isinstance(value[0], dict | list | tuple)
    ):
        yield f"the length of {label}", len(value)
        for index, each in enumerate(value):
            yield from _flat(f"{label} {index}", each)
    else:
        text = json.dumps(value, default=lambda each: type(each).__name__)
        short = masked(value) if isinstance(value, str) else json.loads(text)
        if len(text) > _LONGEST:
            yield label, _digest(text)
        else:  # A value that came from the script's command line may be a secret, so only its hash is kept.
            yield label, _digest(json.dumps(short)) if _holds_an_argument(short) else short


def _holds_an_argument(value: Any) -> bool:
    texts = [each for each in keras.tree.flatten(value) if isinstance(each, str)]
    return any(without_arguments(text) != text for text in texts)


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-6) or (math.isnan(first) and math.isnan(second))
    # One of the two runs may have kept only the value's hash.
    hashes = [_digest(json.dumps(each, default=str)) for each in (first, second)]
    return bool(first == second or first == hashes[1] or second == hashes[0])


def _shown(value: Any) -> Any:
    return f"{value:.6g}" if isinstance(value, float) else value


def _digest(text: str) -> str:
    return f"#{hashlib.sha256(text.encode()).hexdigest()[:8]}"
