"""The part of a fit's identity that its callbacks decide. One that only logs or saves has no part in it."""

import hashlib
import numbers
import sys
from inspect import signature
from typing import Any

from hvdtrain.keras_client.resume.reach import Reach
from hvdtrain.patches.keras_classes import classes, is_stock

#: Code that has none of these names is taken not to change what a model learns.
_STEERING = frozenset(
    "assign assign_add assign_sub set_value set_weights load_weights trainable compile learning_rate lr "
    "apply apply_gradients train_on_batch".split()
)
#: A number beyond this is taken for a time of day, which is another in every run.
_CLOCK = 1e8


def steering(callbacks: list[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Describe the callbacks that may change the weights or the rate.

    The first result has their constructors' arguments. The second has their code and the other numbers that
    they can reach. Those may depend on the clock, so they count only once the script has been edited.
    """
    arguments: dict[str, Any] = {}
    details: dict[str, Any] = {}
    found = [(each, reach) for each in callbacks if _steers(each, reach := Reach([each]))]
    arguments["the callbacks that steer the training"] = ", ".join(type(each).__name__ for each, _ in found)
    for number, (callback, reach) in enumerate(found, 1):
        label = f"callback {number} ({type(callback).__name__})"
        arguments |= {f"the {name} of {label}": value for name, value in _arguments_of(callback).items()}
        code = [(x.co_code, x.co_names, list(filter(_is_setting, x.co_consts))) for x in reach.code]
        digest = hashlib.sha256(repr(code).encode()).hexdigest()[:8]
        details[f"the code of {label}, for Python {sys.version_info[0]}.{sys.version_info[1]},"] = (
            f"#{digest}"
        )
        for namespace in reach.namespaces:
            values = namespace.read().items()
            details |= {
                f"{key} in {namespace.owner} of {label}": float(x) for key, x in values if _is_setting(x)
            }
    return arguments, details


def stopping_rules(callbacks: list[Any]) -> list[dict[str, Any]]:
    """The callbacks that may end a fit, each with the numbers that its constructor took."""
    stoppers = (each for each in callbacks if _may_stop(each))
    return [{"callback": type(each).__name__, **_arguments_of(each)} for each in stoppers]


def would_have_stopped_sooner(earlier: list[dict[str, Any]], now: list[dict[str, Any]]) -> list[str]:
    """The names of the rules that are new or less patient. One that is gone changes no earlier epoch."""

    def is_covered(rule: dict[str, Any], by: dict[str, Any]) -> bool:
        is_as_patient = rule.get("patience", 0) >= by.get("patience", 0)
        return is_as_patient and rule | {"patience": 0} == by | {"patience": 0}

    return [rule["callback"] for rule in now if not any(is_covered(rule, each) for each in earlier)]


def _steers(callback: Any, reach: Reach) -> bool:
    if isinstance(callback, classes("callbacks.ReduceLROnPlateau", "callbacks.SwapEMAWeights")):
        return True
    return any(_STEERING & set(each.co_names) for each in reach.code)


def _may_stop(callback: Any) -> bool:
    if isinstance(callback, classes("callbacks.EarlyStopping")):
        return True
    return any("stop_training" in each.co_names for each in Reach([callback]).code)


def _arguments_of(callback: Any) -> dict[str, Any]:
    given = {name: vars(callback).get(name) for name in signature(type(callback)).parameters}
    settings: dict[str, Any] = {k: float(v) for k, v in given.items() if _is_setting(v) and k != "verbose"}
    if "min_delta" in settings:  # Keras negates it at the first epoch's end.
        settings["min_delta"] = abs(settings["min_delta"])
    return settings | (
        {"monitor": given["monitor"]} if is_stock(type(callback)) and "monitor" in given else {}
    )


def _is_setting(value: Any) -> bool:
    return isinstance(value, numbers.Real) and abs(float(value)) < _CLOCK
