"""Scales the learning rate with the global batch."""

from collections.abc import Callable
from typing import Any

_POWERS = {"linear": 1.0, "sqrt": 0.5, "none": 0.0}


def full_scale(rule: str, batches: float) -> float:
    """Return the factor on the learning rate, for a global batch of `batches` times the reference batch."""
    return float(batches ** _POWERS[rule])


def warmed_up(scale: float, done: Any, length: Any, minimum: Callable[[Any, Any], Any]) -> Any:
    """Ramp the rate's factor from 1 up to `scale`, as Goyal et al. do. It works on numbers and on tensors."""
    return minimum(scale, 1 + (scale - 1) * done / length) if scale > 1 else scale
