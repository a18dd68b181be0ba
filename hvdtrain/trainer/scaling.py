"""How the learning rate follows the global batch."""

from collections.abc import Callable
from typing import Any

_POWERS = {"linear": 1.0, "sqrt": 0.5, "none": 0.0}


def full_scale(rule: str, batches: float) -> float:
    """For a global batch of so many reference batches."""
    return float(batches ** _POWERS[rule])


def warmed_up(scale: float, done: Any, length: Any, minimum: Callable[[Any, Any], Any]) -> Any:
    """Ramp from the unscaled rate to the scaled one, as Goyal et al. do. Numbers and tensors both do."""
    return minimum(scale, 1 + (scale - 1) * done / length) if scale > 1 else scale
